"""SIMD intrinsics for kernels. A vector is one cache line: sixteen float32 lanes, or eight float64 lanes.

LLVM does not auto-vectorize a loop over a few features. It lowers these operations to the target's instruction set, and
they round identically on every target. `+`, `-` and `*` take two vectors, or a vector and a scalar.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike, NDArray

CACHE_LINE_BYTES = 64
type Vector = Any

_ALIGNMENT_BYTES = 4 * CACHE_LINE_BYTES  # so that a leaf table of four lines never spans two pages
_INT32 = ir.IntType(32)
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic  # Numba's decorator has no annotations


def make_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return a zeroed array, aligned to four cache lines. Its pages become resident only when they are written."""
    size = math.prod(shape)
    padded = np.zeros(size + _ALIGNMENT_BYTES, dtype)
    start = -padded.ctypes.data % _ALIGNMENT_BYTES // padded.itemsize
    return padded[start : start + size].reshape(shape)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"Vector({dtype})")
        self.dtype = dtype
        self.lanes = 8 * CACHE_LINE_BYTES // dtype.bitwidth


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of `array[index]`, given as the first two arguments. Omitted trailing indices are 0."""
    array_type, index_types = signature.args[:2]
    typed_indices = zip(cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True)
    index = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    index += [context.get_constant(types.intp, 0)] * (array_type.ndim - len(index))
    array = context.make_array(array_type)(context, builder, arguments[0])
    return cgutils.get_item_pointer(context, builder, array_type, array, index, boundscheck=context.enable_boundscheck)


def _emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: _VectorType) -> Any:
    if value_type == vector:
        return value
    zeros, scalar = context.get_value_type(vector)(None), context.cast(builder, value, value_type, vector.dtype)
    return _emit_shuffle(builder, builder.insert_element(zeros, scalar, _INT32(0)), [0] * vector.lanes)


@_intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at `array[index]`. `index` is a tuple."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        return builder.load(builder.bitcast(_emit_address(context, builder, signature, arguments), pointer), align=4)

    return _VectorType(array.dtype)(array, index), emit


@_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the elements that start at `array[index]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)

    return types.void(array, index, _VectorType(array.dtype)), emit


@_intrinsic
def prefetch_line(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]` for reading, without blocking."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_emit_address(context, builder, signature, arguments), cgutils.voidptr_t)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        read_access, max_locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [address, read_access, max_locality, data_cache])

    return types.void(array, index), emit


@_intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with the float32 or float64 `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(context, builder, arguments[0], value, signature.return_type)

    return _VectorType(value)(value), emit


@_intrinsic
def select_where_greater(_: Any, left: Any, right: Any, value: Any) -> Any:
    """Return `value` in the lanes where `left` is greater than `right`, and 0 in the other lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _emit_broadcast(context, builder, arguments[2], value, left)
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), values, values.type(None))

    return left(left, left, value), emit


@_intrinsic
def has_lane_at_least(_: Any, vector: Any, bound: Any) -> Any:
    """Return whether any lane of `vector` is greater than or equal to `bound`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bounds = _emit_broadcast(context, builder, arguments[1], bound, vector)
        lane_mask = builder.fcmp_ordered(">=", arguments[0], bounds)
        return cgutils.is_true(builder, builder.bitcast(lane_mask, ir.IntType(vector.lanes)))

    return types.boolean(vector, bound), emit


def _emit_unary_call(builder: Any, name: str, vector: Any, vector_type: _VectorType) -> Any:
    """Emit a call of the lanewise LLVM intrinsic `name`."""
    symbol = f"llvm.{name}.v{vector_type.lanes}f{vector_type.dtype.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector.type, [vector.type]), symbol)
    return builder.call(function, [vector])


@_intrinsic
def compute_sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane."""
    return vector(vector), lambda context, builder, _, values: _emit_unary_call(builder, "sqrt", values[0], vector)


@_intrinsic
def compute_abs(_: Any, vector: Any) -> Any:
    """Return the absolute value of each lane."""
    return vector(vector), lambda context, builder, _, values: _emit_unary_call(builder, "fabs", values[0], vector)


@_intrinsic
def get_first_lane(_: Any, vector: Any) -> Any:
    return vector.dtype(vector), lambda context, builder, _, arguments: builder.extract_element(arguments[0], _INT32(0))


@_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, by pairwise reduction."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        while half := sums.type.count // 2:
            low, high = list(range(half)), list(range(half, 2 * half))
            sums = builder.fadd(_emit_shuffle(builder, sums, low), _emit_shuffle(builder, sums, high))
        return builder.extract_element(sums, _INT32(0))

    return vector.dtype(vector), emit


def _define_lanewise_operators(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    """Overload `operators` for vectors with the LLVM `instruction`. A scalar operand is broadcast."""

    def infer_result_type(left: Any, right: Any) -> Any:
        return next((value_type for value_type in (left, right) if isinstance(value_type, _VectorType)), None)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = zip(arguments, signature.args, strict=True)
        vectors = [_emit_broadcast(context, builder, *operand, signature.return_type) for operand in operands]
        return getattr(builder, instruction)(*vectors)

    for function in operators:
        type_callable(function)(lambda context: infer_result_type)
        for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(function, *operand_types)(emit)


_define_lanewise_operators("fadd", operator.add, operator.iadd)
_define_lanewise_operators("fsub", operator.sub)
_define_lanewise_operators("fmul", operator.mul)
