"""Opens Delta Lake tables, with the optional `deltalake` package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from pyarrow import fs

from mobility.errors import InputError

if TYPE_CHECKING:
    from deltalake import DeltaTable

DELTA_LOG_NAME = "_delta_log"
# With these features, a table's rows are not simply those of its Parquet files.
_UNSUPPORTED_FEATURES = frozenset({"columnMapping", "deletionVectors"})


def require_deltalake(name: str) -> None:
    if find_spec("deltalake") is None:
        raise InputError(f"{name} is a Delta Lake table, which needs an extra: pip install 'mobility[delta]'")


def get_delta_address(filesystem: fs.FileSystem, scheme: str, path: str) -> tuple[str, dict[str, str]]:
    """The URI and the storage options with which `deltalake` reaches what pyarrow reaches."""
    options = {}
    if isinstance(filesystem, fs.S3FileSystem):
        # pyarrow exposes the options of a URI only for pickling.
        (settings,) = filesystem.__reduce__()[1]
        endpoint = settings["endpoint_override"] or os.environ.get("AWS_ENDPOINT_URL", "")
        if endpoint and "://" not in endpoint:
            endpoint = f"{settings['scheme']}://{endpoint}"
        options = {
            "AWS_ACCESS_KEY_ID": settings["access_key"],
            "AWS_SECRET_ACCESS_KEY": settings["secret_key"],
            "AWS_SESSION_TOKEN": settings["session_token"],
            "AWS_REGION": filesystem.region,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": endpoint.startswith("http://") and "true",
        }
    return (scheme or "file://") + quote(path), {name: value for name, value in options.items() if value}


@contextmanager
def translate_delta_errors(name: str) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except DeltaError as error:
        raise OSError(f"The Delta Lake table {name} failed: {error}") from error


def open_delta_table(filesystem: fs.FileSystem, scheme: str, path: str) -> DeltaTable:
    """Raises InputError if the extra is missing, or the table uses column mapping or deletion vectors."""
    require_deltalake(scheme + path)
    from deltalake import DeltaTable

    uri, options = get_delta_address(filesystem, scheme, path)
    with translate_delta_errors(scheme + path):
        table = DeltaTable(uri, storage_options=options)
    features = set(table.protocol().reader_features or ())
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if unsupported := sorted(features & _UNSUPPORTED_FEATURES):
        raise InputError(f"The Delta Lake table {scheme}{path} uses {' and '.join(unsupported)}, which is unsupported.")
    return table


def list_delta_files(filesystem: fs.FileSystem, scheme: str, path: str) -> set[str]:
    """The relative paths of the current version's data files. The directory also holds those of older versions."""
    actions = open_delta_table(filesystem, scheme, path).get_add_actions()
    return set(map(unquote, actions["path"].to_pylist()))
