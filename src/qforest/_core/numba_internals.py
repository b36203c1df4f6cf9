"""Subclasses of Numba's private classes: a faster compilation pipeline, and a safer disk cache.

Numba fully optimizes each function and emits its machine code, then repeats both in every caller. Here a helper is only
translated to LLVM IR and simplified. The kernel that links it is optimized once, as a whole.
"""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba.core import typed_passes, types, untyped_passes
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import PassManager
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys

_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"

# Numba's other passes handle closures, `with` blocks, array expressions and reference counts, which no helper has.
_HELPER_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The IR of one helper. It has no machine code, and is linked with its callees only when a kernel calls it."""

    def __init__(self, codegen: Any, name: str, attributes: tuple[str, ...]) -> None:
        super().__init__(codegen, name)
        self._attributes = attributes

    def finalize(self) -> None:
        self.callees = dict.fromkeys(  # direct and indirect, each before its callers
            callee for library in self._linking_libraries for callee in (*getattr(library, "callees", ()), library)
        )
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                for attribute in self._attributes:
                    function.add_function_attribute(attribute)
        for variable in self._final_module.global_variables:
            if variable.name.startswith(_ENVIRONMENT_PREFIX):  # Numba sets it next, through the execution engine
                self._codegen._add_module(binding.parse_assembly(f'@"{variable.name}" = common global ptr null'))
                variable.linkage = binding.Linkage.linkonce_odr  # so that a kernel that does not read it omits it
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        module = super()._get_module_for_linking().clone()
        for callee in reversed(self.callees):  # the linker copies only the functions that are already referenced
            module.link_in(JITCodeLibrary._get_module_for_linking(callee), preserve=True)
        return module


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        """Run the full pipeline once. With internal linkage, LLVM may change a helper's signature or delete it."""
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal
        passes, pass_builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, pass_builder)


class KernelCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


class _HelperCompiler(Compiler):  # type: ignore[misc]
    attributes: tuple[str, ...]  # of the LLVM function

    def define_pipelines(self) -> list[Any]:
        state, pipeline = self.state, PassManager("helper")
        state.library = _HelperLibrary(state.targetctx.codegen(), state.func_id.func_qualname, self.attributes)
        for compiler_pass in _HELPER_PASSES:
            pipeline.add_pass(compiler_pass)
        pipeline.finalize()
        return [pipeline]


class InlineCompiler(_HelperCompiler):
    attributes = ("alwaysinline",)


class NoInlineCompiler(_HelperCompiler):
    attributes = ("noinline",)


class ColdCompiler(_HelperCompiler):
    attributes = ("noinline", "cold", "optsize", "minsize")


class HelperDispatcher(CPUDispatcher):  # type: ignore[misc]
    """Compiles a helper once for each list of argument types, and not again for each constant argument."""

    def get_call_template(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


def _has_valid_checksum(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


class _ChecksummedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Appends a SHA-256 checksum to each index and data file. A mismatch is a cache miss, and the file is rewritten.

    Catching unpickling errors is not enough: corrupt machine code unpickles, and then crashes the process.
    """

    @contextlib.contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (buffer := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(buffer.getvalue() + hashlib.sha256(buffer.getvalue()).digest())

    def _load_index(self) -> Any:
        return super()._load_index() if _has_valid_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_checksum(self._data_path(name)) else None


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, with checksummed files and non-fatal write errors.

    Each signature has its own index. With a shared one, processes that cache two signatures of a function concurrently
    can assign both the same data file.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Initialize only Numba's runtime. The base method also imports all that compilation needs, including SciPy."""
        self._select_cache_file(signature)
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._select_cache_file(signature)
        with contextlib.suppress(OSError):  # a full disk forces the next run to recompile, but must not fail this one
            super().save_overload(signature, compiled)

    def _select_cache_file(self, signature: tuple[Any, ...]) -> None:
        digest = hashlib.sha256(" ".join(map(str, signature)).encode()).hexdigest()[:16]
        filename_base, source_stamp = f"{self._impl.filename_base}.{digest}", self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(self.cache_path, filename_base, source_stamp)
