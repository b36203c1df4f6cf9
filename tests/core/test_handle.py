import copy
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from qforest._core import jit
from qforest._core.state_list import get_state, make_state_list

COUNTER_DTYPE = np.dtype([("padding", np.uint8), ("count", np.int64)], align=True)


class Scalars(NamedTuple):
    flag: bool
    small: np.uint16
    ratio: np.float32
    offset: int
    scale: float


class State(NamedTuple):
    matrix: np.ndarray
    scalars: Scalars
    counter: np.void


def make_state(matrix, offset=-3):
    return State(matrix, Scalars(True, np.uint16(65_535), np.float32(0.5), offset, 0.1), jit.make_record(COUNTER_DTYPE))


@jit.kernel
def read_scalars(handle):
    state, last = handle.state
    state.counter.count += 1
    scalars = state.scalars
    return scalars.flag, scalars.small, scalars.ratio, scalars.offset, scalars.scale, last


@jit.kernel
def move_matrix(handle, output):
    matrix = handle.state.matrix
    for row in range(len(matrix)):
        for column, value in enumerate(matrix[row]):
            output[row, column], matrix[row, column] = value, 0
    return matrix.size, matrix.itemsize


@jit.kernel
def get_offset(handle, index):
    return get_state(handle.state, index).scalars.offset


def test_kernel_reads_nested_scalars_and_writes_to_the_original_record():
    state = make_state(np.zeros((2, 3)))
    read = jit.bind_kernel(read_scalars, (state, False))
    assert [read(), read()] == 2 * [(True, 65_535, 0.5, -3, 0.1, False)]
    assert state.counter["count"] == 2


@given(arrays(np.int16, array_shapes(min_dims=2, max_dims=2, min_side=2)), st.sampled_from([1, -1]))
def test_kernel_reads_and_writes_a_contiguous_or_reversed_array(matrix, step):
    view = matrix[::step]
    expected, output = view.copy(), np.empty(view.shape, np.int16)
    assert jit.bind_kernel(move_matrix, make_state(view), output)(output) == (view.size, 2)
    assert np.array_equal(output, expected)
    assert not matrix.any()


def test_kernel_indexes_a_state_list():
    states = make_state_list([make_state(np.zeros((size, 1)), offset=10 * size) for size in (1, 2, 3)])
    assert list(map(jit.bind_kernel(get_offset, states, 0), range(3))) == [10, 20, 30]


def test_handle_cannot_be_copied():
    with pytest.raises(TypeError, match="memory addresses"):
        copy.deepcopy(jit.Handle((np.zeros(1),)))
