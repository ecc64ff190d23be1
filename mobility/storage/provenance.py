"""The manifest entry that records how and when a model was made."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from mobility.kernels.arrays import FloatArray


def build_provenance(
    data_times_s: FloatArray, started_at: datetime, previous: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The manifest's `provenance`, for a training run that began at the aware time `started_at` and ends now.

    `data_times_s` holds the data's times in Unix seconds, or only their extremes, with NaN for unknown ones. For an
    update, `previous` is the old model's entry: the dates then span the old data too, and `update_count` increases.
    """
    known_s, finished_at = data_times_s[np.isfinite(data_times_s)], datetime.now(UTC)
    extremes_s = (known_s.min(), known_s.max()) if len(known_s) else ()
    times = [f"{np.datetime64(int(time_s), 's')}Z" for time_s in extremes_s]
    times += [previous[key] for key in ("data_start", "data_end") if previous and previous[key]]
    return {
        "package_version": version("mobility"),
        "trained_at": finished_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "training_time_s": round((finished_at - started_at).total_seconds(), 1),
        "data_start": min(times, default=None),
        "data_end": max(times, default=None),
        "update_count": previous["update_count"] + 1 if previous else 0,
    }
