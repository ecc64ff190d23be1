"""Selects the rows of a layer that a profile can use."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.kernels.arrays import BoolArray
from mobility.network.profiles import KNOWN_HIGHWAYS, Profile
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.osm import tags as osm_tags
from mobility.network.readers.osm.tags import Access, is_in, is_present
from mobility.network.roads import take_first_list_item

_CLASS_COLUMNS = ("highway", "fclass", "class", "facility_type", "road_class", "type")
_NON_ROAD_CLASSES = {
    *("rail", "railway", "railroad", "light_rail", "subway", "tram", "monorail", "funicular", "narrow_gauge"),
    *("standard_gauge", "broad_gauge", "rack", "miniature_railway"),
    *("water", "waterway", "river", "stream", "canal", "drain", "ditch", "coastline"),
    *("cable_car", "gondola", "chair_lift", "drag_lift", "runway", "taxiway", "pipeline"),
}
# The keys of OpenStreetMap's other linear features. `other_tags` is GDAL's column for any other key.
_OTHER_FEATURE_COLUMNS = ("railway", "waterway", "aerialway", "aeroway", "power", "barrier", "boundary", "other_tags")


@dataclass(frozen=True)
class _LayerTags:
    """Presents a layer's columns as OpenStreetMap tags."""

    layer: Layer
    class_columns: tuple[str, ...] = _CLASS_COLUMNS

    def __getitem__(self, key: str) -> pa.Array:
        if key != "highway":
            return self._get_values(key)
        # Geofabrik's shapefiles append the grade to `track`.
        return pc.replace_substring_regex(self._get_values(*self.class_columns), "^track_grade.$", "track")

    def _get_values(self, *candidates: str) -> pa.Array:
        name = self.layer.find_column(*candidates)
        if name is None:
            return pa.nulls(len(self.layer), pa.string())
        return pc.utf8_lower(take_first_list_item(self.layer.get_text(name)))


def find_usable_rows(layer: Layer, profile: Profile, class_column: str | None, left_out: Counter[str]) -> BoolArray:
    """A row of an unknown class counts as a road. `class_column` is the user's name for `highway`."""
    tags = _LayerTags(layer, (class_column,) if class_column else _CLASS_COLUMNS)
    highway = tags["highway"]
    is_way = is_in(highway, KNOWN_HIGHWAYS) | osm_tags.is_ferry(tags) | osm_tags.has_extra_way_tag(tags, profile)
    is_other_feature = is_in(highway, _NON_ROAD_CLASSES)
    for column in ("subtype", "railway", "waterway"):
        is_other_feature |= is_in(tags[column], _NON_ROAD_CLASSES)
    if layer.find_column("highway") and layer.find_column(*_OTHER_FEATURE_COLUMNS):
        is_other_feature |= ~is_present(highway)
    is_other_feature &= ~is_way
    is_unsuitable = is_way & ~osm_tags.is_suitable(tags, profile)
    left_out["rows that are not roads"] += int(is_other_feature.sum())
    left_out["rows of a class that this profile does not use"] += int(is_unsuitable.sum())
    return ~is_other_feature & ~is_unsuitable


def find_destination_only_rows(layer: Layer, profile: Profile) -> BoolArray:
    """Includes closed rows. They are kept, because a user's routes may refer to any road of a layer by its id."""
    # Only in a layer with `highway` do the access columns have OpenStreetMap's meaning.
    if not layer.find_column("highway"):
        return np.zeros(len(layer), bool)
    access = osm_tags.read_way_access(_LayerTags(layer), profile, "forward")
    return osm_tags.is_destination_only(access) | (access == Access.DENIED)
