"""Atomic file writes, and output paths. A file is complete or absent, whenever the process is killed."""

import contextlib
import itertools
import os
import re
import secrets
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from qforest._core.exceptions import QForestError

type PathLike = str | os.PathLike[str]

_SIGNATURE_BYTES = 200  # read from each end of a file
_HEAD_SIGNATURE = re.compile(
    rb'(?:"""|// )A policy from qforest '  # a Python or C export
    rb"|\x08.\x12\x07qforest"  # an ONNX export: ir_version, then producer_name
    rb"|environment,agent,restart,seed,"  # a study's scores.csv or episodes.csv
    rb"|## About this run\s+This (?:is a quick run|is the full run|run has )"  # results.md of `qforest reproduce`
    rb"|\x89PNG.*tEXtSoftware\x00qforest",
    re.DOTALL,
)
_PAGE_SIGNATURE = re.compile(rb"<footer>Made by qforest \S+</footer>\s+</body>\s+(<!-- crc32 \w{8} -->\n)?</html>\Z")


def make_absolute_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, which stays valid if a simulator changes the working directory."""
    return Path(path).expanduser().absolute()


def check_writable(path: PathLike) -> None:
    """Raise QForestError if `path` cannot be written. Call it before a long computation."""
    with _wrap_write_errors(path):
        tempfile.TemporaryFile(dir=_resolve_writable_path(path).parent).close()


def make_output_directory(path: PathLike) -> Path:
    """Create the directory `path` if it does not exist, check that it is writable, and return its absolute path."""
    directory = make_absolute_path(path)
    with _wrap_write_errors(path):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    return directory


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to. When the block succeeds, the file is synced and renamed to `path`."""
    with _wrap_write_errors(path), _reserve_staging_path(target := _resolve_writable_path(path)) as staged:
        with _link_after_writing(staged) as temporary:
            yield temporary
        if target.exists():
            staged.chmod(target.stat().st_mode)
        staged.replace(target)


def write_bytes_atomically(path: PathLike, content: bytes) -> None:
    """Replace the file at `path` with `content`, in one atomic step."""
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def write_unique_file(preferred_path: PathLike, content: bytes) -> str:
    """Write to `preferred_path`, or else to the first unused one of `name-2`, `name-3`, ... Return the file's name."""
    base_path = make_absolute_path(preferred_path)
    with _wrap_write_errors(preferred_path), _reserve_staging_path(base_path) as staged:
        with _link_after_writing(staged) as temporary:
            temporary.write_bytes(content)
        for path in _generate_numbered_paths(base_path):
            with contextlib.suppress(FileExistsError):
                _create_exclusively(path, staged)
                break
    return path.name


def get_file_version(path: PathLike) -> tuple[int, int, int] | None:
    """Return a value that changes whenever the file is written or replaced, or None if there is no file."""
    try:
        file_stat = make_absolute_path(path).stat()
    except OSError:
        return None
    return file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size


def choose_default_path(path: Path) -> Path:
    """Return `path`, or else the first of `name-2`, `name-3`, ... that is unused or is qforest's own earlier output.

    Call it for every page, plot or export whose name the user did not give.
    """
    return next(
        candidate
        for candidate in _generate_numbered_paths(path)
        if not os.path.lexists(candidate.expanduser()) or is_qforest_output(candidate)
    )


def is_qforest_output(path: PathLike) -> bool:
    """Return whether qforest wrote `path`: an export, a plot, a file of results, or a page with no later edits."""
    source = make_absolute_path(path)
    if not (source.is_file() and os.access(source, os.R_OK)):
        return False
    with source.open("rb") as file:
        if _HEAD_SIGNATURE.match(file.read(_SIGNATURE_BYTES)):
            return True
        file.seek(max(source.stat().st_size - _SIGNATURE_BYTES, 0))
        footer = _PAGE_SIGNATURE.search(file.read())
    if footer and footer[1]:
        page = source.read_bytes()
        return insert_page_checksum(page.replace(footer[1], b"")) == page
    return footer is not None


def insert_page_checksum(html: bytes) -> bytes:
    """Insert the comment by which `is_qforest_output` detects edits, before the closing tag."""
    return html.removesuffix(b"</html>") + b"<!-- crc32 %08x -->\n</html>" % zlib.crc32(html)


def _generate_numbered_paths(base_path: Path) -> Iterator[Path]:
    yield base_path
    yield from (base_path.with_stem(f"{base_path.stem}-{number}") for number in itertools.count(2))


def _create_exclusively(path: Path, source: Path) -> None:
    """Create `path` from the complete file `source`, or raise FileExistsError. Concurrent runs get distinct names."""
    try:
        path.hardlink_to(source)
    except OSError:  # FAT has no hard links, so there the file is briefly empty
        path.touch(exist_ok=False)
        source.replace(path)


@contextlib.contextmanager
def _reserve_staging_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path in the directory of `path`, and delete its file on exit."""
    staged = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}")
    try:
        yield staged
    finally:
        staged.unlink(missing_ok=True)


@contextlib.contextmanager
def _link_after_writing(path: Path) -> Iterator[Path]:
    """Yield an O_TMPFILE file. On success, sync it and link it to `path`, so that SIGKILL leaves no partial file.

    Where O_TMPFILE is not supported, yield and sync `path` itself.
    """
    with contextlib.ExitStack() as stack:
        temporary = path
        with contextlib.suppress(AttributeError, OSError):
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
            stack.callback(os.close, descriptor)
            temporary = Path(f"/proc/self/fd/{descriptor}")
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if temporary != path:
            os.link(temporary, path, src_dir_fd=descriptor)  # any src_dir_fd makes Python follow the link in /proc


def _resolve_writable_path(path: PathLike) -> Path:
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise QForestError(f"Cannot write {path}: it is a directory, a device or read-only. Choose another path.")
    return target


@contextlib.contextmanager
def _wrap_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QForestError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None
