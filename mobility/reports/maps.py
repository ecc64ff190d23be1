"""Draws a network's edges and other lines, in its projected coordinates."""

from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from mobility.kernels.arrays import FloatArray, IntArray, ObjectArray, Ragged
from mobility.network.graph import Network

# Matplotlib has a high cost for each line, and rejects a very long one.
_MAX_EDGES_PER_LINE = 20_000


def draw_edges(
    axes: Axes, network: Network, edges: IntArray, line_starts: IntArray | None = None, **style: Any
) -> LineCollection:
    """`style` is passed to `LineCollection`, whose lines begin at the indices `line_starts` in `edges`."""
    shapes = network.shapes
    offsets, points = Ragged(shapes.offsets, np.arange(len(shapes.x_m))).take(edges)
    vertices = np.insert(np.column_stack([shapes.x_m[points], shapes.y_m[points]]), offsets[1:], np.nan, axis=0)
    line_starts = find_line_starts(np.zeros(len(edges))) if line_starts is None else line_starts
    lines = LineCollection(np.split(vertices, (offsets[line_starts] + line_starts)[1:]), capstyle="round", **style)
    axes.add_collection(lines)
    return lines


def find_line_starts(style_keys: FloatArray) -> IntArray:
    """Consecutive edges with equal `style_keys` are drawn as one line, with NaN between them."""
    is_new_style = np.diff(style_keys, prepend=np.nan) != 0
    return np.flatnonzero(is_new_style | (np.arange(len(style_keys)) % _MAX_EDGES_PER_LINE == 0))


def draw_lines(axes: Axes, network: Network, lines: ObjectArray, **style: Any) -> None:
    """Draws shapely lines that are in WGS84. `style` is passed to `LineCollection`."""
    points = np.column_stack(project_lines(network, lines))
    vertices = np.split(points, shapely.get_num_coordinates(lines).cumsum()[:-1])
    axes.add_collection(LineCollection(vertices, capstyle="round", **style))


def project_lines(network: Network, lines: ObjectArray) -> tuple[FloatArray, FloatArray]:
    """The x and y of all vertices, in metres."""
    return network.projection.to_metres(*shapely.get_coordinates(lines).T.copy())


def draw_surroundings(axes: Axes, network: Network, x_m: FloatArray, y_m: FloatArray) -> None:
    """Sets the view to a square around the points, and draws the roads in it in grey."""
    centre_x_m, centre_y_m = (x_m.min() + x_m.max()) / 2, (y_m.min() + y_m.max()) / 2
    radius_m = 0.55 * max(np.ptp(x_m), np.ptp(y_m)) + 100
    is_near = np.maximum(np.abs(network.x_m - centre_x_m), np.abs(network.y_m - centre_y_m)) < 1.5 * radius_m + 500
    edges = np.flatnonzero(is_near[network.source] | is_near[network.target])
    draw_edges(axes, network, edges, color="#d3d8dd", linewidth=0.6, zorder=0)
    axes.set_xlim(centre_x_m - radius_m, centre_x_m + radius_m)
    axes.set_ylim(centre_y_m - radius_m, centre_y_m + radius_m)
    axes.set_aspect("equal")
    axes.set_axis_off()
