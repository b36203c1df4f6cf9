"""Worker pools, local or on a Dask cluster. In both, each executor thread forwards its calls to a child process."""

import contextlib
import dataclasses
import functools
import logging
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from qforest._core.exceptions import QForestError, make_missing_extra_error, validate_count
from qforest.experiments.execution.process import ProcessDiedError, call_in_child, stop_children

_MAX_WORKERS = 1024
_CONNECT_TIMEOUT_SECONDS = 10


class WorkerPool(NamedTuple):
    """The interface through which the dispatcher runs calls on workers."""

    submit: Callable[[bytes, frozenset[str]], Future[bytes]]  # takes a pickled call and the digests of its sources
    count_workers: Callable[[], int]  # a cluster's size may change
    crash_errors: tuple[type[Exception], ...]  # what a future raises if its worker dies


@dataclasses.dataclass(frozen=True)
class ExecutorConfig:
    """Selects `worker_count` local processes, by default one per core, or else the Dask cluster at `scheduler`."""

    worker_count: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if (count := self.worker_count) is not None and self.scheduler is not None:
            raise QForestError("A cluster has its own workers. Give either workers or a scheduler.")
        if count is not None and validate_count("workers", count, minimum=1) > _MAX_WORKERS:
            raise QForestError(f"workers must be at most {_MAX_WORKERS:,}, got {count}. For more, give a scheduler.")

    def open_pool(self) -> contextlib.AbstractContextManager[WorkerPool]:
        """Return a context manager that yields the pool, and stops its child processes on exit."""
        pool_id = secrets.token_hex(8)
        if self.scheduler is None:
            return _open_local_pool(self.worker_count, pool_id)
        return _open_cluster_pool(self.scheduler, pool_id)


@contextlib.contextmanager
def _open_local_pool(worker_count: int | None, pool_id: str) -> Iterator[WorkerPool]:
    import joblib

    count = int(worker_count or joblib.cpu_count())  # unlike os.cpu_count, it respects a container's CPU quota
    with ThreadPoolExecutor(count) as threads:
        submit = functools.partial(threads.submit, call_in_child, pool_id)  # type: ignore[call-arg]
        try:
            yield WorkerPool(submit, lambda: count, (ProcessDiedError,))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            stop_children(pool_id)


@contextlib.contextmanager
def _open_cluster_pool(address: str, pool_id: str) -> Iterator[WorkerPool]:
    try:
        import distributed
    except ImportError:
        raise make_missing_extra_error("A scheduler", "cluster") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        message = f"Cannot reach a scheduler at {address} ({error}). Start one with `dask scheduler`."
        raise QForestError(message) from None

    def count_workers() -> int:
        try:
            return sum(client.nthreads().values())
        except OSError, RuntimeError, AttributeError:
            raise QForestError(f"Lost the connection to the scheduler at {address}. Start it again.") from None

    with client:
        if not count_workers():
            logging.getLogger("qforest").warning("Waiting for workers. Start them with: dask worker %s", address)
        submit = functools.partial(client.get_executor(pure=False).submit, call_in_child, pool_id)
        try:
            yield WorkerPool(submit, count_workers, (ProcessDiedError, distributed.KilledWorker))
        finally:
            with contextlib.suppress(Exception):  # the cluster itself may have failed
                client.run(stop_children, pool_id, on_error="ignore")
