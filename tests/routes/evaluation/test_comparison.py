import numpy as np
import pytest

from mobility import migrate_routes
from mobility.routes.evaluation.comparison import Baseline, compare_overlaps, score_baseline
from mobility.routes.evaluation.metrics import Overlap
from mobility.routes.evaluation.scores import score_trips
from mobility.routes.trips import Trips, validate_routes
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.map_edits import edit_network


def test_the_interval_agrees_with_a_paired_bootstrap():
    rng = np.random.default_rng(0)
    baseline = Overlap(rng.beta(5, 1, 800), rng.beta(1, 1, 800))
    model = Overlap(*(np.array(baseline) + rng.normal(0.01, 0.1, (2, 800))).clip(0, 1))
    differences = [model.take(rows).f1 - baseline.take(rows).f1 for rows in rng.integers(800, size=(3000, 800))]
    result = compare_overlaps(model, baseline)
    expected = np.percentile(differences, [2.5, 97.5])
    assert [result["difference_low"], result["difference_high"]] == pytest.approx(expected, abs=0.06)


def test_a_baseline_scores_on_an_edited_map_as_it_does_on_its_own(city, city_tables, route_model):
    routes, new = city_tables[0][:300], edit_network(city, split_fraction=0.3).network
    fixes = city_tables[1].to_pandas().groupby("trip_id")[["lon", "lat"]]
    ends = fixes.first().add_prefix("origin_").join(fixes.last().add_prefix("destination_"))
    routes = routes.to_pandas().join(ends, "trip_id")
    old_trips, new_trips = (
        Trips.from_table(validate_routes(network, conform_table(table, ROUTES), 2))
        for network, table in ((city, routes), (new, migrate_routes(routes, city, new)))
    )
    own, moved = score_trips(route_model, old_trips), score_baseline(Baseline.from_model(route_model, new), new_trips)
    for name in Overlap._fields:
        expected = own[f"model_coordinates.{name}"].to_numpy()
        assert 0.3 < expected.mean() < 0.99
        assert moved[f"baseline_coordinate_queries_{name}"] == pytest.approx(expected, abs=1e-3)
        # An edge query on a split edge covers less of the route.
        assert moved[f"baseline_edge_queries_{name}"].mean() == pytest.approx(
            own[f"model.{name}"].to_numpy().mean(), abs=0.015
        )
