import functools
import gc
import os
import pickle
import signal
import sys
from unittest import mock

import pytest
from hypothesis import settings

import qforest
from qforest._core import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)

# Without cached bytecode, each of the suite's many subprocesses would compile the package's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A background job inherits SIG_IGN for these signals, and the tests that send them would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

WORKER_ENVIRONMENT = {
    # The xdist workers fill the cores, and idle threads spin.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    # A test writes only the first pages of an agent's arrays. By default, glibc and huge pages would zero all of them.
    "MALLOC_MMAP_THRESHOLD_": str(2 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "NUMPY_MADVISE_HUGEPAGE": "0",
}

# RLORF's defaults also converge on the test environments, but need far more steps.
QUICK_SETTINGS = {
    "ForestQ": {},
    "RLORF": {"trees": 6, "eta": 32, "min_gain": 0.001, "expand_at": 30},
}


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Run the slowest tests at full size, which takes minutes.")


def pytest_configure():
    for variable, value in WORKER_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Exclude what earlier modules have imported or compiled from garbage collection, which would scan it each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def is_thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture
def in_process_worker(monkeypatch):
    """Run restarts in a thread of this process, which avoids the worker startup time. Use it with `workers=1`."""
    monkeypatch.setattr(
        "qforest.experiments.execution.executors.call_in_child",
        lambda _, call, digests: pickle.dumps(pickle.loads(call)()),
    )


@pytest.fixture(scope="module")
def plots_without_layout():
    """Draw each report's figures at a low resolution, and without their layout engine, which is the slowest part."""
    from qforest.reporting.page import Plot

    render = Plot.png.func

    def render_png(plot):
        plot.figure.set_layout_engine(None)
        return render(plot)

    png = functools.cached_property(render_png)
    png.__set_name__(Plot, "png")
    with mock.patch.object(Plot, "png", png), mock.patch("qforest.reporting.page.DOTS_PER_INCH", 30):
        yield


@pytest.fixture
def blank_plots(monkeypatch):
    """Build each report's figures, but render a blank one in their place. Layout takes about 0.3 s per figure."""
    from matplotlib.figure import Figure

    from qforest.reporting.page import Plot

    monkeypatch.setattr(Plot, "png", Plot.png.func(Plot("blank", Figure(figsize=(0.1, 0.1)), "")))


@pytest.fixture
def small_rollouts(monkeypatch):
    """Reduce the rollouts from which `explain` distills its rules."""
    for name, value in {"_ROLLOUT_STEPS": 1_000, "_VALIDATION_STEPS": 200, "_VIPER_ITERATIONS": 2}.items():
        monkeypatch.setattr(f"qforest.inspection.distillation.{name}", value)


@pytest.fixture(scope="session")
def cartpole_policy():
    return qforest.ForestQ("CartPole-v1", seed=0).learn(25_000).policy()


@pytest.fixture(params=QUICK_SETTINGS)
def make_agent(request):
    """Return a seeded constructor, parametrized over the forest agents."""
    return functools.partial(getattr(qforest, request.param), seed=0, **QUICK_SETTINGS[request.param])
