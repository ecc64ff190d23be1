"""Building blocks of the numba kernels: ragged arrays, a heap, top-k, scratch space and prefetch."""
