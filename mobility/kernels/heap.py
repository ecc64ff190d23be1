"""A binary min-heap in two parallel arrays, for numba kernels. The caller tracks the size."""

from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray


@njit(cache=True, inline="always")
def heap_push(keys: FloatArray, items: IntArray, size: int, key: float, item: int) -> int:
    """Inserts `item` and returns the new size. The arrays must be longer than `size`."""
    slot = size
    while slot > 0:
        parent = (slot - 1) >> 1
        if keys[parent] <= key:
            break
        keys[slot], items[slot] = keys[parent], items[parent]
        slot = parent
    keys[slot], items[slot] = key, item
    return size + 1


@njit(cache=True, inline="always")
def heap_pop(keys: FloatArray, items: IntArray, size: int) -> tuple[float, int, int]:
    """Removes the item with the smallest key. Returns the key, the item and the new size."""
    min_key, min_item = keys[0], items[0]
    size -= 1
    key, item, slot = keys[size], items[size], 0
    while 2 * slot + 1 < size:
        child = 2 * slot + 1
        # At worst this selects index `size`, which holds `key` itself and so ends the loop.
        child += keys[child + 1] < keys[child]
        if keys[child] >= key:
            break
        keys[slot], items[slot] = keys[child], items[child]
        slot = child
    keys[slot], items[slot] = key, item
    return min_key, min_item, size
