"""Opens what a Python caller gives as a table: a path, a frame, an Arrow table or a Ray dataset."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyarrow import fs

from mobility.errors import EmptyResultError
from mobility.storage.locations import Location
from mobility.tables.column_matching import Schema
from mobility.tables.conformance import TableSource, convert_frame
from mobility.tables.options import DEFAULT_OPTIONS
from mobility.tables.readers.memory import MemorySplit
from mobility.tables.readers.splits import FileSplit
from mobility.tables.source import Source

if TYPE_CHECKING:
    import ray.data

type DataSource = TableSource | ray.data.Dataset


def is_ray_dataset(data: object) -> bool:
    # Ray reads its settings on import, so it is not imported here. A caller with a dataset has imported it.
    return "ray.data" in sys.modules and isinstance(data, sys.modules["ray.data"].Dataset)


def open_source(data: DataSource, schema: Schema) -> Source:
    """A source for either executor. Ray's workers validate a dataset's blocks, of which this process reads a sample.

    Raises what `Source.open` does.
    """
    if isinstance(data, str | os.PathLike | Location):
        return Source.open(data, schema)
    if is_ray_dataset(data):
        return _open_dataset(data, schema)
    name = f"The {schema.name} table"
    table = data if isinstance(data, pa.Table) else convert_frame(data, schema, name, DEFAULT_OPTIONS)
    source = Source(name, _build_splits(name, schema, [lambda: table], [table.num_rows]))
    source.read()
    return source


def _open_dataset(dataset: ray.data.Dataset, schema: Schema) -> Source:
    from mobility.runtime.datasets import list_blocks

    name, dataset = f"The {schema.name} dataset", dataset.copy(dataset)
    # Row order tells trips apart, and makes training reproducible.
    dataset.context.execution_options.preserve_order = True
    blocks, row_counts = list_blocks(dataset)
    if not blocks:
        raise EmptyResultError(f"{name} has no rows.")
    loaders = [partial(_load_block, block, schema, name) for block in blocks]
    source = Source(name, _build_splits(name, schema, loaders, row_counts))
    # A split does not know how many rows precede it.
    return _open_dataset(dataset.repartition(1), schema) if source.uses_row_numbers and len(blocks) > 1 else source


def _load_block(reference: Any, schema: Schema, name: str) -> pa.Table:
    import ray

    block = ray.get(reference)
    return block if isinstance(block, pa.Table) else convert_frame(block, schema, name, DEFAULT_OPTIONS)


def _build_splits(
    name: str, schema: Schema, loaders: Sequence[Callable[[], pa.Table]], row_counts: Sequence[int]
) -> list[FileSplit]:
    """The splits of one file, so that an id means the same trip in all of them."""
    file, bounds = Location(fs.LocalFileSystem(), name), pairwise(accumulate(row_counts, initial=0))
    return [
        MemorySplit(file, sum(row_counts), schema.name, schema, DEFAULT_OPTIONS, start, end, loader)
        for loader, (start, end) in zip(loaders, bounds, strict=True)
    ]
