"""Every test runs on a local path, a file:// URI and an s3:// URI, and expects the same result."""

import secrets

import pytest

from mobility.errors import InputError
from mobility.storage.locations import Location

FILE_NAMES = [
    "a b/día 1#x.csv",
    "a b/100%.csv",
    "day=1/a.csv",
    "day=1/_summary.json",
    "day=2/a.csv",
    "day=2/nested/ba.csv",
    "day=10/a.csv",
    "run[1]/a.csv",
    "vehicle=x%20y/a.csv",
]


@pytest.fixture(scope="module", params=["path", "file", pytest.param("s3", marks=pytest.mark.s3)])
def root(request, tmp_path_factory):
    """The path or URI of a directory that contains `FILE_NAMES`. Each file's content is its name."""
    if request.param == "s3":
        root = f"{request.getfixturevalue('bucket')}/{secrets.token_hex(4)}"
    else:
        root = f"{'file://' if request.param == 'file' else ''}{tmp_path_factory.mktemp('locations')}"
    for name in FILE_NAMES:
        (Location.from_path(root) / name).write_bytes(name.encode())
    return root


def read_matches(pattern):
    return [file.read_bytes().decode() for file in Location.from_path(pattern).list_data_files()]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_special_characters_in_a_file_name_are_literal(root, name):
    location = Location.from_path(f"{root}/{name}")
    assert read_matches(location) == read_matches(str(location)) == [name]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("day=1", ["day=1/a.csv"]),
        ("day=1/", ["day=1/a.csv"]),
        ("a b/*.csv", ["a b/100%.csv", "a b/día 1#x.csv"]),
        ("day=?/a.csv", ["day=1/a.csv", "day=2/a.csv"]),
        ("day=1?", ["day=10/a.csv"]),
        ("day=[2-9]", ["day=2/a.csv", "day=2/nested/ba.csv"]),
        ("day=2/*.csv", ["day=2/a.csv"]),
        ("day=2/**/a.csv", ["day=2/a.csv"]),
        ("day=2/**/*.csv", ["day=2/a.csv", "day=2/nested/ba.csv"]),
        ("day=2/**.csv", ["day=2/a.csv", "day=2/nested/ba.csv"]),
        ("run[1]/*.csv", ["run[1]/a.csv"]),
        ("vehicle=x%20y/?.csv", ["vehicle=x%20y/a.csv"]),
    ],
)
def test_directories_and_glob_patterns_list_the_expected_files(root, pattern, expected):
    assert read_matches(f"{root}/{pattern}") == expected


@pytest.mark.parametrize("pattern", ["missing.csv", "day=?/*.parquet"])
def test_a_pattern_without_matches_is_rejected(root, pattern):
    with pytest.raises(InputError, match="no such file"):
        read_matches(f"{root}/{pattern}")


@pytest.mark.parametrize("root", ["file", pytest.param("s3", marks=pytest.mark.s3)], indirect=True)
def test_a_percent_encoded_uri_names_the_same_file(root):
    assert read_matches(f"{root}/a%20b/d%C3%ADa%201%23x.csv") == ["a b/día 1#x.csv"]
    assert read_matches(f"{root}/vehicle=x%2520y") == ["vehicle=x%20y/a.csv"]


@pytest.mark.s3
@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_trailing_options_configure_the_file_system(root):
    location = Location.from_path(f"{root}/day=1?/a.csv?region=eu-west-1")
    assert location.filesystem.region == "eu-west-1"
    assert read_matches(location) == ["day=10/a.csv"]


def test_the_uri_of_a_new_local_path_is_decoded(tmp_path):
    assert Location.from_path((tmp_path / "new output").as_uri()).path == str(tmp_path / "new output")


def test_an_invalid_uri_is_rejected_without_revealing_its_password():
    with pytest.raises(InputError, match="Cannot open unknown://") as error:
        Location.from_path("unknown://user:secret@name/path")
    assert "secret" not in str(error.value)
