"""The Python API that the user docs show. A change to these signatures needs an upgrade step in the changelog."""

import inspect
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

import pytest

import mobility

DOCUMENTED_SIGNATURES = {
    "read_table": (
        "(data, kind, *, columns=None, datum='wgs84', zone=None, day_first=None, encoding=None, interval_s=None, "
        "time_format=None, decimal=None, layer=None, text_ids=False, bad_rows=None)"
    ),
    "read_network": (
        "(path, *, profile=None, directed=None, oneway=None, backward=None, columns=None, crs=None, layer=None, "
        "turn_restrictions=True, largest_component=False)"
    ),
    "evaluate_route_model": "(model, routes, *, baseline=None, observations=None, workers=None, address=None)",
    "train_route_model": (
        "(network, *, routes=None, gps=None, valid=None, preset='default', settings=None, workers=None, gpus=None, "
        "address=None)"
    ),
    "update_route_model": (
        "(model, *, network=None, routes=None, gps=None, half_life_days=180.0, workers=None, gpus=None, address=None)"
    ),
    "train_destination_model": (
        "(stays, *, unlabelled=None, preset='default', settings=None, workers=None, gpus=None, address=None)"
    ),
    "update_destination_model": "(model, stays, *, settings=None, workers=None, gpus=None, address=None)",
    "evaluate_destination_model": (
        "(model, stays, *, targets='last', truth=None, history=None, workers=None, address=None)"
    ),
    "aggregate_routes": "(network, routes, settings=None)",
    "RouteModel.score": "(self, routes)",
    "RouteModel.observe": "(self, routes)",
    "RouteModel.compute_matrix": "(self, origins, destinations=None, time=None, *, closed_edges=None)",
    "migrate_routes": "(routes, old_network, new_network)",
    "Network": "(nodes, edges, origin='The network')",
    "Matcher": "(roads, settings=None)",
    "Matcher.match": "(self, gps)",
    "Matcher.match_fixes": "(self, gps)",
    "RouteModel.load": "(path)",
    "RouteModel.save": "(self, path)",
    "RouteModel.predict": "(self, queries, *, search='exact', closed_edges=None, observations=None)",
    "DestinationModel.load": "(path)",
    "DestinationModel.save": "(self, path)",
    "DestinationModel.predict": "(self, stays, top=4, *, scores=False, history=None)",
    "DestinationModel.drop_stored_history": "(self)",
}


@pytest.mark.parametrize(("name", "expected"), DOCUMENTED_SIGNATURES.items(), ids=DOCUMENTED_SIGNATURES)
def test_documented_parameters_keep_their_names_order_and_defaults(name, expected):
    parameters = inspect.signature(attrgetter(name)(mobility)).parameters.values()
    unannotated = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    assert str(inspect.Signature(unannotated)) == expected


def test_the_package_exports_exactly_the_documented_names():
    types = {"AggregationSettings", "InputError", "TravelMatrix"}
    assert set(mobility.__all__) == {name.partition(".")[0] for name in DOCUMENTED_SIGNATURES} | types
    assert issubclass(mobility.InputError, ValueError)
    assert not hasattr(mobility, "unknown_name")


@pytest.mark.parametrize("name", sorted(set(mobility.__all__) - {"InputError"}))
def test_public_annotations_resolve_at_run_time_and_are_not_any(name):
    """`inspect.signature` evaluates annotations, and raises NameError on a name that only the type checker imports."""
    export = getattr(mobility, name)
    methods = inspect.getmembers(export, lambda member: inspect.isfunction(member) or inspect.ismethod(member))
    for function in [export, *(method for method_name, method in methods if not method_name.startswith("_"))]:
        parameters = inspect.signature(function).parameters.values()
        untyped_names = {parameter.name for parameter in parameters if parameter.annotation in (parameter.empty, Any)}
        assert untyped_names <= {"self"}, function


def test_importing_the_command_line_loads_no_heavy_library():
    script = "import sys, mobility.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numba", "pyarrow", "ray", "torch"} & set(modules) == set()


def test_the_reference_page_names_every_export():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert [name for name in mobility.__all__ if f"`{name}" not in page] == []
