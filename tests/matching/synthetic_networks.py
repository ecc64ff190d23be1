"""Small networks and simulated drives, laid out in metres. An edge's id is its two nodes, such as `0,0>1,0`."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import shapely

from mobility.geo.geodesy import Projection
from mobility.network.graph import Network

BLOCK_M = 200
START_S = 1_700_000_000


class SyntheticNetwork:
    def __init__(self, nodes, roads, centre=(13.4, 52.5)):
        """`nodes` maps a name to a point. A road is `(source, target)`, or `(source, target, id, bend points)`."""
        self.points = nodes
        self.projection = Projection.from_points(np.array([centre[0]]), np.array([centre[1]]))
        lon, lat = self.convert_to_degrees(list(nodes.values()))
        roads = [road if len(road) == 4 else (*road, ">".join(road), []) for road in roads]
        source, target, ids, _ = zip(*roads, strict=True)
        lines = [
            shapely.linestrings(*self.convert_to_degrees([nodes[a], *bends, nodes[b]])) for a, b, _, bends in roads
        ]
        self.network = Network(
            pa.table({"node_id": list(nodes), "lon": lon, "lat": lat}),
            pa.table({"edge_id": ids, "source": source, "target": target, "geometry": shapely.to_wkb(lines)}),
        )

    def convert_to_degrees(self, points):
        return self.projection.to_degrees(*np.array(points, float).reshape(-1, 2).T)

    def build_gps(self, points, times_s=None, *, every_s=5, **columns):
        """One trip, unless `columns` say otherwise."""
        lon, lat = self.convert_to_degrees(points)
        times_s = every_s * np.arange(len(lon)) if times_s is None else np.array(times_s, float)
        columns = columns or {"trip_id": np.ones(len(lon), int)}
        return pa.table({**columns, "time": START_S + times_s.astype(float), "lon": lon, "lat": lat})


def build_two_way_roads(*names):
    return [road for a, b in pairwise(names) for road in ((a, b), (b, a))]


def build_grid_network(size=6, **options):
    nodes = {f"{x},{y}": (x * BLOCK_M, y * BLOCK_M) for x in range(size) for y in range(size)}
    streets = [[f"{x},{y}" for x in range(size)] for y in range(size)]
    avenues = [[f"{x},{y}" for y in range(size)] for x in range(size)]
    return SyntheticNetwork(
        nodes, [road for names in streets + avenues for road in build_two_way_roads(*names)], **options
    )


def build_edge_ids(names):
    return [f"{a}>{b}" for a, b in pairwise(names.split())]


def sample_polyline(corners, step_m=50, noise_m=0, seed=0):
    """Points at even steps along a line, ends included."""
    corners = np.array(corners, float)
    corners_m = np.append(0, np.cumsum(np.hypot(*np.diff(corners, axis=0).T)))
    distances_m = np.linspace(0, corners_m[-1], round(corners_m[-1] / step_m) + 1)
    points = np.column_stack([np.interp(distances_m, corners_m, axis) for axis in corners.T])
    return points + np.random.default_rng(seed).normal(0, noise_m, points.shape)


def build_random_network(rng):
    """Has dead ends, one-way roads, chains, parallel and looped edges, edges without length, and islands."""
    nodes = {f"{x},{y}": rng.normal((150 * x, 150 * y), 30) for x in range(7) for y in range(7)}
    nodes["1,0"] = nodes["0,0"]
    pairs = [(f"{x},{y}", f"{x + dx},{y + 1 - dx}") for x in range(6) for y in range(6) for dx in (0, 1)]
    roads = []
    for a, b in [*pairs, *pairs[::9], ("3,3", "3,3")]:
        bends = [(nodes[a] + nodes[b]) / 2 + rng.normal(0, 20, 2)] if rng.random() < 0.3 else []
        for source, target in [[], [(a, b)], [(b, a)], [(a, b), (b, a)]][rng.choice(4, p=[0.3, 0.1, 0.1, 0.5])]:
            roads.append((source, target, len(roads), bends))
    return SyntheticNetwork(nodes, roads)


# A drive with two turns on the grid, from mid-block to mid-block.
CORNERS = [(100, 200), (600, 200), (600, 600), (900, 600)]
ROUTE = build_edge_ids("0,1 1,1 2,1 3,1 3,2 3,3 4,3 5,3")
