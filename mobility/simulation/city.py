"""A simulated city: an irregular street grid with avenues, one-way streets, and a river with few bridges."""

import numpy as np
import pyarrow as pa

from mobility.geo.geodesy import Projection
from mobility.network.graph import Network

_BLOCK_LENGTH_M = 180.0
_AVENUE_SPACING_BLOCKS = 5
_MISSING_STREET_SHARE = 0.08


def simulate_city(blocks: int = 30, seed: int = 0, lon: float = -30.0, lat: float = 40.0) -> Network:
    """A city of `blocks` by `blocks` junctions, centred by default in the Atlantic."""
    rng, node_count = np.random.default_rng(seed), blocks**2
    row, column = np.divmod(np.arange(node_count), blocks)
    x_m, y_m = (np.stack([column, row]) - blocks / 2 + rng.normal(0, 0.13, (2, node_count))) * _BLOCK_LENGTH_M
    y_m += 1.5 * _BLOCK_LENGTH_M * np.sin(column / 5)
    node_lon, node_lat = Projection.from_points(np.array([lon]), np.array([lat])).to_degrees(x_m, y_m)

    # Each candidate street segment runs east or north from its start node.
    eastward_starts, northward_starts = np.flatnonzero(column < blocks - 1), np.flatnonzero(row < blocks - 1)
    starts = np.append(eastward_starts, northward_starts)
    ends = np.append(eastward_starts + 1, northward_starts + blocks)
    street_index = np.append(row[eastward_starts], column[northward_starts])
    is_avenue = street_index % _AVENUE_SPACING_BLOCKS == 2
    is_primary = street_index % (2 * _AVENUE_SPACING_BLOCKS) == 2
    highway = np.where(is_avenue, np.where(is_primary, "primary", "secondary"), "residential")
    crosses_river = (row[starts] == blocks // 2) & (row[ends] > row[starts])
    exists = is_avenue | (~crosses_river & (rng.random(len(starts)) > _MISSING_STREET_SHARE))
    has_forward, has_backward = exists & (street_index % 10 != 4), exists & (street_index % 10 != 5)
    source = np.append(starts[has_forward], ends[has_backward])
    return Network(
        pa.table({"node_id": np.arange(node_count), "lon": node_lon, "lat": node_lat}),
        pa.table(
            {
                "edge_id": np.arange(len(source)),
                "source": source,
                "target": np.append(ends[has_forward], starts[has_backward]),
                "highway": np.append(highway[has_forward], highway[has_backward]),
            }
        ),
        "The simulated city",
    )
