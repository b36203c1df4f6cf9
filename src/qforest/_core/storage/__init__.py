"""The `.qf` container: a safetensors file with a JSON header and a checksum."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from qforest._core.arrays import Arrays
from qforest._core.exceptions import QForestError
from qforest._core.files import PathLike, write_bytes_atomically
from qforest._core.storage.migrations import migrate_format_1, migrate_statistics
from qforest._core.storage.schema import encode_header as encode_header
from qforest._core.storage.schema import flatten_state as flatten_state
from qforest._core.storage.validation import CorruptFileError, StoredArrays, validate_contents
from qforest._core.storage.validation import check_stored as check_stored

FORMAT_VERSION = 2
MAX_STORED_COUNT = 2**62  # so that a restored counter can be incremented without overflowing int64


def encode_qf(header: Mapping[str, Any], arrays: Arrays) -> bytes:
    """Return the bytes of a `.qf` file in the current format."""
    header_json = json.dumps({"format": FORMAT_VERSION, **header})
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    tensors["checksum"] = _compute_checksum(header_json, tensors)
    return safetensors.numpy.save(tensors, metadata={"qforest": header_json})


def write_qf(path: PathLike, header: Mapping[str, Any], arrays: Arrays) -> None:
    write_bytes_atomically(path, encode_qf(header, arrays))


@contextlib.contextmanager
def open_qf(path: PathLike) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yield a file's validated and migrated header and arrays. A CorruptFileError becomes a QForestError."""
    try:
        header, arrays = _read_container(path)
        validate_contents(header, arrays)
        if header["format"] == 1:
            migrate_format_1(header["origin"]["agent"], arrays)
        migrate_statistics(arrays)
        yield header, arrays
    except CorruptFileError as error:
        raise QForestError(f"{path} is damaged ({error}). Restore it from a copy, or train again.") from None


def _read_container(path: PathLike) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays of a file, after checking its format number and its checksum."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise QForestError(f"There is no file at {path}.")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            header_json = (file.metadata() or {}).get("qforest")
            if header_json is None:
                raise QForestError(f"{path} is a safetensors file, but qforest did not write it.")
            header = json.loads(header_json)
            check_stored(isinstance(header, dict) and type(header.get("format")) is int, "format must be an integer")
            if header["format"] > FORMAT_VERSION:
                raise QForestError(f"{path} has format {header['format']}, from a newer qforest. Upgrade to open it.")
            arrays = StoredArrays({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118  # not a dict
    except OSError as error:
        raise QForestError(f"Cannot read {path}: {error}.") from None
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:  # invalid JSON, or a dtype
        raise QForestError(f"{path} is not a qforest file, or is damaged ({error}).") from None
    checksum = arrays.pop("checksum", ())
    check_stored(np.array_equal(checksum, _compute_checksum(header_json, arrays)), "the checksum does not match")
    return header, arrays


def is_in_range(values: Any, low: float, high: float) -> bool:
    """Return whether all `values` are in [`low`, `high`]. NaN is not."""
    return bool(np.all((low <= values) & (values <= high)))


def _compute_checksum(header_json: str, arrays: Arrays) -> NDArray[np.uint32]:
    """Return the CRC-32 of the header's JSON, and of each array's key, dtype, shape and bytes."""
    checksum = zlib.crc32(header_json.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return np.array([checksum], np.uint32)


def restore_state(state: Any, prefix: str, saved: Arrays) -> None:
    """Copy the `saved` arrays into those of `state`. They must be finite, with the same dtypes and shapes."""
    for key, array in flatten_state(state, prefix).items():
        is_compatible = (saved[key].dtype, saved[key].shape) == (array.dtype, array.shape)
        check_stored(is_compatible, f"{key} must have dtype {array.dtype} and shape {array.shape}")
        check_stored(np.isfinite(saved[key]).all(), f"{key} is not finite")
        array[...] = saved[key]
