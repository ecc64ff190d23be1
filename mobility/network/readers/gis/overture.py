"""Builds a network's tables from Overture Maps' transportation segments.

Overture describes a segment by lists of rules. The last rule that matches a traveller and a position applies.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, compute_offsets
from mobility.network.profiles import FERRY, Profile
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.gis.topology import LayerLinks, connect_by_geometry
from mobility.network.readers.links import list_directed_edges, measure_links_m
from mobility.network.readers.osm.speeds import FERRY_SPEED_KPH, KPH_PER_MPH
from mobility.network.readers.osm.tags import Access, is_destination_only, is_in
from mobility.network.readers.turn_paths import WayGraph
from mobility.network.restrictions import EdgePath, build_restriction_columns

type Rule = dict[str, Any]

_HEADINGS = ("forward", "backward")
_LOCAL_PURPOSES = {"at_destination", "as_customer", "to_deliver"}


class _LinkRanges(NamedTuple):
    """Row `r` has the links `offsets[r] .. offsets[r + 1]`. Each covers a range of its segment, from 0 to 1."""

    offsets: IntArray
    starts: FloatArray
    ends: FloatArray

    def get_links(self, row: int) -> range:
        return range(self.offsets[row], self.offsets[row + 1])


def is_overture_layer(layer: Layer) -> bool:
    return bool(layer.find_column("class") and is_in(layer.get_text("subtype"), ("road", "rail", "water")).any())


def build_overture_tables(
    layer: Layer, profile: Profile, origin: str, left_out: Counter[str]
) -> tuple[pa.Table, pa.Table]:
    """Returns the nodes and the edges. Raises InputError if a rule is malformed or no segment is usable."""
    try:
        rows = np.flatnonzero(_find_usable_segments(layer, profile, left_out))
        if not len(rows):
            raise InputError(f"{origin} has no roads that are open to the profile {profile.name!r}.")
        links = connect_by_geometry(layer.take(rows), origin, left_out)
        return links.nodes, _build_edges(links, profile, left_out)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"{origin} has a property that does not follow Overture's schema ({error!r}).") from None


def _find_usable_segments(layer: Layer, profile: Profile, left_out: Counter[str]) -> BoolArray:
    highways = _read_highways(layer)
    is_usable = _is_open_by_default(highways, profile)
    is_optional = is_in(highways, (*profile.optional_highways, FERRY)) & ~is_usable
    for row, rules in _parse_property(layer, "access_restrictions", np.flatnonzero(is_optional)):
        is_usable[row] = any(_evaluate_access(rules, profile, heading, False) > 0 for heading in _HEADINGS)
    is_road = highways.is_valid().to_numpy(zero_copy_only=False)
    for row, rules in _parse_property(layer, "road_flags"):
        if any({"is_under_construction", "is_abandoned"} & set(rule["values"]) for rule in rules):
            is_usable[row] = False
    left_out["rows that are not roads"] += int((~is_road).sum())
    left_out["rows of a class that this profile does not use"] += int((is_road & ~is_usable).sum())
    return is_usable


def _read_highways(layer: Layer) -> pa.Array:
    """Each segment's class as a `highway` value, or null for a railway. A `water` segment is a ferry route."""
    classes, subtypes = layer.get_text("class").fill_null("unknown"), layer.get_text("subtype")
    highways = pc.if_else(pc.equal(classes, "unknown"), "road", classes)
    is_link = is_in(layer.get_text("subclass"), ["link"])
    is_link &= is_in(classes, ("motorway", "trunk", "primary", "secondary", "tertiary"))
    highways = pc.if_else(is_link, pc.binary_join_element_wise(highways, "link", "_"), highways)
    ferries = pc.if_else(is_in(subtypes, ["water"]), FERRY, pa.scalar(None, pa.string()))
    return pc.if_else(is_in(subtypes, ["road"]), highways, ferries)


def _is_open_by_default(highways: pa.Array, profile: Profile) -> BoolArray:
    return is_in(highways, {*profile.default_highways, *(() if profile.is_motorized else [FERRY])}).copy()


def _build_edges(links: LayerLinks, profile: Profile, left_out: Counter[str]) -> pa.Table:
    layer, ranges, highways = links.layer, _compute_link_ranges(links), _read_highways(links.layer)
    is_default = _is_open_by_default(highways, profile)
    # Indexed by link and heading.
    access = np.full((len(links.rows), 2), Access.ALLOWED)
    speeds_kph = np.full((len(links.rows), 2), np.nan)
    speeds_kph[is_in(highways, [FERRY])[links.rows]] = FERRY_SPEED_KPH
    for row, rules in _parse_property(layer, "access_restrictions"):
        for link in ranges.get_links(row):
            covering = [rule for rule in rules if _is_link_covered(rule, ranges.starts[link], ranges.ends[link])]
            access[link] = [_evaluate_access(covering, profile, heading, is_default[row]) for heading in _HEADINGS]
    for row, rules in _parse_property(layer, "speed_limits"):
        for rule in (rule for rule in rules if rule.get("max_speed")):
            limit_kph = rule["max_speed"]["value"] * (KPH_PER_MPH if rule["max_speed"]["unit"] == "mph" else 1)
            covered = [
                link for link in ranges.get_links(row) if _is_link_covered(rule, ranges.starts[link], ranges.ends[link])
            ]
            speeds_kph[np.ix_(covered, [_is_rule_applicable(rule, profile, heading) for heading in _HEADINGS])] = (
                limit_kph
            )
    left_out["links closed to this profile"] += int((access == Access.DENIED).all(axis=1).sum())

    edge_links, is_backward = list_directed_edges(*(access != Access.DENIED).T)
    rows, headings = links.rows[edge_links], is_backward.astype(np.intp)
    segment_ids = layer.get_text("id") if layer.find_column("id") else layer.feature_ids
    names, refs = np.full((2, len(layer)), None, object)
    for row, value in _parse_property(layer, "names"):
        names[row] = value.get("primary")
    for row, routes in _parse_property(layer, "routes"):
        refs[row] = next((route["ref"] for route in routes if route.get("ref")), None)
    columns = links.build_edge_columns(segment_ids, edge_links, is_backward) | {
        "highway": highways.take(rows),
        "speed_kph": pa.array(speeds_kph[edge_links, headings], from_pandas=True),
        "name": pa.array(names[rows], pa.string()),
        "ref": pa.array(refs[rows], pa.string()),
        "destination_only": is_destination_only(access[edge_links, headings]),
        "profile": pa.repeat(profile.name, len(rows)),
    }
    graph = WayGraph(rows, edge_links, *links.orient_ends(edge_links, is_backward), len(links.nodes))
    paths = _resolve_transitions(links, ranges, graph, is_backward, profile, left_out)
    return pa.table(columns | build_restriction_columns(paths, columns["edge_id"]))


def _resolve_transitions(
    links: LayerLinks,
    ranges: _LinkRanges,
    graph: WayGraph,
    is_backward: BoolArray,
    profile: Profile,
    left_out: Counter[str],
) -> Iterator[EdgePath]:
    """Converts `prohibited_transitions`. Each lists the connectors and segments that may not follow its segment."""
    row_by_id = {segment_id: row for row, segment_id in enumerate(links.layer.get_text("id").to_pylist())}
    transitions = dict(_parse_property(links.layer, "prohibited_transitions"))
    connectors = dict(_parse_property(links.layer, "connectors", np.fromiter(transitions, np.int64)))
    for row, rules in transitions.items():
        own_links = ranges.get_links(row)
        nodes = np.append(links.source[own_links], links.target[own_links])
        node_fractions = np.append(ranges.starts[own_links], ranges.ends[own_links])
        fraction_by_connector = {entry["connector_id"]: entry["at"] for entry in connectors.get(row, ())}
        for rule in rules:
            headings = [_is_rule_applicable(rule, profile, heading) for heading in _HEADINGS]
            if not any(headings) or not (profile.is_vehicle or _get_condition(rule, "mode")):
                left_out["turn restrictions for certain times or other vehicles"] += 1
                continue
            *via_rows, to_row = (row_by_id.get(entry["segment_id"], -1) for entry in rule["sequence"])
            fraction, paths = fraction_by_connector.get(rule["sequence"][0]["connector_id"]), []
            if fraction is not None:
                node = nodes[np.abs(node_fractions - fraction).argmin()]
                if via_rows:
                    paths = graph.find_paths_via_ways(row, set(via_rows), to_row)
                else:
                    paths = graph.find_paths_via_node(row, node, to_row)
                paths = [
                    path
                    for path in paths
                    if graph.target[path[0]] == node
                    and headings[int(is_backward[path[0]])]
                    and _HEADINGS[int(is_backward[path[-1]])] == rule["final_heading"]
                ]
            left_out["turn restrictions that match no unique path"] += not paths
            yield from paths


def _evaluate_access(rules: list[Rule], profile: Profile, heading: str, is_open_by_default: bool) -> Access:
    access, is_wrong_way = Access.ALLOWED if is_open_by_default else Access.DENIED, False
    for rule in (rule for rule in rules if _is_rule_applicable(rule, profile, heading)):
        modes, purposes, statuses = (_get_condition(rule, name) for name in ("mode", "using", "recognized"))
        is_denied, is_conditional = rule["access_type"] == "denied", bool(purposes or statuses)
        if _get_condition(rule, "heading") and not is_conditional:
            # A one-way rule. An exception for residents, say, does not lift it.
            is_wrong_way = is_denied and (profile.is_vehicle or bool(modes))
        elif is_denied:
            access = access if is_conditional else Access.DENIED
        elif is_open_by_default or modes:
            is_local = bool(statuses or _LOCAL_PURPOSES & set(purposes))
            access = Access.DESTINATION if is_local else Access.DENIED if purposes else Access.ALLOWED
    return Access.DENIED if is_wrong_way else access


def _is_rule_applicable(rule: Rule, profile: Profile, heading: str) -> bool:
    """Rules for certain times or vehicle dimensions never apply."""
    modes = {"car" if key == "motorcar" else key for key in profile.access_keys}
    return (
        not (_get_condition(rule, "during") or _get_condition(rule, "vehicle"))
        and (_get_condition(rule, "heading") or heading) == heading
        and not modes.isdisjoint(_get_condition(rule, "mode") or modes)
    )


def _is_link_covered(rule: Rule, start: float, end: float) -> bool:
    """A rule must cover most of a link, but a denial also counts if most of it lies on the link."""
    rule_start, rule_end = rule.get("between") or (0, 1)
    extent = min(end - start, rule_end - rule_start) if rule.get("access_type") == "denied" else end - start
    return min(end, rule_end) - max(start, rule_start) >= extent / 2


def _get_condition(rule: Rule, name: str) -> Any:
    return (rule.get("when") or {}).get(name) or ()


def _compute_link_ranges(links: LayerLinks) -> _LinkRanges:
    lengths_m = measure_links_m(links.points, links.first, links.last)
    offsets, cumulative_m = compute_offsets(np.bincount(links.rows)), np.append(0, np.cumsum(lengths_m))
    row_start_m, row_length_m = cumulative_m[offsets[links.rows]], np.bincount(links.rows, lengths_m)[links.rows]
    starts, ends = ((along_m - row_start_m) / row_length_m for along_m in (cumulative_m[:-1], cumulative_m[1:]))
    return _LinkRanges(offsets, starts, ends)


def _parse_property(layer: Layer, name: str, rows: IntArray | None = None) -> Iterator[tuple[int, Any]]:
    """Those of `rows` that have a nested property, and its value: JSON text from GDAL, or structs from Parquet."""
    if (column_name := layer.find_column(name)) is not None:
        column = layer.table[column_name]
        is_valid = column.is_valid().to_numpy()
        rows = np.flatnonzero(is_valid) if rows is None else rows[is_valid[rows]]
        for row, value in zip(rows.tolist(), column.take(rows).to_pylist(), strict=True):
            yield row, json.loads(value) if isinstance(value, str) else value
