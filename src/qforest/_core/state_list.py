"""A list of named tuples of one type, which a kernel can index. Numba's typed list cannot hold records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from qforest._core.arrays import Ints
from qforest._core.handle import Handle
from qforest._core.jit import inline


class _StateListFields(NamedTuple):
    addresses: Ints  # of each state's handle
    example: Handle  # gives a kernel the type of the states


class StateList[State](_StateListFields):
    """Kernels call `get_state`, and Python reads `states`. Unlike a tuple's, its length is not part of its type."""

    states: Sequence[State]
    handles: list[Handle]  # own the memory at `addresses`


def make_state_list[State: tuple[Any, ...]](states: Sequence[State]) -> StateList[State]:
    """Return a list of `states`, whose arrays may differ in shape but not in dtype or memory layout."""
    handles = list(map(Handle, states))
    if len({handle._numba_type_ for handle in handles}) != 1:
        raise TypeError(f"All states must have the type {numba.typeof(states[0])}.")
    state_list: StateList[State] = StateList(np.array([handle.address for handle in handles], np.intp), handles[0])
    state_list.states, state_list.handles = states, handles
    return state_list


@inline
def get_state(states: StateList[Any], index: int) -> Any:
    """Return the state at `index`."""
    return _cast_address(states.addresses[np.uint64(index)], states.example).state


@intrinsic  # type: ignore[untyped-decorator]
def _cast_address(_: Any, address: Any, example: Any) -> Any:
    """Return the handle at `address`, which has the type of `example`."""
    return example(address, example), lambda _, builder, __, values: builder.inttoptr(values[0], values[1].type)
