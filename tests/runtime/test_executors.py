"""Both executors give the same results, and a command selects one."""

from functools import partial, reduce
from operator import add

import numpy as np
import pyarrow as pa
import pytest

from mobility.execution.executor import DeviceLoader
from mobility.execution.local import LocalExecutor
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.tables.partitioning import TRIP_KEYS
from mobility.tables.readers import splits
from mobility.tables.schemas import GPS
from mobility.tables.source import Source, read_table


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def executor(request):
    return LocalExecutor() if request.param == "local" else request.getfixturevalue("ray_executor")


@pytest.fixture
def feed_directory(tmp_path, monkeypatch):
    """Larger than its sample, so that workers read its splits. Each file has one bad row."""
    monkeypatch.setattr(splits, "CHUNK_BYTES", 1000)
    monkeypatch.setattr("mobility.tables.source.SAMPLE_BYTES", 1)
    for day in range(2):
        rows = [f"{row // 30},{1_700_000_000 + 86_400 * day + row},{'x' if row == 150 else 1},2" for row in range(300)]
        (tmp_path / f"day{day}.csv").write_text("trip_id,time,lon,lat\n" + "\n".join(rows))
    return tmp_path


def test_map_groups_keeps_trips_whole_and_numbers_every_row(executor, feed_directory):
    expected, source = read_table(feed_directory, GPS), Source.open(feed_directory, GPS)
    assert not source.is_complete
    partitions = list(executor.map_groups(source, TRIP_KEYS, lambda _, table: table, None))
    assert sum(len(partition["trip_id"].unique()) for partition in partitions) == 20
    actual = pa.concat_tables(partitions).sort_by("row")
    assert actual["row"].to_pylist() == list(range(600))
    assert actual.drop_columns("row").to_pydict() == expected.to_pydict()
    assert (source.row_count, source.bad_rows["row"].to_pylist()) == (600, [151, 151])


def test_map_batches_keeps_the_order_and_counts_bad_rows(executor, feed_directory):
    source = Source.open(feed_directory / "day0.csv", GPS)
    actual = pa.concat_tables(executor.map_batches(source, lambda names, table: table.select(names), ["time"], 100))
    assert actual["time"].to_pylist() == read_table(feed_directory / "day0.csv", GPS)["time"].to_pylist()
    assert source.bad_row_count == 1


def test_map_tasks_keeps_the_order(executor):
    assert executor.map_tasks(lambda values, index: values[index], np.arange(10) ** 2, [7, 2, 5]) == [49, 4, 25]


@pytest.mark.parametrize(("partition_rows", "expected_sizes"), [(128, [128, 128, 44]), (150, [150, 150]), (999, [300])])
def test_load_batches_cuts_equal_partitions(executor, feed_directory, partition_rows, expected_sizes):
    path = feed_directory / "day0.csv"
    source = Source.open(path, GPS)
    partitions = executor.load_batches(source, lambda name, table: table[name].to_pylist(), "time", partition_rows)
    assert source.is_complete and source.bad_row_count == 1
    assert partitions.collect(lambda _, times: len(times)) == expected_sizes
    assert partitions.reduce(lambda _, times: times, None) == read_table(path, GPS)["time"].to_pylist()


@pytest.mark.parametrize("partition_rows", [100, 10_000])
def test_load_groups_gives_the_same_partitions_on_both_executors(executor, feed_directory, partition_rows):
    def load_partitions(executor):
        source = Source.open(feed_directory / "day0.csv", GPS)
        return executor.load_groups(source, TRIP_KEYS, lambda _, table: table, None, partition_rows)

    tables = load_partitions(executor).collect(lambda _, table: table)
    assert tables == load_partitions(LocalExecutor()).collect(lambda _, table: table)
    assert (len(tables) > 1) == (partition_rows == 100)
    assert sum(len(table["trip_id"].unique()) for table in tables) == 10
    assert sorted(pa.concat_tables(tables)["row"].to_pylist()) == list(range(300))


def test_partitions_are_reduced_in_a_fixed_tree(executor):
    values = np.random.default_rng(0).lognormal(0, 10, 11).tolist()
    partitions, scale = executor.store_partitions(values), executor.broadcast(3.0)
    scaled = partitions.map(lambda scale, value: scale.get() * value, scale)
    expected = reduce(add, [3 * value for value in values[:8]]) + reduce(add, [3 * value for value in values[8:]])
    assert scaled.reduce(lambda _, value: value, None) == expected
    assert partitions.zip(scaled).collect(lambda _, pair: pair) == [(value, 3 * value) for value in values]
    assert (partitions + scaled).reduce(lambda _, value: value, None, min) == min(values)
    assert partitions.compute_fingerprint() == LocalExecutor().store_partitions(values).compute_fingerprint()
    assert partitions.compute_fingerprint() != scaled.compute_fingerprint()


@pytest.mark.parametrize("count", [1, 3])
def test_exchange_gathers_the_pieces_with_equal_indices(executor, count):
    partitions = executor.store_partitions(["abc", "def", "ghi"]).take([2, 0])
    exchanged = partitions.exchange(lambda count, text: list(text[:count]), count, count)
    assert exchanged.collect(lambda _, pieces: pieces) == [["g", "a"], ["h", "b"], ["i", "c"]][:count]


def test_a_device_loader_gets_the_cpu_without_gpus(executor, feed_directory):
    source, loader = Source.open(feed_directory / "day0.csv", GPS), DeviceLoader(str.upper)
    assert set(executor.map_groups(source, TRIP_KEYS, lambda device, _: device, loader)) == {"CPU"}


def test_a_small_job_runs_in_this_process():
    with open_executor(ComputeOptions(address="local"), Workload.RECOVERY, 1000, None) as executor:
        assert isinstance(executor, LocalExecutor)


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_workers_limits_tasks_except_in_training():
    import ray

    open_with_one_worker = partial(open_executor, ComputeOptions(workers=1), row_count=1, step_cache=None)
    with open_with_one_worker(Workload.RECOVERY) as recovery, open_with_one_worker(Workload.ROUTE_TRAINING) as training:
        assert (recovery.parallelism, training.parallelism) == (1, ray.cluster_resources()["CPU"])


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_a_callers_ray_data_settings_are_restored(monkeypatch):
    from ray.data import DataContext

    monkeypatch.setattr(DataContext.get_current().execution_options, "preserve_order", False)
    with open_executor(ComputeOptions(workers=1), Workload.RECOVERY, 1):
        assert DataContext.get_current().execution_options.preserve_order
    assert not DataContext.get_current().execution_options.preserve_order
