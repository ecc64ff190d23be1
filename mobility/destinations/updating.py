"""Continues training a destination model on new stays.

The counts are recomputed from the trips that the model stores and the new ones. The networks gain parameters for new
cities and labels, and train on the new trips and a sample of the stored ones. The ranker is kept, since its features do
not depend on a city's identity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mobility.destinations.examples import SECONDS_PER_DAY, build_trip_examples
from mobility.destinations.loading import (
    PARTITION_ROWS,
    StayPartitions,
    add_file_order,
    build_training_examples,
    cast_city_ids,
)
from mobility.destinations.model import DestinationModel
from mobility.destinations.ranking.companions import compute_stay_times
from mobility.destinations.serialization import TrainingMetadata
from mobility.destinations.settings import UpdateSettings
from mobility.destinations.summary import QUANTILE_LEVELS, summarize_examples
from mobility.destinations.training import (
    compute_generator_fingerprint,
    fit_generator,
    get_data_times_s,
    require_targets,
    sample_trips,
)
from mobility.destinations.vocabulary import Vocabulary
from mobility.errors import InputError
from mobility.execution.executor import Executor
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.provenance import build_provenance
from mobility.tables.ids import find_common_id_type

# At least this many stored stays are replayed, so that the networks do not overfit a few new trips.
_MIN_REPLAY_STAY_COUNT = 20_000


def require_trainable(model: DestinationModel) -> None:
    """Raises InputError if `model` was trained in a format before 4."""
    if model.generator.is_legacy:
        raise InputError(
            "The model was trained by release 0.3 or earlier, which did not store what an update needs. "
            "Run `mobility destinations train` once more. The resulting model can be updated."
        )


def continue_training(
    model: DestinationModel, stays: Sequence[StayPartitions], settings: UpdateSettings, executor: Executor
) -> DestinationModel:
    """`model` must pass `require_trainable`. Raises InputError if no trip has two stays, or `stays` are a repeat."""
    started_at, previous, provenance = datetime.now(UTC), model.generator, model.metadata["provenance"] or {}
    fingerprints = provenance.get("update_fingerprints", [])
    fingerprint = compute_fingerprint([source.partitions.compute_fingerprint() for source in stays])
    if fingerprint in fingerprints:
        raise InputError("An earlier update has already learned from exactly these stays. Give new ones.")
    traits, stored_count = previous.vocabulary.traits, len(previous.counts.training_stays.items)
    has_city_zero = model.city_index.find_rows(pa.array([0]))[0] >= 0
    new = build_training_examples(stays, traits.cell_resolution, stored_count, keeps_zero=has_city_zero)
    new_summary = summarize_examples(new)
    require_targets(new_summary)
    id_type = find_common_id_type({model.city_ids.type, new_summary.items["city_id"].type})
    new = new.map(cast_city_ids, id_type)
    stored = executor.store_partitions(cast_city_ids(id_type, table) for table in restore_examples(model))
    vocabulary = Vocabulary.from_summary(summarize_examples(stored + new), traits, previous.vocabulary)
    replay_count = settings.replay * max(new_summary.stay_count, _MIN_REPLAY_STAY_COUNT)
    replay = stored.map(sample_trips, (replay_count / stored_count, settings.seed + provenance.get("update_count", 0)))
    model_settings = model.settings.replace_values({"update": settings.model_dump()})
    generator = fit_generator(stored + new, vocabulary, model_settings, executor, (previous, new + replay))
    metadata = TrainingMetadata(
        fingerprint=compute_generator_fingerprint(generator),
        stays=model.metadata["stays"] + new_summary.stay_count,
        metrics=model.metadata["metrics"],
        provenance=build_provenance(get_data_times_s(new_summary), started_at, provenance)
        | {"update_fingerprints": [*fingerprints, fingerprint]},
    )
    return replace(model, generator=generator, settings=model_settings, metadata=metadata)


def restore_examples(model: DestinationModel) -> Iterator[pa.Table]:
    """The stored trips, in partitions. They have check-ins and their cities' attributes, but no booking details."""
    vocabulary, stays = model.generator.vocabulary, model.generator.counts.training_stays
    checkin_s = np.full(len(stays.items), np.nan)
    if vocabulary.is_dated:
        # Rounding removes the error of storing times as float32 quantile levels.
        unit_s = 1 if vocabulary.traits.has_hours else 3600
        days = np.interp(compute_stay_times(stays), QUANTILE_LEVELS, vocabulary.time_quantiles)
        checkin_s = np.round(days * SECONDS_PER_DAY / unit_s) * unit_s
    starts = np.unique(stays.trip_offsets[stays.trip_indices[::PARTITION_ROWS]])
    for start, stop in pairwise([*starts.tolist(), len(stays.items)]):
        items = stays.items[start:stop]
        rows = pa.array(items, mask=items < 0)
        columns = {"utrip_id": stays.trip_indices[start:stop], "row": np.arange(start, stop)}
        columns |= {"city_id": model.city_ids.take(rows), "checkin": checkin_s[start:stop]}
        for name, degrees in zip(("lon", "lat"), vocabulary.item_coordinates.T, strict=True):
            columns[name] = pa.array(degrees).take(rows)
        for name, label_set, codes in (
            ("hotel_country", "countries", vocabulary.item_countries),
            ("category", "categories", vocabulary.item_categories),
        ):
            columns[name] = vocabulary.labels[label_set].ids.take(pa.array(codes - 1, mask=codes == 0).take(rows))
        yield add_file_order(build_trip_examples(pa.table(columns)))
