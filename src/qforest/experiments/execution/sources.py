"""Find the user's Python files that an environment or rule imports, and make them importable in a worker."""

import ast
import contextlib
import functools
import hashlib
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Self

from qforest._core.exceptions import QForestError

_MAX_MEGABYTES = 20  # per bundle

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


class SourceBundle(NamedTuple):
    """The source of a user's module or package, and of its transitive imports from the same directory."""

    directory: Path
    files: tuple[tuple[str, bytes], ...]  # each file's path, relative to `directory`, and its content

    @classmethod
    def from_module(cls, module: ModuleType) -> Self | None:
        """Return the bundle of `module`, or None for an installed module, which the workers must have too."""
        package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
        if file is None or package in ("__main__", "qforest"):
            return None
        path = Path(file).resolve()
        if path.is_relative_to(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(path.parts):
            return None
        directory = path.parents[module.__name__.count(".") + hasattr(module, "__path__")]
        return cls.from_files(directory, list(_find_module_files(directory, package)))

    @classmethod
    def from_files(cls, directory: Path, pending: list[Path]) -> Self:
        """Read the `pending` files, and every file in `directory` that they import, transitively."""
        contents: dict[Path, bytes] = {}
        size, searched_names = 0, set[str]()
        while pending:
            if (path := pending.pop()) not in contents:
                contents[path] = path.read_bytes()
                if (size := size + len(contents[path])) > _MAX_MEGABYTES * 10**6:
                    raise QForestError(f"The code in {directory} exceeds {_MAX_MEGABYTES} MB. Install it with pip.")
                names = _find_imported_names(contents[path]) - searched_names
                searched_names |= names
                pending += (file for name in names for file in _find_module_files(directory, name))
        files = sorted((path.relative_to(directory).as_posix(), content) for path, content in contents.items())
        return cls(directory, tuple(files))

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.files).encode()).hexdigest()


@functools.cache
def install_sources(bundle: SourceBundle) -> Path:
    """Make the files importable in this process, and return their directory.

    The original directory is used if it holds identical files, so that data files next to them are found.
    """
    directory, files = bundle
    if not all((directory / name).is_file() and (directory / name).read_bytes() == content for name, content in files):
        directory = Path(tempfile.mkdtemp())  # inside the worker's TMPDIR, which is deleted when the worker stops
        for name, content in files:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        sys.path.insert(0, str(directory))
    elif str(directory) not in sys.path:
        sys.path.append(str(directory))
    return directory


def _find_module_files(directory: Path, name: str) -> Iterator[Path]:
    """Yield the files of the top-level module or package `name`."""
    if name != "qforest":
        yield from directory.glob(f"{name}.py")
        yield from directory.glob(f"{name}/**/*.py")


@functools.lru_cache(maxsize=4096)  # every rule and environment from one package would parse all of it again
def _find_imported_names(source: bytes) -> frozenset[str]:
    """Return the top-level module of each absolute import and entry point string in `source`."""
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):  # a file that cannot be parsed cannot import anything
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Constant) and (entry_point := re.fullmatch(r"(\w+)[\w.]*:\w+", str(node.value))):
                names.add(entry_point[1])  # as in gymnasium.register(id, "module:Class")
    return frozenset(names)
