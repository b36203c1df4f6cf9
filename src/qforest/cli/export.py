"""`qforest export`: write a saved policy as Python, C or ONNX."""

from pathlib import Path
from typing import Literal

import qforest
from qforest._core.files import choose_default_path
from qforest._core.progress import track_phase
from qforest.cli.parsing import OutputPath, check_output_paths


def export(
    file: Path,
    /,
    *,
    to: Literal["python", "c", "onnx"] | None = None,
    output: OutputPath = None,
) -> None:
    """Write a saved policy as one file that runs without qforest.

    Parameters
    ----------
    file
        A .qf file.
    to
        The format. By default, the one that the output's suffix names.
    output
        Where to write it. By default, name_policy.py, .c or .onnx beside name.qf.
    """
    from qforest.policy.export import resolve_format
    from qforest.policy.export.formats import FORMATS
    from qforest.spaces.actions import DiscreteActionSpace

    policy, format_name = qforest.load(file), resolve_format(output, to)
    suffix = FORMATS[format_name].suffix
    output = output or choose_default_path(file.with_name(f"{file.stem}_policy{suffix}"))
    check_output_paths((output, suffix))
    with track_phase(f"Writing {output}"):
        qforest.export(policy, output, format_name)
    print(f"Saved {output} ({output.expanduser().stat().st_size / 1000:,.0f} kB).")
    is_discrete = isinstance(policy.actions, DiscreteActionSpace)
    print(f"It takes {policy.observations}. It returns {'one of ' * is_discrete}{policy.actions}.")
