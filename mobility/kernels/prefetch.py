"""Software prefetch for numba kernels. A search over arrays larger than the CPU cache is bound by memory latency."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy.typing import NDArray

from mobility.kernels.arrays import CACHE_LINE_BYTES

# The arguments of llvm.prefetch after the address.
_READ_ACCESS, _MAX_LOCALITY, _DATA_CACHE = 0, 3, 1


@intrinsic
def _prefetch_address(_: Context, address: types.Integer) -> tuple[Signature, Callable[..., None]]:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        pointer, int32 = cgutils.voidptr_t, cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        options = map(int32, (_READ_ACCESS, _MAX_LOCALITY, _DATA_CACHE))
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *options])

    return types.void(types.int64), generate_code


@njit(cache=True, forceinline=True, _nrt=False)
def prefetch(array: NDArray[np.generic], row: int, row_count: int = 1) -> None:
    """Starts loading `array[row : row + row_count]` into the cache. It is only a hint, and is safe out of bounds."""
    start = np.int64(array.ctypes.data) + row * array.strides[0]
    for address in range(start & -CACHE_LINE_BYTES, start + row_count * array.strides[0], CACHE_LINE_BYTES):
        _prefetch_address(address)
