from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from pyarrow import fs

from mobility.errors import InputError, OutputError
from mobility.storage import atomic_outputs
from mobility.storage.atomic_outputs import get_cache_directory, publish_directory, publish_file
from mobility.storage.locations import Location
from mobility.storage.model_format import ModelFiles
from mobility.storage.step_cache import StepCache


def write_model(target, version):
    arrays = {name: {"version": np.array([version])} for name in ("weights", "costs", "network/edges")}
    with publish_directory(target) as staging_directory:
        ModelFiles({"kind": "routes"}, arrays, {}).write(staging_directory)


def test_a_model_is_intact_wherever_its_replacement_is_interrupted(tmp_path, monkeypatch):
    commit_path, versions = atomic_outputs._commit_path, []

    def commit_or_fail(*arguments):
        if next(remaining_commits) == 0:
            raise OSError
        commit_path(*arguments)

    for commit_count in range(6):
        write_model(tmp_path / "model", 1)
        remaining_commits = count(commit_count, -1)
        with monkeypatch.context() as patch, suppress(OSError):
            patch.setattr(atomic_outputs, "_commit_path", commit_or_fail)
            write_model(tmp_path / "model", 2)
        versions.append(
            {group["version"][0] for group in ModelFiles.read(tmp_path / "model", "routes").arrays.values()}
        )
    # The fourth commit replaces the manifest.
    assert versions == [{1}] * 4 + [{2}] * 2
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


@pytest.mark.parametrize("publish", [publish_file, publish_directory])
@pytest.mark.parametrize("error_type", [OSError, InputError, KeyboardInterrupt])
def test_the_step_cache_outlives_any_failure_and_is_deleted_after_success(tmp_path, publish, error_type):
    step_cache = StepCache(get_cache_directory(Location.from_path(tmp_path / "output")))
    with pytest.raises(error_type), publish(tmp_path / "output"):
        step_cache.get_or_compute(int, "shard", lambda: 1)
        raise error_type
    with publish(tmp_path / "output") as staging_path:
        assert step_cache.get_or_compute(int, "shard", lambda: 2) == 1
        staging_path.touch()
    assert list(tmp_path.iterdir()) == [tmp_path / "output"]


@pytest.mark.parametrize("publish", [publish_file, publish_directory])
def test_a_failed_run_without_cached_steps_leaves_nothing(tmp_path, publish):
    with pytest.raises(InputError), publish(tmp_path / "output") as staging_path:
        staging_path.touch()
        raise InputError
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("publish", [publish_file, publish_directory])
def test_a_store_without_atomic_uploads_is_rejected_before_any_request(publish):
    # Nothing listens on this loopback port, so a request would raise OSError.
    endpoint = "127.0.0.1:1"
    azure = fs.AzureFileSystem(
        "account", account_key="a2V5", blob_storage_authority=endpoint, dfs_storage_authority=endpoint
    )
    with pytest.raises(OutputError, match="not atomic"), publish(Location(azure, "container/output", "abfs://")):
        pytest.fail("the output was staged")
