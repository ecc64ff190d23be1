from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from benchmarks.destinations_dense import DenseNetwork
from mobility.destinations.emde.cleora import build_transition_graph, initialize_vectors, run_cleora
from mobility.destinations.emde.ensemble import build_network_inputs, create_network, load_network
from mobility.destinations.emde.examples import PrefixExamples, build_example_table
from mobility.destinations.emde.sketches import compute_dlsh_codes
from mobility.destinations.emde.training import EmdeTask
from mobility.destinations.encoding import FINAL_FLAG, IS_FINAL, NOT_FINAL, build_prefixes
from mobility.destinations.examples import build_trip_examples
from mobility.destinations.settings import PRESETS
from mobility.training.task import ShardContext
from tests.destinations.factories import build_examples, build_stays, conform_stays, encode_stays, generate_trips


def test_the_graph_counts_directed_transitions():
    trips = generate_trips(np.random.default_rng(0))
    stays, vocabulary = encode_stays(build_stays(*trips))
    names, half = [*vocabulary.city_index.ids.to_pylist(), None], vocabulary.item_count + 1
    graph = build_transition_graph(stays.items, stays.prefix_lengths, vocabulary.item_count).toarray()
    edge_weights = {
        (names[a], names[b]): graph[a, half + b] for a, b in zip(*graph[:half, half:].nonzero(), strict=True)
    }
    assert edge_weights == Counter(pair for trip in trips for pair in pairwise([None, *trip, None]))
    assert (graph == graph.T).all()


def test_cleora_agrees_with_pycleora():
    pycleora = pytest.importorskip("pycleora")
    from benchmarks.destinations_cleora import build_pycleora_graph

    rng = np.random.default_rng(0)
    stays, vocabulary = encode_stays(build_stays(*generate_trips(rng, 200, 40)))
    graph = build_transition_graph(stays.items, stays.prefix_lengths, vocabulary.item_count)
    start, (peer, nodes) = initialize_vectors(graph.shape[0], 24, rng), build_pycleora_graph(graph)
    for iterations, vectors in zip((1, 3), run_cleora(graph, start, (1, 3)), strict=True):
        expected = pycleora.embed(peer, 24, iterations, initial_embeddings=start[nodes], whiten=False)
        np.testing.assert_allclose(vectors[nodes], expected, atol=1e-5)


def test_dlsh_bits_are_balanced_and_near_duplicates_share_buckets():
    rng = np.random.default_rng(0)
    vectors = rng.normal(5, rng.uniform(0.1, 9, 16), (200, 16)).astype(np.float32)
    codes = compute_dlsh_codes(np.vstack([vectors, vectors * 1.0001]), 10, 32, rng)
    assert ((codes[:, :, None] >> np.arange(5) & 1).sum(axis=0) == 200).all()
    assert (codes[:200] == codes[200:]).mean() > 0.95
    assert (codes[:100] == codes[100:200]).mean() < 0.1


@pytest.fixture
def encoded_prefixes(paper_model, test_stays):
    """Prefixes with repeats and unseen cities among them."""
    stays = paper_model.generator.vocabulary.encode_examples(
        build_trip_examples(conform_stays(test_stays.slice(0, 200)))
    )[0]
    rows = stays.target_rows[::2]
    stays.items[rows[::7] - 1] = paper_model.generator.vocabulary.item_count
    return stays, build_prefixes(
        stays,
        rows[stays.items[rows] < paper_model.generator.vocabulary.item_count],
        with_details=True,
        with_final_flag=True,
    )


def test_sparse_scores_are_the_dense_ensembles(paper_model, encoded_prefixes):
    emde, settings = paper_model.generator.emde, paper_model.settings
    sizes = emde.vocabulary.category_sizes
    members = [DenseNetwork(load_network(weights, sizes, settings), settings.sketches) for weights in emde.members]
    first, second = (dense.score_items(*encoded_prefixes, dense.build_decoder()) for dense in members)
    scores = emde.score_prefixes(*encoded_prefixes).score_all()
    np.testing.assert_allclose(np.exp(scores), (first * second).sqrt(), rtol=1e-3)


def load_training_batch(model, stays):
    """A new network, one unmasked batch of all of `stays`, and the same prefixes as queries."""
    vocabulary, examples = model.generator.vocabulary, build_examples(stays)
    settings = model.settings.replace_values({"network": {"missing": 0, "dropout": 0, "negatives": 1000}})
    task = EmdeTask(vocabulary, model.generator.emde.members[0]["codes"], settings)
    table = build_example_table((vocabulary, settings, 24), examples)
    batch = task.load_examples(table, ShardContext(torch.device("cpu"), 1, True)).build_batch(torch.arange(len(table)))
    encoded = vocabulary.encode_examples(examples)[0]
    prefixes = build_prefixes(encoded, encoded.target_rows, with_details=True, with_final_flag=True, with_trip_end=True)
    return task.create_module(), batch, encoded, prefixes


def test_training_gradients_are_the_dense_ones(paper_model, training_stays):
    network, batch, stays, prefixes = load_training_batch(paper_model, training_stays[:200])
    losses = network(*batch), DenseNetwork(network, paper_model.settings.sketches).compute_loss(stays, prefixes)
    sparse, dense = (torch.autograd.grad(loss, [network.sketch_projection, network.output.weight]) for loss in losses)
    torch.testing.assert_close(sparse, dense, atol=1e-5, rtol=1e-3)


def test_the_loss_of_lanes_is_the_full_softmax_of_each_prefix(default_model, training_stays):
    network, batch, stays, prefixes = load_training_batch(default_model, training_stays[:200])
    inputs = build_network_inputs(stays, prefixes, network.codes.numpy(), default_model.settings)
    logits = network.compute_queries(*map(torch.from_numpy, inputs)) @ network.compute_item_vectors().T
    expected = torch.nn.functional.cross_entropy(logits, torch.from_numpy(stays.items[prefixes.rows]).long())
    torch.testing.assert_close(network(*batch), expected)


def test_the_paper_preset_alternates_final_and_other_examples(paper_model, training_stays):
    vocabulary, settings = paper_model.generator.vocabulary, paper_model.settings
    table = build_example_table((vocabulary, settings, 4), build_examples(training_stays[:200]))
    examples = PrefixExamples(settings, table, ShardContext(torch.device("cpu"), 4, True))
    flags = torch.cat([examples.build_batch(indices)[3][:, FINAL_FLAG] for indices in examples.plan_epoch(0)])
    assert (set(flags[::2].tolist()), set(flags[1::2].tolist())) == ({NOT_FINAL}, {IS_FINAL})


def test_tied_scores_decode_an_output_sketch_by_geometric_mean(default_model, encoded_prefixes):
    emde, settings = default_model.generator.emde, default_model.settings
    codes = emde.members[0]["codes"]
    network = load_network(emde.members[0], emde.vocabulary.category_sizes, settings)
    inputs = map(torch.from_numpy, build_network_inputs(*encoded_prefixes, codes, settings))
    logits = network.compute_queries(*inputs) @ network.bucket_embeddings.T
    sketch = logits.unflatten(1, (-1, settings.sketches.width)).log_softmax(2).flatten(1).numpy()
    expected = sketch[:, codes].mean(axis=2) * codes.shape[1] ** 0.5
    scores = emde.score_prefixes(*encoded_prefixes).score_all()
    np.testing.assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=1e-3)


def test_the_paper_preset_has_the_published_size():
    with torch.device("meta"):
        network = create_network(np.zeros((10, 160), np.int32), [196, 6, 4, 2048, 3, 13, 8, 8, 3], PRESETS["paper"])
    assert sum(weights.numel() for weights in network.parameters()) == pytest.approx(461e6, rel=0.005)
