"""Reports the progress of long tasks as log records, which the command line renders as progress bars."""

import logging
import time
from collections.abc import Iterable, Iterator, Sized

_LOG_INTERVAL_S = 0.5


class ProgressReporter:
    """Each record has the attribute `progress`: (label, completed, total). A task that ends quickly logs nothing."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._completed = label, total, 0
        self._last_log_time_s, self._has_logged = time.monotonic(), False

    def advance(self, amount: int = 1) -> None:
        self._completed += amount
        is_due = time.monotonic() - self._last_log_time_s > _LOG_INTERVAL_S
        if self._has_logged if self._completed >= self._total else is_due:
            self._last_log_time_s, self._has_logged = time.monotonic(), True
            logging.getLogger(__name__).info(
                f"{self._label}: {self._completed:,} of {self._total:,}",
                extra={"progress": (self._label, self._completed, self._total)},
            )


def report_progress[Batch: Sized](batches: Iterable[Batch], label: str, total: int) -> Iterator[Batch]:
    """Yields `batches`, and reports the sum of their lengths."""
    reporter = ProgressReporter(label, total)
    for batch in batches:
        reporter.advance(len(batch))
        yield batch
