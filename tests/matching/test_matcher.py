"""Properties of the matcher, on simulated and on real drives."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from mobility import InputError, read_network
from mobility.matching.diagnostics.summary import RecoverySummary
from mobility.matching.evaluation import TripRoutes, downsample_fixes, evaluate_intervals, index_fixes
from mobility.matching.graph.costs import compute_network_costs
from mobility.matching.graph.dead_ends import DeadEnds
from mobility.matching.graph.links import build_links
from mobility.matching.graph.search_graph import build_search_graph
from mobility.matching.hmm.search import NO_PATH, SearchStep, compute_u_turn_cost_m, create_workspace, search_paths
from mobility.matching.matcher import Matcher
from mobility.matching.settings import NETWORK_WEIGHTS, RecoverySettings
from mobility.network.io import write_network
from mobility.network.partial_routes import PartialRoutes
from mobility.tables.conformance import conform_table
from mobility.tables.ids import IdIndex
from mobility.tables.schemas import GPS, ROUTES
from mobility.tables.source import read_table
from tests.matching.synthetic_networks import (
    CORNERS,
    ROUTE,
    SyntheticNetwork,
    build_random_network,
    build_two_way_roads,
    sample_polyline,
)


@pytest.mark.parametrize("seed", range(10))
def test_links_hold_each_edge_once_and_mirror_their_reverse_links(seed):
    network = build_random_network(np.random.default_rng(seed)).network
    links = build_links(network)
    chains = np.split(links.edges.values, links.edges.offsets[1:-1])
    assert sorted(links.edges.values) == list(range(network.edge_count))
    assert len(chains) < network.edge_count
    for chain, reverse in zip(chains, links.reverse, strict=True):
        assert list(network.target[chain[:-1]]) == list(network.source[chain[1:]])
        if reverse >= 0:
            assert list(network.source[chains[reverse]]) == list(network.target[chain[::-1]])


@pytest.mark.parametrize("seed", range(10))
def test_one_search_equals_all_pairs_dijkstra(seed):
    rng = np.random.default_rng(seed)
    network = build_random_network(rng).network
    links = build_links(network)
    costs, turns = compute_network_costs(network, links), network.turns
    weights = NETWORK_WEIGHTS._replace(too_fast_cost=0.0, beam_width=1e6, beam_width_m=np.inf)
    turn_m = np.where(links.is_reversal, compute_u_turn_cost_m(weights, 50.0), costs.turn_m)
    allowed = ~links.is_reversal | np.isin(turns.source, links.edges.last_values)
    weight_m = (turn_m + costs.edge_m[turns.target] + 1e-9)[allowed]
    graph = csr_array((weight_m, (turns.source[allowed], turns.target[allowed])), (network.edge_count,) * 2)

    search_graph = build_search_graph(network, links, costs)
    workspace, chosen = create_workspace(search_graph), rng.permutation(len(search_graph.links))
    sources, candidates = workspace.sources[:4], workspace.candidates[:6]
    for records, link_indices in ((sources, chosen[:4]), (candidates, chosen[4:10])):
        records["link"], records["offset_m"] = link_indices, search_graph.links["length_m"][link_indices]
    sources["cost_m"], sources["max_length_m"] = rng.uniform(0, 300, 4), np.inf
    sources["direct_length_m"], sources["detour_time_s"] = np.inf, 1.0
    ends = search_graph.links[candidates["link"]]
    candidates["distance_m"] = np.hypot(ends["end_x_m"], ends["end_y_m"])
    candidates["cost_m"], candidates["predecessor"] = 1e6, NO_PATH
    search_paths(search_graph, workspace, weights, SearchStep(0.0, 0.0, 50.0, 4, 6))

    lasts = links.edges.last_values
    pairs_m = dijkstra(graph, indices=lasts[sources["link"]])[:, lasts[candidates["link"]]] + sources["cost_m"][:, None]
    assert candidates["cost_m"] == pytest.approx(np.minimum(pairs_m.min(axis=0), 1e6), abs=0.1)


def test_a_trip_depends_neither_on_row_order_nor_on_other_trips(city, city_tables):
    matcher, gps = Matcher(city), city_tables[1].slice(0, 3000)
    routes = matcher.match(gps).sort_by("trip_id")
    assert matcher.match(gps.take(np.random.default_rng(0).permutation(len(gps)))).sort_by("trip_id") == routes
    for trip in routes["trip_id"][::20]:
        alone = matcher.match(gps.filter(pc.equal(gps["trip_id"], trip)))
        assert alone == routes.filter(pc.equal(routes["trip_id"], trip))


@pytest.mark.parametrize("noise_m", [4, 12, 30])
def test_noise_is_estimated(town, matcher, noise_m):
    laps = [(800, 200), (800, 800), (200, 800), (200, 200)] * 10
    recovery = matcher.recover(conform_table(town.build_gps(sample_polyline(laps, 130, noise_m), every_s=10), GPS))
    counts = RecoverySummary.from_recovery(recovery, matcher).compute_counts(town.network)
    assert counts["median_noise_m"] == pytest.approx(noise_m, rel=0.25)
    assert counts["fixes"]["matched"] > 0.98 * counts["fixes"]["in"]
    assert bool(counts["warnings"]) == (counts["median_noise_m"] > 25)


def test_given_noise_widens_the_search(town):
    gps = town.build_gps(sample_polyline([(100, -140), (900, -140)]))
    assert Matcher(town.network).match(gps)["status"].to_pylist() == ["off_network"]
    assert Matcher(town.network, RecoverySettings(noise_m=80)).match(gps)["status"].to_pylist() == ["ok"]


def test_confidence_falls_with_noise_and_with_fewer_fixes(town, matcher):
    def get_confidence(step_m, noise_m):
        return matcher.match(town.build_gps(sample_polyline(CORNERS, step_m, noise_m), every_s=step_m / 10))[
            "confidence"
        ][0].as_py()

    assert get_confidence(50, 2) > get_confidence(1200, 2)
    assert get_confidence(50, 2) > get_confidence(50, 15) > get_confidence(50, 40)


def test_a_pickled_matcher_gives_equal_results(town, town_model):
    matcher, gps = Matcher(town_model), town.build_gps(sample_polyline(CORNERS, 600, 5), every_s=60)
    assert pickle.loads(pickle.dumps(matcher)).match(gps) == matcher.match(gps)


def test_a_data_frame_and_a_path_are_accepted(town, tmp_path):
    write_network(town.network, tmp_path)
    assert Matcher(tmp_path).match(town.build_gps(sample_polyline(CORNERS)).to_pandas())["edges"].to_pylist() == [ROUTE]
    with pytest.raises(InputError, match="nowhere"):
        Matcher(tmp_path / "nowhere")


def test_threads_may_share_a_matcher(city, city_tables):
    matcher, gps = Matcher(city), city_tables[1].slice(0, 20_000)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(matcher.match, [gps] * 8)) == [matcher.match(gps)] * 8


def test_downsampling_keeps_a_fix_once_the_interval_has_passed_and_the_last():
    gps = pa.table({"trip_id": [2, 1, 1, 1, 1, 1, 2, 2], "time": [0.0, 95, 0, 59, 61, 120, 60, 70]})
    assert downsample_fixes(gps, 60).to_pydict() == {"trip_id": [1, 1, 1, 2, 2, 2], "time": [0, 61, 120, 0, 60, 70]}


def evaluate_matchers(matchers, gps, routes, intervals_s):
    network, fixes = matchers["network"].network, index_fixes(gps, IdIndex(routes["trip_id"]).find_rows(gps["trip_id"]))
    reference = TripRoutes(PartialRoutes.from_table(network, routes), np.arange(len(routes)), len(routes))
    return evaluate_intervals(matchers, fixes, reference.trim_to_fixes(network, fixes), intervals_s)


def test_the_model_helps_most_where_only_the_ends_are_known(city, city_tables, route_model):
    unseen = conform_table(city_tables[0], ROUTES).sort_by("start_time").slice(1600)
    matchers = {"network": Matcher(city), "model": Matcher(route_model)}
    dense, ends = evaluate_matchers(matchers, conform_table(city_tables[1], GPS), unseen, [1, 1e6])
    assert ends["fixes"] == 2 * len(unseen)
    assert min(dense["network"]["f1"], dense["model"]["f1"]) > 98
    assert ends["model"]["f1"] > ends["network"]["f1"] + 5


def test_accuracy_and_confidence_on_chengdu(real_data):
    directory = real_data / "chengdu"
    gps, routes = read_table(directory / "gps.parquet", GPS), read_table(directory / "routes" / "valid.parquet", ROUTES)
    (scores,) = evaluate_matchers({"network": Matcher(read_network(directory / "network"))}, gps, routes, [60])
    assert scores["network"]["f1"] > 92
    least, *_, most = scores["network"]["f1_by_confidence"]
    assert most > least + 5


@pytest.mark.parametrize("track", ["00", "18", "52", "94"])
def test_accuracy_on_labelled_drives(real_data, track):
    directory = real_data / "tracks" / track
    gps, routes = read_table(directory / "gps.parquet", GPS), read_table(directory / "truth.parquet", ROUTES)
    for scores in evaluate_matchers(
        {"network": Matcher(read_network(directory / "network"))}, gps, routes, [1, 15, 30]
    ):
        assert scores["network"]["f1"] > 97


@pytest.mark.parametrize("seed", range(10))
def test_skipping_dead_ends_changes_no_route(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    nodes = {f"{x},{y}": rng.normal((150 * x, 150 * y), 20) for x in range(8) for y in range(8)}
    pairs = [(f"{x},{y}", f"{x + dx},{y + 1 - dx}") for x in range(7) for y in range(7) for dx in (0, 1)]
    town = SyntheticNetwork(
        nodes, [road for pair in pairs if rng.random() < 0.6 for road in build_two_way_roads(*pair)]
    )
    gps = town.build_gps(rng.uniform(0, 1050, (400, 2)), every_s=90, trip_id=np.arange(400) // 8)
    matcher = Matcher(town.network)
    assert matcher._graph.exits["enters_dead_end"].mean() > 0.05
    monkeypatch.setattr(
        "mobility.matching.graph.search_graph.find_dead_ends",
        lambda _, __, reverse: DeadEnds(np.zeros(len(reverse), bool), np.full(len(reverse), -1)),
    )
    assert matcher.match(gps)["edges"] == Matcher(town.network).match(gps)["edges"]
