"""Maps a destination model to and from its stored files.

Stored keys are fixed by released models, so a rename in the code changes only the left side of these maps. Settings
are stored under their public names. Formats 1 and 2 differ from format 3 only in always having the `users` table.
Format 4 adds the sequence network and several arrays. Its manifest has `legacy` if the model was trained earlier.
Format 5 adds `sequence.members`, which was 1, and `ranker.diffusion`, which was off.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa

from mobility.destinations.emde.ensemble import EmdeEnsemble
from mobility.destinations.ranking.candidates import CandidateGenerator
from mobility.destinations.ranking.counts import CountModel, CountStatistics, CountTables, TrainingStays
from mobility.destinations.ranking.ranker import Ranker
from mobility.destinations.sequence.ensemble import SequenceEnsemble
from mobility.destinations.settings import DestinationSettings, RankerSettings, SequenceSettings
from mobility.destinations.summary import DataTraits
from mobility.destinations.vocabulary import Vocabulary
from mobility.storage.model_format import ModelFiles
from mobility.tables.ids import IdIndex

MODEL_KIND = "destinations"
_FORMAT_4_SETTINGS = DestinationSettings(sequence=SequenceSettings(members=1), ranker=RankerSettings(diffusion=False))

# Each map is from the name in the code to the stored key.
_COUNT_TABLE_KEYS = {"offsets": "offsets", "items": "places", "frequencies": "shares"}
_TRAINING_STAY_KEYS = {
    "items": "places",
    "trip_indices": "trips",
    "trip_offsets": "trip_offsets",
    "item_offsets": "offsets",
    "item_rows": "rows",
    "item_times": "clock",
}
_STATISTIC_KEYS = {
    "context_keys": "context_keys",
    "context_counts": "context_counts",
    "item_features": "place_features",
    "country_log_probs": "country_moves",
    "category_log_probs": "category_log_probs",
    "hour_log_ratios": "hour_log_ratios",
}
_VOCABULARY_KEYS = {
    "item_countries": "countries",
    "item_final_counts": "finals",
    "time_quantiles": "time_marks",
    "item_categories": "categories",
    "item_coordinates": "coordinates",
    "item_visit_counts": "visit_counts",
    "item_target_counts": "target_counts",
}
# The values of the settings that formats 1 to 3 do not store.
_LEGACY_SETTINGS = {
    "sequence": {"enabled": False},
    "sketches": {"normalize_partitions": True, "position_depth": 0},
    "network": {"normalize_first": True},
}
_LABEL_KEYS = {
    "countries": "countries",
    "devices": "devices",
    "affiliates": "affiliates",
    "years": "years",
    "categories": "categories",
}
# These two map each component of a dotted state dict key.
_NETWORK_KEYS = {
    "codes": "codes",
    "bucket_embeddings": "table",
    "feature_encoder": "side",
    "embeddings": "tables",
    "periods": "periods",
    "sketch_projection": "sketch_input",
    "feature_projection": "side_input",
    "input": "input",
    "layers": "layers",
    "norms": "norms",
    "output": "output",
}
_RANKER_KEYS = {
    "item_encoder": "place",
    "prefix_encoder": "case",
    "list_encoder": "context",
    "hidden_layer": "middle",
    "mean": "mean",
    "scale": "scale",
    "linear": "linear",
}


class TrainingMetadata(TypedDict):
    """The training data's fingerprint and row count, the held-out metrics, and from format 4 its provenance."""

    fingerprint: str
    stays: int
    metrics: dict[str, float]
    provenance: dict[str, Any] | None


class ModelComponents(NamedTuple):
    """The fields of `DestinationModel`."""

    generator: CandidateGenerator
    ranker: Ranker | None
    settings: DestinationSettings
    metadata: TrainingMetadata
    stored_user_index: IdIndex | None


def serialize_model(components: ModelComponents) -> ModelFiles:
    generator, ranker, settings, metadata, stored_user_index = components
    vocabulary, emde, counts = generator.vocabulary, generator.emde, generator.counts
    arrays = {
        "places": {key: getattr(vocabulary, name) for name, key in _VOCABULARY_KEYS.items()},
        "tables": _rename_to_stored(counts.tables._asdict(), _COUNT_TABLE_KEYS),
        "visits": _rename_to_stored(counts.training_stays._asdict(), _TRAINING_STAY_KEYS),
        "totals": _rename_to_stored(counts.statistics._asdict(), _STATISTIC_KEYS),
    }
    for member, weights in enumerate(emde.members):
        arrays[f"network-{member}"] = _rename_to_stored(weights, _NETWORK_KEYS)
    for member, weights in enumerate(generator.sequence.members if generator.sequence else ()):
        arrays[_get_sequence_key(member)] = dict(weights)
    if ranker is not None:
        arrays["ranker"] = _rename_to_stored(ranker.weights, _RANKER_KEYS)
    indexes = {"cities": vocabulary.city_index, **_rename_to_stored(vocabulary.labels, _LABEL_KEYS)}
    if stored_user_index is not None:
        indexes["users"] = stored_user_index
    manifest = {
        "kind": MODEL_KIND,
        "legacy": generator.is_legacy,
        **vocabulary.traits._asdict(),
        "move_scale_km": vocabulary.move_scale_km,
        "settings": settings.model_dump(),
    }
    tables = {key: pa.table({"id": index.ids}) for key, index in indexes.items()}
    return ModelFiles({**manifest, **metadata}, arrays, tables)


def deserialize_model(files: ModelFiles, source_name: str) -> ModelComponents:
    files = files if files.manifest["format_version"] >= 4 else _upgrade_files(files)
    manifest, arrays, tables = files.manifest, files.arrays, files.tables
    settings = _FORMAT_4_SETTINGS.replace_values(manifest["settings"], source_name)
    indexes = {key: IdIndex(table["id"]) for key, table in tables.items()}
    vocabulary = Vocabulary(
        indexes["cities"],
        {name: indexes[key] for name, key in _LABEL_KEYS.items()},
        **_rename_to_code(arrays["places"], _VOCABULARY_KEYS),
        move_scale_km=manifest["move_scale_km"],
        traits=DataTraits._make(manifest[name] for name in DataTraits._fields),
    )
    members = [_rename_to_code(arrays[f"network-{member}"], _NETWORK_KEYS) for member in range(settings.members or 0)]
    sequence = None
    if settings.sequence.enabled:
        keys = map(_get_sequence_key, range(settings.sequence.members or 0))
        sequence = SequenceEnsemble(vocabulary, [arrays[key] for key in keys], settings.sequence)
    counts = CountModel(
        CountTables(**_rename_to_code(arrays["tables"], _COUNT_TABLE_KEYS)),
        TrainingStays(**_rename_to_code(arrays["visits"], _TRAINING_STAY_KEYS)),
        CountStatistics(**_rename_to_code(arrays["totals"], _STATISTIC_KEYS)),
    )
    generator = CandidateGenerator(EmdeEnsemble(vocabulary, members, settings), sequence, counts, manifest["legacy"])
    ranker = Ranker(_rename_to_code(arrays["ranker"], _RANKER_KEYS)) if "ranker" in arrays else None
    metadata = TrainingMetadata(
        fingerprint=manifest["fingerprint"],
        stays=manifest["stays"],
        metrics=manifest["metrics"],
        provenance=manifest["provenance"],
    )
    stored_user_index = indexes["users"] if "users" in indexes and len(indexes["users"].ids) else None
    return ModelComponents(generator, ranker, settings, metadata, stored_user_index)


def _get_sequence_key(member: int) -> str:
    return f"sequence-{member}" if member else "sequence"


def _upgrade_files(files: ModelFiles) -> ModelFiles:
    """Completes the files of formats 1 to 3 with neutral values for what format 4 adds."""
    manifest, arrays = files.manifest, files.arrays
    visit_counts = np.diff(arrays["visits"]["offsets"])
    item_count = len(visit_counts)
    settings = manifest["settings"] | {
        name: manifest["settings"].get(name, {}) | values for name, values in _LEGACY_SETTINGS.items()
    }
    additions = {"legacy": True, "move_scale_km": 1.0, "provenance": None, **DataTraits._field_defaults}
    item_arrays = {
        "categories": np.zeros(item_count, np.int32),
        "coordinates": np.full((item_count, 2), np.nan),
        "visit_counts": visit_counts,
        "target_counts": visit_counts,
    }
    totals = {
        "category_log_probs": np.zeros((1, 1), np.float32),
        "hour_log_ratios": np.zeros((item_count + 1, 0), np.float32),
    }
    return ModelFiles(
        manifest | additions | {"settings": settings},
        arrays | {"places": arrays["places"] | item_arrays, "totals": arrays["totals"] | totals},
        files.tables | {"categories": pa.table({"id": pa.array([], pa.string())})},
    )


def _rename_to_stored[Value](values: Mapping[str, Value], key_map: Mapping[str, str]) -> dict[str, Value]:
    """Components that `key_map` lacks, such as torch's `weight` and layer indices, are unchanged."""
    return {".".join(key_map.get(part, part) for part in name.split(".")): value for name, value in values.items()}


def _rename_to_code[Value](values: Mapping[str, Value], key_map: Mapping[str, str]) -> dict[str, Value]:
    return _rename_to_stored(values, {key: name for name, key in key_map.items()})
