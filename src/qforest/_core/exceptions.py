"""The exceptions for errors that a user can correct, and helpers that build their messages."""

import contextlib
import difflib
import shlex
import sys
import traceback
from collections.abc import Iterable

from qforest._core.credentials import redact_message

MAX_ABS_REWARD = 1e24  # so that a long sum of rewards does not overflow float32


class QForestError(Exception):
    """Invalid input, settings or files. The message names the cause and the remedy."""


class UserCodeError(QForestError):
    """An exception was raised in the user's code. The original exception is the `__cause__`."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_message(message))


class MetricError(QForestError):
    """The metrics `keys` are missing from an episode's last info, or are not numbers."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = tuple(keys)


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> QForestError:
    """Return the error for a `name` that is not in `known_names`. It suggests the closest matches, or lists all."""
    names = list(known_names)
    matches = difflib.get_close_matches(name, names)
    choices = f"Choose from {', '.join(names)}." if names else "There are none."
    hint = f"Did you mean {' or '.join(matches)}?" if matches else choices
    return QForestError(f"There is no {kind} named {name!r}. {hint}")


def make_missing_extra_error(feature: str, extra: str) -> QForestError:
    """Return the error for a `feature` whose optional dependencies, the `extra`, are not installed."""
    # pip adds the extra to the installed distribution, whether that came from a checkout, a wheel or a URL.
    command = f'{shlex.quote(sys.executable)} -m pip install "qforest[{extra}]"'
    build_note = ", which is built with a C++ compiler and SWIG (apt or brew install swig)" if extra == "box2d" else ""
    return QForestError(f"{feature} needs the {extra} extra{build_note}. To add it, run: {command}")


def validate_count(name: str, value: object, minimum: int = 0) -> int:
    """Return `value` as an int, or raise QForestError unless it is an integer >= `minimum`. A float like 1e5 counts."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        count = int(value)  # type: ignore[call-overload]
        if count == value and count >= minimum and not isinstance(value, bool):
            return count
    raise QForestError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of `error` from the user's first frame on, with registered credentials redacted."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        package = frames.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("qforest", "gymnasium", "importlib", "contextlib"):
            break
        frames = frames.tb_next
    return redact_message("".join(traceback.format_exception(type(error), error, frames)))
