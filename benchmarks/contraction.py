"""The CPU time of contraction with costs by length, on two real networks and on simulated grids.

python -m benchmarks.contraction [BLOCKS ...]

A grid is the hardest case, since no road stands out. The largest by default takes 8 minutes and 8 GB.
"""

import resource
import time
from itertools import chain

import typer

from benchmarks.measuring import DATA
from mobility import read_network
from mobility.network.shortest_paths.contraction import build_hierarchy
from mobility.routes.costs import compute_length_costs, mask_mid_road_u_turns
from mobility.simulation.city import simulate_city

_EXTRACTS = (DATA / "formats" / "porto" / "greater-porto.osm.pbf", DATA / "formats" / "osm" / "beijing.osm.pbf")


def measure_contraction(blocks: list[int] = typer.Argument([95, 300, 950])) -> None:  # noqa: B008
    # The first grid compiles the kernels.
    for network in chain([simulate_city(5)], map(read_network, _EXTRACTS), map(simulate_city, blocks)):
        turn_costs = mask_mid_road_u_turns(network, compute_length_costs(network).turns)
        start_s = time.process_time()
        arc_count = len(build_hierarchy(network.turns, turn_costs, network.spatial_ranks).neighbours)
        cpu_s, peak_gb = time.process_time() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{network.edge_count:,} edges: {cpu_s:.2f} CPU-s, {arc_count:,} arcs, peak {peak_gb:.1f} GB", flush=True)


if __name__ == "__main__":
    typer.run(measure_contraction)
