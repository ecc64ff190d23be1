"""Counts, bounds and components of a network."""

from mobility.network.components import label_components
from mobility.network.graph import Network
from mobility.network.subnetworks import find_largest_component


def summarize_network(network: Network) -> dict[str, str]:
    """Formatted statistics by label."""
    roads, shapes = network.unrestricted, network.unrestricted.shapes
    weak = label_components(roads.source, roads.target, roads.node_count, "weak")
    strong = label_components(roads.source, roads.target, roads.node_count, "strong")
    is_in_largest, path_sizes = find_largest_component(network), network.forbidden_paths.sizes
    return {
        "Profile": network.profile,
        "Nodes": f"{roads.node_count:,}",
        "Directed edges": f"{roads.edge_count:,}",
        "One-way edges": f"{(~network.has_reverse_edge).sum():,}",
        "Destination-only edges": f"{network.is_destination_only[: roads.edge_count].sum():,}",
        "Length of edges": f"{roads.length_m.sum() / 1000:,.1f} km",
        "Longitude": f"{shapes.lon.min():.5f} to {shapes.lon.max():.5f}",
        "Latitude": f"{shapes.lat.min():.5f} to {shapes.lat.max():.5f}",
        "Forbidden turns": f"{(path_sizes == 2).sum():,}",
        "Forbidden longer paths": f"{(path_sizes > 2).sum():,}",
        "Weak components": f"{weak.max() + 1:,}; the largest has {(weak == 0).sum():,} nodes",
        "Strong components": f"{strong.max() + 1:,}; the largest has {(strong == 0).sum():,} nodes",
        "Edges that all reach each other": f"{is_in_largest.sum():,} ({is_in_largest.mean():.1%})",
        **{f"Not used: {reason}": f"{count:,}" for reason, count in network.left_out.items()},
    }
