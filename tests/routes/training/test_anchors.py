import numpy as np
import pytest

from mobility.execution.local import LocalExecutor
from mobility.routes.settings import RouteSettings
from mobility.routes.training.anchors import compute_anchor_distances_m, compute_node_features
from tests.oracles import build_random_network, compute_costs_from, compute_costs_to


def test_anchor_distances_are_the_mean_of_both_directions():
    network = build_random_network(0)
    arcs, anchors = list(zip(network.source, network.target, strict=True)), np.arange(5)
    distances_m = compute_anchor_distances_m(network, anchors)
    for column, anchor in enumerate(anchors):
        outbound, inbound = (
            compute_costs_from(arcs, network.length_m, anchor),
            compute_costs_to(arcs, network.length_m, anchor),
        )
        expected = [(outbound.get(node, np.inf) + inbound.get(node, np.inf)) / 2 for node in range(network.node_count)]
        assert distances_m[:, column] == pytest.approx(expected, rel=1e-5)
    assert np.isinf(distances_m).any()


def test_stored_anchors_give_the_same_standardised_features():
    network, settings = build_random_network(0), RouteSettings(anchors=6)
    features, anchors = compute_node_features(network, None, settings, LocalExecutor())
    assert features.mean(axis=0) == pytest.approx(0, abs=1e-4)
    assert features.std(axis=0) == pytest.approx(1, abs=1e-3)
    other_seed = settings.replace_values({"loop": {"seed": 1}})
    assert np.array_equal(compute_node_features(network, anchors, other_seed, LocalExecutor())[0], features)
