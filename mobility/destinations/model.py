"""A trained destination model: prediction, saving and loading."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.spatial import KDTree

from mobility.destinations.encoding import COUNTRY, EncodedStays, Prefixes, build_prefixes, plan_batches
from mobility.destinations.examples import (
    add_row_numbers,
    build_query_examples,
    find_zero_ids,
    get_last_rows,
    get_trip_rows,
    mask_locations,
    replace_column,
)
from mobility.destinations.history import HistoryIndex, find_trip_users
from mobility.destinations.positions import assign_cells, ensure_city_column, read_positions_km
from mobility.destinations.ranking.candidates import CandidateGenerator
from mobility.destinations.ranking.ranker import Ranker
from mobility.destinations.scores import ItemScores
from mobility.destinations.serialization import (
    MODEL_KIND,
    ModelComponents,
    TrainingMetadata,
    deserialize_model,
    serialize_model,
)
from mobility.destinations.settings import DestinationSettings
from mobility.errors import AmbiguousValueError, InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, compute_offsets
from mobility.kernels.top_k import backfill_rankings, find_top_columns
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.locations import Location, PathLike
from mobility.storage.model_format import ModelFiles
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.ids import IdIndex, find_common_id_type
from mobility.tables.schemas import Schema
from mobility.tables.stays import STAYS
from mobility.tables.trip_identity import separate_users
from mobility.training.threads import limit_torch_threads

# `top` may exceed the item count up to this value. The extra columns are null.
_MAX_PADDED_TOP = 100
# The published network is so large that reading its weights, once per batch, dominates the run time.
_PAPER_BATCH_SIZE = 512
_BATCH_SIZE = 128
_UNSEEN_WARNING_THRESHOLD = 20

# "model" is the whole model, and "scorers" the mean of the log scores of "emde" and "sequence".
type Method = Literal["model", "scorers", "emde", "sequence"]


class Ranking(NamedTuple):
    """[prefixes, top] items, best first and padded with -1, and their scores."""

    items: IntArray
    scores: FloatArray


@dataclass(frozen=True, repr=False, eq=False)
class DestinationModel:
    """Predicts the next cities of trips. Only a model trained in format 1 or 2 can have a `stored_user_index`."""

    generator: CandidateGenerator
    ranker: Ranker | None
    settings: DestinationSettings
    metadata: TrainingMetadata
    stored_user_index: IdIndex | None = None

    @property
    def city_index(self) -> IdIndex:
        return self.generator.vocabulary.city_index

    @property
    def city_ids(self) -> pa.Array:
        """The `city_id`s of the training data."""
        return self.city_index.ids

    @cached_property
    def stay_schema(self) -> Schema:
        """STAYS, except that a missing-value marker such as `NA` is an id if the model has a city of that name."""
        return STAYS.with_known_ids(self.city_index)

    @property
    def has_stored_history(self) -> bool:
        """Whether the model holds user ids and per-user counts."""
        return self.stored_user_index is not None

    def get_popular_city_ids(self, count: int) -> list[int | str]:
        """The cities at which most training trips ended."""
        return self.city_index.take(
            np.argsort(-self.generator.vocabulary.item_final_counts, kind="stable")[:count]
        ).to_pylist()

    def drop_stored_history(self) -> Self:
        """A copy without user ids and per-user counts."""
        generator = replace(self.generator, counts=self.generator.counts.drop_user_contexts())
        return replace(self, generator=generator, stored_user_index=None)

    def move_to_device(self, device: str) -> Self:
        """A copy whose networks run on the torch device `device`. Counts and features are computed on the CPU."""
        sequence = self.generator.sequence and replace(self.generator.sequence, device=device)
        generator = replace(self.generator, emde=replace(self.generator.emde, device=device), sequence=sequence)
        return replace(self, generator=generator, ranker=self.ranker and replace(self.ranker, device=device))

    def predict(
        self, stays: TableSource, top: int = 4, *, scores: bool = False, history: TableSource | None = None
    ) -> pa.Table:
        """One row per trip, in order of first appearance: `utrip_id`, `city_id_1` ... and with `scores` `score_1` ...

        Then come `lon_1` ..., `lat_1` ... and `category_1` ... if the model knows them, and `status`: `unknown_city`
        if the trip has a city that the model lacks, or no city, and otherwise `ok`.

        A trip's cities are distinct, and null only after every known city is listed. They are strings if the model's
        ids or the query's are. `history` holds stays, of which a trip uses those with its `user_id` that precede it.
        It replaces any stored history.
        Raises InputError if a table does not conform, `history` cannot be joined, or `top` is out of range.
        """
        history_index = (
            None if history is None else self.index_history(conform_table(history, self.stay_schema, "`history`"))
        )
        predictions = self.predict_conformed(
            add_row_numbers(conform_table(stays, self.stay_schema)), top, scores, history_index
        )
        return predictions.drop_columns("trip_row")

    def index_history(self, stays: pa.Table, source_name: str = "`history`") -> HistoryIndex:
        """Indexes conformed stays for `predict_conformed`. Raises InputError if they have no `user_id`."""
        return HistoryIndex.from_stays(self.resolve_cities(stays), self.city_index, source_name)

    def predict_conformed(
        self, stays: pa.Table, top: int, scores: bool, history: HistoryIndex | None = None
    ) -> pa.Table:
        """`predict` for conformed, numbered stays. The result also has each trip's first input row, as `trip_row`."""
        item_count = len(self.city_ids)
        if not isinstance(top, int | np.integer) or not 1 <= top <= max(_MAX_PADDED_TOP, item_count):
            raise InputError(
                f"Invalid `top` {top!r}: expected an integer from 1 to {max(_MAX_PADDED_TOP, item_count)}. "
                f"The model has {item_count} cities."
            )
        if separate_users(stays) is not stays:
            raise AmbiguousValueError("Several values of `user_id` share a `utrip_id`. Give each trip its own id.")
        examples = build_query_examples(self.resolve_cities(stays))
        encoded, unseen_ids = self.generator.vocabulary.encode_examples(examples)
        if len(unseen_ids) > _UNSEEN_WARNING_THRESHOLD and (encoded.items[encoded.items >= 0] >= item_count).all():
            logging.getLogger(__name__).warning("No `city_id` of these stays occurs in the model's training data.")
        rows = get_last_rows(examples)
        prefixes = build_prefixes(encoded, rows, with_details=True, with_final_flag=True)
        ranking = self.rank_items(encoded, self.attach_history(prefixes, examples, history), top)["model"]
        id_type = find_common_id_type({self.city_ids.type, unseen_ids.type})
        city_ids = pa.concat_arrays([self.city_ids.cast(id_type), unseen_ids.cast(id_type)])
        columns = {name: examples[name].take(rows) for name in ("trip_row", "utrip_id")}
        for rank, items in enumerate(ranking.items.T, 1):
            columns[f"city_id_{rank}"] = city_ids.take(pa.array(items, mask=items < 0))
        for rank, values in enumerate(ranking.scores.T if scores else (), 1):
            columns[f"score_{rank}"] = pa.array(values, mask=ranking.items[:, rank - 1] < 0)
        is_unknown = _count_unknown_stays(encoded, rows, item_count) > 0
        status = pa.array(np.where(is_unknown | (encoded.prefix_lengths[rows] == 0), "unknown_city", "ok"), pa.string())
        return pa.table({**columns, **self._describe_items(ranking.items), "status": status})

    def _describe_items(self, items: IntArray) -> dict[str, pa.Array]:
        """The coordinates and categories of each column of `items`, as far as the model knows any."""
        vocabulary, attributes = self.generator.vocabulary, {}
        if vocabulary.traits.has_positions or vocabulary.traits.has_categories:
            is_unknown = ((items < 0) | (items >= vocabulary.item_count)).T.ravel()
            rows = items.T.ravel() * ~is_unknown
        if vocabulary.traits.has_positions:
            for name, degrees in zip(("lon", "lat"), vocabulary.item_coordinates[rows].T, strict=True):
                attributes[name] = pa.array(degrees, mask=is_unknown | np.isnan(degrees))
        if vocabulary.traits.has_categories:
            codes = vocabulary.item_categories[rows]
            attributes["category"] = vocabulary.labels["categories"].take(
                pa.array(codes - 1, mask=is_unknown | (codes == 0))
            )
        return {
            f"{name}_{rank + 1}": values.slice(rank * len(items), len(items))
            for name, values in attributes.items()
            for rank in range(items.shape[1])
        }

    def resolve_cities(self, stays: pa.Table) -> pa.Table:
        """Completes `city_id` from coordinates, and masks the placeholder 0 unless the model has such a city.

        Raises InputError if the stays have only coordinates and the model has none.
        """
        vocabulary = self.generator.vocabulary
        if "city_id" not in stays.column_names and not vocabulary.traits.has_positions:
            raise InputError("The stays have no `city_id`, and the model was trained without `lon` and `lat`.")
        stays = ensure_city_column(stays)
        if vocabulary.traits.cell_resolution is not None:
            stays = assign_cells(stays, vocabulary.traits.cell_resolution)
        elif vocabulary.traits.has_positions and stays["city_id"].null_count and "lon" in stays.column_names:
            stays = self._assign_nearest_cities(stays)
        is_zero = find_zero_ids(stays["city_id"])
        if not is_zero.any() or self.city_index.find_rows(pa.array([0]))[0] >= 0:
            return stays
        return mask_locations(stays, is_zero)

    def _assign_nearest_cities(self, stays: pa.Table) -> pa.Table:
        """In a trip without any `city_id`, a stay gets the nearest city within a typical move, or within 1 km."""
        vocabulary, city_ids, positions_km = self.generator.vocabulary, stays["city_id"], read_positions_km(stays)
        has_ids = pc.is_in(stays["utrip_id"], stays["utrip_id"].filter(city_ids.is_valid())).to_numpy()
        rows = np.flatnonzero(~has_ids & np.isfinite(positions_km[:, 0]))
        if not len(rows):
            return stays
        tree, tree_items = self._position_index
        items = np.full(len(positions_km), -1)
        items[rows] = tree_items[
            tree.query(positions_km[rows], distance_upper_bound=max(vocabulary.move_scale_km, 1))[1]
        ]
        id_type = find_common_id_type({self.city_ids.type, *[city_ids.type] * int(has_ids.any())})
        nearest_ids = self.city_ids.take(pa.array(items, mask=items < 0))
        return replace_column(stays, "city_id", pc.coalesce(city_ids.cast(id_type), nearest_ids.cast(id_type)))

    @cached_property
    def _position_index(self) -> tuple[KDTree, IntArray]:
        """A tree of the items that have positions, and those items followed by -1, for a failed query."""
        positions_km = self.generator.vocabulary.item_positions_km
        items = np.flatnonzero(np.isfinite(positions_km[:, 0]))
        return KDTree(positions_km[items]), np.append(items, -1)

    def attach_history(self, prefixes: Prefixes, examples: pa.Table, history: HistoryIndex | None) -> Prefixes:
        """Adds the caller's history to prefixes of `examples`, or else the stored history if the model has one."""
        if history is not None:
            return prefixes._replace(history=history.find_earlier_stays(examples).select_rows(prefixes.rows))
        if self.stored_user_index is None:
            return prefixes
        trips = get_trip_rows(examples["prefix_length"].to_numpy())
        users = find_trip_users(examples, trips, self.stored_user_index)
        return prefixes._replace(stored_users=users[trips.row_indices[prefixes.rows]])

    def rank_items(
        self, stays: EncodedStays, prefixes: Prefixes, top: int, methods: Sequence[Method] = ("model",)
    ) -> dict[str, Ranking]:
        """The ranking by each of `methods`. Without a ranker, "model" is "scorers"."""
        shape = len(prefixes.rows), top
        rankings = {str(name): Ranking(np.full(shape, -1, np.int32), np.zeros(shape, np.float32)) for name in methods}
        batch_size = _PAPER_BATCH_SIZE if self.settings.network.kind == "paper" else _BATCH_SIZE
        # The matrix products of a batch are too small for several threads. Ray parallelises across batches.
        with limit_torch_threads(1), torch.inference_mode():
            for indices in plan_batches(stays, prefixes, batch_size):
                batch = prefixes.select_rows(indices)
                scores = self.generator.score_prefixes(stays, batch)
                matrices: dict[str, FloatArray] = {}
                for name, ranking in rankings.items():
                    if name == "model" and self.ranker is not None:
                        items, probs = self._rank_candidates(self.ranker, stays, batch, scores, top)
                    else:
                        matrices = matrices or {key: each.score_all() for key, each in scores.items()}
                        items, probs = self._rank_by_scorers(
                            {name: matrices[name]} if name in matrices else matrices, top
                        )
                    ranking.items[indices, : items.shape[1]] = items
                    ranking.scores[indices, : probs.shape[1]] = probs
        if "model" in rankings and not self.generator.is_legacy:
            self._rank_by_popularity(rankings["model"], self._find_uninformed_prefixes(stays, prefixes))
        return rankings

    def _find_uninformed_prefixes(self, stays: EncodedStays, prefixes: Prefixes) -> BoolArray:
        """Marks the prefixes without a known city, unless the ranker has a history or a location for them."""
        rows, vocabulary = prefixes.rows, self.generator.vocabulary
        lacks_cities = _count_unknown_stays(stays, rows, vocabulary.item_count) == stays.prefix_lengths[rows]
        if self.ranker is None or not lacks_cities.any():
            return lacks_cities
        has_position = np.isfinite(stays.positions_km[rows - 1, 0]) & vocabulary.traits.has_positions
        has_location = (has_position | (prefixes.categorical[:, COUNTRY] > 0)) & (stays.prefix_lengths[rows] > 0)
        return lacks_cities & ~has_location & (prefixes.history.lengths == 0)

    def _rank_by_popularity(self, ranking: Ranking, mask: BoolArray) -> None:
        """In place, where `mask` is true: the most frequent next items, with their relative frequencies."""
        if mask.any():
            counts = self.generator.vocabulary.item_target_counts
            items = np.argsort(-counts, kind="stable")[: ranking.items.shape[1]]
            ranking.items[mask], ranking.scores[mask] = -1, 0
            ranking.items[mask, : len(items)], ranking.scores[mask, : len(items)] = (
                items,
                counts[items] / (counts.sum() + 1),
            )

    def _rank_by_scorers(self, matrices: Mapping[str, FloatArray], top: int) -> Ranking:
        first, *others = matrices.values()
        log_scores = sum(others, first) / np.float32(len(matrices)) if others else first
        if list(matrices) == ["emde"] and self.settings.popularity:
            log_scores = log_scores + np.float32(self.settings.popularity) * self.generator.vocabulary.item_log_boosts
        items = find_top_columns(log_scores, top)
        top_scores = np.take_along_axis(log_scores, items, 1)
        if self.settings.network.kind == "tied":
            top_scores += torch.from_numpy(log_scores).log_softmax(1).numpy()[:, :1] - log_scores[:, :1]
        return Ranking(items, np.exp(top_scores))

    def _rank_candidates(
        self, ranker: Ranker, stays: EncodedStays, prefixes: Prefixes, scores: Mapping[str, ItemScores], top: int
    ) -> Ranking:
        candidates = self.generator.generate_candidates(stays, prefixes, scores, self.settings.ranker.shortlist)
        log_probs = ranker.score_candidates(candidates)
        order = find_top_columns(log_probs, top)
        items = np.take_along_axis(candidates.items, order, 1)
        if order.shape[1] < top or items.min() < 0:
            # Items after the last candidate follow the scorers' order and have score 0.
            fallback = find_top_columns(np.sum([each.score_all() for each in scores.values()], 0), top)
            fallback = np.pad(fallback, ((0, 0), (0, top - fallback.shape[1])), constant_values=-1)
            items = backfill_rankings(items, fallback)
        return Ranking(items, np.exp(np.take_along_axis(log_probs, order, 1)))

    def save(self, path: PathLike) -> None:
        """Replaces `path` atomically. Raises InputError if it holds files that are not an earlier output."""
        with publish_directory(path) as staging_directory:
            self.write_files(staging_directory)

    def write_files(self, directory: Path) -> None:
        components = ModelComponents(self.generator, self.ranker, self.settings, self.metadata, self.stored_user_index)
        serialize_model(components).write(directory)

    @classmethod
    def load(cls, path: PathLike | Location) -> Self:
        """Raises InputError if `path` is not a complete destination model."""
        return cls(*deserialize_model(ModelFiles.read(path, MODEL_KIND), str(Location.from_path(path))))


def _count_unknown_stays(stays: EncodedStays, rows: IntArray, item_count: int) -> IntArray:
    """For each row, the stays of its prefix whose city is missing or not in the vocabulary."""
    cumulative_counts = compute_offsets((stays.items < 0) | (stays.items >= item_count))
    return cumulative_counts[rows] - cumulative_counts[rows - stays.prefix_lengths[rows]]
