"""Determines whether each row of a layer is one direction of a road, or the whole road."""

import operator
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError, InputError
from mobility.kernels.arrays import BoolArray, FloatArray
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.options import NetworkOptions, format_option_hint
from mobility.network.readers.osm.tags import ONEWAY_BACKWARD, ONEWAY_FORWARD, TWO_WAY, implies_oneway, is_in

_ONEWAY_COLUMNS = ("oneway", "is_oneway")
_RULE = re.compile(r"\s*(.+?)\s*(<=|>=|==|!=|=|<|>)\s*(.*?)\s*")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# Shares of rows with a reverse twin. A layer with a row for each road has almost none. One with a row for each
# direction has one for every two-way road, except a few at the map's boundary.
MAX_UNDIRECTED_TWIN_SHARE = 0.05
_MIN_DIRECTED_TWIN_SHARE, _MIN_TWO_WAY_TWIN_SHARE = 0.2, 0.8


def read_row_directions(
    layer: Layer, has_twin: BoolArray, options: NetworkOptions, origin: str
) -> tuple[BoolArray, BoolArray]:
    """Whether each row is open forward, and backward. `has_twin` marks rows that another row repeats in reverse.

    Raises AmbiguousValueError if neither the layer nor `options` settles that.
    """
    all_rows = np.ones(len(layer), bool)
    if options.oneway or options.backward:
        if options.directed:
            raise InputError("`directed` makes every row one-way, and cannot be combined with `oneway` or `backward`.")
        return _apply_declared_rules(layer, options, origin)
    if options.directed:
        return all_rows, ~all_rows
    if options.profile is not None and not options.profile.is_vehicle:
        return all_rows, ~has_twin
    column = layer.find_column(*_ONEWAY_COLUMNS)
    if options.directed is False:
        return (all_rows, all_rows) if column is None else decode_oneway_column(layer, column, origin)
    if column is None:
        # Only OSMnx's undirected graphs have `from`.
        is_osmnx_digraph = all(map(layer.find_column, ("u", "v", "key"))) and not layer.find_column("from")
        if has_twin.mean() >= _MIN_DIRECTED_TWIN_SHARE or is_osmnx_digraph:
            return all_rows, ~all_rows
        evidence = f"has no one-way column, and {has_twin.mean():.0%} of its rows have a reverse twin"
        raise _build_ambiguity_error(layer, origin, evidence)
    try:
        is_forward_open, is_backward_open = decode_oneway_column(layer, column, origin)
    except AmbiguousValueError:
        if has_twin.mean() >= _MIN_DIRECTED_TWIN_SHARE:
            return all_rows, ~all_rows
        raise
    two_way_has_twin = has_twin[is_forward_open & is_backward_open]
    if not len(two_way_has_twin) or two_way_has_twin.mean() <= MAX_UNDIRECTED_TWIN_SHARE:
        return is_forward_open, is_backward_open
    if two_way_has_twin.mean() >= _MIN_TWO_WAY_TWIN_SHARE:
        return all_rows, ~all_rows
    raise _build_ambiguity_error(
        layer, origin, f"has a reverse twin for {two_way_has_twin.mean():.0%} of its two-way rows"
    )


def decode_oneway_column(layer: Layer, column: str, origin: str) -> tuple[BoolArray, BoolArray]:
    """Reads OpenStreetMap's values, booleans, and the codes F, T, B and FT, TF."""
    codes = pc.utf8_lower(pc.utf8_trim_whitespace(layer.get_text(column))).fill_null("")
    # Of the list that OSMnx writes for a merged edge, the first value counts.
    codes = pc.replace_substring_regex(codes, r"^\['?([^,'\]]*).*", r"\1")
    forward, backward, two_way = [*ONEWAY_FORWARD, "ft"], [*ONEWAY_BACKWARD, "tf"], [*TWO_WAY, "b", "both"]
    # Without B, T and F may mean true and false. Beside FT and TF, N closes a road.
    if is_in(codes, ["b"]).any():
        forward, backward = [*forward, "f"], [*backward, "t"]
    elif not is_in(codes, ["ft", "tf"]).any():
        forward, two_way = [*forward, "y"], [*two_way, "n"]
    is_unknown = ~is_in(codes, [*forward, *backward, *two_way, "", "nan", "none", "reversible"])
    if is_unknown.any():
        row = int(is_unknown.argmax())
        hint = format_option_hint(f'oneway="{column} = VALUE"', f'--oneway "{column} = VALUE"')
        raise AmbiguousValueError(
            f"{origin}, column `{column}`, row {row + 1}: {layer.get_text(column)[row].as_py()!r} is ambiguous. To "
            f"select the one-way rows, {hint}. `backward` selects those that run against their line."
        )
    is_implied = implies_oneway(layer.get_text("highway"), layer.get_text("junction")) & ~is_in(codes, two_way)
    is_usable, is_reversed = ~is_in(codes, ["reversible"]), is_in(codes, backward)
    return is_usable & ~is_reversed, is_usable & (is_reversed | ~(is_in(codes, forward) | is_implied))


def _build_ambiguity_error(layer: Layer, origin: str, evidence: str) -> AmbiguousValueError:
    cost_column, rule = layer.find_column("reverse_cost", "reverse_co"), "COLUMN = VALUE"
    if cost_column is not None and not pa.types.is_string((costs := layer.get_column(cost_column)).type):
        rule = f"{cost_column} < 0" if (_parse_numbers(costs) < 0).any() else f"{cost_column} >= 1e6"
    return AmbiguousValueError(
        f"{origin} does not say whether its rows are directed: it {evidence}. Convert it once with `mobility network "
        f"convert` and --directed if each row is one direction of a road, --two-way if each is a two-way road, or "
        f'--oneway "{rule}" to select the one-way roads. In Python, pass `directed=True`, `directed=False` or '
        f"`oneway=...` to `read_network`. {layer.describe_columns()}"
    )


def _apply_declared_rules(layer: Layer, options: NetworkOptions, origin: str) -> tuple[BoolArray, BoolArray]:
    is_forward_open = is_backward_open = np.ones(len(layer), bool)
    if options.oneway and _RULE.fullmatch(options.oneway):
        is_backward_open = ~_evaluate_rule(layer, options.oneway, origin)
    elif options.oneway:
        column = layer.require_column(options.oneway, origin)
        is_forward_open, is_backward_open = decode_oneway_column(layer, column, origin)
    is_reversed = _evaluate_rule(layer, options.backward, origin) if options.backward else np.zeros(len(layer), bool)
    return is_forward_open & ~is_reversed, is_backward_open | is_reversed


def _evaluate_rule(layer: Layer, rule: str, origin: str) -> BoolArray:
    """Marks the rows that match a rule such as `COST >= 1e6` or `DIR = F,FT`. A null matches only `!=`."""
    parsed = _RULE.fullmatch(rule)
    if parsed is None:
        raise InputError(f"Invalid rule {rule!r}: expected one like `DIR = T` or `COST < 0`.")
    column, comparison = layer.get_column(layer.require_column(parsed[1], origin)), parsed[2]
    operands = pa.array([operand.strip(" '\"").lower() for operand in parsed[3].split(",")])
    if comparison in _COMPARISONS:
        if len(operands) > 1 or np.isnan(bound := _parse_numbers(operands)[0]):
            raise InputError(f"Invalid rule {rule!r}: {comparison} must be followed by one number.")
        matches = _COMPARISONS[comparison](_parse_numbers(column), bound)
    else:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string())))
        is_equal = is_in(text, operands.to_pylist()) | np.isin(_parse_numbers(column), _parse_numbers(operands))
        matches = is_equal != (comparison == "!=")
    if not matches.any():
        examples = ", ".join(map(str, column.unique()[:10].to_pylist()))
        raise InputError(f"{origin}: no row matches the rule {rule!r}. The column holds values such as {examples}.")
    return matches


def _parse_numbers(column: pa.Array) -> FloatArray:
    return pd.to_numeric(column.to_pandas(), errors="coerce").to_numpy(np.float64)
