"""Log handlers that render progress records: as bars on a terminal, and otherwise as rate-limited lines."""

import logging
import sys
import time
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_LINE_INTERVAL_S = 10.0


def create_log_handler() -> logging.Handler:
    return _ProgressBarHandler() if sys.stderr.isatty() else _ThrottledLineHandler()


class _ThrottledLineHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self) -> None:
        super().__init__()
        self._next_log_times_s: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            label, now_s = record.progress[0], time.monotonic()
            if now_s < self._next_log_times_s.setdefault(label, now_s + _LINE_INTERVAL_S / 2):
                return
            self._next_log_times_s[label] = now_s + _LINE_INTERVAL_S
        super().emit(record)


class _ProgressBarHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._task_ids: dict[str, TaskID] = {}

    @cached_property
    def _progress(self) -> Progress:
        # Imported on first use, to keep start-up fast.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        return Progress(*columns, TimeRemainingColumn(), console=console, transient=True, refresh_per_second=2)

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "progress"):
            # While bars are live, rich redirects stderr and prints it above them.
            print(record.getMessage(), file=sys.stderr)
            return
        label, completed, total = record.progress
        if label not in self._task_ids:
            self._task_ids[label] = self._progress.add_task(label, total=total)
            self._progress.start()
        self._progress.update(self._task_ids[label], completed=completed)
        if completed >= total:
            self._progress.remove_task(self._task_ids.pop(label))
            if not self._task_ids:
                self._progress.stop()

    def flush(self) -> None:
        """Removes the bars of interrupted tasks."""
        if self._task_ids:
            self._progress.stop()
