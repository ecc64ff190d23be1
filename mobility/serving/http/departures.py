"""A departure time that a request gives as an option."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.routes.model import RouteModel
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions
from mobility.tables.times import parse_times
from mobility.tables.values import ParseContext


class Departure(NamedTuple):
    """A time, and the zone in which the client wrote it, as `get_time_zone` would report it. NaN is now."""

    time_s: float = math.nan
    zone: str | None = "UTC"

    def get_model_time_s(self, model: RouteModel) -> float:
        """Raises InputError if the time needs a zone."""
        return math.nan if math.isnan(self.time_s) else model.align_times(np.array([self.time_s]), self.zone).item()


def parse_departure(text: str, options: ReadOptions = DEFAULT_OPTIONS) -> Departure:
    """Raises InputError if `text` is not a time."""
    context = ParseContext(options)
    if (time_s := parse_times(pa.array([text]), context)[0].as_py()) is None:
        raise InputError(f"Invalid time {text[:40]!r}: expected ISO 8601 or Unix seconds.")
    return Departure(time_s, context.time_zone)
