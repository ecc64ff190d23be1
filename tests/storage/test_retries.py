import errno

import numpy as np
import pytest
from pyarrow import fs

from mobility.errors import InputError, OutputError
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.locations import Location
from mobility.storage.model_format import ModelFiles
from mobility.storage.retries import MAX_ATTEMPTS, retry_iteration
from mobility.tables.schemas import GPS
from mobility.tables.source import read_table
from tests.storage.faults import FaultyFileSystem


def write_model(target):
    with publish_directory(target) as staging_directory:
        ModelFiles({"kind": "routes"}, {"weights": {"bias": np.arange(3)}}, {}).write(staging_directory)


def test_transient_errors_are_retried_when_writing_and_reading(tmp_path):
    write_model(Location(FaultyFileSystem(MAX_ATTEMPTS - 1), str(tmp_path / "model")))
    model_files = ModelFiles.read(Location(FaultyFileSystem(MAX_ATTEMPTS - 1), str(tmp_path / "model")), "routes")
    assert model_files.arrays["weights"]["bias"].tolist() == [0, 1, 2]
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


@pytest.mark.parametrize("operation", [write_model, lambda location: ModelFiles.read(location, "routes")])
def test_a_persistent_storage_error_is_not_an_input_error(tmp_path, operation):
    write_model(tmp_path / "model")
    filesystem = FaultyFileSystem(1000)
    with pytest.raises(OSError, match="NETWORK_CONNECTION"):
        operation(Location(filesystem, str(tmp_path / "model")))
    assert filesystem.call_counts.total() == MAX_ATTEMPTS


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (OSError(errno.EIO, "Input/output error"), OSError),
        (OSError(errno.ENOSPC, "No space left on device"), OSError),
        (OSError(errno.EACCES, "Permission denied"), OutputError),
    ],
)
def test_failing_to_create_a_lease_is_an_input_error_only_for_an_unusable_path(
    tmp_path, monkeypatch, error, expected_type
):
    def fail_write(*_):
        raise error

    monkeypatch.setattr(Location, "write_bytes", fail_write)
    with pytest.raises(expected_type, match=error.strerror):
        write_model(tmp_path / "model")


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EACCES, "denied"),
        OSError(errno.ENOSPC, "full"),
        OSError("AWS Error ACCESS_DENIED during HeadObject"),
    ],
)
def test_a_permanent_error_is_not_retried(tmp_path, error):
    filesystem = FaultyFileSystem(1, error)
    with pytest.raises(type(error)):
        Location(filesystem, str(tmp_path)).list_relative_paths()
    assert filesystem.call_counts.total() == 1


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        Location(fs.LocalFileSystem(), str(tmp_path / "missing")).read_bytes()


def test_an_interrupted_iteration_continues_without_loss_or_repetition():
    failing_items = [4, 2, 2, 0]

    def iterate_items():
        for item in range(6):
            if failing_items[-1:] == [item]:
                raise OSError(errno.EIO, str(failing_items.pop()))
            yield item

    assert list(retry_iteration(iterate_items)) == list(range(6))
    assert not failing_items


def test_reading_an_input_is_retried(tmp_path):
    (tmp_path / "gps.csv").write_text("trip_id,time,lon,lat\n1,1700000000,8.5,47.3\n")
    filesystem = FaultyFileSystem(2, OSError(errno.EIO, "Input/output error"))
    assert read_table(Location(filesystem, str(tmp_path / "gps.csv")), GPS)["lon"].to_pylist() == [8.5]
    assert filesystem.call_counts["open_input_file"] > 2
