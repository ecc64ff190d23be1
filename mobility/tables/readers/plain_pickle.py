"""Unpickles plain data. The file can name no class or function but the few proxies for numpy's numbers below."""

import io
import pickle
from typing import Any

import numpy as np

from mobility.errors import InputError
from mobility.storage.locations import Location

_NUMBER_CODES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"f4", "f8"}


class _ForbiddenObjectError(Exception):
    pass


class _DtypeProxy:
    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMBER_CODES:
            raise _ForbiddenObjectError(f"numpy values of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayProxy(list[Any]):
    """A numpy array, as a flat list."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self[:] = _decode_buffer(state[-1], state[-3])


def _decode_buffer(content: bytes, dtype_proxy: _DtypeProxy, *_: object) -> list[Any]:
    return np.frombuffer(content, dtype_proxy.dtype).tolist()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of whatever it names, so each gets a function of its own.
        match module.replace("._core", ".core"), name:
            case "numpy", "dtype":
                return lambda *arguments: _DtypeProxy(*arguments)
            case "numpy", "ndarray":
                return None
            case "numpy.core.multiarray", "scalar":
                return lambda dtype_proxy, content: _decode_buffer(content, dtype_proxy)[0]
            case "numpy.core.multiarray", "_reconstruct":
                return lambda *_: _ArrayProxy()
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _decode_buffer(*arguments)
            case "_codecs", "encode":
                return lambda text, _: str.encode(text, "latin-1")
        raise _ForbiddenObjectError(f"{module}.{name}")


def read_plain_pickle(file: Location) -> Any:
    """Raises InputError if the file is not a pickle, or holds more than lists, tuples, dicts, text and numbers."""
    content = io.BytesIO(file.read_bytes())
    try:
        return _Unpickler(content).load()
    except _ForbiddenObjectError as error:
        raise InputError(
            f"{file} asks for {str(error)[:80]}. A pickle can run code that way, so only plain lists, tuples, text "
            "and numbers are read. Save the data as those, or as Parquet."
        ) from None
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise InputError(f"{file} cannot be read as a pickle ({error!r:.100}). Check that it is whole.") from None
