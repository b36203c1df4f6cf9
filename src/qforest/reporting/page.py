"""Report sections of paragraphs, tables and plots, rendered as a self-contained HTML page or as terminal text."""

import base64
import dataclasses
import functools
import io
import warnings
from collections.abc import Sequence
from typing import TextIO

import jinja2
import rich.table
from matplotlib.figure import Figure
from rich.console import Console

import qforest
from qforest._core.files import PathLike, insert_page_checksum, write_bytes_atomically
from qforest.reporting.curves import DOTS_PER_INCH

_UNWRAPPED_WIDTH = 10_000


@dataclasses.dataclass(frozen=True)
class ReportTable:
    """A table whose cells are formatted with `str`. The first column holds the row labels."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    is_text: bool = False  # text cells are left-aligned, and numbers right-aligned


@dataclasses.dataclass(frozen=True)
class Plot:
    """A Matplotlib figure with a caption."""

    name: str  # the stem of its PNG file
    figure: Figure
    caption: str

    @functools.cached_property
    def png(self) -> bytes:
        image = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # one per character missing from the font; tables show them
            self.figure.savefig(image, format="png", dpi=DOTS_PER_INCH, metadata={"Software": "qforest"})
        return image.getvalue()

    def save(self, path: PathLike) -> None:
        write_bytes_atomically(path, self.png)


@dataclasses.dataclass(frozen=True)
class Section:
    """A titled part of a report."""

    title: str
    parts: Sequence[str | ReportTable | Plot]  # a string is a paragraph
    is_html_only: bool = False  # too long for a terminal

    @property
    def plots(self) -> list[Plot]:
        return [part for part in self.parts if isinstance(part, Plot)]


def save_page(path: PathLike, title: str, sections: Sequence[Section], summary: str = "") -> None:
    """Write a self-contained HTML page, with `summary` as its first paragraph. All text is escaped."""
    html = _render_template("page.html", title=title, summary=summary, sections=sections, version=qforest.__version__)
    write_bytes_atomically(path, insert_page_checksum(html.encode()))


def format_notebook_html(sections: Sequence[Section]) -> str:
    """Return an HTML fragment for `_repr_html_`, whose styles apply to nothing outside it. All text is escaped."""
    return _render_template("notebook.html", sections=[section for section in sections if not section.is_html_only])


def _render_template(name: str, **variables: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qforest.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["plot"] = lambda part: isinstance(part, Plot)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(name).render(variables)


def print_sections(sections: Sequence[Section], file: TextIO | None = None) -> None:
    """Print the paragraphs and tables, but not the plots, to `file` or else to standard output."""
    console = Console(file=file, force_jupyter=False if file else None, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH  # in a file or a pipe, a table row must stay on one line
    for section in (section for section in sections if not section.is_html_only):
        console.print(section.title, style="bold", end="\n\n")
        for part in section.parts:
            if isinstance(part, str):
                console.print(part, end="\n\n")
            elif isinstance(part, ReportTable):
                console.print(*filter(None, [part.caption]), _make_rich_table(part), "")


def format_sections(sections: Sequence[Section]) -> str:
    """Return the output of `print_sections`, without trailing whitespace."""
    print_sections(sections, text := io.StringIO())
    return "\n".join(map(str.rstrip, text.getvalue().rstrip().splitlines()))


def _make_rich_table(table: ReportTable) -> rich.table.Table:
    rich_table = rich.table.Table(box=None)
    for index, column in enumerate(table.columns):
        rich_table.add_column(column, justify="right" if index and not table.is_text else "left", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(str, row))
    return rich_table
