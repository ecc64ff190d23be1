"""Returns freed memory to the operating system."""

import pyarrow as pa


def release_free_memory() -> None:
    """Arrow's allocator and C's, which numpy and torch use, otherwise keep a process near its peak size."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
