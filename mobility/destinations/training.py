"""Trains a destination model: the ranker on held-out candidates, then the candidate generator on all trips."""

import logging
from datetime import UTC, datetime
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa

from mobility.destinations.emde.training import train_ensemble
from mobility.destinations.examples import SECONDS_PER_DAY
from mobility.destinations.folds import Fold, draw_trip_numbers, plan_folds, select_training_trips
from mobility.destinations.held_out import BOOST_EXPONENTS, HeldOutCases, build_held_out_cases
from mobility.destinations.loading import add_file_order
from mobility.destinations.model import DestinationModel
from mobility.destinations.ranking.candidates import CandidateGenerator
from mobility.destinations.ranking.counting import fit_counts
from mobility.destinations.ranking.ranker import Ranker, train_ranker
from mobility.destinations.sequence.training import train_sequence_ensemble
from mobility.destinations.serialization import TrainingMetadata
from mobility.destinations.settings import MIN_PREFIX_COUNT, DestinationSettings
from mobility.destinations.summary import DataTraits, ExampleSummary, summarize_examples
from mobility.destinations.training_set import TrainingSet
from mobility.destinations.vocabulary import Vocabulary
from mobility.errors import InputError
from mobility.execution.executor import Executor
from mobility.execution.local import LocalExecutor
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.provenance import build_provenance

# Up to this many prefixes, a fold trains in less time than a distributed executor takes to start.
_MAX_LOCAL_PREFIXES = 100_000
_REPLAY_SEED_OFFSET = 100
_logger = logging.getLogger(__name__)


def fit_destination_model(
    examples: Partitions[pa.Table] | pa.Table,
    settings: DestinationSettings,
    executor: Executor | None = None,
    cell_resolution: int | None = None,
) -> DestinationModel:
    """Trains on the result of `build_training_examples`, or on one examples table.

    `cell_resolution` states that the cities are H3 cells. Raises InputError if no trip has two stays.
    """
    started_at, executor = datetime.now(UTC), executor or LocalExecutor()
    if isinstance(examples, pa.Table):
        examples = executor.store_partitions([add_file_order(examples)])
    summary = summarize_examples(examples)
    require_targets(summary)
    settings = settings.resolve_sizes(len(summary.items), summary.target_count)
    traits = summary.infer_traits(cell_resolution)
    generator, ranker, boost_exponent, metrics = None, None, 0.0, dict[str, float]()
    if (settings.ranker.enabled or settings.popularity is None) and summary.target_count >= MIN_PREFIX_COUNT:
        folds = plan_folds(summary, settings.ranker, settings.loop.seed)
        is_large = summary.target_count > _MAX_LOCAL_PREFIXES
        fold_executor = executor if is_large else executor.local
        fold_examples = examples if is_large else fold_executor.store_partitions(examples.collect(_get_partition))
        # Training once more from scratch would double the cost on large data, so there the fold's networks continue.
        # That is less accurate if the fold lacks a long final period, with the cities that first occur in it.
        is_continued = is_large and len(folds) == 1 and folds[0].holds_out_random_trips
        fold_settings = (
            settings if is_continued else settings.replace_values({"members": 1, "sequence": {"members": 1}})
        )
        cases = []
        for fold in folds:
            fold_generator = _fit_fold(fold_examples, fold, fold_settings, fold_executor, traits)
            if fold_generator is not None:
                _logger.info("Generating candidates for the held-out trips")
                cases.append(build_held_out_cases(fold_examples, fold, fold_generator, settings.ranker))
                generator = fold_generator if is_continued else None
        if cases:
            summaries, tables = _separate_tables(reduce(add, cases))
            # The tables are the largest objects of a training, and `cases` holds another copy of them.
            del cases
            ranker, boost_exponent, metrics = _fit_ranker(summaries, tables, settings, fold_executor)
            del tables
        if generator is not None:
            vocabulary = Vocabulary.from_summary(summary, traits, generator.vocabulary)
            recent = _add_replay(examples, folds[0], summary, settings)
            generator = fit_generator(examples, vocabulary, settings, executor, (generator, recent))
    generator = generator or fit_generator(examples, Vocabulary.from_summary(summary, traits), settings, executor)
    # Resuming requires identical training tasks in every run, so the fitted exponent must not be in their settings.
    if settings.popularity is None:
        settings = settings.replace_values({"popularity": boost_exponent})
    metadata = TrainingMetadata(
        fingerprint=compute_generator_fingerprint(generator),
        stays=summary.stay_count,
        metrics=metrics,
        provenance=build_provenance(get_data_times_s(summary), started_at),
    )
    return DestinationModel(generator, ranker, settings, metadata)


def require_targets(summary: ExampleSummary) -> None:
    """Raises InputError if the examples have no target."""
    if not summary.target_count:
        raise InputError("No trip has two stays with a `city_id`, so there is no training example. Check `utrip_id`.")


def get_data_times_s(summary: ExampleSummary) -> FloatArray:
    checkin_days = summary.quantiles["checkin_day"]
    return checkin_days.values * SECONDS_PER_DAY if checkin_days.size else np.empty(0)


def compute_generator_fingerprint(generator: CandidateGenerator) -> str:
    """A hash of the training data's cities, trips and times."""
    return compute_fingerprint([generator.vocabulary.city_index.ids, generator.counts.training_stays])


def fit_generator(
    examples: Partitions[pa.Table],
    vocabulary: Vocabulary,
    settings: DestinationSettings,
    executor: Executor,
    update: tuple[CandidateGenerator, Partitions[pa.Table]] | None = None,
) -> CandidateGenerator:
    """Counts `examples`, and trains the scorers on them. `update` gives scorers to continue, and their examples."""
    previous, scorer_examples = update or (None, examples)
    counts, graphs = fit_counts(
        examples, vocabulary, has_diffusion=settings.ranker.enabled and settings.ranker.diffusion
    )
    summary = summarize_examples(scorer_examples)
    sizes = summary.target_count, summary.final_count, summary.max_prefix_length
    data = TrainingSet(scorer_examples, *sizes, vocabulary, settings, executor, is_update=update is not None)
    sequence = None
    if settings.sequence.enabled:
        sequence = train_sequence_ensemble(data, previous.sequence if previous else None)
    return CandidateGenerator(train_ensemble(data, graphs, previous.emde if previous else None), sequence, counts)


def sample_trips(shared: tuple[float, int], examples: pa.Table) -> pa.Table:
    """`shared` holds the fraction of the trips to keep, and a seed."""
    return examples.filter(draw_trip_numbers(examples, shared[1] + _REPLAY_SEED_OFFSET) <= shared[0])


def _fit_fold(
    examples: Partitions[pa.Table],
    fold: Fold,
    settings: DestinationSettings,
    executor: Executor,
    traits: DataTraits,
) -> CandidateGenerator | None:
    """None if the fold leaves no target to train on."""
    training_trips = examples.map(select_training_trips, fold)
    summary = summarize_examples(training_trips)
    if not (summary.final_count if settings.network.examples == "final" else summary.target_count):
        return None
    vocabulary = Vocabulary.from_summary(summary, traits)
    return fit_generator(training_trips, vocabulary, settings, executor)


def _separate_tables(cases: Partitions[HeldOutCases]) -> tuple[list[HeldOutCases], Partitions[pa.Table]]:
    return cases.collect(_drop_table), cases.map(_get_table)


def _fit_ranker(
    summaries: list[HeldOutCases], tables: Partitions[pa.Table], settings: DestinationSettings, executor: Executor
) -> tuple[Ranker | None, float, dict[str, float]]:
    """The ranker, the best exponent of the popularity boost, and the held-out metrics."""
    case_count = sum(each.case_count for each in summaries)
    recalled_count = sum(each.recalled_count for each in summaries)
    boost_case_count = sum(each.boost_case_count for each in summaries)
    boost_hits = np.sum([each.boost_hits for each in summaries], axis=0)
    ranker = None
    if recalled_count:
        _logger.info(f"Training the ranker on {case_count:,} cases")
        tables = tables.take(index for index, each in enumerate(summaries) if each.case_count)
        ranker = train_ranker(tables, case_count, settings.ranker, executor)
    metrics = {
        "held_out_cases": case_count,
        "held_out_emde_hit_rate_at_4": 100 * float(boost_hits[0, 0]) / max(boost_case_count, 1),
        "held_out_shortlist_recall": 100 * recalled_count / max(case_count, 1),
    }
    return ranker, round(float(BOOST_EXPONENTS[boost_hits.sum(axis=0).argmax()]), 2), metrics


def _add_replay(
    examples: Partitions[pa.Table], fold: Fold, summary: ExampleSummary, settings: DestinationSettings
) -> Partitions[pa.Table]:
    """The trips that `fold` holds out, and a sample of the others."""
    held_out_count = examples.reduce(_count_held_out_stays, fold)
    fraction = settings.update.replay * held_out_count / max(summary.stay_count - held_out_count, 1)
    return examples.map(_select_held_out_and_replay, (fold, fraction))


def _count_held_out_stays(fold: Fold, examples: pa.Table) -> int:
    return int(fold.assign_roles(examples).is_in_held_out_trip.sum())


def _select_held_out_and_replay(shared: tuple[Fold, float], examples: pa.Table) -> pa.Table:
    fold, fraction = shared
    is_held_out = fold.assign_roles(examples).is_in_held_out_trip
    return pa.concat_tables(
        [examples.filter(is_held_out), sample_trips((fraction, fold.seed), examples.filter(~is_held_out))]
    )


def _get_partition(_: None, examples: pa.Table) -> pa.Table:
    return examples


def _drop_table(_: None, cases: HeldOutCases) -> HeldOutCases:
    return cases._replace(table=pa.table({}))


def _get_table(_: None, cases: HeldOutCases) -> pa.Table:
    return cases.table
