"""Reported speeds and closures, and the model that answers a query at each departure time."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, group_indices, make_read_only
from mobility.network.edge_lookup import EdgeIdList
from mobility.routes.conditions import RoadConditions
from mobility.routes.model import RouteModel
from mobility.routes.settings import SearchMethod
from mobility.tables.columns import get_floats
from mobility.tables.time_zones import get_time_zone

# A speed without an end expires after this long.
SPEED_TTL_S = 3600.0
# A query is about the current time if it has no time, or one this close to the clock.
_CURRENT_TOLERANCE_S = 1800.0
# A report of 0 would give an infinite travel time.
_MIN_SPEED_KPH = 1.0
# Each cached model holds 20 bytes for each edge.
_CACHED_MODEL_COUNT = 8
_MAX_UTC_OFFSET_S = 14 * 3600
EMPTY_SPEEDS = pa.schema({"edge_id": pa.string(), "speed_kph": pa.float64(), "time": pa.float64()}).empty_table()
# A null `speed_kph` closes the edge. `start` and `end` are in Unix seconds, and null is unbounded.
EMPTY_REPORTS = pa.schema(
    {"edge_id": pa.string(), "speed_kph": pa.float64(), "start": pa.float64(), "end": pa.float64()}
).empty_table()


def select_current_speeds(speeds: pa.Table, now_s: float) -> pa.Table:
    """Each edge's latest report, unless it has expired. Of two with one time, the later row wins."""
    speeds = speeds.filter(pc.greater(speeds["time"], now_s - SPEED_TTL_S)).sort_by("time")
    latest = speeds.group_by("edge_id", use_threads=False).aggregate([("speed_kph", "last"), ("time", "last")])
    return latest.rename_columns({"speed_kph_last": "speed_kph", "time_last": "time"}).select(EMPTY_SPEEDS.column_names)


def is_current_time(time_s: FloatArray, now_s: float) -> BoolArray:
    return ~(np.abs(time_s - now_s) > _CURRENT_TOLERANCE_S)


class LiveTraffic:
    """Applies `speeds` to departures about now, and each of `reports` to those from its start until its end.

    Edges that the network lacks are ignored. Of an edge's speeds, the last report wins. It is thread-safe.
    """

    def __init__(self, model: RouteModel, speeds: pa.Table, reports: pa.Table) -> None:
        self.model = model
        rows = np.concatenate([model.network.edge_ids.find_rows(table["edge_id"]) for table in (speeds, reports)])
        speed_kph = np.append(get_floats(speeds, "speed_kph"), get_floats(reports, "speed_kph"))
        start_s, end_s = (np.append(np.full(len(speeds), np.nan), get_floats(reports, end)) for end in ("start", "end"))
        is_known = rows >= 0
        self._rows: IntArray = rows[is_known]
        self._speed_kph, self._start_s, self._end_s = speed_kph[is_known], start_s[is_known], end_s[is_known]
        self._needs_current_time: BoolArray = np.flatnonzero(is_known) < len(speeds)
        # The same reports apply throughout each period between two of these times.
        self._boundaries_s = np.unique(np.append(self._start_s, np.append(self._end_s, np.nan)))[:-1]
        self._get_cached_model: Callable[..., RouteModel] = lru_cache(_CACHED_MODEL_COUNT)(self._build_model)

    def get_model(self, time_s: float, now_s: float, time_zone: str | None = "UTC") -> RouteModel:
        """The model for a departure at the Unix time `time_s`, or now if that is NaN."""
        return self.group_departures(np.array([time_s]), now_s, time_zone)[0][0]

    def group_departures(
        self, time_s: FloatArray, now_s: float, time_zone: str | None = "UTC"
    ) -> list[tuple[RouteModel, IntArray]]:
        """Each model that applies to some of these departures, with their indices.

        Raises AmbiguousValueError if `time_zone` is None and some UTC offset would put a time in another period.
        """
        if not len(self._rows) or not len(time_s):
            return [(self.model, np.arange(len(time_s)))]
        if time_zone is None:
            first, last = (self._boundaries_s.searchsorted(time_s + sign * _MAX_UTC_OFFSET_S) for sign in (-1, 1))
            if (first != last).any():
                raise AmbiguousValueError(
                    f"The time {np.datetime64(int(time_s[first != last][0]), 's')} has no time zone, and lies within "
                    "14 hours of a closure's `start` or `end`. Add its UTC offset, or give --zone."
                )
        time_s = np.where(np.isnan(time_s), now_s, time_s)
        periods, is_current = self._boundaries_s.searchsorted(time_s, "right"), is_current_time(time_s, now_s)
        # A speed is compared with the usual one of the departure's hour.
        has_speed = self._find_periods_with_speeds()[periods] | (is_current & self._needs_current_time.any())
        factors = np.where(has_speed, self.model.compute_time_factors(time_s), 1.0)
        keys, groups = np.unique(np.column_stack([periods, is_current, factors]), axis=0, return_inverse=True)
        offsets, indices = group_indices(groups, len(keys))
        return [
            (self._get_cached_model(int(period), bool(is_now), factor), group)
            for (period, is_now, factor), group in zip(keys.tolist(), np.split(indices, offsets[1:-1]), strict=True)
        ]

    def predict_unchecked(
        self, queries: pa.Table, now_s: float, *, search: SearchMethod = "exact", closed_edges: EdgeIdList | None = None
    ) -> pa.Table:
        """`RouteModel.predict_unchecked` for a table conformed to `QUERIES`, each query under its own conditions."""
        groups = self.group_departures(get_floats(queries, "time"), now_s, get_time_zone(queries.schema, "time"))
        if len(groups) == 1:
            return groups[0][0].close_edges(closed_edges).predict_unchecked(queries, search=search)
        tables = [
            model.close_edges(closed_edges).predict_unchecked(queries.take(rows), search=search)
            for model, rows in groups
        ]
        return pa.concat_tables(tables).take(np.concatenate([rows for _, rows in groups]).argsort())

    def _find_periods_with_speeds(self) -> BoolArray:
        is_speed = ~np.isnan(self._speed_kph) & ~self._needs_current_time
        starts_s = np.sort(np.fmax(self._start_s[is_speed], -np.inf))
        ends_s = np.sort(np.fmin(self._end_s[is_speed], np.inf))
        period_starts_s = np.append(-np.inf, self._boundaries_s)
        return starts_s.searchsorted(period_starts_s, "right") > ends_s.searchsorted(period_starts_s, "right")

    def _build_model(self, period: int, is_current: bool, time_factor: float) -> RouteModel:
        model, time_s = self.model, self._boundaries_s[period - 1] if period else -np.inf
        applies = ~(self._start_s > time_s) & ~(self._end_s <= time_s) & (is_current | ~self._needs_current_time)
        if not applies.any():
            return model
        is_closure = np.isnan(self._speed_kph)
        speeds, conditions = applies & ~is_closure, model.conditions
        if speeds.any():
            conditions = _apply_edge_speeds(model, self._rows[speeds], self._speed_kph[speeds], time_factor)
        return model.replace_components(
            conditions=conditions.close_edges(model.network, self._rows[applies & is_closure])
        )


def _apply_edge_speeds(model: RouteModel, rows: IntArray, speed_kph: FloatArray, time_factor: float) -> RoadConditions:
    """A delay costs as much as the same time costs on the training trips' edges. The model's closures are kept."""
    network, usual_s, weights = model.network, model.edge_time_s, model.usage.edges
    speed_m_s = np.full(network.edges.num_rows, np.nan)
    speed_m_s[rows] = np.maximum(speed_kph, _MIN_SPEED_KPH) / 3.6
    reported_s = network.length_m / speed_m_s[network.edge_rows]
    cost_per_s = (weights * model.costs.edges).sum() / max((weights * usual_s).sum(), 1e-9)
    penalties = cost_per_s * np.fmax(reported_s / time_factor - usual_s, 0)
    penalties[np.flatnonzero(model.conditions.is_closed)] = np.inf
    replaced_s = np.where(np.isnan(reported_s), 0, usual_s)
    return make_read_only(RoadConditions(penalties.astype(np.float32), np.nan_to_num(reported_s), replaced_s))
