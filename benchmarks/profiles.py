"""Compares the ways and directions that each profile opens with those of OSRM's car, bicycle and foot profiles.

`osrm-extract` runs OSRM's own Lua profile inside a wrapper that records its result for each way. Agreement is the
length of the directed ways that both open, over the length of those that either opens.
"""

import argparse
import subprocess
from collections import Counter
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import osmium
import pandas as pd

from benchmarks.measuring import DATA
from mobility import read_network
from mobility.geo.geodesy import compute_haversine_m

EXTRACTS = ("porto/greater-porto.osm.pbf", "osm/andorra-2021.osm.pbf", "osm/andorra-2013.osm.pbf")
_OSRM = Path(str(files("osrm")))
_WRAPPER = """
package.path = "{profiles}/?.lua;" .. package.path
local profile = dofile("{profiles}/{profile}.lua")
local process_way, output = profile.process_way, io.open("{output}", "a")
output:setvbuf("line")
local function describe(way_mode, speed, duration)
  if way_mode == mode.inaccessible or (speed <= 0 and duration <= 0) then return "closed" end
  return way_mode == mode.pushing_bike and "pushing" or "open"
end
profile.process_way = function(settings, way, result, relations)
  process_way(settings, way, result, relations)
  local forward = describe(result.forward_mode, result.forward_speed, result.duration)
  local backward = describe(result.backward_mode, result.backward_speed, result.duration)
  if forward ~= "closed" or backward ~= "closed" then output:write(way:id(), ",", forward, ",", backward, "\\n") end
end
return profile
"""


def read_osrm_states(extract: Path, profile: str, work_directory: Path) -> pd.Series:
    """`open`, `pushing` or `closed`, by way id and direction, where 1 is backward."""
    output = work_directory / f"{extract.name}.{profile}.csv"
    if not output.exists():
        with TemporaryDirectory() as directory:
            wrapper = Path(directory) / "wrapper.lua"
            wrapper.write_text(_WRAPPER.format(profiles=_OSRM / "share/profiles", profile=profile, output=output))
            command = [_OSRM / "bin/osrm-extract", extract, "-p", wrapper, "-t", "1", "-o", Path(directory) / "graph"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return pd.read_csv(output, names=["way", 0, 1], index_col="way").stack()


def read_ways(extract: Path, way_ids: set[int]) -> dict[int, tuple[float, dict[str, str]]]:
    """The length and the tags of each of these ways."""
    ways, id_filter = {}, osmium.filter.IdFilter(way_ids)
    processor = osmium.FileProcessor(extract).with_locations()
    for way in processor.with_filter(osmium.filter.EntityFilter(osmium.osm.WAY)).with_filter(id_filter):
        points = np.array([(node.lon, node.lat) if node.location.valid() else (np.nan, np.nan) for node in way.nodes])
        ways[way.id] = float(np.nansum(compute_haversine_m(*points[:-1].T, *points[1:].T))), dict(way.tags)
    return ways


def describe_way(tags: dict[str, str]) -> str:
    keys = ("highway", "route", "amenity", "man_made", "railway", "access", "motor_vehicle", "bicycle", "foot")
    keys += ("construction", "area", "motorroad", "maxwidth", "maxheight", "maxweight")
    return " ".join(f"{key}={tags[key]}" for key in keys if key in tags)


def compare_profile(extract: Path, profile: str, work_directory: Path, difference_count: int) -> None:
    edges = read_network(extract, profile=profile).edges
    mobility_ways = set(zip(edges["osm_way_id"].to_pylist(), (np.abs(edges["edge_id"]) % 2).tolist(), strict=True))
    states = read_osrm_states(extract, profile, work_directory).to_dict()
    osrm_ways = {key for key, state in states.items() if state != "closed"}
    # OSRM opens every one-way street in both directions, by letting a cyclist dismount and push.
    contraflow = {
        key for key in osrm_ways - mobility_ways if states[key] == "pushing" and (key[0], 1 - key[1]) in mobility_ways
    }
    ways = read_ways(extract, {way_id for way_id, _ in mobility_ways | osrm_ways})

    def sum_km(keys: set[tuple[int, int]]) -> float:
        return sum(ways[way_id][0] for way_id, _ in keys) / 1000

    shared_km, union_km = sum_km(mobility_ways & osrm_ways), sum_km(mobility_ways | osrm_ways)
    print(
        f"| {extract.name} | {profile} | {union_km:,.0f} | {shared_km / (union_km - sum_km(contraflow)):.2%} "
        f"| {shared_km / union_km:.2%} |",
        flush=True,
    )
    differences_km = Counter[str]()
    for label, keys in (
        ("only Mobility", mobility_ways - osrm_ways),
        ("only OSRM", osrm_ways - mobility_ways - contraflow),
    ):
        for way_id, _ in keys:
            differences_km[f"{label}: {describe_way(ways[way_id][1])}"] += ways[way_id][0] / 1000
    for label, length_km in differences_km.most_common(difference_count):
        print(f"    {length_km / union_km:.2%} {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--differences", type=int, default=0, help="list this many kinds of difference")
    parser.add_argument("--cache", type=Path, help="a directory that keeps OSRM's results between runs")
    arguments = parser.parse_args()
    print(
        "| Extract | Profile | Directed km | Agreement | With pushing against one-way streets |\n|---|---|---|---|---|"
    )
    with TemporaryDirectory() as directory:
        for name in EXTRACTS:
            for profile in ("car", "bicycle", "foot"):
                work_directory = (arguments.cache or Path(directory)).resolve()
                compare_profile(DATA / "formats" / name, profile, work_directory, arguments.differences)


if __name__ == "__main__":
    main()
