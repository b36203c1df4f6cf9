"""Compile kernels with Numba, cache them on disk, and call them from Python with low overhead."""

import functools
import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numba
import numpy as np
import platformdirs
from numba.core import event
from numba.core.registry import cpu_target
from numba.extending import overload

from qforest._core.arrays import Record
from qforest._core.handle import Handle as Handle
from qforest._core.handle import get_type_key
from qforest._core.numba_internals import (
    ColdCompiler,
    HelperDispatcher,
    InlineCompiler,
    KernelCache,
    KernelCompiler,
    NoInlineCompiler,
)


def _make_cache_directory() -> str | None:
    """Return a writable directory named by a digest of all kernel sources, Numba's version and the target CPU.

    Numba does not detect a change to a callee in another file. It also numbers its data files without a lock, so
    machines that share a directory could load each other's machine code. Return None if the directory is not writable.
    """
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    digest = hashlib.sha256(b"".join(code for code in sources if b"qforest._core.jit" in code or b"numba" in code))
    target = cpu_target.target_context.codegen().magic_tuple()  # the triple, the CPU name and the CPU features
    digest.update(str((numba.__version__, numba.config.BOUNDSCHECK, target)).encode())
    directory = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("qforest"), digest.hexdigest()[:16])
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return str(directory)


CACHE_DIRECTORY = _make_cache_directory()
_NO_CACHE_HINT = "To cache them, set NUMBA_CACHE_DIR to a writable directory."
_HELPER_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python or another kernel may call."""
    compiled = numba.njit(error_model="numpy", no_cfunc_wrapper=True, pipeline_class=KernelCompiler)(function)
    if CACHE_DIRECTORY:
        user_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_DIRECTORY
        compiled._cache = KernelCache(function)
        numba.config.CACHE_DIR = user_directory
    return compiled


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that is inlined into kernels. It counts no references, so cannot allocate or return arrays."""
    return HelperDispatcher(function, targetoptions=_HELPER_OPTIONS, pipeline_class=InlineCompiler)


def noinline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper as `inline` does, but as a separate function, because inlining it would enlarge its caller."""
    return HelperDispatcher(function, targetoptions=_HELPER_OPTIONS, pipeline_class=NoInlineCompiler)


def cold[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that rarely runs as `noinline` does, but optimize it for size, which takes less time."""
    return HelperDispatcher(function, targetoptions=_HELPER_OPTIONS, pipeline_class=ColdCompiler)


class GenericFunction[**Parameters, Result](Protocol):
    """The result of `singledispatch`."""

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def register[Function: Callable[..., Any]](self, tuple_class: type) -> Callable[[Function], Function]:
        """Return a decorator that makes a function the implementation for `tuple_class`."""


def singledispatch[**Parameters, Result](
    declaration: Callable[Parameters, Result],
) -> GenericFunction[Parameters, Result]:
    """Declare an `inline` helper whose implementation depends on the class of its first argument, a named tuple.

    This is `functools.singledispatch` at compile time: only the implementations that a kernel calls are compiled.
    """
    implementations: dict[type, Callable[..., Any]] = {}

    def get_implementation(*argument_types: Any) -> Callable[..., Any]:
        return implementations[argument_types[0].instance_class]

    overload(declaration, jit_options=_HELPER_OPTIONS | {"pipeline_class": InlineCompiler}, strict=False)(
        get_implementation
    )
    generic: Any = declaration
    generic.register = lambda tuple_class: functools.partial(implementations.setdefault, tuple_class)
    return generic


def make_record(dtype: np.dtype[Any]) -> Record:
    """Return a zeroed record, which kernels take by reference and can modify."""
    return np.zeros(1, dtype)[0]


_entry_points: dict[Any, Callable[..., Any]] = {}


def bind_kernel(compiled: Any, state: tuple[Any, ...], *examples: Any) -> Callable[..., Any]:
    """Return the kernel `compiled(handle, *examples)` with its first argument bound to a Handle of `state`.

    Calls bypass Numba's dispatcher, so array arguments must have the dtype and the memory layout of `examples`.
    """
    key, handle = (compiled, get_type_key((state, examples))), Handle(state)
    if key not in _entry_points:
        _entry_points[key] = compiled.compile(tuple(map(numba.typeof, (handle, *examples))))
    return functools.partial(_entry_points[key], handle)


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Logs one warning when the first kernel is compiled. Numba sends no event for a cache hit."""

    has_logged = False

    def on_start(self, start_event: Any) -> None:
        if not self.has_logged and str(start_event.data["dispatcher"].py_func.__module__).startswith("qforest."):
            self.has_logged = True
            hint = "This happens once for each kind of task." if CACHE_DIRECTORY else _NO_CACHE_HINT
            logging.getLogger("qforest").warning("qforest is compiling its kernels. %s", hint)

    def on_end(self, end_event: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
