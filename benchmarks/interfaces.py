"""Every command, Python call and endpoint, on a small and a large input. Trips are simulated on the model's network.

python -m benchmarks.interfaces ROUTE_MODEL DESTINATION_MODEL STAYS
"""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import mobility
from benchmarks.measuring import DATA
from mobility.cli.display import print_table
from mobility.runtime.session import ComputeOptions
from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.messages import ARROW_MEDIA_TYPE
from mobility.serving.server import deploy_applications, start_serve
from mobility.serving.settings import ServingSettings
from mobility.simulation.trips import build_edge_queries
from mobility.tables.json_rows import to_json, to_json_rows

PORT = 18_000
# Trips in a command's input, and rows in a call's.
TRIP_COUNTS, MAX_ROW_COUNT = {"small": 10, "large": 20_000}, 20_000
NETWORKS = {"small": DATA / "formats/osm/monaco.osm.gz", "large": DATA / "delhi/network"}
COMMANDS = [
    "--help",
    "network inspect {network} --draw {size}.png",
    "network convert {network} --out converted",
    "simulate stays --trips {trips} --out simulated.parquet",
    "routes recover --model {routes} --gps {size}/gps.parquet --out recovered",
    "routes recover --model {routes} --gps {size}/gps.parquet --out recovered.geojson",
    "routes predict {routes} --queries {size}-queries.parquet --out predicted.csv",
    "routes evaluate {routes} --routes {size}/routes.parquet --out report",
    "routes evaluate {routes} --gps {size}/gps.parquet --intervals 60 --out report",
    "destinations predict {destinations} --stays {size}-stays.parquet --out next.csv",
    "destinations evaluate {destinations} --stays {size}-stays.parquet --out report",
]


def measure_wall_s(function):
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def measure_median_ms(function):
    function()
    return 1000 * statistics.median(measure_wall_s(function) for _ in range(5))


def repeat_trips(stays, trip_count):
    """Returns `trip_count` trips, by copying those of `stays` under new ids."""
    codes = stays["utrip_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    column_index, source_trip_count = stays.column_names.index("utrip_id"), codes.max() + 1
    copies = [
        stays.set_column(column_index, "utrip_id", [codes + id_offset])
        for id_offset in range(0, trip_count, source_trip_count)
    ]
    return pa.concat_tables(copies).filter(pc.field("utrip_id") < trip_count)


def measure_commands(directory, stays, **models):
    """Also writes the inputs that `measure_calls` reads to `directory`."""
    templates = ["simulate routes --network {routes} --trips {trips} --out {size}", *COMMANDS]
    rows = [[" ".join(argument for argument in template.split() if "{" not in argument)] for template in templates]
    for size, trips in TRIP_COUNTS.items():
        pq.write_table(repeat_trips(stays, trips), directory / f"{size}-stays.parquet")
        for row, template in zip(rows, templates, strict=True):
            arguments = [
                argument.format(size=size, trips=trips, network=NETWORKS[size], **models)
                for argument in template.split()
            ]
            command = [sys.executable, "-m", "mobility", *arguments]
            row.append(measure_wall_s(partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)))
            pq.write_table(
                build_edge_queries(pq.read_table(directory / size / "routes.parquet")),
                directory / f"{size}-queries.parquet",
            )
    print_table([["Seconds", *(f"{trips:,} trips" for trips in TRIP_COUNTS.values())], *rows])


def measure_calls(directory, http, routes, destinations):
    model = mobility.RouteModel.load(routes)
    calls = {
        ("routes", "queries", "query_id"): ("large-queries", model.predict),
        ("recover", "gps", "trip_id"): ("large/gps", mobility.Matcher(model).match),
        ("destinations", "stays", "utrip_id"): ("large-stays", mobility.DestinationModel.load(destinations).predict),
    }

    def measure_request_ms(method, path, **options):
        return measure_median_ms(lambda: http.request(method, path, **options).raise_for_status())

    rows = [["Milliseconds", "Rows", "Python", "JSON", "Arrow"]]
    for (path, key, group), (name, call) in calls.items():
        large = pq.read_table(directory / f"{name}.parquet")[:MAX_ROW_COUNT]
        for table in (large.filter(pc.field(group) == large[group][0]), large):
            json_ms = measure_request_ms("POST", f"/v1/{path}", content=to_json({key: to_json_rows(table)}))
            arrow_ms = measure_request_ms(
                "POST", f"/v1/{path}", content=write_stream(table), headers={"content-type": ARROW_MEDIA_TYPE}
            )
            rows.append([f"/v1/{path}", len(table), measure_median_ms(partial(call, table)), json_ms, arrow_ms])
    gps = pq.read_table(directory / "large/gps.parquet")
    longest_trip = gps.filter(pc.field("trip_id") == np.bincount(gps["trip_id"]).argmax())[:100]
    points = [f"{fix['lon']:.6f},{fix['lat']:.6f}" for fix in longest_trip.to_pylist()]
    for service in ("route", "match"):
        for subset in (points[:10:9], points):
            json_ms = measure_request_ms("GET", f"/{service}/v1/car/{';'.join(subset)}")
            rows.append([f"/{service}/v1", len(subset), None, json_ms, None])
    for row_count in (1, MAX_ROW_COUNT):
        speeds = [{"edge_id": edge, "speed_kph": 20} for edge in model.network.edges["edge_id"][:row_count].to_pylist()]
        rows.append(
            ["/v1/traffic", len(speeds), None, measure_request_ms("POST", "/v1/traffic", json={"speeds": speeds}), None]
        )
    rows += [
        [path, None, None, measure_request_ms("GET", path), None] for path in ("/healthz", "/v1/models", "/v1/network")
    ]
    print_table(rows)


def main(routes, destinations, stays):
    models = {"routes": str(Path(routes).resolve()), "destinations": str(Path(destinations).resolve())}
    settings = ServingSettings().replace_values(models)
    with TemporaryDirectory() as directory:
        measure_commands(Path(directory), mobility.read_table(stays, "stays"), **models)
        with (
            start_serve("127.0.0.1", PORT, ComputeOptions("local")),
            deploy_applications(settings, AccessPolicy.from_settings(settings, private=True)),
            httpx.Client(base_url=f"http://127.0.0.1:{PORT}", timeout=60, trust_env=False) as http,
        ):
            measure_calls(Path(directory), http, **models)


if __name__ == "__main__":
    main(*sys.argv[1:])
