"""Local clock times, by which a model keeps its hours of the week."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError
from mobility.kernels.arrays import FloatArray


def convert_to_local_time(time_s: FloatArray, time_zone: str | None) -> FloatArray:
    """Unix seconds as wall-clock seconds in `time_zone`. Zoneless times, for None, are wall-clock seconds already."""
    if time_zone in (None, "UTC") or np.isnan(time_s).all():
        return time_s
    whole_s = np.nan_to_num(time_s).astype(np.int64)
    local_s = pc.local_timestamp(pa.array(whole_s, pa.timestamp("s", time_zone))).cast(pa.int64()).to_numpy()
    return time_s + (local_s - whole_s)


def align_times(time_s: FloatArray, input_zone: str | None, model_zone: str | None) -> FloatArray:
    """Input times on the model's clock. A model of zoneless times reads zoned ones by their own wall clock.

    Raises AmbiguousValueError for zoneless times against a model of zoned ones.
    """
    if model_zone is None:
        return convert_to_local_time(time_s, input_zone)
    if input_zone is None and not np.isnan(time_s).all():
        example = np.datetime64(int(time_s[~np.isnan(time_s)][0]), "s")
        raise AmbiguousValueError(
            f"The time {example} has no time zone, but the model was trained on times with one ({model_zone}). Add a "
            "UTC offset to each time, or declare the zone with --zone (`zone` in mobility.read_table)."
        )
    return time_s
