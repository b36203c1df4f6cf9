"""Trace the files that a worker imports or reads, with an audit hook (PEP 578), and compute their digests."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from qforest._core.credentials import REDACTED, redact_arguments
from qforest.experiments import STORE_FILENAME

type Dependencies = tuple[tuple[str, str], ...]  # each absolute path, and its digest when it was first read

_MISSING_DIGEST = "missing"  # the digest of a path that cannot be read

_EVENTS = frozenset(
    ["open", "exec", "import", "ctypes.dlopen", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"]
)
_SYSTEM_DIRECTORIES = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "/dev", "/proc", "/sys"
_CACHE_SUFFIXES = ".pyc", ".nbi", ".nbc"
_INSTALLED_FILE = re.compile(r"(.*[/\\](?:site|dist)-packages)[/\\]([^/\\]+)")  # the site directory, a top-level name
_FILE_NAME = re.compile(r"[^\0\n]{1,250}\.\w{1,10}")


class FileTracer:
    """Records the user's input files for the rest of the process, since an audit hook cannot be removed."""

    def __init__(self) -> None:
        self._inputs: dict[Path, str] = {}
        self._candidates: dict[Path, str] = {}  # files that the code names: a reader in C or Rust raises no event
        self._visited: set[Path] = set()
        self._paused_threads: set[int] = set()
        self._ignored_prefixes = tuple(directory + os.sep for directory in _SYSTEM_DIRECTORIES)

    def start_tracing(self, temporary_directory: str) -> None:
        """Start tracing every file outside `temporary_directory` and the installed libraries."""
        self._ignored_prefixes += (temporary_directory + os.sep,)
        sys.addaudithook(self._handle_event)

    def get_dependencies(self, excluded: Iterable[Path]) -> Dependencies:
        """Return the path and digest of each file recorded so far, except those in `excluded`."""
        digests = self._candidates | self._inputs
        return tuple(sorted((str(path), digests[path]) for path in digests.keys() - excluded))

    def record_candidates(self, values: Iterable[Any], directory: str = "") -> None:
        """Record each of `values` that names a file relative to `directory`, unless that file is written later."""
        with self._pause_tracing():
            for value in values:
                if isinstance(value, str | os.PathLike) and _FILE_NAME.fullmatch(name := os.fsdecode(value)):
                    path = Path(directory, name).absolute()
                    is_new = path not in self._visited and path not in self._candidates and path.is_file()
                    # A module may name the results of the comparison that it is in.
                    if is_new and self._is_traced(path) and not (path.parent / STORE_FILENAME).exists():
                        self._candidates[path] = compute_digest(path)

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record the file that an audit event reads or writes."""
        if event not in _EVENTS or threading.get_ident() in self._paused_threads:
            return
        # A file descriptor raises TypeError. An exception here would abort the user's call.
        with contextlib.suppress(TypeError, ValueError, OSError), self._pause_tracing():
            match event, *arguments:
                case "open", file, _, int() as flags if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
                    self._record_output(_decode_path(file))
                case "exec", CodeType() as code if Path(code.co_filename).is_file():  # even if loaded from a .pyc
                    self._record_module(code, _decode_path(code.co_filename))
                case _ if self._is_importing_library():
                    pass
                case "open", file, *_ if file not in sys.path:  # importlib tries each entry as a zip archive
                    self._record_input(_decode_path(file))
                case "sqlite3.connect", database:  # a path, or a URI such as file:demand.db?mode=ro
                    self._record_input(_decode_path(os.fsdecode(database).removeprefix("file:").split("?")[0]))
                case "os.listdir" | "os.scandir", directory:
                    if "importlib" not in sys._getframe(1).f_globals.get("__name__", ""):
                        self._record_input(_decode_path(directory or "."))
                case ("import", _, str() as library, *_) | ("ctypes.dlopen", library) if Path(library).is_file():
                    self._record_input(_decode_path(library))
                case "subprocess.Popen", _, [*command], directory, _:
                    self.record_candidates(command, directory or "")

    def _record_module(self, code: CodeType, path: Path) -> None:
        """Record a module's file and, if it is the user's, the files that its string literals name."""
        self._record_input(path)
        if path in self._inputs:
            for directory in ("", str(path.parent)):
                self.record_candidates(_iterate_constants(code), directory)

    def _record_input(self, path: Path) -> None:
        if path not in self._visited:
            self._visited.add(path)
            if self._is_traced(path):
                self._inputs[path] = self._candidates.get(path) or compute_digest(path)

    def _record_output(self, path: Path) -> None:
        """Exclude a written file, such as a log or a cache, unless its earlier content has been read."""
        self._visited.add(path)
        self._candidates.pop(path, None)
        if self._inputs.get(path) == _MISSING_DIGEST:
            del self._inputs[path]

    def _is_importing_library(self) -> bool:
        """Return whether the innermost import is a library's, whose reads are its own: PyTorch searches for CUDA."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        is_import = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        return is_import and not self._is_traced(Path(frame.f_code.co_filename))

    def _is_traced(self, path: Path) -> bool:
        """Return whether `path` is the user's. It uses fast string operations, since it sees every imported file."""
        if installed := _INSTALLED_FILE.match(text := str(path)):
            return path.suffix not in _CACHE_SUFFIXES and installed[2] in _list_local_packages(installed[1])
        return path.suffix not in _CACHE_SUFFIXES and not (text + os.sep).startswith(self._ignored_prefixes)

    @contextlib.contextmanager
    def _pause_tracing(self) -> Iterator[None]:
        """Ignore the events that the tracer's own reads raise in this thread."""
        added = {threading.get_ident()} - self._paused_threads
        self._paused_threads.update(added)
        try:
            yield
        finally:
            self._paused_threads.difference_update(added)


TRACER = FileTracer()  # each worker process starts it


def compute_digest(path: Path) -> str:
    """Return a digest of a file's content or of a directory's listing, or `_MISSING_DIGEST`."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            names = sorted(child.name for child in path.iterdir() if child.name != "__pycache__")
            return hashlib.sha256(repr(names).encode()).hexdigest()
        if path.is_file():  # reading a named pipe would consume it
            if path.name.startswith(".") or redact_arguments({path.name: path.name})[path.name] == REDACTED:
                return f"modified at {path.stat().st_mtime_ns}"  # a hash of .env or password.txt could be inverted
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return _MISSING_DIGEST


def _decode_path(file: Any) -> Path:
    """Return the absolute path for a str, bytes or path-like argument of an audit event."""
    return Path(os.fsdecode(file)).absolute()


def _iterate_constants(code: CodeType) -> Iterator[Any]:
    """Yield the constants of `code` and of its nested code objects."""
    for constant in code.co_consts:
        yield from _iterate_constants(constant) if isinstance(constant, CodeType) else [constant]


@functools.cache
def _list_local_packages(site_directory: str) -> frozenset[str]:
    """Return the top-level names installed from a path or a URL (PEP 610), which are usually the user's own."""
    markers = Path(site_directory).glob("*.dist-info/direct_url.json")
    distributions = (importlib.metadata.Distribution.at(marker.parent) for marker in markers)
    # conda builds every package from a path.
    local = (package for package in distributions if "conda" not in (package.read_text("INSTALLER") or ""))
    names = {file.parts[0] for package in local for file in package.files or ()}
    return frozenset(name for name in names if name != "qforest" and not name.endswith(".dist-info"))
