import json

import numpy as np
import pytest

from mobility.errors import ModelFormatError
from mobility.storage.model_format import FORMAT_VERSION, MANIFEST_NAME, ModelFiles, is_model_directory


@pytest.fixture
def stored_arrays(tmp_path):
    """Writes a model with arrays of every dtype and several shapes to `tmp_path`."""
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (3, 0), (5,), (2, 3)]
    arrays = {
        f"{code}{shape}": np.asarray(rng.integers(100, size=shape), code) for code in "?bBhHiIqQefd" for shape in shapes
    }
    ModelFiles({"kind": "routes"}, {"all": arrays}, {}).write(tmp_path)
    return arrays


def test_arrays_of_every_dtype_and_shape_round_trip_and_are_aligned(tmp_path, stored_arrays):
    actual = ModelFiles.read(tmp_path, "routes").arrays["all"]
    assert actual.keys() == stored_arrays.keys()
    for name, expected in stored_arrays.items():
        np.testing.assert_array_equal(actual[name], expected, strict=True)
        assert actual[name].ctypes.data % 64 == 0 or not expected.size


def test_any_change_to_a_tensor_file_is_detected(tmp_path, stored_arrays):
    (path,) = tmp_path.glob("*.safetensors")
    content, rng = path.read_bytes(), np.random.default_rng(0)
    offsets = [*range(12), *rng.integers(len(content), size=300)]
    altered = [
        content[:offset] + bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :] for offset in offsets
    ]
    truncated = [content[:offset] for offset in offsets]
    for corrupt_content in [*altered, *truncated, content + b"\0"]:
        path.write_bytes(corrupt_content)
        with pytest.raises(ModelFormatError, match="checksum differs"):
            ModelFiles.read(tmp_path, "routes")


def test_another_kind_a_newer_format_and_a_missing_manifest_are_rejected(tmp_path, stored_arrays):
    assert is_model_directory(tmp_path)
    with pytest.raises(ModelFormatError, match="is a routes model, but a destinations model is required"):
        ModelFiles.read(tmp_path, "destinations")
    (tmp_path / MANIFEST_NAME).write_text(json.dumps({"kind": "routes", "format_version": FORMAT_VERSION + 1}))
    with pytest.raises(ModelFormatError, match=f"has format {FORMAT_VERSION + 1}"):
        ModelFiles.read(tmp_path, "routes")
    (tmp_path / MANIFEST_NAME).unlink()
    assert not is_model_directory(tmp_path)
    with pytest.raises(ModelFormatError, match="is not a model"):
        ModelFiles.read(tmp_path, "routes")
