"""A pytest plugin that orders the test files, and distributes them to xdist's workers with little duplicated work."""

import pytest
from xdist.scheduler import LoadScopeScheduling

# Each work unit is a tuple of path prefixes, whose tests run in one worker. Any other file is a work unit of its own.
# These start in order, and before the other files, which are shorter and so let the workers finish together.
WORK_UNITS = [
    # These compile the kernels that share ForestQ's helpers, which are cached only in memory. They also share fits.
    (
        "tests/agents/test_action_features.py",
        "tests/agents/test_autoregressive.py",
        "tests/agents/test_warm_start.py",
        "tests/datasets/test_action_columns.py",
        "tests/inspection/test_components.py",
        "tests/offline/",
        "tests/policy/export/test_exports.py",
    ),
    # Meanwhile, the other worker runs tests that need none of those kernels, or it would compile them too.
    ("tests/estimators/", "tests/agents/test_rl_orf.py"),
    ("tests/tabular/", "tests/agents/test_tabular.py", "tests/agents/test_model_based.py"),
    ("tests/experiments/reproduce/test_lecture.py",),
    ("tests/tables/",),
    # These share `cartpole_policy`.
    ("tests/agents/test_forest_q.py", "tests/inspection/test_explain.py"),
    # These import PyTorch.
    (
        "tests/agents/test_stable_baselines.py",
        "tests/experiments/baselines/",
        "tests/experiments/reproduce/paper/",
        "tests/test_manual.py",
    ),
    # These share a fork server.
    ("tests/faults/",),
]


def find_unit_index(node_id):
    """Return the index in WORK_UNITS of the test `node_id`, or their count if it is in none."""
    return next((index for index, unit in enumerate(WORK_UNITS) if node_id.startswith(unit)), len(WORK_UNITS))


class WorkUnitScheduling(LoadScopeScheduling):
    def _split_scope(self, node_id):
        index = find_unit_index(node_id)
        return str(index) if index < len(WORK_UNITS) else node_id.partition("::")[0]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: find_unit_index(item.nodeid))


def pytest_xdist_make_scheduler(config, log):
    return WorkUnitScheduling(config, log) if config.getoption("dist") == "loadfile" else None
