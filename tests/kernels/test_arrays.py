import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.kernels.arrays import (
    CACHE_LINE_BYTES,
    Ragged,
    compute_offsets,
    concatenate_ragged,
    group_indices,
    make_read_only,
)
from tests.oracles import to_lists


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 5)), min_size=1), st.data())
def test_ragged_operations_match_nested_lists(rows, data):
    values = [value for row in rows for value in row]
    ragged = Ragged(compute_offsets(np.array([len(row) for row in rows])), np.array(values, np.int64))
    selected = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
    assert to_lists(ragged.take(np.array(selected))) == [rows[index] for index in selected]
    assert to_lists(ragged.filter_values(ragged.values > 2)) == [[value for value in row if value > 2] for row in rows]
    assert to_lists(concatenate_ragged([ragged, ragged])) == rows + rows
    assert ragged.sum_rows(ragged.values).tolist() == [sum(row) for row in rows]
    expected_groups = [[index for index, value in enumerate(values) if value == key] for key in range(6)]
    assert to_lists(group_indices(ragged.values, 6)) == expected_groups


def test_make_read_only_converts_nested_tuples_and_leaves_the_input_writable():
    array = np.arange(9)
    ragged, (strided, text) = make_read_only((Ragged(array[:3], array[1:]), (array[::2], "text")))
    assert (ragged.values.tolist(), strided.tolist(), text) == (list(range(1, 9)), [0, 2, 4, 6, 8], "text")
    for view in *ragged, strided:
        assert not view.flags.writeable
        assert view.ctypes.data % CACHE_LINE_BYTES == 0
    assert array.flags.writeable
