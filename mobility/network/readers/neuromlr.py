"""The directory layout and the map that NeuroMLR's authors publish for each city."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.network.graph import Network
from mobility.network.readers.gis.builder import build_layer_network
from mobility.network.readers.gis.files import read_layers
from mobility.network.readers.options import NetworkOptions
from mobility.storage.locations import Location

# Longer than a shapefile's column names can be, so it cannot collide with one.
_ROW_INDEX_COLUMN = "shapefile_row_index"


class NeuroMlrPaths(NamedTuple):
    edges: str
    train: str
    validation: str
    test: str

    @classmethod
    def from_directory(cls, directory: str) -> NeuroMlrPaths:
        """Raises InputError if a file is missing."""
        names = ("map/edges.shp", *(f"preprocessed_{split}_trips_all.pkl" for split in cls._fields[1:]))
        paths = cls(*(f"{directory.rstrip('/')}/{name}" for name in names))
        for file in map(Location.from_path, paths):
            if not file.is_file:
                raise InputError(f"{file}: no such file. Give one city's directory, with `map` and the three pickles.")
        return paths


def read_neuromlr_map(edges_file: Location) -> Network:
    """Every row is a directed edge from `u` to `v`. The trips refer to it by its row index, which becomes its id."""
    layer, nodes = read_layers(edges_file, None)
    layer = replace(layer, table=layer.table.append_column(_ROW_INDEX_COLUMN, pa.array(np.arange(len(layer)))))
    columns = {"edge_id": _ROW_INDEX_COLUMN, "source": "u", "target": "v"}
    return build_layer_network(layer, nodes, NetworkOptions(None, directed=True, columns=columns), str(edges_file))
