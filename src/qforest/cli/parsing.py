"""Option types, and parsers and checks for their values, that the subcommands share."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from qforest._core.exceptions import QForestError
from qforest._core.files import check_writable

EnvArguments = Annotated[
    tuple[str, ...],
    Parameter(name="--env-arg", help="A keyword argument for the environment, as key=value."),
]
AsJson = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.")]
Baselines = Annotated[
    tuple[str, ...],
    Parameter(
        name="--baseline",
        help="A rule to compare with on common seeds: path/file.py:function or a .qf file. Repeat it for more.",
    ),
]
Metrics = Annotated[
    tuple[str, ...],
    Parameter(name="--metric", help="A key of info to report at the end of each episode. Repeat it for more."),
]
OutputPath = Annotated[Path | None, Parameter(name=["--output", "-o"])]
Workers = Annotated[int | None, Parameter(help="Processes that run restarts. By default, one for each core.")]
Scheduler = Annotated[str | None, Parameter(help="Run restarts on the Dask cluster whose scheduler has this address.")]

_IMAGE_SUFFIXES = ".png", ".gif"
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_MULTIPLIER_BY_SUFFIX = {"": 1, "k": 10**3, "m": 10**6}


def redirect_stdout_for_json(as_json: bool) -> contextlib.AbstractContextManager[object]:
    """Return a context that sends standard output to standard error if `as_json`, so that the JSON stays valid."""
    return contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()


def parse_seconds(text: str) -> float:
    return _parse_quantity(text, _SECONDS_BY_UNIT, "a time such as 30s, 5m or 2h")


def parse_optional_count(text: str | None) -> int | None:
    return None if text is None else parse_count(text)


def parse_count(text: str) -> int:
    count = round(_parse_quantity(text, _MULTIPLIER_BY_SUFFIX, "a count such as 50000, 50k or 2M"), 6)
    if count != int(count):
        raise QForestError(f"Expected an integer, got {text!r}.")
    return int(count)


def _parse_quantity(text: str, units: dict[str, int], expected: str) -> float:
    match = re.fullmatch(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\d{1,2})?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in units or not float(match[1]):
        raise QForestError(f"Expected {expected}, above zero, got {text!r}.")
    return float(match[1]) * units[match[2]]


def check_output_paths(*outputs: tuple[Path | None, str | None]) -> None:
    """Raise unless each `(path, expected suffix)` is writable, distinct, and not an existing file of another type."""
    requested_outputs = [(path, suffix) for path, suffix in outputs if path is not None]
    for path, suffix in requested_outputs:
        check_writable(path)
        if suffix and path.suffix.lower() != suffix:
            if path.exists():
                raise QForestError(
                    f"{path} exists and does not end in {suffix}, so it is not overwritten. Choose another path."
                )
            if suffix in _IMAGE_SUFFIXES:
                raise QForestError(f"{path} will hold a {suffix} image. Give it that suffix.")
    if len({path.resolve() for path, _ in requested_outputs}) < len(requested_outputs):
        raise QForestError("Two outputs have the same path. Give each its own.")
