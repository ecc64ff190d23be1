"""Cleora against pycleora, on diginetica's directed graph, from the same initial vectors.

python -m benchmarks.destinations_cleora
"""

import numpy as np
import pycleora
from scipy import sparse

from benchmarks.measuring import DATA, measure_cpu_s
from mobility.destinations.emde.cleora import build_transition_graph, initialize_vectors, run_cleora
from mobility.destinations.examples import add_row_numbers, build_trip_examples
from mobility.tables.source import read_table
from mobility.tables.stays import STAYS

# pycleora's default.
_HYPEREDGE_LIMIT = 16


class PycleoraGraph:
    """A `SparseMatrix` for `pycleora.embed`. On Python 3.14, its own methods crash if given an argument by name."""

    def __init__(self, lines):
        self.matrix = pycleora.SparseMatrix.from_iterator(lines, "origin destination", _HYPEREDGE_LIMIT, 1)
        self.num_entities = self.matrix.num_entities

    def left_markov_propagate(self, vectors, num_workers):
        return self.matrix.left_markov_propagate(vectors, num_workers)

    def embed_fast(self, dimensions, iterations, propagation, seed, residual_weight, num_workers):
        return self.matrix.embed_fast(dimensions, iterations, propagation, seed, residual_weight, num_workers)


def build_pycleora_graph(graph):
    """pycleora's form of a transition graph, and our node for each of its entities. A weight is a repeated line."""
    edges = sparse.triu(graph).tocoo()
    pairs = np.repeat(np.column_stack(edges.coords), edges.data.astype(int), axis=0)
    peer = PycleoraGraph(f"{a}\t{b}" for a, b in pairs)
    return peer, np.array(peer.matrix.entity_ids, int)


def measure_min_cpu_s(function):
    result = function()
    return min(measure_cpu_s(function) for _ in range(3)), result


def main() -> None:
    examples = build_trip_examples(add_row_numbers(read_table(DATA / "diginetica" / "train.parquet", STAYS)))
    cities = examples["city_id"].combine_chunks().dictionary_encode()
    prefix_lengths = examples["prefix_length"].to_numpy()
    graph = build_transition_graph(cities.indices.to_numpy(), prefix_lengths, len(cities.dictionary))
    peer, nodes = build_pycleora_graph(graph)
    initial_vectors = initialize_vectors(graph.shape[0], 1024, np.random.default_rng(0))
    peer_initial_vectors = initial_vectors[nodes]
    print(f"{graph.shape[0]:,} nodes, {graph.nnz // 2:,} edges, 1,024 dimensions, 3 iterations")
    mobility_s, mobility_vectors = measure_min_cpu_s(lambda: next(run_cleora(graph, initial_vectors, [3])))
    peer_s, peer_vectors = measure_min_cpu_s(
        lambda: pycleora.embed(peer, 1024, 3, initial_embeddings=peer_initial_vectors, whiten=False, num_workers=1)
    )
    print(f"Largest difference: {np.abs(mobility_vectors[nodes] - peer_vectors).max():.1e}")
    print(f"Mobility: {mobility_s:.2f} CPU-s. pycleora: {peer_s:.2f} CPU-s, {peer_s / mobility_s:.1f}x")
    # pycleora's fastest path generates its own initial vectors, so here both timings include that step.
    rng = np.random.default_rng(0)
    mobility_s, _ = measure_min_cpu_s(
        lambda: next(run_cleora(graph, initialize_vectors(len(initial_vectors), 1024, rng), [3]))
    )
    fast_s, _ = measure_min_cpu_s(lambda: pycleora.embed(peer, 1024, 3, whiten=False, num_workers=1))
    print(
        f"With initial vectors drawn: {mobility_s:.2f} CPU-s. pycleora: {fast_s:.2f} CPU-s, {fast_s / mobility_s:.1f}x"
    )


if __name__ == "__main__":
    main()
