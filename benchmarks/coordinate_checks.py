"""Measures how often the coordinate checks reject GCJ-02 and valid input, and their CPU time, by number of points.

python -m benchmarks.coordinate_checks ../shared/data
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import mobility
from mobility.errors import CoordinateError
from mobility.geo.spatial_index import compute_edge_distances_m
from mobility.kernels.arrays import FloatArray
from mobility.network.coordinate_checks import check_coordinates
from mobility.network.graph import Network

# Points in a request, and requests drawn.
REQUEST_COUNTS = {2: 1000, 6: 1000, 10: 1000, 20: 500, 40: 300, 200: 30}
SETBACK_RANGE_M = (10, 60)


def measure_rejections(network: Network, points: FloatArray, point_count: int, consecutive: bool) -> tuple[int, float]:
    """Returns the number of rejected requests and the mean CPU time of a check in milliseconds."""
    rng, rejected_count, cpu_s = np.random.default_rng(0), 0, 0.0
    for _ in range(REQUEST_COUNTS[point_count]):
        rows = rng.integers(len(points), size=point_count)
        lon, lat = points[(rows[0] + np.arange(point_count)) % len(points) if consecutive else rows].T
        snap_distances_m = compute_edge_distances_m(
            network.segment_index, *network.projection.to_metres(lon, lat), 500.0
        )
        start_s = time.process_time()
        try:
            check_coordinates(network, lon, lat, snap_distances_m, "The request")
        except CoordinateError:
            rejected_count += 1
        cpu_s += time.process_time() - start_s
    return rejected_count, 1000 * cpu_s / REQUEST_COUNTS[point_count]


def generate_inputs(data_directory: Path) -> Iterator[tuple[str, Network, FloatArray, bool]]:
    rng = np.random.default_rng(0)
    for city in "chengdu", "sf":
        network = mobility.read_network(data_directory / city / "network")
        table = pd.read_parquet(data_directory / city / "endpoints.parquet")
        points = table[["origin_lon", "origin_lat", "destination_lon", "destination_lat"]].to_numpy().reshape(-1, 2)
        yield f"{city}, trip endpoints", network, points, False
        angles, setbacks_m = rng.uniform(0, 2 * np.pi, len(points)), rng.uniform(*SETBACK_RANGE_M, len(points))
        points_m = network.projection.to_metres(*points.T) + setbacks_m * np.stack([np.cos(angles), np.sin(angles)])
        yield f"{city}, simulated addresses", network, np.column_stack(network.projection.to_degrees(*points_m)), False
        if city == "chengdu":
            fixes = pd.read_csv(data_directory / "formats/chengdu_gcj02.csv").set_index("trip_id")[["lon", "lat"]]
            yield "chengdu, GCJ-02 trip endpoints", network, fixes.groupby("trip_id").nth([0, -1]).to_numpy(), False
            yield "chengdu, GCJ-02 consecutive fixes", network, fixes.to_numpy(), True


def main(data_directory: Path) -> None:
    for name, network, points, consecutive in generate_inputs(data_directory):
        print(name)
        for point_count, request_count in REQUEST_COUNTS.items():
            rejected_count, cpu_ms = measure_rejections(network, points, point_count, consecutive)
            print(f"  {point_count:3} points: {rejected_count} of {request_count} rejected, {cpu_ms:.3f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
