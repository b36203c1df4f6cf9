"""Pass a tuple of arrays to kernels, and between their helpers, as one pointer.

Numba passes a tuple by value, with at least seven arguments and a reference count for each array. For an agent's state,
that code takes longer to compile than the algorithm. A `Handle` instead writes the tuple once to a flat table of 64-bit
words. In a kernel, a named tuple is a pointer into that table, and each field is loaded where it is read.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, lower_getattr_generic, models, register_model, unbox

_WORD = ir.IntType(64)


class Handle:
    """A reference to the tuple `state`, which a kernel reads as `handle.state`.

    The tuple may hold arrays, records, numbers, handles and other tuples. A kernel reads a named tuple by attribute
    only. It counts no references to the arrays, so it must not return one.
    """

    def __init__(self, state: Any) -> None:
        self.state = state
        self._words = np.fromiter(_encode_words(state), np.int64)
        self.address = self._words.ctypes.data
        if (key := get_type_key(state)) not in _handle_types:
            _handle_types[key] = _ReferenceType(Handle, {"state": numba.typeof(state)})
        self._numba_type_ = _handle_types[key]

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Handle holds memory addresses, so it cannot be pickled or copied.")


_handle_types: dict[Any, _ReferenceType] = {}


def get_type_key(value: Any) -> Any:
    """Return a hashable key that determines the Numba type of `value`. `numba.typeof` takes milliseconds per state."""
    if isinstance(value, tuple):
        return type(value), *map(get_type_key, value)
    if isinstance(value, np.ndarray | np.void):
        return type(value), value.dtype, value.ndim, value.flags.c_contiguous, value.flags.f_contiguous
    return value._numba_type_ if isinstance(value, Handle) else type(value)


def _encode_words(value: Any) -> Iterator[int]:
    """Yield the words of `value`, in the layout that `_count_words` and `_emit_load` assume."""
    match value:
        case tuple():
            for item in value:
                yield from _encode_words(item)
        case np.ndarray():
            yield from (value.ctypes.data, value.size, value.itemsize, *value.shape, *value.strides)
        case np.void():
            yield np.frombuffer(value, np.uint8).ctypes.data
        case Handle():
            yield value.address
        case _:
            yield np.frombuffer(np.asarray(value).tobytes().ljust(8, b"\0"), np.int64).item()


def _count_words(value_type: Any) -> int:
    if isinstance(value_type, types.BaseTuple):
        return sum(map(_count_words, value_type))
    return 3 + 2 * value_type.ndim if isinstance(value_type, types.Array) else 1


class _ReferenceType(types.Type):  # type: ignore[misc]
    """The type of a pointer to the words of `fields`. Its name is a digest, because it appears in every symbol."""

    def __init__(self, instance_class: type, fields: dict[str, Any]) -> None:
        self.instance_class, self.fields = instance_class, fields
        digest = hashlib.sha256(str(fields).encode()).hexdigest()[:16]
        super().__init__(f"{instance_class.__name__}_{digest}")

    @property
    def key(self) -> Any:
        return self.instance_class, self.name


@register_model(_ReferenceType)
class _ReferenceModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: _ReferenceType) -> None:
        super().__init__(manager, reference, _WORD.as_pointer())


@unbox(_ReferenceType)  # type: ignore[untyped-decorator]
def _unbox_handle(_: _ReferenceType, handle: Any, unboxer: Any) -> Any:
    address = unboxer.pyapi.object_getattr_string(handle, "address")
    pointer = unboxer.builder.bitcast(unboxer.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    unboxer.pyapi.decref(address)
    return NativeValue(pointer, is_error=cgutils.is_null(unboxer.builder, pointer))


def _get_loaded_type(stored_type: Any) -> Any:
    """Return `stored_type` with each named tuple replaced by a reference."""
    if isinstance(stored_type, types.BaseNamedTuple):
        return _ReferenceType(stored_type.instance_class, dict(zip(stored_type.fields, stored_type, strict=True)))
    if isinstance(stored_type, types.BaseTuple):
        return types.Tuple(list(map(_get_loaded_type, stored_type)))
    return stored_type


@infer_getattr
class _ReferenceAttributes(AttributeTemplate):  # type: ignore[misc]
    key = _ReferenceType

    def generic_resolve(self, reference: _ReferenceType, name: str) -> Any:
        return _get_loaded_type(reference.fields.get(name))


@lower_getattr_generic(_ReferenceType)  # type: ignore[untyped-decorator]
def _emit_getattr(context: Any, builder: Any, reference: _ReferenceType, words: Any, name: str) -> Any:
    earlier_types = list(reference.fields.values())[: list(reference.fields).index(name)]
    return _emit_load(context, builder, reference.fields[name], words, sum(map(_count_words, earlier_types)))


def _emit_load(context: Any, builder: Any, stored_type: Any, words: Any, offset: int) -> Any:
    """Emit the value whose first word is `words[offset]`."""
    if isinstance(stored_type, types.BaseNamedTuple):
        return builder.gep(words, [_WORD(offset)], inbounds=True)
    if isinstance(stored_type, types.BaseTuple):
        items = []
        for item_type in stored_type:
            items.append(_emit_load(context, builder, item_type, words, offset))
            offset += _count_words(item_type)
        return context.make_tuple(builder, _get_loaded_type(stored_type), items)
    model = context.data_model_manager[stored_type]
    if isinstance(stored_type, types.Array):
        return _emit_array_load(builder, model, words, offset)
    return model.from_argument(builder, _emit_invariant_load(builder, model.get_argument_type(), words, offset))


def _emit_array_load(builder: Any, model: Any, words: Any, offset: int) -> Any:
    """Emit an array with no owner, so that counting its references does nothing."""
    array, offsets = model.get_value_type()(None), itertools.count(offset)
    for field in map(model.get_field_position, ("data", "nitems", "itemsize")):
        value = _emit_invariant_load(builder, array.type.elements[field], words, next(offsets))
        array = builder.insert_value(array, value, field)
    for field in map(model.get_field_position, ("shape", "strides")):
        for axis in range(model.fe_type.ndim):
            value = _emit_invariant_load(builder, _WORD, words, next(offsets))
            array = builder.insert_value(array, value, [field, axis])
    return array


def _emit_invariant_load(builder: Any, value_type: Any, words: Any, offset: int) -> Any:
    """Emit a load that LLVM may move out of a loop, since no store changes a handle's words."""
    address = builder.gep(words, [_WORD(offset)], inbounds=True)
    value = builder.load(builder.bitcast(address, value_type.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value
