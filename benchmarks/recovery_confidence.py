"""Fits the coefficients of `confidence` on tuning data, and measures its calibration on held-out data.

python -m benchmarks.recovery_confidence fit MODEL
python -m benchmarks.recovery_confidence reliability MODEL
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import typer
from scipy.optimize import minimize
from scipy.special import log_expit

import mobility
from benchmarks.measuring import DATA
from benchmarks.recovery_missing_roads import MAX_INVENTED_M, measure_invented_m, prepare_experiment, read_chengdu_split
from mobility.cli.display import print_table
from mobility.kernels.arrays import BoolArray, FloatArray
from mobility.matching.evaluation import TripRoutes, downsample_fixes
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.model import RouteModel
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import GPS

_MIN_PRECISION = 0.9
_INTERVALS_S = (0, 30, 60, 120, 240)
_BIN_EDGES = np.array([0.5, 0.7, 0.8, 0.9, 0.95])
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class LabelledParts(NamedTuple):
    features: FloatArray
    confidence: FloatArray
    is_correct: BoolArray
    has_invented_road: BoolArray


def _label_parts(matcher: Matcher, network: Network, gps: pa.Table, reference: pa.Table) -> LabelledParts:
    """`reference` has one route on `network` for each trip."""
    recovery = matcher.recover(conform_table(gps, GPS))
    rows = np.flatnonzero(recovery.edges.sizes)
    routes, part_indices = recovery.build_route_table().take(rows), np.arange(len(rows))
    part_references = reference.take(pc.index_in(routes["trip_id"], reference["trip_id"].combine_chunks()))
    recovered, expected = (
        TripRoutes(PartialRoutes.from_table(network, table), part_indices, len(rows))
        for table in (routes, part_references)
    )
    has_invented_road = measure_invented_m(network, routes, reference, whole_edges=False) > MAX_INVENTED_M
    is_correct = (recovered.compute_overlap(network, expected).precision >= _MIN_PRECISION) & ~has_invented_road
    features = recovery.matches.parts["features"][rows]
    return LabelledParts(features, recovery.confidence[rows], is_correct, has_invented_road)


def _label_chengdu(model: RouteModel, use_model: bool, split: str, seeds: range) -> Iterator[LabelledParts]:
    """On the complete map at each interval, and at 30 s and 60 s on maps that lack some driven streets."""
    (gps, reference), network = read_chengdu_split(split), model.network
    matcher = Matcher(model if use_model else network)
    for interval_s in _INTERVALS_S:
        yield _label_parts(matcher, network, downsample_fixes(gps, interval_s), reference)
    for seed in seeds:
        experiment = prepare_experiment(network, model if use_model else None, gps, reference, seed)
        for interval_s in (30, 60):
            yield _label_parts(experiment.matcher, network, downsample_fixes(experiment.gps, interval_s), reference)


def _label_tracks(first: int) -> Iterator[LabelledParts]:
    """Every second track, starting at `first`."""
    for directory in sorted((DATA / "tracks").iterdir())[first::2]:
        network, gps = mobility.read_network(directory / "network"), conform_table(directory / "gps.parquet", GPS)
        gps = gps.select(["time", "lon", "lat"]).append_column("trip_id", pa.array(np.zeros(len(gps), int)))
        reference = mobility.read_table(directory / "truth.parquet", "routes")
        reference, matcher = pa.table({"trip_id": [0], "edges": reference["edges"]}), Matcher(network)
        for interval_s in _INTERVALS_S:
            yield _label_parts(matcher, network, downsample_fixes(gps, interval_s), reference)


def _concatenate(*groups: LabelledParts) -> LabelledParts:
    return LabelledParts(*map(np.concatenate, zip(*groups, strict=True)))


def _fit_logistic_regression(parts: LabelledParts) -> FloatArray:
    signed_features = parts.features * np.where(parts.is_correct, 1, -1)[:, None]
    return minimize(lambda weights: -log_expit(signed_features @ weights).mean(), np.zeros(parts.features.shape[1])).x


@app.command("fit")
def fit_coefficients(model: Path) -> None:
    """Prints the coefficients for mobility/matching/diagnostics/confidence.py."""
    route_model = RouteModel.load(model)
    network_parts = _concatenate(*_label_chengdu(route_model, False, "valid", range(4)), *_label_tracks(0))
    learned_parts = _concatenate(*_label_chengdu(route_model, True, "valid", range(4)))
    for name, parts in (("NETWORK", network_parts), ("LEARNED", learned_parts)):
        print(f"{name}_COEFFICIENTS = {tuple(_fit_logistic_regression(parts).round(4).tolist())}")


@app.command("reliability")
def measure_reliability(model: Path) -> None:
    """For each range of confidence on held-out data: the mean confidence, and the share of correct parts."""
    route_model, seeds = RouteModel.load(model), range(100, 104)
    datasets = {
        "Chengdu, network": _label_chengdu(route_model, False, "test", seeds),
        "Chengdu, model": _label_chengdu(route_model, True, "test", seeds),
        "Tracks, network": _label_tracks(1),
    }
    rows = [["Data", "From", "Parts", "Confidence %", "Correct %", "Invented %"]]
    for name, groups in datasets.items():
        parts = _concatenate(*groups)
        bins = np.digitize(parts.confidence, _BIN_EDGES)
        for index in np.unique(bins):
            means = (float(100 * values[bins == index].mean()) for values in parts[1:])
            rows.append([name, f"{np.append(0, _BIN_EDGES)[index]:.2f}", int((bins == index).sum()), *means])
    print_table(rows)


if __name__ == "__main__":
    app()
