import functools
import multiprocessing
import os
import signal
import sys
import threading

import numpy as np
import pytest

from qforest import QForestError
from qforest._core.credentials import register_credentials
from qforest.envs.loading import close_env_on_exit
from qforest.envs.vector import make_async_vector_env
from tests.problems import Corridor


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_unpicklable_error():
    register_credentials({"token": "n0t-a-real-token"})
    raise ValueError("rejected n0t-a-real-token", threading.Lock())


class FailingWorkerEnv(Corridor):
    """The second worker calls `inject_failure` in `phase`."""

    def __init__(self, phase, inject_failure):
        super().__init__()
        self.phase, self.inject_failure = phase, inject_failure
        self.trigger_failure("start-up")

    def trigger_failure(self, phase):
        if phase == self.phase and multiprocessing.current_process().name.endswith("-1"):
            self.inject_failure()

    def reset(self, **kwargs):
        self.trigger_failure("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.trigger_failure("step")
        return super().step(action)


@pytest.mark.parametrize(
    ("phase", "inject_failure", "cause"),
    [
        ("start-up", functools.partial(sys.exit, 3), "raised SystemExit: 3"),
        ("reset", kill_process, "was killed by signal 9"),
        ("step", raise_unpicklable_error, "raised ValueError.*rejected <redacted>"),
    ],
)
def test_a_failed_worker_is_reported_and_every_worker_exits(phase, inject_failure, cause, capfd):
    def run_one_step():
        with close_env_on_exit(
            make_async_vector_env(functools.partial(FailingWorkerEnv, phase, inject_failure), 2)
        ) as env:
            env.reset(seed=0)
            env.step(np.zeros(2, int))

    with pytest.raises(QForestError, match=f"Worker process 2 of 2 .* {cause}"):
        run_one_step()
    assert not [process for process in multiprocessing.active_children() if process.name.startswith("Worker<")]
    assert "n0t-a-real-token" not in capfd.readouterr().err
