"""Recovery through the Jobs API, with node and driver failures."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mobility import Matcher
from mobility.storage.atomic_outputs import get_cache_directory, get_work_directory
from mobility.storage.locations import Location
from tests.cluster.nodes import Job, kill_process_tree

pytestmark = [pytest.mark.ray, pytest.mark.s3]
COPY_COUNT = 40


@pytest.fixture(scope="module")
def gps_uri(city_tables, head_only_directory, bucket):
    """Enough fixes for several shards, on the head's disk and in files on S3."""
    gps = city_tables[1]
    ids = gps["trip_id"].to_numpy()
    copies = [gps.set_column(0, "trip_id", pa.array(ids + 10_000 * copy)) for copy in range(COPY_COUNT)]
    fixes = pa.concat_tables(copies).take(np.random.default_rng(0).permutation(COPY_COUNT * len(gps)))
    pq.write_table(fixes, head_only_directory / "gps.parquet")
    rows_per_file = -(-len(fixes) // 3)
    for index in range(3):
        pq.write_table(fixes.slice(index * rows_per_file, rows_per_file), f"{bucket}/jobs/gps/{index}.parquet")
    return f"{bucket}/jobs/gps"


@pytest.fixture(scope="module")
def uninterrupted_run(job_cluster, gps_uri, head_only_directory, network_uri, bucket):
    out = f"{bucket}/jobs/uninterrupted"
    job = job_cluster.submit(
        "routes", "recover", "--gps", head_only_directory / "gps.parquet", "--network", network_uri, "--out", out
    )
    return job.wait_for_exit("SUCCEEDED"), read_output(out)


def read_output(out):
    assert not get_work_directory(Location.from_path(out)).list_relative_paths()
    return pq.read_table(out), json.loads(Location.from_path(f"{out}/_summary.json").read_bytes())


def list_cached_shards(out):
    return get_cache_directory(Location.from_path(out)).list_relative_paths()


def test_an_input_visible_only_to_the_driver_gives_the_same_routes_as_one_process(uninterrupted_run, city, city_tables):
    log, (routes, summary) = uninterrupted_run
    expected = Matcher(city).match(city_tables[1]).sort_by("trip_id")
    assert routes.num_rows == COPY_COUNT * expected.num_rows
    assert routes.drop_columns("geometry").sort_by("trip_id")[: expected.num_rows] == expected
    assert summary["fixes"]["in"] == COPY_COUNT * city_tables[1].num_rows
    assert "\x1b" not in log and "\r" not in log and "WARNING" not in log


def test_a_job_that_is_killed_cancelled_and_loses_a_node_gives_the_same_output(
    job_cluster, gps_uri, network_uri, bucket, uninterrupted_run
):
    out = f"{bucket}/jobs/interrupted-recovery"
    for name, content in {"_files.json": b'["old.parquet"]', "old.parquet": b"old"}.items():
        Location.from_path(f"{out}/{name}").write_bytes(content)
    arguments = "routes", "recover", "--gps", gps_uri, "--network", network_uri, "--out", out

    def suspend_worker_after_a_new_shard(job):
        """Returns the worker's node and process. The job cannot finish meanwhile."""
        shard_count = len(list_cached_shards(out))
        job.wait_for(lambda: len(list_cached_shards(out)) > shard_count)
        node, worker = job.wait_for(lambda: next(job_cluster.find_processes("_apply_to_partition"), None))
        worker.suspend()
        return node, worker

    for interrupt, status in ((Job.kill_driver, "FAILED"), (Job.cancel, "STOPPED")):
        _, worker = suspend_worker_after_a_new_shard(job := job_cluster.submit(*arguments, "--workers", 1))
        interrupt(job)
        job.wait_for_exit(status)
        kill_process_tree(worker)
        assert Location.from_path(out).list_relative_paths() == ["_files.json", "old.parquet"]

    job = job_cluster.submit(*arguments, "--workers", 1)
    job_cluster.kill_node(suspend_worker_after_a_new_shard(job)[0])
    assert "shards were already finished" in job.wait_for_exit("SUCCEEDED")
    job_cluster.add_workers(1)
    assert read_output(out) == uninterrupted_run[1]


def test_temporary_and_unshared_outputs_are_rejected_before_any_work(
    job_cluster, gps_uri, network_uri, head_only_directory
):
    inputs = "--gps", gps_uri, "--network", network_uri
    checkout_job = job_cluster.submit_from_checkout("jobs.recover_routes", *inputs, "--out", "routes")
    log = job_cluster.submit("routes", "recover", *inputs, "--out", head_only_directory / "routes").wait_for_exit(
        "FAILED"
    )
    assert "workers do not share" in log and "Traceback" not in log
    assert [path.name for path in head_only_directory.iterdir() if "routes" in path.name] == []
    assert "deletes after the job" in checkout_job.wait_for_exit("FAILED")
