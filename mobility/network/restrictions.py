"""Converts between forbidden paths and the columns `forbidden_turns` and `forbidden_paths` of an edges table."""

import json
from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import IntArray, Ragged, compute_offsets, group_indices
from mobility.tables.columns import build_list_column, flatten_lists
from mobility.tables.ids import IdIndex

MAX_PATH_EDGES = 200
# Rows of the edges table, in driving order.
EdgePath = tuple[int, ...]


def read_forbidden_paths(edges: pa.Table, edge_ids: IdIndex) -> Ragged:
    """Returns paths of rows, with -1 for an unknown id. A cell that cannot be parsed gives the path [row, -1]."""
    first_rows: list[IntArray] = [np.zeros(0, np.int64)]
    tail_sizes: list[IntArray] = [np.zeros(0, np.int64)]
    tails: list[IntArray] = [np.zeros(0, np.int32)]
    if "forbidden_turns" in edges.column_names:
        offsets, ids = flatten_lists(edges["forbidden_turns"])
        tails.append(edge_ids.find_rows(ids))
        first_rows.append(Ragged(offsets, tails[-1]).row_indices)
        tail_sizes.append(np.ones(len(ids), np.int64))
    if "forbidden_paths" in edges.column_names:
        column = edges["forbidden_paths"]
        rows = np.flatnonzero(column.is_valid().to_numpy())
        cells = [_parse_paths(text) for text in column.drop_null().to_pylist()]
        paths = list(chain.from_iterable(cells))
        first_rows.append(rows.repeat([len(cell) for cell in cells]))
        tail_sizes.append(np.array([len(path) for path in paths], np.int64))
        tails.append(edge_ids.find_rows(pa.array(list(chain.from_iterable(paths)), pa.string())))
    tail_offsets = compute_offsets(np.concatenate(tail_sizes))
    values = np.insert(np.concatenate(tails), tail_offsets[:-1], np.concatenate(first_rows))
    return Ragged(tail_offsets + np.arange(len(tail_offsets)), values)


def build_restriction_columns(paths: Iterable[EdgePath], edge_ids: pa.Array) -> dict[str, pa.Array]:
    """The columns that forbid `paths`. A column without values is omitted."""
    sorted_paths, columns = sorted(set(paths)), {}
    if turns := [path for path in sorted_paths if len(path) == 2]:
        first, second = np.array(turns).T
        columns["forbidden_turns"] = build_list_column(
            group_indices(first, len(edge_ids)).offsets, edge_ids.take(second)
        )
    tails_by_row: dict[int, list[list[int | str]]] = {}
    for path in sorted_paths:
        if len(path) > 2:
            tails_by_row.setdefault(path[0], []).append([edge_ids[row].as_py() for row in path[1:]])
    if tails_by_row:
        cells = np.full(len(edge_ids), None, object)
        cells[list(tails_by_row)] = [json.dumps(tails) for tails in tails_by_row.values()]
        columns["forbidden_paths"] = pa.array(cells, pa.string())
    return columns


def _parse_paths(text: str) -> list[list[str | None]]:
    try:
        paths = json.loads(text.strip() or "[]")
    except ValueError, RecursionError:
        return [[None]]
    if isinstance(paths, list) and all(isinstance(path, list) and 0 < len(path) < MAX_PATH_EDGES for path in paths):
        return [[str(edge) for edge in path] for path in paths]
    return [[None]]
