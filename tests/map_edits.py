"""Edits a network as a new version of its map would, and keeps the true correspondence."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from shapely.ops import substring

from mobility import Network


class EditedNetwork(NamedTuple):
    network: Network
    # The new ids of each old edge id, in driving order. A removed edge has none.
    edge_ids: dict

    def convert_route(self, edge_ids):
        return [new_id for old_id in edge_ids for new_id in self.edge_ids[old_id]]


def edit_network(network, *, split_fraction=0.0, removed_rows=(), shift_m=0.0, seed=0):
    """Shuffles the rows and all ids, removes edges, splits roads in both directions, and moves every point a little."""
    rng, shapes = np.random.default_rng(seed), network.shapes
    edges = network.edges.to_pandas().drop(columns=["forbidden_turns", "forbidden_paths"], errors="ignore")
    rows = np.arange(len(edges))
    points = np.column_stack([shapes.lon, shapes.lat])
    edges["geometry"] = shapely.linestrings(
        points, indices=np.arange(network.edge_count).repeat(np.diff(shapes.offsets))
    )[rows]
    edges["source"], edges["target"], edges["length_m"] = (
        network.source[rows],
        network.target[rows],
        network.length_m[rows],
    )
    pairs = np.unique(np.sort(edges[["source", "target"]], axis=1), axis=0, return_inverse=True)[1]
    is_split = (rng.random(len(edges)) < split_fraction)[pairs] & (edges["length_m"] > 1)
    fractions = rng.uniform(0.2, 0.8, len(edges))[pairs]
    positions, split_nodes, new_edges = list(zip(network.lon, network.lat, strict=True)), {}, []
    for row, edge in edges.drop(index=list(removed_rows)).to_dict("index").items():
        if not is_split[row]:
            new_edges.append(edge)
            continue
        fraction = fractions[row] if edge["source"] < edge["target"] else 1 - fractions[row]
        first, second = (substring(edge["geometry"], *span, normalized=True) for span in ((0, fraction), (fraction, 1)))
        node = split_nodes.setdefault((pairs[row], *np.round(first.coords[-1], 8)), len(positions))
        positions += [first.coords[-1]] * (node == len(positions))
        new_edges += [
            edge | {"target": node, "geometry": first, "length_m": edge["length_m"] * fraction},
            edge | {"source": node, "geometry": second, "length_m": edge["length_m"] * (1 - fraction)},
        ]

    def shift_points(points):
        """A smooth displacement, so that points which coincide move together."""
        return points + shift_m / 111_000 * np.sin(3000 * points[:, ::-1] + seed)

    edges, node_ids = pd.DataFrame(new_edges), rng.permutation(len(positions))
    old_ids, edges["edge_id"] = edges["edge_id"].tolist(), rng.permutation(len(edges))
    edge_ids = {old_id: [] for old_id in network.edges["edge_id"].to_pylist()}
    for old_id, new_id in zip(old_ids, edges["edge_id"].tolist(), strict=True):
        edge_ids[old_id].append(new_id)
    edges["source"], edges["target"] = node_ids[edges["source"]], node_ids[edges["target"]]
    edges["geometry"] = shapely.to_wkb(shapely.transform(edges["geometry"].to_numpy(), shift_points))
    lon, lat = shift_points(np.array(positions)).T
    nodes = pd.DataFrame({"node_id": node_ids, "lon": lon, "lat": lat})
    tables = nodes.sort_values("node_id", ignore_index=True), edges.sort_values("edge_id", ignore_index=True)
    return EditedNetwork(Network(*tables, "The edited network"), edge_ids)
