from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.execution.local import LocalExecutor
from mobility.routes.search.features import TURN_FEATURE_COUNT, build_turn_geometry, fill_turn_features
from mobility.routes.training.encoding import build_propagation_matrix
from mobility.routes.training.examples import RouteExamples, RouteTask
from mobility.routes.training.fixed_shapes import Sizer, deduplicate_indices, expand_ranges
from mobility.routes.training.trip_partitions import build_example_table
from mobility.training.task import ShardContext
from tests.training.static_steps import assert_steps_are_static

CONTEXT = ShardContext(torch.device("cpu"), step_count=8, is_training=True)
PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def build_task(trained):
    model, module, encoder, trips = trained
    tables = encoder.tables._make(table.numpy() for table in encoder.tables)
    weights = model.trainable_state.weights
    task = RouteTask(
        module.settings,
        tables,
        module.node_features.numpy(),
        model.traffic.width,
        int(tables.embedding_rows.max()),
        weights,
    )
    return task, build_example_table((LocalExecutor().broadcast(model.network), model.traffic, "UTC"), trips)


@PROPERTY_SETTINGS
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=6), st.integers(1, 30))
def test_ranges_are_concatenated_then_padded_or_truncated(ranges, length):
    values, range_indices, is_valid = expand_ranges(*torch.tensor(ranges).T, length)
    expected = [(value, index) for index, (start, size) in enumerate(ranges) for value in range(start, start + size)]
    assert list(zip(values[is_valid].tolist(), range_indices[is_valid].tolist(), strict=True)) == expected[:length]
    assert len(values) == length
    assert not values[~is_valid].any()


@PROPERTY_SETTINGS
@given(st.lists(st.integers(0, 9), min_size=1, max_size=20), st.integers(1, 12))
def test_deduplication_is_exact_or_reports_an_overflow(indices, capacity):
    sizer = Sizer({"nodes": capacity})
    distinct, positions = deduplicate_indices(torch.tensor(indices), 10, sizer, "nodes")
    assert len(distinct) == capacity
    assert (
        (distinct[positions].tolist() == indices) == bool(sizer.check_capacities()) == (len(set(indices)) <= capacity)
    )


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_gcn_on_a_subgraph_is_the_papers_equation_on_the_whole_network(train_on_random_network, preset):
    trained = train_on_random_network(2, preset)
    network, edges = trained.model.network, np.array([3, 40, 77])
    nodes = np.random.default_rng(0).standard_normal((network.node_count, 6), np.float32)
    module = replace(build_task(trained)[0], node_features=nodes).create_module().eval()
    module.load_state_dict(trained.module.state_dict())
    if preset == "paper":
        assert module.node_offsets.any()
        nodes = nodes + module.node_offsets.detach().numpy()
    adjacency = np.eye(network.node_count)
    adjacency[network.source, network.target] = 1
    propagation = adjacency / np.sqrt(np.outer(adjacency.sum(axis=1), adjacency.sum(axis=1)))
    assert build_propagation_matrix(network).toarray() == pytest.approx(propagation)
    for layer in (module.first_convolution, module.second_convolution):
        nodes = np.maximum(propagation @ nodes @ layer.lin.weight.detach().numpy().T + layer.bias.detach().numpy(), 0)
    batch = trained.encoder.encode_edges(torch.tensor(edges), Sizer())
    assert len(batch.neighbours) < network.node_count
    expected = np.hstack([nodes[network.source[edges]], nodes[network.target[edges]]])
    assert module.embed_edges(batch).detach().numpy()[:, : expected.shape[1]] == pytest.approx(expected, abs=1e-4)


def test_training_and_search_compute_equal_turn_features(train_on_random_network):
    model, _, encoder, _ = train_on_random_network(0)
    states, geometry = torch.arange(model.network.edge_count), build_turn_geometry(model.network)
    batch = encoder.encode_choices(
        states, states * 0, torch.tensor([5]), torch.tensor([60]), torch.zeros(1, 0), Sizer()
    )
    expected = np.empty((len(geometry.target), TURN_FEATURE_COUNT), np.float32)
    for turn, features in enumerate(expected):
        fill_turn_features.py_func(geometry, turn, 5, 60, features)
    assert batch.turn_features.numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("cut_share", [0, 1])
def test_an_epoch_holds_every_choice_once_or_a_prefix_of_its_trip(train_on_random_network, cut_share):
    trained = train_on_random_network(0)
    task, table = build_task(trained)
    task = replace(task, settings=task.settings.replace_values({"cut_share": cut_share}))
    offsets = table["choices"].chunk(0).offsets.to_numpy()
    choices, positions, destinations = table["choices"].to_pylist(), Counter(), {}
    for step in RouteExamples(task, table, CONTEXT, None).plan_epoch(0.0):
        for trip, destination, start, size in step.T[step[3] > 0].tolist():
            assert start == offsets[trip] + positions[trip]
            positions[trip], destinations[trip] = positions[trip] + size, destination
    for trip, turns in enumerate(choices):
        if cut_share and len(turns) > 2:
            assert 0.4 * len(turns) <= positions[trip] <= len(turns)
            assert destinations[trip] == trained.model.network.turns.target[turns[positions[trip] - 1]]
        elif turns:
            assert (positions[trip], destinations[trip]) == (len(turns), table["destination"][trip].as_py())
    assert (positions.total() < offsets[-1]) == bool(cut_share)


def test_padding_leaves_the_loss_unchanged_and_an_overflow_gives_no_gradient(train_on_random_network):
    trained = train_on_random_network(0)
    examples, module = RouteExamples(*build_task(trained), CONTEXT, None), trained.module
    indices, exact = examples.plan_epoch(0.0)[0], Sizer()
    batch, taken_turns, weights = examples.build_batch(indices, exact)
    logits = module.compute_logits(batch)
    log_probs = torch.cat([exits.log_softmax(0) for exits in logits.split(batch.choices.bincount().tolist())])
    expected = -(log_probs[batch.turns == taken_turns[batch.choices]] @ weights).item()
    capacities = {name: int(size) + 9 for name, size in exact.sizes.items()}
    assert module(*examples.build_batch(indices, Sizer(capacities))).item() == pytest.approx(expected, rel=1e-4)
    assert expected > 0
    for name in capacities:
        loss = module(*examples.build_batch(indices, Sizer(capacities | {name: int(exact.sizes[name]) - 9})))
        assert not any(gradient.any() for gradient in torch.autograd.grad(loss, list(module.parameters())))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_step_is_one_graph_of_one_shape(train_on_random_network, preset):
    assert_steps_are_static(*build_task(train_on_random_network(2, preset)))
