"""Export a policy as one Python, C or ONNX file that runs without qforest."""

import dataclasses
from pathlib import Path

from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest._core.files import PathLike, check_writable, make_absolute_path, write_bytes_atomically
from qforest.policy import Policy, make_policy_type_error
from qforest.policy.export.formats import FORMATS
from qforest.spaces.columns import make_columns
from qforest.spaces.observations import Feature, ObservationPart, ObservationSpace

_SIGNATURE = b"A policy from qforest"  # in the first line of a Python or C export


def export(policy: Policy, path: PathLike, to: str | None = None) -> None:
    """Write a policy as one file that runs without qforest.

    Parameters
    ----------
    policy : Policy
        The policy to export.
    path : str or path
        The output file. An existing source file is replaced only if it is an earlier export.
    to : {"python", "c", "onnx"}, optional
        The format. By default, the suffix of `path` determines it.
    """
    if not isinstance(policy, Policy):
        raise make_policy_type_error(policy)
    render = FORMATS[name := resolve_format(path, to)].render
    if not policy.observations.features and name != "python":
        policy = _add_unused_feature(policy)
    check_writable(path)
    target = make_absolute_path(path)
    if target.suffix.lower() != ".onnx" and target.exists():  # it may be the user's own source file
        with target.open("rb") as file:
            if (first_line := file.readline(200)) and _SIGNATURE not in first_line:
                raise QForestError(f"{path} is not an earlier export, so it is not overwritten. Choose another path.")
    write_bytes_atomically(path, render(policy))


def _add_unused_feature(policy: Policy) -> Policy:
    """Return a `policy` that has no features with one that it ignores, because C and ONNX need a nonempty input."""
    observations = ObservationSpace((ObservationPart((), (1,)),), (Feature("unused"),))
    return dataclasses.replace(policy, observations=observations, columns=make_columns(observations.features))


def resolve_format(path: PathLike | None, to: str | None) -> str:
    """Return the format that `to` names or the suffix of `path` implies. If both are given, they must agree."""
    names_by_suffix = {spec.suffix: name for name, spec in FORMATS.items()}
    implied_format = names_by_suffix.get(Path(path or "").suffix.lower())
    if (name := to or implied_format) is None:
        raise QForestError(f"Name a format ({', '.join(FORMATS)}), or an output suffix ({', '.join(names_by_suffix)}).")
    if name not in FORMATS:
        raise make_unknown_name_error("format", name, FORMATS)
    if implied_format not in (None, name):
        raise QForestError(f"The suffix of {path} implies {implied_format}. For {name}, use {FORMATS[name].suffix}.")
    return name
