"""Builds the network of a profile from an OpenStreetMap extract."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.network.profiles import FERRY, Profile
from mobility.network.readers.limits import MAX_EDGES, MAX_POINTS, check_count
from mobility.network.readers.links import list_directed_edges, measure_links_m, split_into_links
from mobility.network.readers.osm import tags as osm_tags
from mobility.network.readers.osm.extract import Extract, ObjectBatch, parse_way_nodes
from mobility.network.readers.osm.relations import resolve_restrictions
from mobility.network.readers.osm.speeds import FERRY_SPEED_KPH, parse_durations_s, read_speed_limits_kph
from mobility.network.readers.osm.tags import Access
from mobility.network.readers.turn_paths import WayGraph
from mobility.network.restrictions import build_restriction_columns
from mobility.network.wkb import encode_lines, list_line_rows
from mobility.storage.locations import Location
from mobility.tables.columns import build_list_column

# OpenStreetMap allows a way 2,000 nodes, so this leaves room for both directions from each.
_IDS_PER_WAY = 10_000
_OMISSION_REASONS = (
    "ferries that do not carry this profile",
    "ways of a type that this profile does not use",
    "reversible ways",
    "ways closed to this profile",
)


class _Links(NamedTuple):
    """Link `i` runs through the points `first[i] ..= last[i]`."""

    first: IntArray
    last: IntArray
    length_m: FloatArray
    # The row of each link's way, and the index within that way of the link's first node.
    way_rows: IntArray
    start_indices: IntArray
    # One item for each point.
    node_ids: IntArray
    points: FloatArray
    # One item for each way: whether some of its nodes lie outside the extract.
    is_clipped: BoolArray


def read_osm(file: Location, file_format: str, profile: Profile) -> Network:
    """Raises InputError if the file cannot be read or holds no way that is open to the profile."""
    origin, left_out = str(file), Counter[str]()
    with file.open_local_path() as path, TemporaryDirectory() as work_directory:
        extract = Extract(path, file_format, profile, origin, Path(work_directory))
        left_out["deleted ways"] = sum(object_id.startswith("w") for object_id in extract.deleted_ids)
        ways, way_points = _read_open_ways(extract, profile, origin, left_out)
        node_access = _read_restricted_nodes(extract, profile)
        relations = list(extract.read_relations())
        points = np.column_stack([way_points["lon"].to_numpy(), way_points["lat"].to_numpy()])
        way_nodes = Ragged(compute_offsets(ways["node_count"].to_numpy()), way_points["node"].to_numpy())
        is_missing = np.isnan(points[:, 0])
        # A file with locations on its ways lists only the few nodes that have tags.
        if is_missing.mean() > 0.5 or (way_nodes.values < 0).any():
            points[is_missing] = extract.read_locations(way_nodes.values[is_missing])
    links = _split_ways(way_nodes, points, node_access.index.to_numpy())
    if not len(links.first):
        raise InputError(f"{origin} has roads but not their nodes. Export it again with the nodes of its ways.")
    left_out["parts of ways beyond the extract"] = int(links.is_clipped.sum())
    left_out["ways with only one node"] = int((~links.is_clipped).sum()) - len(
        np.unique(links.way_rows[~links.is_clipped[links.way_rows]])
    )

    end_points = np.append(links.first, links.last)
    node_ids, node_points, end_nodes = np.unique(links.node_ids[end_points], return_index=True, return_inverse=True)
    end_nodes = end_nodes.reshape(2, -1)
    is_barrier, is_gate = _classify_nodes(node_access.reindex(node_ids, fill_value=0).to_numpy(), end_nodes)
    columns, graph = _build_edges(ways, links, end_nodes, node_ids, is_gate[end_nodes].any(axis=0), origin)
    paths = [
        *graph.find_paths_past_barriers(is_barrier),
        *resolve_restrictions(relations, graph, node_ids, profile, left_out),
    ]
    columns |= {"profile": pa.repeat(profile.name, len(graph.way))}
    lon, lat = links.points[end_points[node_points]].T
    nodes = pa.table({"node_id": node_ids, "lon": lon, "lat": lat})
    network = Network(nodes, pa.table(columns | build_restriction_columns(paths, columns["edge_id"])), origin)
    network.left_out = dict(+left_out)
    return network


def _read_open_ways(
    extract: Extract, profile: Profile, origin: str, left_out: Counter[str]
) -> tuple[pa.Table, pa.Table]:
    """The ways that are open in some direction, in ascending order of id, and their points."""
    way_tables, point_tables = [], []
    for batch in extract.read_ways():
        ways = _interpret_ways(batch, profile)
        is_open = pc.is_null(ways["omission"]).to_numpy()
        node_counts = np.zeros(len(ways), np.int64)
        node_counts[is_open], points = parse_way_nodes(batch.references.filter(is_open))
        way_tables.append(ways.append_column("node_count", pa.array(node_counts)))
        point_tables.append(points)
        check_count(origin, sum(map(len, point_tables)), MAX_POINTS, "points on roads")
    if not sum(map(len, point_tables)):
        raise InputError(
            f"{origin} has no ways that are open to the profile {profile.name!r}. Give an extract with roads, or "
            "another --profile."
        )
    ways, points = pa.concat_tables(way_tables), pa.concat_tables(point_tables)
    # Merged extracts repeat the ways that they share, and the newest version counts.
    ids = ways["id"].to_numpy()
    order = np.lexsort((ways["version"].to_numpy(), ids))
    rows = order[np.append(np.diff(ids[order]) != 0, True)]
    omissions = ways["omission"].fill_null(-1).to_numpy()[rows]
    counts = np.bincount(omissions[omissions >= 0], minlength=len(_OMISSION_REASONS))
    left_out.update(dict(zip(_OMISSION_REASONS, counts.tolist(), strict=False)))
    rows = rows[omissions < 0]
    check_count(origin, len(rows), MAX_EDGES, "roads")
    if not len(rows):
        raise InputError(f"{origin}: the newest version of every way is closed to the profile {profile.name!r}.")
    left_out["conditional access and one-way rules"] = int(ways["is_conditional"].to_numpy()[rows].sum())
    return ways.take(rows), points.take(
        Ragged(compute_offsets(ways["node_count"].to_numpy()), ids).get_value_indices(rows)
    )


def _interpret_ways(batch: ObjectBatch, profile: Profile) -> pa.Table:
    """`omission` is null for an open way, an index of `_OMISSION_REASONS`, or past its end for what is no road."""
    tags = batch.tags
    extra_values = (pc.if_else(pc.equal(tags[key], value), value, None) for key, value in profile.extra_way_tags)
    highway = pc.coalesce(tags["highway"], *extra_values)
    is_ferry, is_suitable = osm_tags.is_ferry(tags), osm_tags.is_suitable(tags, profile)
    runs_forward, runs_backward = osm_tags.read_directions(tags, profile)
    forward_access, backward_access = (osm_tags.read_way_access(tags, profile, way) for way in ("forward", "backward"))
    is_forward_open = runs_forward & (forward_access != Access.DENIED)
    is_backward_open = runs_backward & (backward_access != Access.DENIED)
    is_closed = ~is_forward_open & ~is_backward_open
    is_other_feature = ~is_suitable & ~is_ferry & ~osm_tags.is_present(tags["highway"])
    omissions = np.select(
        [
            is_other_feature,
            is_ferry & (~is_suitable | is_closed),
            ~is_suitable,
            ~runs_forward & ~runs_backward,
            is_closed,
        ],
        [len(_OMISSION_REASONS), 0, 1, 2, 3],
        -1,
    )
    return pa.table(
        {
            "id": batch.ids,
            "version": batch.versions,
            "omission": pa.array(omissions, mask=omissions < 0),
            "forward_open": is_forward_open,
            "backward_open": is_backward_open,
            "forward_destination_only": osm_tags.is_destination_only(forward_access),
            "backward_destination_only": osm_tags.is_destination_only(backward_access),
            "forward_speed_kph": read_speed_limits_kph(tags, profile, "forward"),
            "backward_speed_kph": read_speed_limits_kph(tags, profile, "backward"),
            "is_ferry": is_ferry,
            "duration_s": parse_durations_s(tags["duration"]),
            "is_conditional": osm_tags.has_conditional_rule(tags, profile),
            "highway": pc.if_else(is_ferry, FERRY, highway),
            **{name: tags[name] for name in ("name", "ref", "junction")},
        }
    )


def _read_restricted_nodes(extract: Extract, profile: Profile) -> pd.Series:
    """The `Access`, by node id, of the nodes that limit passage."""
    parts = [pd.Series(osm_tags.read_node_access(batch.tags, profile), batch.ids) for batch in extract.read_nodes()]
    access = pd.concat([pd.Series([], np.zeros(0, np.int64), np.int8), *parts])
    access = access[~access.index.duplicated(keep="last")]
    return access[~access.isin([Access.UNSPECIFIED, Access.ALLOWED])]


def _split_ways(way_nodes: Ragged, points: FloatArray, restricted_node_ids: IntArray) -> _Links:
    """Splits at shared and restricted nodes, and around nodes without a location."""
    way_rows, node_ids = way_nodes.row_indices, way_nodes.values
    distinct = np.flatnonzero(np.append(True, (np.diff(way_rows) != 0) | (np.diff(node_ids) != 0)))
    way_rows, node_ids, points = way_rows[distinct], node_ids[distinct], points[distinct]
    is_located = ~np.isnan(points[:, 0])
    has_next = np.append((np.diff(way_rows) == 0) & is_located[1:] & is_located[:-1], False)
    is_used = has_next | np.roll(has_next, 1)
    is_junction = np.isin(node_ids, restricted_node_ids)
    is_junction[is_used] |= pd.Index(node_ids[is_used]).duplicated(keep=False)
    first, last = split_into_links(has_next, is_junction)
    start_indices = distinct[first] - way_nodes.offsets[way_rows[first]]
    is_clipped = np.bincount(way_rows[~is_located], minlength=len(way_nodes.sizes)) > 0
    length_m = measure_links_m(points, first, last)
    return _Links(first, last, length_m, way_rows[first], start_indices, node_ids, points, is_clipped)


def _classify_nodes(access: IntArray, end_nodes: IntArray) -> tuple[BoolArray, BoolArray]:
    """Marks the barriers, which nothing passes, and the gates, which make their two links destination-only.

    A private node at a junction is a barrier, because no set of links could express its rule.
    """
    degrees = np.bincount(end_nodes.ravel())
    is_barrier = (access == Access.DENIED) | ((access == Access.PRIVATE) & (degrees > 2))
    return is_barrier, osm_tags.is_destination_only(access) & (degrees == 2)


def _build_edges(
    ways: pa.Table, links: _Links, end_nodes: IntArray, node_ids: IntArray, has_gate: BoolArray, origin: str
) -> tuple[dict[str, pa.Array], WayGraph]:
    """`end_nodes` holds the index in `node_ids` of each link's first and last node."""
    link, is_backward = list_directed_edges(
        *(ways[name].to_numpy()[links.way_rows] for name in ("forward_open", "backward_open"))
    )
    check_count(origin, len(link), MAX_EDGES, "edges")
    way_rows = links.way_rows[link]
    way_ids = ways["id"].to_numpy()[way_rows]

    def take_directed(name: str) -> np.ndarray:
        forward, backward = (ways[f"{direction}_{name}"].to_numpy()[way_rows] for direction in ("forward", "backward"))
        return np.where(is_backward, backward, forward)

    source, target = np.where(is_backward, end_nodes[::-1, link], end_nodes[:, link])
    first, last = links.first[link], links.last[link]
    starts, ends = np.where(is_backward, last, first), np.where(is_backward, first, last)
    point_rows = list_line_rows(starts, ends)
    is_ferry = ways["is_ferry"].to_numpy()[way_rows]
    columns = {
        "edge_id": _compute_edge_ids(way_ids, 2 * links.start_indices[link] + is_backward, origin),
        "source": node_ids[source],
        "target": node_ids[target],
        "length_m": links.length_m[link],
        "speed_kph": np.where(is_ferry, _compute_ferry_speeds_kph(ways, links)[way_rows], take_directed("speed_kph")),
        **{name: ways[name].take(way_rows).combine_chunks() for name in ("highway", "name", "ref", "junction")},
        "osm_way_id": way_ids,
        "osm_node_ids": build_list_column(point_rows.offsets, links.node_ids[point_rows.values]),
        "destination_only": take_directed("destination_only") | has_gate[link],
        "geometry": encode_lines(links.points, starts, ends),
    }
    arrays = {name: pa.array(column, from_pandas=True) for name, column in columns.items()}
    return arrays, WayGraph(way_ids, link, source, target, len(node_ids))


def _compute_ferry_speeds_kph(ways: pa.Table, links: _Links) -> FloatArray:
    """For each way. `duration` covers the whole way, so it says nothing of a clipped one."""
    speeds_kph = 3.6 * np.bincount(links.way_rows, links.length_m, len(ways)) / ways["duration_s"].to_numpy()
    return np.where((speeds_kph > 0) & ~links.is_clipped, speeds_kph, FERRY_SPEED_KPH)


def _compute_edge_ids(way_ids: IntArray, indices_in_way: IntArray, origin: str) -> IntArray:
    """An id depends only on its way and the node at which it starts."""
    ids_per_way = max(_IDS_PER_WAY, 10 ** len(str(indices_in_way.max())))
    if int(np.abs(way_ids).max()) >= np.iinfo(np.int64).max // ids_per_way:
        raise InputError(f"{origin} has way ids too large for 64-bit edge ids. Run `osmium renumber` on it.")
    return np.where(way_ids < 0, -1, 1) * (np.abs(way_ids) * ids_per_way + indices_in_way)
