"""Run pickled calls in child processes, which isolates crashes, global state and the interpreter lock.

Each thread of an executor, in a local pool or in a Dask worker, owns one child. The children are plain subprocesses,
because Dask's workers may not use multiprocessing, and so that a user's script needs no `__main__` guard. loky does
not fit: its workers share the parent's process group, and they and their own children outlive a killed parent.
"""

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any, BinaryIO

from qforest._core import GC_THRESHOLD
from qforest.experiments.execution.dependencies import TRACER

_THREAD_LIMIT_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_EXIT_TIMEOUT_SECONDS = 0.5

_children: dict[int, _ChildProcess] = {}  # by thread id
_stopped_pool_ids: set[str] = set()
_lock = threading.Lock()


class ProcessDiedError(Exception):
    """A child process exited during a call."""


def call_in_child(pool_id: str, call: bytes, source_digests: frozenset[str] = frozenset()) -> bytes:
    """Run a pickled call in this thread's child, and return the pickled result. Each pool gets new children.

    A child is also replaced if it has run source files outside `source_digests`. Their imports would be traced as this
    call's, and editing a rule would then invalidate the stored restarts of the other agents.
    """
    with _lock:
        if pool_id in _stopped_pool_ids:
            raise ProcessDiedError("the worker pool was stopped")
        child = _children.get(threading.get_ident())
        if child is None or not child.is_reusable(pool_id, source_digests):
            if child is not None:
                child.stop()
            child = _children[threading.get_ident()] = _ChildProcess(pool_id)
        child.source_digests = source_digests
    return child.run_call(call)


def stop_children(pool_id: str) -> None:
    """Terminate the children of a pool, and prevent its pending calls from starting new ones."""
    with _lock:
        _stopped_pool_ids.add(pool_id)
        for thread_id in [thread_id for thread_id, child in _children.items() if child.pool_id == pool_id]:
            _children.pop(thread_id).stop()


class _ChildProcess:
    """A subprocess that runs `_serve_calls`, with its own session and temporary directory."""

    def __init__(self, pool_id: str) -> None:
        self.pool_id = pool_id
        self.source_digests: frozenset[str] = frozenset()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="qforest-", ignore_cleanup_errors=True)
        paths = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TMPDIR": self._temporary_directory.name}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _THREAD_LIMIT_VARIABLES | paths,
            start_new_session=True,  # so that Ctrl-C signals only the parent
        )

    def is_reusable(self, pool_id: str, source_digests: frozenset[str]) -> bool:
        return self.pool_id == pool_id and self.source_digests <= source_digests and self._process.poll() is None

    def run_call(self, call: bytes) -> bytes:
        try:
            _send_message(call, self._process.stdin)
            return pickle.load(self._process.stdout)
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            self.stop()
            raise ProcessDiedError(f"exit status {self._process.returncode}") from None

    def stop(self) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._temporary_directory.cleanup()


def _send_message(message: bytes, pipe: BinaryIO) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve_calls() -> None:
    """Run calls until the parent closes the pipe or dies, and then exit immediately, even during a call."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # the output of the user's code must not corrupt the replies
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_requests() -> None:
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:
            with contextlib.suppress(AttributeError, OSError):  # Windows has no process groups
                os.killpg(os.getpid(), signal.SIGKILL)  # includes any simulator that the user's code has started
            os._exit(0)

    gc.set_threshold(GC_THRESHOLD)
    TRACER.start_tracing(os.environ["TMPDIR"])
    threading.Thread(target=read_requests, daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        while True:
            _send_message(pickle.dumps(pickle.loads(calls.get())()), replies)


if __name__ == "__main__":
    _serve_calls()
