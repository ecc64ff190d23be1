"""`--preset paper` at full size against its plain dense form, on simulated stays over 40,000 cities. Needs 14 GB.

python -m benchmarks.destinations_paper
"""

import time
from itertools import pairwise

import numpy as np
import torch

from benchmarks.destinations_dense import DenseNetwork
from mobility.destinations.emde.cleora import propagate_vectors
from mobility.destinations.emde.ensemble import EmdeEnsemble, load_network
from mobility.destinations.emde.examples import PrefixExamples, build_example_table
from mobility.destinations.emde.sketches import compute_item_codes
from mobility.destinations.emde.training import EmdeTask
from mobility.destinations.encoding import build_prefixes
from mobility.destinations.examples import add_row_numbers, build_query_examples, build_trip_examples, get_last_rows
from mobility.destinations.model import DestinationModel
from mobility.destinations.ranking.candidates import CandidateGenerator
from mobility.destinations.ranking.counting import fit_counts
from mobility.destinations.settings import PRESETS
from mobility.destinations.summary import summarize_examples
from mobility.destinations.vocabulary import Vocabulary
from mobility.execution.partitions import LocalPartitions
from mobility.simulation.stays import simulate_stays
from mobility.tables.conformance import conform_table
from mobility.tables.stays import STAYS
from mobility.training.loop import train_module
from mobility.training.weights import view_as_arrays

SETTINGS = PRESETS["paper"]
STEP_COUNT = 4
QUERY_COUNT = 512


STEP_TIMES = []


class TimedExamples(PrefixExamples):
    """Records the CPU time at the start of each step."""

    def build_batch(self, indices):
        STEP_TIMES.append(time.process_time())
        return super().build_batch(indices)


class TimedTask(EmdeTask):
    def load_examples(self, table, context):
        return TimedExamples(self.settings, table, context)


def compute_median_step_s(step_times):
    """The median step, without the first, which allocates the optimizer's state."""
    return np.median([stop - start for start, stop in pairwise(step_times[1:])])


def train_dense(weights, vocabulary, examples):
    stays = vocabulary.encode_examples(examples)[0]
    network = load_network(weights, vocabulary.category_sizes, SETTINGS).requires_grad_(True)
    dense, loop, step_times = DenseNetwork(network, SETTINGS.sketches).train(), SETTINGS.loop, [time.process_time()]
    optimizer = torch.optim.AdamW(
        dense.parameters(), loop.learning_rate, (loop.momentum, 0.999), 1e-8, loop.weight_decay
    )
    for rows in stays.target_rows[: STEP_COUNT * loop.batch_size].reshape(STEP_COUNT, -1):
        dense.compute_loss(stays, build_prefixes(stays, rows, with_details=True, with_final_flag=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
        step_times.append(time.process_time())
    return compute_median_step_s(step_times)


def compare_prediction(model, weights):
    vocabulary, queries = model.generator.vocabulary, simulate_stays(QUERY_COUNT, 48_000, seed=1)
    model.predict(queries)
    started = time.process_time()
    predictions = model.predict(queries, scores=True)
    sparse_s = time.process_time() - started

    dense = DenseNetwork(load_network(weights, vocabulary.category_sizes, SETTINGS), SETTINGS.sketches)
    decoder, boost = dense.build_decoder(), torch.from_numpy(vocabulary.item_log_boosts).exp()
    examples = build_query_examples(add_row_numbers(conform_table(queries, STAYS)))
    stays = vocabulary.encode_examples(examples)[0]
    prefixes = build_prefixes(stays, get_last_rows(examples), with_details=True, with_final_flag=True)
    started = time.process_time()
    scores = dense.score_items(stays, prefixes, decoder)
    best = (scores * boost).topk(4)
    dense_s = time.process_time() - started

    difference = np.abs(
        np.exp(model.generator.emde.score_prefixes(stays, prefixes).score_all()) / scores.numpy() - 1
    ).max()
    same = vocabulary.city_index.find_rows(predictions["city_id_1"]) == best.indices[:, 0].numpy()
    print(
        f"Trips per CPU-s: {QUERY_COUNT / sparse_s:.0f}, dense {QUERY_COUNT / dense_s:.1f}: {dense_s / sparse_s:.1f}x"
    )
    print(f"Scores differ by at most: {difference:.1e} of their size. Same best city: {same.mean():.1%}")


def main() -> None:
    torch.set_num_threads(1)
    examples = build_trip_examples(add_row_numbers(conform_table(simulate_stays(224_000, 48_000), STAYS)))
    partitions = LocalPartitions([examples])
    summary = summarize_examples(partitions)
    vocabulary = Vocabulary.from_summary(summary, summary.infer_traits())
    counts, graphs = fit_counts(partitions, vocabulary)
    codes = compute_item_codes(graphs, vocabulary, SETTINGS.sketches, propagate_vectors, np.random.default_rng(0))
    batch, loop = SETTINGS.loop.batch_size, SETTINGS.loop.replace_values({"epochs": 1})
    table = build_example_table((vocabulary, SETTINGS, summary.max_prefix_length), examples)[: (STEP_COUNT + 1) * batch]
    result = train_module(TimedTask(vocabulary, codes, SETTINGS), loop, {"train": table}, device=torch.device("cpu"))
    weights = view_as_arrays(result.weights)
    print(
        f"{vocabulary.item_count:,} cities, {sum(array.size for array in weights.values()) - codes.size:,} parameters"
    )

    generator = CandidateGenerator(EmdeEnsemble(vocabulary, [weights], SETTINGS), None, counts)
    compare_prediction(DestinationModel(generator, None, SETTINGS, {}), weights)
    sparse_s, dense_s = compute_median_step_s(STEP_TIMES), train_dense(weights, vocabulary, examples)
    print(f"Trained per CPU-second: {batch / sparse_s:.0f}, dense {batch / dense_s:.1f}: {dense_s / sparse_s:.1f}x")


if __name__ == "__main__":
    main()
