"""A table with a geometry for each row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.kernels.arrays import IntArray, ObjectArray
from mobility.tables.column_matching import find_column

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Layer:
    table: pa.Table
    # A shapely geometry, or None, for each row.
    geometries: ObjectArray
    # Any CRS that pyproj accepts, or None if the file declares none.
    crs: object
    # The numbers by which a GIS identifies the rows. None means the row indices.
    feature_ids: pa.Array | None = None

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Layer:
        """Takes a GeoDataFrame. A named index, such as OSMnx's u, v and key, counts as columns."""
        index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
        attributes = frame.drop(columns=frame.geometry.name)
        table = convert_frame(attributes.reset_index(index_names) if index_names else attributes)
        return cls(table, np.asarray(frame.geometry), frame.crs)

    @classmethod
    def from_table(cls, table: pa.Table) -> Layer:
        """A layer without geometries."""
        return cls(table, np.full(len(table), None, object), None)

    def find_column(self, *candidates: str) -> str | None:
        """The layer's spelling of the first candidate that it has, ignoring columns with only nulls."""
        names = [name for name in self.table.column_names if self.table[name].null_count < len(self)]
        return find_column(names, candidates)

    def require_column(self, name: str, origin: str) -> str:
        """The layer's spelling of a column that the user named. Raises InputError if there is none."""
        if (column := find_column(self.table.column_names, [name])) is None:
            raise InputError(f"{origin} has no column `{name}`. {self.describe_columns()}")
        return column

    def describe_columns(self) -> str:
        return f"Its columns are: {', '.join(self.table.column_names[:40])}."

    def get_column(self, *candidates: str) -> pa.Array:
        """The first candidate's values, or nulls. Lists become text, as they do in the files that OSMnx writes."""
        if (name := self.find_column(*candidates)) is None:
            return pa.nulls(len(self), pa.string())
        column = self.table[name].combine_chunks()
        if pa.types.is_nested(column.type):
            return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
        return column.storage if isinstance(column, pa.ExtensionArray) else column

    def get_text(self, *candidates: str) -> pa.Array:
        return self.get_column(*candidates).cast(pa.string())

    def take(self, rows: IntArray) -> Layer:
        feature_ids = pa.array(rows) if self.feature_ids is None else self.feature_ids.take(rows)
        table = self.table.take(rows) if self.table.num_columns else self.table
        return Layer(table, self.geometries[rows], self.crs, feature_ids)

    def __len__(self) -> int:
        return len(self.geometries)


def convert_frame(frame: pd.DataFrame) -> pa.Table:
    """A column of mixed types, such as single values and lists, becomes text."""
    columns = {}
    for name, values in frame.items():
        try:
            columns[str(name)] = pa.array(values, from_pandas=True)
        except pa.ArrowException, TypeError, OverflowError:
            columns[str(name)] = pa.array(values.map(str, na_action="ignore"), pa.string(), from_pandas=True)
    return pa.table(columns)
