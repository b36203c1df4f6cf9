"""Serialize a user's environment or rule for a worker, with a content digest that is stable across processes."""

import dataclasses
import hashlib
import inspect
import io
import pickle
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

import cloudpickle

from qforest._core.credentials import REDACTED, redact_arguments
from qforest._core.exceptions import QForestError
from qforest.envs.loading import is_python_file
from qforest.experiments.execution.sources import SourceBundle, install_sources

# Class attributes that the interpreter generates. They do not affect behavior, so the digest omits them.
_GENERATED_ATTRIBUTES = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}


@dataclasses.dataclass(frozen=True)
class SerializedObject:
    """A pickled object or import name, with the user's source files that it needs."""

    pickled: bytes = dataclasses.field(repr=False)  # may hold credentials, so it is never stored or shown
    sources: tuple[SourceBundle, ...]
    digest: str

    @classmethod
    def from_object(cls, value: Any) -> Self:
        """Serialize `value` with cloudpickle."""
        try:
            pickled = cloudpickle.dumps(value)
            (pickler := _CanonicalPickler(stream := io.BytesIO())).dump(value)
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise QForestError(
                f"Cannot send {redact_arguments(value)!r} to a worker: {error}. "
                "Define it in a file, and name it as path/file.py:name."
            ) from None
        sources = tuple(dict.fromkeys(filter(None, map(SourceBundle.from_module, pickler.modules))))
        return cls(pickled, sources, _compute_digest(stream.getvalue(), sources))

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Serialize a Gymnasium id, or a `module:Name` or `path/file.py:Name` that this process has loaded."""
        location, _, attribute = name.rpartition(":")
        if is_python_file(location):
            path = Path(location).expanduser().resolve()
            bundle: SourceBundle | None = SourceBundle.from_files(path.parent, [path])
            name = f"{path.name}:{attribute}"
        else:
            bundle = SourceBundle.from_module(sys.modules[location]) if location else None
        sources = (bundle,) if bundle else ()
        return cls(pickle.dumps(name), sources, _compute_digest(name.encode(), sources))

    def load(self) -> Any:
        """Return a new copy of the object, or the name with its path resolved for this process."""
        directories = [install_sources(bundle) for bundle in self.sources]
        value = pickle.loads(self.pickled)
        return str(directories[0] / value) if isinstance(value, str) and ".py:" in value.lower() else value


def _compute_digest(content: bytes, sources: tuple[SourceBundle, ...]) -> str:
    return hashlib.sha256(content + "".join(bundle.digest for bundle in sources).encode()).hexdigest()


def _is_credential(name: Any, value: Any) -> bool:
    """Return whether a dict item is a credential. A number never is: a game's `secret` defines the environment."""
    is_text = isinstance(name, str) and isinstance(value, str | bytes | tuple)
    return is_text and redact_arguments({name: value})[name] is REDACTED


class _CanonicalPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a canonical pickle for hashing, without credentials or per-process state. Records the modules used."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.modules: dict[ModuleType, None] = {}  # an ordered set
        self._visited_classes: set[type] = set()

    def persistent_id(self, value: Any) -> Any:
        """Return the canonical form of `value`, or None to pickle it normally."""
        if isinstance(value, str):  # hashed to an integer, since pickle's memo depends on the identity of equal strings
            return int.from_bytes(hashlib.sha256(redact_arguments(value).encode(errors="surrogatepass")).digest())
        if type(value) is dict and (names := [name for name, item in value.items() if _is_credential(name, item)]):
            return [(name, REDACTED if name in names else item) for name, item in value.items()]
        if isinstance(value, CodeType):  # omits the file name and line numbers
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, set | frozenset):  # iteration order depends on the hash seed
            return sorted(value, key=repr)
        if isinstance(value, ModuleType | FunctionType | type) and (module := inspect.getmodule(value)):
            self.modules[module] = None
        if isinstance(value, type) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return self._canonicalize_class(value)  # cloudpickle would give it a random id
        return None

    def _canonicalize_class(self, value: type) -> Any:
        if value in self._visited_classes:
            return [value.__qualname__]
        self._visited_classes.add(value)
        members = {name: member for name, member in vars(value).items() if name not in _GENERATED_ATTRIBUTES}
        return [value.__qualname__, value.__bases__, members]
