"""A full disk, an unwritable home directory, concurrent writes to the kernel cache, and input over the size limits."""

import contextlib
import io
import os
import resource
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from gymnasium import spaces

import qforest
from qforest import QForestError
from qforest.cli import run_command
from tests.faults.resource_limits import MEMORY_LIMITS, call_with_limits, reset_watchdog
from tests.offline.logs import make_offer_log

TRAIN_COMMAND = "train CartPole-v1 --steps 3k --seed 0 --eval-episodes 2"
WRITING_COMMANDS = [
    TRAIN_COMMAND,
    "train --resume old.qf --steps 3k",
    "evaluate old.qf --log old.csv",
    "export old.qf -o old.c",
    "predict old.qf old.csv -o predictions.csv",
    "explain old.qf --table old.csv --max-rules 1 -o old.html",
    "fit log.csv --action offer --reward profit --independent -o old.qf",
    "solve Taxi-v4 -o old.qf",
    "compare CartPole-v1 random --restarts 2 --steps 500 --workers 1 -o .",
]


def run_commands(directory, commands):
    os.chdir(directory)
    results = []
    for command in commands:
        reset_watchdog()
        with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()):
            results.append((run_command(command.split()), errors.getvalue().partition("error: ")[2]))
    return results


def test_full_disk_is_reported_and_corrupts_no_file(tmp_path):
    qforest.ForestQ("CartPole-v1", seed=0).learn(500).save(tmp_path / "old.qf")
    qforest.evaluate(qforest.load(tmp_path / "old.qf"), "CartPole-v1", 20, log=tmp_path / "old.csv")
    make_offer_log(row_count=600).write_csv(tmp_path / "log.csv")
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    results = call_with_limits({resource.RLIMIT_FSIZE: 4_000}, run_commands, tmp_path, WRITING_COMMANDS)
    for command, (status, message) in zip(WRITING_COMMANDS, results, strict=True):
        assert (command, status, message[:7]) == (command, 2, "Cannot ")
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".sqlite"} == original_files


def run_concurrently(directory, count, **environment):
    base_environment = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    command = [sys.executable, "-m", "qforest", *TRAIN_COMMAND.split(), "--plot=curve.png"]
    processes = [
        subprocess.Popen(command, cwd=directory, env=base_environment | environment, stderr=subprocess.PIPE, text=True)
        for _ in range(count)
    ]
    messages = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * count, messages
    return messages


def test_training_works_with_an_unwritable_home_directory(tmp_path, is_thorough):
    if not is_thorough:
        pytest.skip("it compiles every kernel. tests/core/test_jit.py compiles one with no cache")
    (tmp_path / "file").touch()
    assert "set NUMBA_CACHE_DIR" in run_concurrently(tmp_path, 1, HOME=str(tmp_path / "file" / "home"))[0]


def test_concurrent_cold_runs_populate_one_cache(tmp_path, is_thorough):
    if not is_thorough:
        pytest.skip("it compiles every kernel twice")
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert all("compiling" in message for message in run_concurrently(tmp_path, 2, **cache))
    assert "compiling" not in run_concurrently(tmp_path, 1, **cache)[0]
    first, *others = (path.read_bytes() for path in tmp_path.glob("*.qf"))
    assert others == [first, first]


def make_oversized_calls():
    """Return calls that would exhaust the memory limit or run for minutes, keyed by a substring of their error."""

    def defer_agent(observations, actions, agent_type=qforest.ForestQ, **settings):
        return lambda: agent_type(observation_space=observations, action_space=actions, **settings)

    def defer_fit(**columns):
        log = pl.DataFrame(
            {"x": np.sin(np.arange(3_000)), "action": np.arange(3_000) % 2, "reward": np.cos(np.arange(3_000))}
        )
        return lambda: qforest.fit(log.with_columns(**columns), action="action", reward="reward", independent=True)

    scalar, binary, wide = spaces.Box(0, 1, (1,)), spaces.Discrete(2), spaces.Box(0, 1, (1_000,))
    huge_matrix = scipy.sparse.coo_array((10**10, 10**5))
    return {
        "limit is 256": [
            defer_agent(scalar, spaces.MultiDiscrete([1_000] * 1_000)),
            defer_agent(scalar, spaces.MultiBinary(10**10)),
        ],
        "1,024": [
            defer_agent(spaces.Box(0, 1, (10**7,)), binary),
            defer_agent(spaces.MultiBinary(10**10), binary),
            defer_agent(scalar, spaces.Discrete(10**12)),
            defer_fit(action=pl.format("offer {}", pl.int_range(3_000))),
            defer_fit(**{f"x{index}": pl.col("x") + index for index in range(1_100)}),
            defer_fit(**{f"x{index}": pl.col("x") + index for index in range(2_100)}),
            lambda: qforest.OnlineForestRegressor().fit(np.zeros((2, 10**6)), [0, 1]),
        ],
        "image": [defer_agent(spaces.Box(0, 255, (1_000, 1_000, 3), np.uint8), binary)],
        "memory": [
            defer_agent(wide, binary, replay_capacity=10**8),
            defer_agent(wide, spaces.Discrete(1_000), qforest.RLORF),
            lambda: qforest.OnlineForestRegressor(10**9).fit([[0], [1]], [0, 1]),
        ],
        "67,108,864": [
            defer_agent(spaces.MultiDiscrete([1_000] * 5), binary, qforest.QLearning),
            lambda: qforest.FiniteMDP.from_arrays(huge_matrix, np.broadcast_to(0.0, (10**5, 10**5))),
        ],
        "at most": [
            lambda: qforest.compare("CartPole-v1", "random", restarts=10**12),
            lambda: qforest.compare(
                "CartPole-v1", "rl-orf:" + ",".join(f"{key}=1,2,3,4,5,6,7,8" for key in "abcdefghijkl")
            ),
        ],
    }


def collect_error_messages():
    results = []
    for substring, calls in make_oversized_calls().items():
        for index, call in enumerate(calls):
            reset_watchdog()
            try:
                results.append((substring, index, repr(call())))
            except (QForestError, ValueError, MemoryError) as error:
                results.append((substring, index, "" if isinstance(error, MemoryError) else str(error)))
    return results


def test_input_over_a_limit_is_rejected_under_a_memory_limit():
    errors = call_with_limits(MEMORY_LIMITS, collect_error_messages)
    assert [(substring, index, message) for substring, index, message in errors if substring not in message] == []
