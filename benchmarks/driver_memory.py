"""The driver's peak memory in training, on an input and on ten copies of it.

python -m benchmarks.driver_memory trips|stays

The networks are tiny, which shortens the training workers' part.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import typer

from benchmarks.measuring import DATA, run_mobility

_ROUTE_CONFIG = "{hidden: [8], node_width: 4, loop: {epochs: 1, batch_size: 512}}"
_DESTINATION_CONFIG = """
members: 1
sketches: {dimensions: 8, width: 16}
network: {hidden: 8, negatives: 16}
loop: {epochs: 1, batch_size: 8192}
sequence: {members: 1, hidden: 8, negatives: 16, loop: {epochs: 1, batch_size: 8192}}
ranker: {cases: 5000, hidden: 8, loop: {epochs: 1}}
"""
app = typer.Typer(pretty_exceptions_enable=False)


def measure_copies(create_copy: Callable[[int], pa.Table], config: str, *arguments: object) -> None:
    """The last of `arguments` is the flag that takes the copies."""
    for copy_count in (1, 10):
        with TemporaryDirectory() as directory:
            input_path, config_path, out = (Path(directory, name) for name in ("input.parquet", "config.yaml", "model"))
            table = pa.concat_tables(map(create_copy, range(copy_count)))
            pq.write_table(table, input_path, row_group_size=25_000)
            config_path.write_text(config)
            usage = run_mobility(*arguments, input_path, "--config", config_path, "--out", out)
        print(f"{len(table):,} rows: {usage}", flush=True)


@app.command(name="trips")
def measure_trips() -> None:
    """Porto's training trips."""
    porto = DATA / "porto"
    routes = pq.read_table(porto / "routes" / "train.parquet").drop_columns("trip_id")

    def create_copy(index: int) -> pa.Table:
        return routes.append_column("trip_id", pa.arange(index * len(routes), (index + 1) * len(routes)))

    inputs = "--network", porto / "network", "--valid", porto / "routes" / "valid.parquet"
    measure_copies(create_copy, _ROUTE_CONFIG, "routes", "train", *inputs, "--routes")


@app.command(name="stays")
def measure_stays(count: int = 150_000) -> None:
    """The first `count` of Booking.com's training stays. Each copy has its own users and trips."""
    stays = pq.read_table(DATA / "booking" / "train.parquet")[:count]

    def create_copy(index: int) -> pa.Table:
        names = ["user_id", "utrip_id"]
        ids = {name: pc.binary_join_element_wise(stays[name].cast(pa.string()), str(index), "-") for name in names}
        return pa.table(dict(zip(stays.column_names, stays.columns, strict=True)) | ids)

    measure_copies(create_copy, _DESTINATION_CONFIG, "destinations", "train", "--workers", 1, "--stays")


if __name__ == "__main__":
    app()
