import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Semaphore, local

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.errors import OutputError
from mobility.storage import lease as lease_module
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.lease import HEARTBEAT_INTERVAL_S, LEASE_TIMEOUT_S, acquire_lease
from mobility.storage.locations import Location

RUN_COUNT = 3


class FakeClock:
    """Replaces the lease's `time` module. Sleeping advances the time and calls `on_sleep`."""

    def __init__(self, step_s, on_sleep=lambda: None):
        self.now_s, self.step_s, self.on_sleep = 0.0, step_s, on_sleep

    def monotonic(self):
        return self.now_s

    def sleep(self, _duration_s):
        self.now_s += self.step_s
        self.on_sleep()


class Scheduler:
    """Runs threads one at a time, and switches between them before each storage operation."""

    def __init__(self, thread_count):
        self._resumed = [Semaphore(0) for _ in range(thread_count)]
        self._paused, self._current = Semaphore(0), local()
        self.unfinished = set(range(thread_count))

    def run_thread(self, index, function):
        self._current.index = index
        self._resumed[index].acquire()
        try:
            function(index)
        finally:
            self.unfinished.remove(index)
            self._paused.release()

    def pause_before(self, operation):
        def pause_and_call(*arguments):
            self._paused.release()
            self._resumed[self._current.index].acquire()
            return operation(*arguments)

        return pause_and_call

    def step(self, index):
        if index in self.unfinished:
            self._resumed[index].release()
            self._paused.acquire()


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.tuples(st.integers(0, RUN_COUNT - 1), st.integers(1, 8)), min_size=8, max_size=24))
def test_at_most_one_lease_is_held_and_a_lost_lease_stays_lost_in_any_interleaving(schedule):
    scheduler, leases, history = Scheduler(RUN_COUNT), {}, []
    with TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(RUN_COUNT) as executor:
        directory = Location.from_path(path)
        patch.setattr(lease_module, "time", FakeClock(LEASE_TIMEOUT_S))
        for name in ("write_bytes", "read_bytes_if_exists", "list_children", "delete"):
            patch.setattr(Location, name, scheduler.pause_before(getattr(Location, name)))

        def run_job(index):
            with suppress(OutputError):
                leases[index] = acquire_lease(directory / "output", directory)
                for _ in range(6):
                    leases[index].send_heartbeat()
                leases[index].release()

        futures = [executor.submit(scheduler.run_thread, index, run_job) for index in range(RUN_COUNT)]
        steps = [index for index, step_count in schedule for _ in range(step_count)]
        while scheduler.unfinished:
            scheduler.step(steps.pop(0) if steps else min(scheduler.unfinished))
            history.append({index: lease.is_held for index, lease in leases.items()})
        for future in futures:
            future.result()
        assert list(Path(path).iterdir()) == []
    assert max(sum(is_held.values()) for is_held in history) <= 1
    for index in leases:
        states = [is_held[index] for is_held in history if index in is_held]
        assert states == sorted(states, reverse=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(1, int(2 * LEASE_TIMEOUT_S)))
def test_a_lease_expires_if_and_only_if_no_heartbeat_arrives_within_the_timeout(heartbeat_time_s):
    with TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch:
        directory = Location.from_path(path)
        first = acquire_lease(directory / "output", directory)
        clock = FakeClock(1, lambda: first.send_heartbeat() if clock.now_s == heartbeat_time_s else None)
        patch.setattr(lease_module, "time", clock)
        second = None
        with suppress(OutputError):
            second = acquire_lease(directory / "output", directory)
        should_expire = heartbeat_time_s > LEASE_TIMEOUT_S
        assert (first.is_held, second is not None) == (not should_expire, should_expire)


def test_a_delayed_heartbeat_does_not_restore_a_revoked_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease_module, "time", FakeClock(HEARTBEAT_INTERVAL_S))
    directory = Location.from_path(tmp_path)
    first = acquire_lease(directory / "output", directory)
    second = acquire_lease(directory / "output", directory)
    first.send_heartbeat()
    with pytest.raises(OutputError, match="Lost the lease"):
        first.check_held()
    second.check_held()
    second.release()
    # The next run deletes the orphaned heartbeat file.
    acquire_lease(directory / "output", directory).release()
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def first_run(tmp_path):
    """Another process that has staged `tmp_path / "output"`, and publishes it when it reads a line."""
    command = [sys.executable, "-m", "tests.storage.writer_process", "wait", tmp_path / "output"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def write_output(output_path):
    with publish_directory(output_path) as staging_directory:
        (staging_directory / "rows").write_text("second run")


def test_a_second_run_is_rejected_and_the_first_publishes(tmp_path, first_run):
    with pytest.raises(OutputError, match=f"Another run .process {first_run.pid}"):
        write_output(tmp_path / "output")
    first_run.communicate("\n")
    assert (tmp_path / "output" / "rows").read_text() == "first run"
    assert list(tmp_path.iterdir()) == [tmp_path / "output"]


def test_the_lease_of_a_killed_local_process_expires_without_waiting(tmp_path, first_run, monkeypatch):
    clock = FakeClock(HEARTBEAT_INTERVAL_S)
    monkeypatch.setattr(lease_module, "time", clock)
    first_run.kill()
    first_run.wait()
    assert not (tmp_path / "output").exists()
    write_output(tmp_path / "output")
    assert clock.now_s == 0
    assert (tmp_path / "output" / "rows").read_text() == "second run"


def test_a_run_whose_lease_expired_publishes_nothing(tmp_path, first_run, monkeypatch):
    monkeypatch.setattr(lease_module, "time", FakeClock(HEARTBEAT_INTERVAL_S))
    first_run.send_signal(signal.SIGSTOP)
    os.waitpid(first_run.pid, os.WUNTRACED)
    with publish_directory(tmp_path / "output") as staging_directory:
        (staging_directory / "rows").write_text("second run")
        first_run.send_signal(signal.SIGCONT)
        assert "Lost the lease" in first_run.communicate("\n")[1]
    assert (tmp_path / "output" / "rows").read_text() == "second run"
