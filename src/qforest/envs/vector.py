"""Vector environments whose sub-environments run in worker processes, with detection of worker failures."""

import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import gymnasium
from gymnasium.vector.async_vector_env import _async_worker

from qforest._core.credentials import redact_message
from qforest._core.exceptions import QForestError, UserCodeError, format_user_traceback
from qforest.envs.loading import Env, VectorEnv, close_env_on_exit, wrap_env_errors
from qforest.envs.masking import expose_action_mask

_POLL_INTERVAL_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 60.0
_CLOSE_TIMEOUT_AFTER_FAILURE_SECONDS = 3.0


def make_async_vector_env(env_fn: Callable[[], Env], env_count: int) -> VectorEnv:
    """Return a vector environment that calls `env_fn` in each of `env_count` spawned processes."""
    with wrap_env_errors("while constructing its sub-environments"):
        return _MonitoredVectorEnv([env_fn] * env_count, context="spawn", worker=_run_worker)


class _MonitoredVectorEnv(gymnasium.vector.AsyncVectorEnv[Any, Any]):
    """Raises QForestError when a worker fails. AsyncVectorEnv blocks if one dies, or raises what it cannot pickle."""

    has_failed = False

    def _check_spaces(self) -> None:
        """Wrap the pipes in `_WorkerPipe`. This is the base constructor's first use of them."""
        self.parent_pipes = [cast(Any, _WorkerPipe(self, index, pipe)) for index, pipe in enumerate(self.parent_pipes)]
        try:
            super()._check_spaces()  # type: ignore[no-untyped-call]
        except BaseException:
            self.close(terminate=True)
            raise

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the pipes and join the workers, which close their environments at EOF. Kill them after a timeout."""
        for pipe in self.parent_pipes:
            pipe.close()
        timeout = _CLOSE_TIMEOUT_AFTER_FAILURE_SECONDS if terminate or self.has_failed else _CLOSE_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        try:
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in self.processes:
                process.kill()
                process.join()

    def make_worker_error(self, index: int, failure: _WorkerFailure | None = None) -> QForestError:
        self.has_failed = True
        worker = f"Worker process {index + 1} of {self.num_envs} of the environment"
        if failure:
            sys.stderr.write(failure.traceback)
            return QForestError(f"{worker} raised {failure.message}")
        self.processes[index].join(_CLOSE_TIMEOUT_AFTER_FAILURE_SECONDS)
        if (status := self.processes[index].exitcode) is None:
            cause = "closed its connection"
        else:
            cause = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        return QForestError(f"{worker} {cause}. The simulator may have crashed, or run out of memory.")


class _WorkerFailure(NamedTuple):
    message: str
    traceback: str


@dataclasses.dataclass
class _WorkerPipe:
    """The parent's end of a worker's pipe. `recv` raises QForestError if any worker has failed."""

    env: _MonitoredVectorEnv
    index: int
    connection: Any

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the `recv` that follows reports the cause
            self.connection.send(message)

    def recv(self) -> Any:
        try:
            while not self.connection.poll(_POLL_INTERVAL_SECONDS):  # a worker's own subprocess can hold its pipe open
                for index, process in enumerate(self.env.processes):
                    if not process.is_alive():
                        pipe = cast(_WorkerPipe, self.env.parent_pipes[index])
                        if not pipe.connection.poll():
                            raise self.env.make_worker_error(index)
                        if pipe is not self:
                            pipe.recv()
            message = self.connection.recv()
        except EOFError, OSError:
            raise self.env.make_worker_error(self.index) from None
        if isinstance(message, _WorkerFailure):
            raise self.env.make_worker_error(self.index, message)
        return message

    def close(self) -> None:
        self.connection.close()


def _run_worker(
    index: int, env_fn: Callable[[], Env], pipe: Connection, parent_pipe: Connection, memory: Any, _: Any, *options: Any
) -> None:
    """Run Gymnasium's worker loop, and send any exception through `pipe` as text."""

    def report_failure(_: object = None) -> None:
        error = cast(BaseException, sys.exception())
        if isinstance(error, UserCodeError) and error.__cause__:
            error = error.__cause__
        with contextlib.suppress(OSError):  # the main process has closed the pipe
            pipe.send(_WorkerFailure(redact_message(f"{type(error).__name__}: {error}"), format_user_traceback(error)))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the main one must save
    try:
        error_queue: Any = SimpleNamespace(put=report_failure)
        _async_worker(index, lambda: expose_action_mask(env_fn()), pipe, parent_pipe, memory, error_queue, *options)
    except BaseException:
        report_failure()


@contextlib.contextmanager
def open_single_env(env: Any) -> Iterator[Any]:
    """Yield `env` or, for a vector environment, a temporary sub-environment or else an object with its spaces."""
    if not isinstance(env, gymnasium.vector.VectorEnv):
        yield env
    elif hasattr(env, "env_fns"):  # a wrapper has none, and may have changed what the names describe
        with close_env_on_exit(env.env_fns[0]()) as sub_env:
            yield sub_env
    else:
        yield SimpleNamespace(observation_space=env.single_observation_space, action_space=env.single_action_space)
