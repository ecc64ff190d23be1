"""Computes each target's rank under the model and the baselines, and the metrics of those ranks."""

from typing import Literal, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.destinations.encoding import build_prefixes
from mobility.destinations.examples import add_row_numbers, build_trip_examples, get_last_rows, replace_column
from mobility.destinations.history import HistoryIndex
from mobility.destinations.model import DestinationModel, Method
from mobility.destinations.positions import ensure_city_column
from mobility.destinations.ranking.baselines import BASELINE_RANKERS
from mobility.errors import InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.tables.ids import IdIndex

TargetSelection = Literal["last", "all"]
MAX_RANK = 20
CUTOFFS = (1, 4, 5, MAX_RANK)
_MODEL_LABELS = {
    "model": "Model",
    "no_history": "Model without history",
    "scorers": "EMDE and sequence model",
    "sequence": "Sequence model alone",
    "emde": "EMDE alone",
}
# A method's name has this suffix if it sees the target's dates, booking details and `is_final`.
_VARIANT_LABELS = {"": "", "_informed": ", with target features"}
METHOD_LABELS = {
    **{
        name + suffix: label + ending
        for name, label in _MODEL_LABELS.items()
        for suffix, ending in _VARIANT_LABELS.items()
    },
    "successors": "Last-city successors",
    "popularity": "Popularity",
}
# For each component: a method that has it, and the first available of the methods that lack it.
_COMPARISONS = {
    "sequence": ("scorers", ["emde"]),
    "emde": ("scorers", ["sequence"]),
    "ranker": ("model", ["scorers", "emde"]),
    "history": ("model", ["no_history"]),
}
_CALIBRATION_BIN_COUNT = 10
# Longer prefixes are reported in one group.
_MAX_GROUPED_PREFIX_LENGTH = 10


class GroupMetrics(TypedDict):
    """The number of targets in a group, and each method's metrics in percent."""

    cases: int
    methods: dict[str, dict[str, float]]


class CalibrationBin(TypedDict):
    """The cases whose `score_1` lies in one interval: its mean, and their hit rate at 1, both in percent."""

    cases: int
    score: float
    hit_rate_at_1: float


class Calibration(TypedDict):
    """`error` is the mean over cases of the absolute difference between their bin's two percentages."""

    error: float
    bins: list[CalibrationBin]


class ModelMetrics(GroupMetrics):
    """`gains` holds the points that each component adds to each metric."""

    gains: dict[str, dict[str, float]]
    calibration: dict[str, Calibration]
    targets: NotRequired[TargetSelection]
    by_trip_length: dict[str, GroupMetrics]
    returns_to_first_city: GroupMetrics


class SubmissionMetrics(GroupMetrics):
    missing_trips: int


class GroundTruth(NamedTuple):
    """The concealed last city of each trip."""

    trip_index: IdIndex
    city_ids: pa.Array

    @classmethod
    def from_stays(cls, stays: pa.Table, source_name: str) -> Self:
        """Takes each trip's last stay. Raises InputError if there is no trip, or a last stay has no city."""
        examples = build_trip_examples(add_row_numbers(ensure_city_column(stays), source_name))
        last_stays = examples.take(get_last_rows(examples))
        if not last_stays.num_rows or last_stays["city_id"].null_count:
            raise InputError(f"{source_name} must have at least one trip, and a `city_id` in every trip's last stay.")
        return cls(IdIndex(last_stays["utrip_id"]), last_stays["city_id"].combine_chunks())

    def fill_targets(self, examples: pa.Table) -> pa.Table:
        """Fills in `city_id` where a trip's last stay lacks it."""
        truth_rows = np.full(examples.num_rows, -1)
        last_rows = get_last_rows(examples)
        truth_rows[last_rows] = self.trip_index.find_rows(examples["utrip_id"].take(last_rows))
        given_ids, true_ids = examples["city_id"], self.city_ids.take(pa.array(truth_rows, mask=truth_rows < 0))
        if given_ids.type != true_ids.type:
            given_ids, true_ids = given_ids.cast(pa.string()), true_ids.cast(pa.string())
        return replace_column(examples, "city_id", pc.coalesce(given_ids, true_ids))


def compute_target_ranks(
    model: DestinationModel,
    stays: pa.Table,
    targets: TargetSelection,
    truth: GroundTruth | None = None,
    history: HistoryIndex | None = None,
) -> pa.Table:
    """For each target of numbered stays: `prefix_length`, `is_return` (to the first city), and its rank by method.

    Rank 0 means beyond MAX_RANK. `score` and `score_informed` are the model's `score_1`, if that is a probability.
    """
    examples = build_trip_examples(model.resolve_cities(stays))
    encoded = model.generator.vocabulary.encode_examples(truth.fill_targets(examples) if truth else examples)[0]
    rows = encoded.target_rows if targets == "all" else np.intersect1d(encoded.target_rows, get_last_rows(examples))
    target_items = encoded.items[rows]
    ranks: dict[str, IntArray | FloatArray] = {}
    methods: list[Method] = ["model", "emde"]
    if model.generator.sequence is not None:
        methods += ["sequence", "scorers"]
    for suffix in _VARIANT_LABELS:
        prefixes = build_prefixes(encoded, rows, with_details=bool(suffix), with_final_flag=bool(suffix))
        rankings = model.rank_items(encoded, model.attach_history(prefixes, examples, history), MAX_RANK, methods)
        if history is not None:
            rankings["no_history"] = model.rank_items(encoded, prefixes, MAX_RANK)["model"]
        ranks |= {name + suffix: _find_ranks(ranking.items, target_items) for name, ranking in rankings.items()}
        if model.ranker is not None or model.settings.network.kind == "tied":
            ranks[f"score{suffix}"] = rankings["model"].scores[:, 0]
    for name, rank_items in BASELINE_RANKERS.items():
        ranks[name] = _find_ranks(rank_items(model.generator.counts, encoded, rows, MAX_RANK), target_items)
    prefix_lengths = encoded.prefix_lengths[rows]
    is_return = (target_items == encoded.get_first_items(rows)) & (prefix_lengths > 1)
    return pa.table({"prefix_length": prefix_lengths, "is_return": is_return, **ranks})


def summarize_ranks(ranks: pa.Table) -> ModelMetrics:
    """Each method's metrics: overall, by trip length, and for returns to the first city."""
    names = [name for name in METHOD_LABELS if name in ranks.column_names]
    prefix_lengths = np.minimum(ranks["prefix_length"].to_numpy(), _MAX_GROUPED_PREFIX_LENGTH)

    def summarize_group(mask: BoolArray) -> GroupMetrics:
        methods = {name: compute_rank_metrics(ranks[name].to_numpy()[mask]) for name in names if mask.any()}
        return {"cases": int(mask.sum()), "methods": methods}

    overall = summarize_group(prefix_lengths > 0)
    return {
        "cases": overall["cases"],
        "methods": overall["methods"],
        "gains": _compute_gains(overall["methods"]),
        "calibration": {
            f"model{suffix}": compute_calibration(
                ranks[f"score{suffix}"].to_numpy(), ranks[f"model{suffix}"].to_numpy() == 1
            )
            for suffix in _VARIANT_LABELS
            if f"score{suffix}" in ranks.column_names and ranks.num_rows
        },
        "by_trip_length": {
            f"{length + 1}{'+' * (length == _MAX_GROUPED_PREFIX_LENGTH)}": summarize_group(prefix_lengths == length)
            for length in np.unique(prefix_lengths).tolist()
        },
        "returns_to_first_city": summarize_group(ranks["is_return"].to_numpy()),
    }


def _compute_gains(methods: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    gains = {}
    for component, (method, alternatives) in _COMPARISONS.items():
        alternative = next((name for name in alternatives if name in methods), None)
        for suffix in _VARIANT_LABELS if method in methods and alternative else ():
            with_component, without_component = methods[method + suffix], methods[f"{alternative}{suffix}"]
            gains[component + suffix] = {
                name: value - without_component[name] for name, value in with_component.items()
            }
    return gains


def compute_calibration(scores: FloatArray, is_hit: BoolArray) -> Calibration:
    """Compares probabilities with outcomes, in equal intervals of `scores`. Empty intervals are omitted."""
    indices = np.minimum(scores * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(np.int64)
    counts, score_sums, hit_counts = (np.bincount(indices, weights) for weights in (None, scores, is_hit))
    bins = [
        CalibrationBin(cases=int(count), score=100 * score_sum / count, hit_rate_at_1=100 * hit_count / count)
        for count, score_sum, hit_count in zip(counts.tolist(), score_sums.tolist(), hit_counts.tolist(), strict=True)
        if count
    ]
    return {"error": 100 * float(np.abs(score_sums - hit_counts).sum()) / len(scores), "bins": bins}


def compute_rank_metrics(ranks: IntArray, cutoffs: tuple[int, ...] = CUTOFFS) -> dict[str, float]:
    """Hit rates and the mean reciprocal rank, in percent. Rank 0 is a miss."""
    hit_rates = {f"hit_rate_at_{cutoff}": 100 * float(np.mean((ranks > 0) & (ranks <= cutoff))) for cutoff in cutoffs}
    return {**hit_rates, "mrr": 100 * float((1 / ranks[ranks > 0]).sum()) / len(ranks)}


def score_submission(submission: pa.Table, truth: GroundTruth, source_name: str) -> SubmissionMetrics:
    """A trip that the submission lacks is a miss. Raises InputError if it repeats a trip or has none of `truth`."""
    trip_index = IdIndex(submission["utrip_id"])
    if (duplicate := trip_index.find_duplicate()) is not None:
        raise InputError(f"{source_name} has trip {duplicate!r} twice: expected one row per trip.")
    rows = trip_index.find_rows(truth.trip_index.ids)
    if (rows < 0).all():
        raise InputError(f"{source_name} has none of the trips in the ground truth. Check `utrip_id`.")
    city_index = IdIndex(truth.city_ids.unique())
    names = [f"city_id_{rank}" for rank in range(1, MAX_RANK + 1)]
    top = 1 + max(index for index, name in enumerate(names) if name in submission.column_names)
    if missing := [name for name in names[:top] if name not in submission.column_names]:
        raise InputError(f"{source_name} lacks `{missing[0]}`: expected consecutive columns from `city_id_1`.")
    rankings = np.stack([city_index.find_rows(submission[name]) for name in names[:top]], axis=1)
    ranks = _find_ranks(rankings[rows], city_index.find_rows(truth.city_ids)) * (rows >= 0)
    metrics = compute_rank_metrics(ranks, tuple(sorted({1, min(4, top), top})))
    return {"cases": len(rows), "missing_trips": int((rows < 0).sum()), "methods": {"submission": metrics}}


def _find_ranks(rankings: IntArray, targets: IntArray) -> IntArray:
    """The 1-based rank of each row's target, or 0 if it is absent."""
    is_target = rankings == targets[:, None]
    return ((is_target.argmax(axis=1) + 1) * is_target.any(axis=1)).astype(np.int8)
