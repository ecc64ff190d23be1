"""Delta Lake tables as outputs and as inputs."""

from collections import Counter
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from mobility import Matcher, read_table
from mobility.errors import OutputError
from mobility.pipelines.outputs import open_job_output
from mobility.pipelines.recover import recover_routes
from mobility.runtime.session import ComputeOptions
from mobility.storage.delta_log import open_delta_table
from mobility.storage.locations import Location

LOCAL = ComputeOptions(address="local")


def build_rows(label, hours, zone="Asia/Tokyo"):
    """`hours` count from the local midnight before 1 May."""
    midnight = datetime(2024, 5, 1, tzinfo=zone and ZoneInfo(zone))
    times = [None if hour is None else midnight + timedelta(hours=hour) for hour in hours]
    return pa.table(
        {"label": pa.array([label] * len(times), pa.string()), "time": pa.array(times, pa.timestamp("ms", zone))}
    )


def write_tables(out, *tables):
    with open_job_output(out, "table", [], LOCAL) as output:
        output.write(tables)


def count_rows(out):
    """By day of the month and label."""
    location = Location.from_path(out)
    rows = (
        open_delta_table(location.filesystem, location.scheme, location.path)
        .to_pyarrow_table(engine="datafusion")
        .to_pylist()
    )
    return Counter((row["date"] and row["date"].day, row["label"]) for row in rows)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def out(request, tmp_path):
    root = tmp_path if request.param == "local" else f"{request.getfixturevalue('bucket')}/{tmp_path.name}"
    return f"{root}/my results #1.delta"


@pytest.mark.parametrize("zone", ["Asia/Tokyo", None])
def test_a_run_replaces_only_its_own_dates_in_one_commit(out, zone):
    write_tables(out, build_rows("first", [1, 23, 25], zone), build_rows("first", [47, 23.5, None], zone))
    write_tables(out, build_rows("second", [49, None], zone))
    write_tables(out, build_rows("third", [30], zone), build_rows("third", [], zone))
    assert count_rows(out) == {(1, "first"): 4, (2, "third"): 1, (3, "second"): 2}
    versions = [
        name for name in Location.from_path(f"{out}/_delta_log").list_relative_paths() if name.endswith(".json")
    ]
    assert len(versions) == 1 + 3, "the table's creation, and a commit for each run"


@pytest.mark.parametrize("hours", [[23.9, 30, 40], [12, 30, 40], [22, 23], [20, 21, 22, 23, 30]])
def test_rows_of_an_adjacent_date_do_not_replace_its_partition(tmp_path, hours):
    write_tables(out := tmp_path / "out.delta", build_rows("first", [0, 5, 10, 15]))
    files = sorted(out.glob("date=*/*"))
    with pytest.raises(OutputError, match=r"4 rows .* for 2024-05-01.*date=YYYY-MM-DD"):
        write_tables(out, build_rows("second", hours))
    assert sorted(out.glob("date=*/*")) == files
    for _ in range(2):
        write_tables(out / "date=2024-05-02", build_rows("second", hours))
    assert count_rows(out) == {(1, "first"): 4, (2, "second"): len(hours)}


def test_results_without_times_replace_the_null_partition(tmp_path):
    write_tables(out := tmp_path / "out.delta", build_rows("dated", [1]))
    for label in ("first", "second"):
        write_tables(out, build_rows(label, [None]))
    assert count_rows(out) == {(1, "dated"): 1, (None, "second"): 1}


def test_a_failed_run_and_other_columns_leave_the_table_unchanged(tmp_path):
    write_tables(out := tmp_path / "out.delta", build_rows("first", [1]))
    with pytest.raises(ZeroDivisionError), open_job_output(out, "table", [], LOCAL) as output:
        output.write(build_rows("second", [1 / divisor]) for divisor in (1, 0))
    with pytest.raises(OutputError, match="label: int64"):
        write_tables(out, build_rows("", [1]).set_column(0, "label", [[7]]))
    assert count_rows(out) == {(1, "first"): 1}
    assert len(list(out.glob("date=*/*"))) == 1


@pytest.mark.parametrize(("name", "message"), [("out.delta", "not a Delta"), ("new.delta/date=May", "YYYY-MM-DD")])
def test_an_unusable_target_is_rejected(tmp_path, name, message):
    (tmp_path / "out.delta").mkdir()
    (tmp_path / "out.delta/notes.txt").touch()
    with pytest.raises(OutputError, match=message):
        write_tables(tmp_path / name, build_rows("first", [1]))


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.ray)])
def test_recovered_routes_are_read_back_without_replaced_rows(tmp_path, city, city_tables, workers, request):
    gps, matcher, out = city_tables[1][:3000], Matcher(city), tmp_path / "results/routes.delta"
    pq.write_table(gps, tmp_path / "gps.parquet")
    if workers:
        request.getfixturevalue("cluster")
    for compute in (LOCAL, ComputeOptions("local", workers)):
        _, report = recover_routes(tmp_path / "gps.parquet", matcher, out, compute, fixes_out=tmp_path / "fixes.delta")
    assert report.is_file and DeltaTable(tmp_path / "fixes.delta").count() == gps.num_rows
    names = ["trip_id", "edges", "start_time", "entry_times"]
    expected = read_table(matcher.match(gps), "routes").select(names).sort_by("trip_id").to_pylist()
    for path in (out, out.parent, f"{out}/date=*"):
        assert read_table(path, "routes").select(names).sort_by("trip_id").to_pylist() == expected
    partitions = [read_table(directory, "routes") for directory in out.glob("date=*")]
    assert sum(map(len, partitions)) == len(expected)
