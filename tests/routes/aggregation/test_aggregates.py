import math
from collections import defaultdict
from functools import reduce

import h3
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mobility import AggregationSettings, InputError, Network, aggregate_routes
from mobility.routes.aggregation.sums import AggregateSums, sum_routes
from mobility.routes.aggregation.tables import build_aggregates, create_context, get_aggregation_schema
from mobility.tables.conformance import conform_table

ALL_ROWS = AggregationSettings(min_vehicles=1)


@pytest.fixture(scope="module")
def routes(city, city_tables):
    """Routes of 12 vehicles with entry times at random speeds, in Kolkata, whose UTC offset is not whole hours."""
    frame, rng = city_tables[0][:600].to_pandas(), np.random.default_rng(0)
    frame["vehicle_id"] = rng.integers(12, size=len(frame))
    frame["start_time"] = frame.start_time.dt.tz_convert("Asia/Kolkata")
    frame["entry_times"] = [
        list(
            start
            + pd.to_timedelta(
                np.append(0, city.length_m[edges[:-1]] / rng.uniform(3, 20, len(edges) - 1)).cumsum().round(3), "s"
            )
        )
        for start, edges in zip(frame.start_time, frame.edges, strict=True)
    ]
    frame["end_time"] = [times[-1] + pd.Timedelta(10, "s") for times in frame.entry_times]
    return frame


@pytest.mark.parametrize("min_vehicles", [1, 5])
def test_edge_rows_equal_a_plain_count(city, routes, min_vehicles):
    cells = defaultdict(list)
    for route in routes.itertuples():
        for index, (edge, time) in enumerate(zip(route.edges, route.entry_times, strict=True)):
            is_interior = 0 < index < len(route.edges) - 1
            time_s = (route.entry_times[index + 1] - time).total_seconds() if is_interior else math.nan
            cells[edge, time.hour].append((route.vehicle_id, 3.6 * city.length_m[edge] / time_s))
    aggregates = aggregate_routes(city, routes, AggregationSettings(min_vehicles=min_vehicles))
    expected = {key: items for key, items in cells.items() if len(dict(items)) >= min_vehicles}
    assert [(row["edge_id"], row["hour"]) for row in aggregates.edges.to_pylist()] == sorted(expected)
    assert aggregates.summary["edges"] == {"rows": len(expected), "suppressed_rows": len(cells) - len(expected)}
    assert len(expected) > 20
    for row in aggregates.edges.to_pylist():
        items = expected[row["edge_id"], row["hour"]]
        timed = [item for item in items if item[1] > 0]
        assert (row["trip_count"], row["vehicle_count"], row["measured_count"]) == (
            len(items),
            len(dict(items)),
            len(timed),
        )
        speeds = [row[f"speed_p{percentile}_kph"] for percentile in (15, 50, 85)]
        if len(dict(timed)) < min_vehicles:
            assert speeds == [None] * 3
        else:
            assert speeds == pytest.approx(
                np.percentile([item[1] for item in timed], [15, 50, 85], method="inverted_cdf"), rel=0.016
            )


def test_flows_equal_a_plain_count(city, routes):
    def find_cells(nodes):
        return [h3.latlng_to_cell(city.lat[node], city.lon[node], 7) for node in nodes]

    frame = routes.assign(
        origin_cell=find_cells(city.source[[edges[0] for edges in routes.edges]]),
        destination_cell=find_cells(city.target[[edges[-1] for edges in routes.edges]]),
        hour=routes.start_time.dt.day_of_week * 24 + routes.start_time.dt.hour,
        duration_s=(routes.end_time - routes.start_time).dt.total_seconds(),
        length_m=[city.length_m[edges].sum() for edges in routes.edges],
    )
    expected = frame.groupby(["origin_cell", "destination_cell", "hour"]).agg(
        trip_count=("trip_id", "size"),
        vehicle_count=("vehicle_id", "nunique"),
        mean_duration_s=("duration_s", "mean"),
        mean_length_m=("length_m", "mean"),
    )
    expected = expected.query("vehicle_count >= 2").reset_index()
    flows = aggregate_routes(
        city, routes, AggregationSettings(min_vehicles=2, period="hour_of_week", h3_resolution=7)
    ).flows
    pd.testing.assert_frame_equal(flows.to_pandas()[expected.columns], expected, check_dtype=False, atol=0.06)
    assert len(expected) > 20


def test_sums_over_partitions_of_vehicles_equal_the_whole(city, routes):
    table = conform_table(routes, get_aggregation_schema(city))
    context = create_context(city, table.schema, AggregationSettings(min_vehicles=3))
    parts = [sum_routes(context, table.filter(routes.vehicle_id.to_numpy() % 3 == part)) for part in range(4)]
    actual = build_aggregates(context, reduce(AggregateSums.merge, parts), table.schema, "routes")
    assert actual == aggregate_routes(city, routes, context.settings)


@pytest.mark.parametrize("column", ["vehicle_id", "taxi_id"])
@pytest.mark.parametrize("vehicle_id", ["cab", None])
def test_many_trips_of_one_or_of_unknown_vehicles_are_suppressed(city, routes, column, vehicle_id):
    trips = routes.iloc[[0] * 9].drop(columns="vehicle_id").assign(trip_id=range(9))
    assert aggregate_routes(city, trips).edges.num_rows == len(routes.edges[0])
    edges, flows, _ = aggregate_routes(city, trips.assign(**{column: vehicle_id}))
    assert edges.num_rows == flows.num_rows == 0


def test_a_trip_without_entry_times_divides_its_duration_by_the_usual_times(city, routes):
    trip = routes[:1].drop(columns="entry_times")
    edges = np.sort(trip.edges[0])
    trip["end_time"] = trip.start_time + pd.Timedelta(2 * city.free_flow_time_s[edges].sum(), "s")
    table = aggregate_routes(city, trip, ALL_ROWS).edges
    assert table["speed_p50_kph"].to_numpy() == pytest.approx(
        1.8 * (city.length_m / city.free_flow_time_s)[edges], rel=0.016
    )
    assert not table["measured_count"].to_numpy().any()


@pytest.mark.parametrize(("gap", "expected_count"), [("2min", 1), ("1D", 2)])
def test_the_parts_of_a_trip_are_one_flow(city, routes, gap, expected_count):
    parts = routes[:2].drop(columns="entry_times").assign(trip_id=1, vehicle_id=1)
    parts["start_time"] = [parts.start_time[0], parts.end_time[0] + pd.Timedelta(gap)]
    parts["end_time"] = [parts.end_time[0], parts.start_time[1] + pd.Timedelta("5min")]
    flows = aggregate_routes(city, parts, AggregationSettings(min_vehicles=1, period="hour")).flows.to_pandas()
    assert len(flows) == expected_count
    assert flows.mean_length_m.sum() == pytest.approx(city.length_m[np.concatenate(parts.edges)].sum(), abs=0.2)
    assert flows.hour.min() == parts.start_time[0].tz_localize(None).floor("h")


def test_untimed_routes_give_volumes_with_way_ids(city, routes):
    network = Network(city.nodes, city.edges.append_column("osm_way_id", pa.array(np.arange(city.edge_count) // 2)))
    edges = aggregate_routes(network, routes[["trip_id", "edges"]], ALL_ROWS).edges.to_pandas()
    assert dict(zip(edges.edge_id, edges.trip_count, strict=True)) == routes.edges.explode().value_counts().to_dict()
    assert (edges.osm_way_id == edges.edge_id // 2).all()
    assert edges[["hour", "speed_p50_kph"]].isna().all(axis=None)


def test_routes_of_another_network_are_refused(city, routes):
    with pytest.raises(InputError, match="600 unknown_edge"):
        aggregate_routes(city, routes.assign(edges=routes.edges + 10**6))
