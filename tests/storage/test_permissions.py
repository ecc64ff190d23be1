import os
import stat
import struct

import numpy as np
import pytest

from mobility.errors import OutputError
from mobility.storage.atomic_outputs import (
    get_cache_directory,
    get_side_file_name,
    get_work_directory,
    publish_directory,
    publish_file,
)
from mobility.storage.locations import Location
from mobility.storage.model_format import ModelFiles
from mobility.storage.permissions import read_permissions


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_file(path, *side_files):
    with publish_file(path) as staging_path:
        staging_path.write_text("rows")
        for side_file in side_files:
            staging_path.with_name(get_side_file_name(path.name, side_file)).write_text("side file")


def write_directory(path, *names):
    with publish_directory(path) as staging_directory:
        for name in names:
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text("rows")


def write_model(path, version):
    arrays = {name: {"version": np.array([version])} for name in ("weights", "network/edges")}
    with publish_directory(path) as staging_directory:
        ModelFiles({"kind": "routes"}, arrays, {}).write(staging_directory)


@pytest.fixture
def other_group_id():
    group_ids = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not group_ids:
        pytest.skip("this user has only one group")
    return min(group_ids)


def test_a_new_output_gets_the_default_permissions(tmp_path):
    write_file(tmp_path / "output.csv")
    write_directory(tmp_path / "output", "rows")
    assert [get_mode(tmp_path / name) for name in ("output.csv", "output", "output/rows")] == [0o644, 0o755, 0o644]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_a_file_and_its_side_files_keep_their_modes(tmp_path, mode):
    path = tmp_path / "output.csv"
    write_file(path, "summary.json")
    path.chmod(mode)
    (tmp_path / "_output.csv.summary.json").chmod(0o664)
    write_file(path, "summary.json", "bad_rows.csv")
    assert {child.name: get_mode(child) for child in tmp_path.iterdir()} == {
        "output.csv": mode,
        "_output.csv.summary.json": 0o664,
        "_output.csv.bad_rows.csv": mode,
    }


def test_a_directory_keeps_its_modes_and_new_entries_are_as_private(tmp_path):
    path = tmp_path / "output"
    write_directory(path, "rows", "_report.html")
    path.chmod(0o750)
    (path / "rows").chmod(0o600)
    write_directory(path, "rows", "_report.html", "new/rows")
    assert {str(child.relative_to(path)): get_mode(child) for child in [path, *path.rglob("*")]} == {
        ".": 0o750,
        "rows": 0o600,
        "_report.html": 0o644,
        "_files.json": 0o644,
        "new": 0o750,
        "new/rows": 0o600,
    }


def test_a_model_keeps_its_modes_and_group_although_its_file_names_change(tmp_path, other_group_id):
    path = tmp_path / "model"

    def read_all_permissions():
        return {child.name.partition(".")[0]: read_permissions(child) for child in [path, *path.rglob("*")]}

    write_model(path, 1)
    for child in [path, *path.rglob("*")]:
        os.chown(child, -1, other_group_id)
        child.chmod(0o750 if child.is_dir() else 0o640)
    (old_weights,) = path.glob("weights.*")
    old_weights.chmod(0o600)
    expected = read_all_permissions()
    write_model(path, 2)
    assert not old_weights.exists()
    assert read_all_permissions() == expected


def test_files_in_a_set_group_id_directory_get_its_group(tmp_path, other_group_id):
    path = tmp_path / "output"
    path.mkdir()
    os.chown(path, -1, other_group_id)
    path.chmod(0o2770)
    write_directory(path, "rows")
    assert (path / "rows").stat().st_gid == other_group_id


def test_group_access_is_dropped_if_the_group_cannot_be_kept(tmp_path, other_group_id, monkeypatch):
    def deny_chown(*_):
        raise PermissionError

    path = tmp_path / "output.csv"
    write_file(path)
    os.chown(path, -1, other_group_id)
    path.chmod(0o640)
    monkeypatch.setattr(os, "chown", deny_chown)
    write_file(path)
    assert get_mode(path) == 0o600


def test_an_access_control_list_is_kept(tmp_path):
    path = tmp_path / "output.csv"
    write_file(path)
    # (tag, permissions, id) for user::rw-, user:12345:r--, group::---, mask::r-- and other::---.
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except AttributeError, OSError:
        pytest.skip("this file system has no POSIX access control lists")
    with publish_file(path) as staging_path:
        staging_path.write_text("rows")
        assert get_mode(tmp_path / ".output.csv.unfinished") == 0o700
    assert read_permissions(path).acl == acl


@pytest.mark.parametrize(
    ("publish", "restricted_name", "mode", "expected_mode"),
    [
        (publish_file, "output", 0o644, 0o755),
        (publish_file, "output", 0o640, 0o750),
        (publish_file, "output", 0o600, 0o700),
        (publish_file, "_output.bad_rows.csv", 0o600, 0o700),
        (publish_directory, "output", 0o700, 0o700),
        (publish_directory, "output", 0o744, 0o700),
        (publish_directory, "output/nested", 0o750, 0o750),
        (publish_directory, "output/nested/rows", 0o600, 0o700),
    ],
)
def test_staged_and_cached_data_are_as_private_as_the_output(tmp_path, publish, restricted_name, mode, expected_mode):
    if publish is publish_file:
        write_file(tmp_path / "output", "bad_rows.csv")
    else:
        write_directory(tmp_path / "output", "nested/rows")
    (tmp_path / restricted_name).chmod(mode)
    target = Location.from_path(tmp_path / "output")
    work_directory = get_work_directory(target)
    with publish(target) as staging_path:
        assert work_directory.contains(Location.from_path(staging_path)) and work_directory.contains(
            get_cache_directory(target)
        )
        assert get_mode(tmp_path / work_directory.name) == expected_mode
        staging_path.touch()


def test_an_output_that_cannot_be_published_is_moved_to_a_private_directory(tmp_path):
    with pytest.raises(OutputError, match="This run's output is in"), publish_directory(tmp_path / "output") as staging:
        (staging / "rows").write_text("rows")
        Location.from_path(tmp_path / "output" / "notes.txt").write_bytes(b"")
    (directory,) = tmp_path.glob("output-*")
    assert get_mode(directory) == 0o700
    assert (directory / "output" / "rows").read_text() == "rows"
