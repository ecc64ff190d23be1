"""Tables in memory give the same result with and without the fast path."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.errors import InputError
from mobility.tables.conformance import conform_table
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions
from mobility.tables.schemas import GPS
from mobility.tables.time_zones import get_time_zone

TIME_TYPES = [pa.float64(), pa.int64(), pa.timestamp("s"), pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("ns", "UTC")]
START_TIMES = [0, 45_322, 20_240_131, 1_706_689_800, 2_024_013_108, 202_401_310_830, 1_706_689_800_123, 17 * 10**17]
TRIP_IDS = [[1, 1, 2, 2], [1, 2, 3, 4], ["a", "a", "b", None], ["a", "a", "NA", "b"], ["a", "a", "b", "1.2E+18"]]


def summarize_result(table: pa.Table, options: ReadOptions) -> object:
    try:
        result = conform_table(table, GPS, options=options)
    except InputError as error:
        return str(error)
    return result.to_pydict(), result.schema.types, get_time_zone(result.schema, "time")


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.sampled_from(TIME_TYPES),
    st.sampled_from(START_TIMES),
    st.sampled_from(["time", "timestamp", "time_ms", "seen"]),
    st.sampled_from(TRIP_IDS),
    st.sampled_from(["trip_id", "order_id"]),
    st.sampled_from([[], ["speed"], ["vehicle_id"]]),
)
def test_fast_path_equals_full_validation(time_type, start_time, time_name, trip_ids, trip_name, extra_names):
    columns = {
        trip_name: trip_ids,
        time_name: pa.array(range(start_time - 1, start_time + 4)).cast(time_type, safe=False)[1:],
        "lon": [10.0] * 4,
        "lat": [50.0] * 4,
    }
    table = pa.table(columns | {name: [7] * 4 for name in extra_names})
    # Only the default options object takes the fast path.
    assert summarize_result(table, DEFAULT_OPTIONS) == summarize_result(table, ReadOptions())


@pytest.mark.parametrize("suffix", ["", "T08:30:00", " 08:30:00.5Z", "T08:30:00+08:00", "T08:30:00-0330", " 8:30 PM"])
@pytest.mark.parametrize("second_time", [None, "2024-02-01T00:00:00Z"])
def test_fast_path_equals_full_validation_for_text_times(suffix, second_time):
    times = [f"2024-01-31{suffix}", second_time or f"2024-02-01{suffix}"]
    table = pa.table({"trip_id": [1, 1], "time": times, "lon": [10, 11], "lat": [50, 50]})
    assert summarize_result(table, DEFAULT_OPTIONS) == summarize_result(table, ReadOptions())
