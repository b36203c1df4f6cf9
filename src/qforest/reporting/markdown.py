"""Render report sections as Markdown."""

import re
from collections.abc import Sequence

from qforest._core.files import PathLike, write_bytes_atomically
from qforest.reporting.page import Plot, ReportTable, Section


def save_markdown(path: PathLike, sections: Sequence[Section]) -> None:
    """Write `sections` to `path`. Each plot is a link to a PNG file in the same directory, which the caller saves."""
    blocks = []
    for section in sections:
        blocks += [f"## {_escape_text(section.title)}", *map(_format_block, section.parts)]
    write_bytes_atomically(path, ("\n\n".join(blocks) + "\n").encode())


def _format_block(part: str | ReportTable | Plot) -> str:
    if isinstance(part, str):
        return _escape_text(part)
    if isinstance(part, Plot):
        return f"![{_escape_text(part.caption)}]({part.name}.png)\n\n{_escape_text(part.caption)}"
    delimiter_row = ["---", *["---" if part.is_text else "--:"] * (len(part.columns) - 1)]
    rows = (f"| {' | '.join(map(_escape_text, row))} |" for row in (part.columns, delimiter_row, *part.rows))
    return "\n".join([_escape_text(part.caption), "", *rows]).lstrip()


def _escape_text(text: object) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&$]", r"\\\g<0>", " ".join(str(text).split()))
