import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.kernels.arrays import Ragged, compute_offsets
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.evaluation.metrics import Overlap, compute_overlap

STEP_COUNT = 4
# Edges, and the steps along the first and the last of them at which driving starts and ends.
ROUTE = st.tuples(st.lists(st.integers(-4, 3), max_size=5), st.integers(0, STEP_COUNT), st.integers(0, STEP_COUNT))


def list_driven_steps(network, edges, start, end):
    return {
        (int(network.edge_rows[edge]), step)
        for index, edge in enumerate(edges)
        for step in range(start if index == 0 else 0, end if index == len(edges) - 1 else STEP_COUNT)
    }


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(ROUTE, ROUTE), min_size=1, max_size=4))
def test_overlap_equals_the_overlap_of_sets(restricted_city, pairs):
    network = restricted_city
    copies = np.arange(network.edges.num_rows, network.edge_count)[:4]
    edge_pool = np.append(network.edge_rows[copies], copies)
    pairs = [[(edge_pool[edges], start, end) for edges, start, end in pair] for pair in pairs]

    def build_routes(routes):
        edges, starts, ends = zip(*routes, strict=True)
        ragged = Ragged(compute_offsets(np.array([len(route) for route in edges])), np.concatenate(edges))
        return PartialRoutes(ragged, np.divide(starts, STEP_COUNT), np.divide(ends, STEP_COUNT))

    overlap = compute_overlap(network, *map(build_routes, zip(*pairs, strict=True)))
    for pair, precision, recall in zip(pairs, *overlap, strict=True):
        predicted, driven = (list_driven_steps(network, *route) for route in pair)
        shared_m, predicted_m, driven_m = (
            sum(network.length_m[edge] for edge, _ in steps) for steps in (predicted & driven, predicted, driven)
        )
        assert (precision, recall) == pytest.approx((shared_m / (predicted_m or 1), shared_m / (driven_m or 1)))


def test_f1_is_the_harmonic_mean_of_the_averages():
    assert Overlap(np.array([0.75, 0]), np.array([0.3, 0])).f1 == pytest.approx(200 * 0.375 * 0.15 / 0.525)
