"""Zero-copy conversion between a torch state dict and numpy arrays, which Ray shares between workers."""

import torch
from torch.utils.dlpack import from_dlpack

from mobility.kernels.arrays import FloatArray, IntArray

type WeightArrays = dict[str, FloatArray | IntArray]


def view_as_tensors(arrays: WeightArrays) -> dict[str, torch.Tensor]:
    """Accepts read-only arrays. torch has no read-only tensors, so a write would corrupt every worker's copy."""
    return {name: from_dlpack(array) for name, array in arrays.items()}


def view_as_arrays(tensors: dict[str, torch.Tensor]) -> WeightArrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
