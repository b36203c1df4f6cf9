import pytest


@pytest.fixture
def no_plots(monkeypatch):
    """Omit the learning curves from reports, since they take most of a small comparison's time."""
    monkeypatch.setattr("qforest.experiments.report.sections._build_curve_plots", lambda *_: [])
