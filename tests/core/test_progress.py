import io
import time

import pytest
from rich.console import Console

from qforest._core import progress
from qforest._core.progress import enable_progress, track_phase
from tests.experiments.helpers import wait_until


@pytest.fixture(params=[True, False], ids=["terminal", "log"])
def output(request, monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=request.param)
    monkeypatch.setattr(progress, "_get_console", lambda: console)
    return console.file


def test_a_long_phase_is_shown_while_it_runs_even_inside_another(output, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.01)
    with enable_progress(), track_phase("outer"):
        wait_until(lambda: "outer" in output.getvalue())
        with track_phase("[bold]inner"):
            wait_until(lambda: "[bold]inner" in output.getvalue())


def test_a_training_status_fits_in_80_columns():
    detail = "training return -1.2345e+05, evaluation return -1.2345e+05"
    console = Console(file=io.StringIO(), width=80)
    console.print(progress.Phase("10,000,000 steps, 1,000,000 episodes", 1.0, detail))
    first, second = console.file.getvalue().splitlines()
    assert ("1,000,000 episodes" in first, detail in second) == (True, True)


def test_a_short_or_disabled_phase_is_not_shown_unless_it_is_persistent(output, monkeypatch):
    with enable_progress(), track_phase("short"):
        pass
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    with track_phase("disabled"):
        time.sleep(0.02)
    assert not output.getvalue()
    with track_phase("first", is_persistent=True) as phase:
        phase.description, phase.fraction = "last", 0.5
    assert "50% 0:00:00 last" in output.getvalue()
