"""Show the progress of a long phase on standard error: as a live bar on a terminal, and otherwise as log lines."""

import contextlib
import contextvars
import dataclasses
import datetime
import functools
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

DISPLAY_DELAY_SECONDS = 2.0

_LOG_INTERVAL_SECONDS = 30.0
_BAR_WIDTH = 12

_is_enabled = contextvars.ContextVar("is_progress_enabled", default=False)


@dataclasses.dataclass
class Phase:
    """The state of a phase. Its owner assigns the fields, and the display's thread reads them."""

    description: str
    fraction: float | None = None  # None if the total is unknown
    detail: str = ""  # a second line on a terminal
    start_time: float = dataclasses.field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self._format_status(), self.detail]))

    def __rich__(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        bar = ProgressBar(1, self.fraction or 0, _BAR_WIDTH, pulse=self.fraction is None)
        grid.add_row(bar, Text("\n".join(filter(None, [self._format_status(), self.detail]))))
        return grid

    def _format_status(self) -> str:
        elapsed = datetime.timedelta(seconds=int(time.monotonic() - self.start_time))
        return ("" if self.fraction is None else f"{self.fraction:.0%} ") + f"{elapsed} {self.description}"


@contextlib.contextmanager
def enable_progress(is_enabled: bool = True) -> Iterator[None]:
    """Display the phases inside the block, if `is_enabled` or if an enclosing block does."""
    with _is_enabled.set(is_enabled or _is_enabled.get()):
        yield


@contextlib.contextmanager
def track_phase(description: str, *, is_persistent: bool = False) -> Iterator[Phase]:
    """Yield a phase that `enable_progress` displays once it has lasted `DISPLAY_DELAY_SECONDS`.

    A persistent phase is always displayed, at once on a terminal, and its final state stays on the screen.
    """
    phase, has_ended = Phase(description), threading.Event()
    with contextlib.ExitStack() as stack:
        if is_persistent or _is_enabled.get():
            thread = threading.Thread(target=_display_phase, args=(phase, has_ended, is_persistent), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(has_ended.set)
        yield phase


def _display_phase(phase: Phase, has_ended: threading.Event, is_persistent: bool) -> None:
    console = _get_console()
    if not (console.is_terminal or console.is_jupyter):
        timeout = DISPLAY_DELAY_SECONDS
        while not has_ended.wait(timeout):
            console.out(phase)
            timeout = _LOG_INTERVAL_SECONDS
        if is_persistent:
            console.out(phase)
    elif is_persistent or not has_ended.wait(DISPLAY_DELAY_SECONDS):
        with Live(phase, console=console, transient=not is_persistent, redirect_stdout=False):
            has_ended.wait()


@functools.cache
def _get_console() -> Console:
    """Return the console that all phases share, so that a nested one is drawn below its parent."""
    return Console(stderr=True, highlight=False)
