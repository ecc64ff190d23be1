"""Plots a network and its components."""

import numpy as np
from matplotlib.figure import Figure

from mobility.network.components import label_components
from mobility.network.graph import Network
from mobility.network.subnetworks import find_largest_component
from mobility.reports.maps import draw_edges


def plot_network(network: Network) -> Figure:
    unrestricted, is_in_largest = network.unrestricted, find_largest_component(network)
    weak_labels = label_components(unrestricted.source, unrestricted.target, unrestricted.node_count, "weak")[
        unrestricted.source
    ]
    is_connected = weak_labels == weak_labels[is_in_largest.argmax()]
    groups = (
        ("Strongly connected", "#44546a", is_in_largest),
        ("Connected in one direction only", "#e69f00", is_connected & ~is_in_largest),
        ("Disconnected", "#d7263d", ~is_connected),
    )
    figure = Figure(figsize=(10, 10))
    axes, width = figure.subplots(), float(np.clip(60 / np.sqrt(unrestricted.edge_count), 0.2, 1.2))
    for title, color, is_member in groups:
        if is_member.any():
            line_width = width if is_member is is_in_largest else 2 * width
            label = f"{title}: {is_member.sum():,} edges"
            draw_edges(axes, unrestricted, np.flatnonzero(is_member), color=color, linewidth=line_width, label=label)
    axes.autoscale_view()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda metres, _: f"{metres / 1000:g}")
    axes.set(aspect="equal", xlabel="km east of the centre", ylabel="km north of the centre")
    legend = axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(groups), frameon=False)
    for line in legend.get_lines():
        line.set_linewidth(2)
    return figure
