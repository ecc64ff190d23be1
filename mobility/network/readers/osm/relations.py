"""Converts OpenStreetMap's restriction relations to forbidden paths."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import product

import pyarrow.compute as pc

from mobility.kernels.arrays import IntArray
from mobility.network.profiles import Profile
from mobility.network.readers.osm.extract import ObjectBatch, parse_members
from mobility.network.readers.osm.tags import get_qualified_tag
from mobility.network.readers.turn_paths import WayGraph
from mobility.network.restrictions import EdgePath

_TURNS = ("left_turn", "right_turn", "straight_on", "u_turn")
_RESTRICTION_TYPES = {"no_entry", "no_exit", *(f"{prefix}_{turn}" for prefix in ("no", "only") for turn in _TURNS)}
_MAX_MEMBERS = 100


def resolve_restrictions(
    relations: Iterable[ObjectBatch], graph: WayGraph, node_ids: IntArray, profile: Profile, left_out: Counter[str]
) -> Iterator[EdgePath]:
    """Counts in `left_out` the relations that are not applied. `node_ids` is sorted.

    A plain `restriction` tag applies at all times, even beside deprecated keys such as `hour_on`.
    """
    for batch in relations:
        types = get_qualified_tag(batch.tags, "restriction", profile)
        exemptions = pc.split_pattern_regex(batch.tags["except"].fill_null(""), r"\s*;\s*")
        columns = (column.to_pylist() for column in (types, exemptions, batch.references))
        for restriction_type, exempt_modes, members in zip(*columns, strict=True):
            if restriction_type not in _RESTRICTION_TYPES or set(exempt_modes) & set(profile.access_keys):
                left_out["turn restrictions for certain times or other vehicles"] += 1
            elif paths := _find_member_paths(graph, node_ids, members, restriction_type.endswith("u_turn")):
                yield from graph.find_deviations(paths) if restriction_type.startswith("only_") else paths
            else:
                left_out["turn restrictions that match no unique path"] += 1


def _find_member_paths(graph: WayGraph, node_ids: IntArray, members: str, is_u_turn: bool) -> list[EdgePath]:
    """The path from each `from` way to each `to` way, where there is exactly one."""
    ids_by_role: dict[tuple[str, str], list[int]] = {}
    for object_type, object_id, role in parse_members(members):
        ids_by_role.setdefault((object_type, role), []).append(object_id)
    from_ways, to_ways, via_nodes, via_ways = (
        ids_by_role.get(role, []) for role in (("w", "from"), ("w", "to"), ("n", "via"), ("w", "via"))
    )
    if len(from_ways) + len(to_ways) + len(via_ways) > _MAX_MEMBERS or len(via_nodes) + bool(via_ways) != 1:
        return []
    node = int(node_ids.searchsorted(via_nodes[0])) % len(node_ids) if via_nodes else -1
    if via_nodes and node_ids[node] != via_nodes[0]:
        return []
    member_paths = []
    for from_way, to_way in product(from_ways, to_ways):
        if via_ways:
            paths = graph.find_paths_via_ways(from_way, set(via_ways), to_way)
        else:
            paths = graph.find_paths_via_node(from_way, node, to_way)
        if from_way == to_way and via_nodes:
            # Within one way, the restriction's type tells a U-turn from going straight on.
            member_paths += [path for path in paths if (graph.link[path[0]] == graph.link[path[1]]) == is_u_turn]
        elif len(paths) == 1:
            member_paths += paths
    return member_paths
