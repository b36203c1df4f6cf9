"""Results must not depend on the executor, the number of workers, or processes that are killed during a study."""

import _thread
import contextlib
import itertools
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import qforest
from tests.experiments.helpers import TIMEOUT_SECONDS, has_exited, wait_until

# Like typical user code, it imports a sibling module, draws from the global generator and prints. It counts restarts
# in the file `started`. If the file `block` exists, the first process that starts a sixth restart blocks.
ENV_SOURCE = """
import os, pathlib, time
import gymnasium, numpy as np
from sibling import DRIFT

CONTROL_DIRECTORY = pathlib.Path(os.environ["CONTROL_DIRECTORY"])
np.random.random(3)

class DriftEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,)), gymnasium.spaces.Discrete(2)
    has_started = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not self.has_started:
            self.has_started = True
            print("starting")
            with (CONTROL_DIRECTORY / "started").open("a") as counter:
                counter.write(".")
            if (CONTROL_DIRECTORY / "block").exists() and len((CONTROL_DIRECTORY / "started").read_text()) >= 6:
                try:
                    (CONTROL_DIRECTORY / "block").rename(CONTROL_DIRECTORY / f"blocked {os.getpid()}")
                    time.sleep(600)
                except FileNotFoundError:
                    pass
        self.x, self.steps_left = self.np_random.normal(), 20
        return np.array([self.x], np.float32), {}

    def step(self, action):
        self.x, self.steps_left = self.x + DRIFT * (2 * action - 1) + np.random.normal(0, 0.1), self.steps_left - 1
        return np.array([self.x], np.float32), -abs(self.x), False, not self.steps_left, {}

def move_to_origin(observation, info):
    return int(observation[0] < 0)
"""
STUDY_OPTIONS = {"restarts": 4, "steps": 1000, "eval_episodes": 2, "at": 1}
RESTART_COUNT = 12


class Workspace:
    """A directory with the user's code, and with the files that control and observe its workers."""

    def __init__(self, directory):
        self.directory, self.code_directory = directory, directory / "code"
        self.code_directory.mkdir()
        (self.code_directory / "drift.py").write_text(ENV_SOURCE)
        (self.code_directory / "sibling.py").write_text("DRIFT = 0.2")
        self.env = f"{self.code_directory}/drift.py:DriftEnv"
        self.agents = ["forest-q", "random", f"{self.code_directory}/drift.py:move_to_origin"]

    def run_comparison(self, **kwargs):
        """Return each restart's history and score, without timings, and the verdict."""
        comparison = qforest.compare(self.env, self.agents, **STUDY_OPTIONS, **kwargs)
        assert not comparison.failures
        restarts = [restart for result in comparison.results for restart in result.restarts]
        assert len(restarts) == RESTART_COUNT
        values = [(restart.episodes[["return", "steps"]].tolist(), restart.final_return) for restart in restarts]
        return values, comparison.verdict

    def enable_blocking(self):
        (self.directory / "started").unlink(missing_ok=True)
        (self.directory / "block").touch()

    def wait_for_blocked_worker(self):
        return psutil.Process(int(wait_until(lambda: next(self.directory.glob("blocked *"), None)).name.split()[1]))

    def count_started_restarts(self):
        return len((self.directory / "started").read_text())


@contextlib.contextmanager
def start_module(*arguments, **kwargs):
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **kwargs) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("CONTROL_DIRECTORY", str(tmp_path))
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def single_worker_results(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CONTROL_DIRECTORY", str(directory := tmp_path_factory.mktemp("one-worker")))
        return Workspace(directory).run_comparison(workers=1)


def test_each_restart_has_its_own_results(single_worker_results):
    restarts, _ = single_worker_results
    assert len({tuple(episodes) for episodes, _ in restarts}) == RESTART_COUNT
    # Scores are distinct only within an agent: two agents with the same policy tie on their common seeds.
    for agent_restarts in itertools.batched(restarts, STUDY_OPTIONS["restarts"], strict=True):
        assert len({score for _, score in agent_restarts}) == STUDY_OPTIONS["restarts"]


def test_results_are_unchanged_with_two_workers_of_which_one_is_killed(single_worker_results, workspace):
    workspace.enable_blocking()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(workspace.run_comparison, workers=2)
        workspace.wait_for_blocked_worker().kill()
        assert future.result(TIMEOUT_SECONDS) == single_worker_results
    assert workspace.count_started_restarts() > RESTART_COUNT
    assert not any("qforest.experiments.execution.process" in child.cmdline() for child in psutil.Process().children())


def test_keyboard_interrupt_terminates_a_running_restart(workspace, request):
    # A shell starts a background job with the signal ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def send_interrupt():
        worker = workspace.wait_for_blocked_worker()
        _thread.interrupt_main()
        return worker

    workspace.enable_blocking()
    with ThreadPoolExecutor() as executor:
        worker = executor.submit(send_interrupt)
        with pytest.raises(KeyboardInterrupt, match="Finished restarts are stored"):
            qforest.compare(workspace.env, "random", steps=1, workers=1, output=workspace.directory / "out")
    assert has_exited(worker.result())


def test_killed_command_resumes_with_only_the_missing_restarts(single_worker_results, workspace):
    def count_stored_restarts():
        with contextlib.closing(sqlite3.connect(workspace.directory / "out/restarts.sqlite")) as database:
            return database.execute("SELECT count(*) FROM restarts").fetchone()[0]

    options = [f"--{name.replace('_', '-')}={value}" for name, value in STUDY_OPTIONS.items()]
    options += "--workers=1", "-o", workspace.directory / "out"
    workspace.enable_blocking()
    with start_module("qforest", "compare", workspace.env, *workspace.agents, *options) as command:
        worker = workspace.wait_for_blocked_worker()
        wait_until(lambda: count_stored_restarts() == 5)
        command.kill()
    wait_until(lambda: has_exited(worker))
    assert workspace.run_comparison(workers=1, output=workspace.directory / "out") == single_worker_results
    assert workspace.count_started_restarts() == RESTART_COUNT + 1


def test_cluster_results_match_without_shared_files_and_after_losing_a_worker(single_worker_results, workspace, caplog):
    pytest.importorskip("distributed")
    scheduler_file = workspace.directory / "scheduler.json"
    options = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
    options += "--scheduler-file", scheduler_file
    with ThreadPoolExecutor() as executor, contextlib.ExitStack() as cluster:
        cluster.enter_context(start_module("dask", "scheduler", "--port=0", *options))
        address = json.loads(wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text()))["address"]
        future = executor.submit(workspace.run_comparison, scheduler=address)
        wait_until(lambda: "Waiting for workers" in caplog.text or future.done())
        shutil.move(workspace.code_directory, workspace.directory / "hidden")
        workspace.enable_blocking()
        for _ in range(2):
            cluster.enter_context(start_module("dask", "worker", "--nthreads=1", "--no-nanny", *options))
        dask_worker = workspace.wait_for_blocked_worker().parent()
        assert dask_worker.ppid() == os.getpid()
        dask_worker.kill()
        assert future.result(TIMEOUT_SECONDS) == single_worker_results
