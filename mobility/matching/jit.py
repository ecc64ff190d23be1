"""Types and compiler options of the matching kernels."""

from typing import Any, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

RecordArray = NDArray[np.void]
# One item of a RecordArray. Kernels read and write its fields as attributes, which numpy's types cannot express.
Record = Any
# A counter initialised with the literal 0 makes numba compile each kernel that receives it twice.
ZERO: int = cast(int, np.int64(0))

# For kernels that allocate nothing. Disabling reference counting saves an atomic increment and decrement per call
# for each array in a named tuple.
njit_no_alloc = njit(cache=True, _nrt=False, error_model="numpy", no_cfunc_wrapper=True)
