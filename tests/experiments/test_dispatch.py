import pickle
from concurrent.futures import Future

from qforest.experiments.dispatch import BATCH_SECONDS, dispatch_restarts
from qforest.experiments.execution.process import ProcessDiedError
from qforest.experiments.restart import RestartFailure
from tests.experiments.helpers import make_restart, make_series


class FakeWorkerPool:
    """Two simulated workers. A restart takes `get_seconds(index)`, or crashes its worker if that is None."""

    crash_errors = (ProcessDiedError,)

    def __init__(self, get_seconds):
        self.get_seconds, self.batches = get_seconds, []

    def count_workers(self):
        return 2

    def submit(self, call, source_digests):
        _, indices, max_seconds = pickle.loads(call).args
        self.batches.append(indices)
        future, restarts, elapsed_seconds = Future(), [], 0
        for index in indices:
            if self.get_seconds(index) is None:
                future.set_exception(ProcessDiedError("exit status -11"))
                return future
            restarts.append(make_restart(index))
            if (elapsed_seconds := elapsed_seconds + self.get_seconds(index)) > max_seconds:
                break
        future.set_result(pickle.dumps((restarts, elapsed_seconds)))
        return future


def run_restarts(count, pool):
    """Return the outcomes of `count` restarts, and assert that each has exactly one."""
    batches = dispatch_restarts({make_series("a", count): range(count)}, pool)
    outcomes = [outcome for _, batch in batches for outcome in batch]
    assert sorted(outcome.index for outcome in outcomes) == list(range(count))
    return outcomes


def test_short_restarts_are_batched():
    run_restarts(10_000, pool := FakeWorkerPool(lambda _: 0.001))
    assert len(pool.batches) < 100
    assert max(map(len, pool.batches)) * 0.001 <= BATCH_SECONDS


def test_long_restarts_are_not_batched():
    run_restarts(50, pool := FakeWorkerPool(lambda _: 3.0))
    assert len(pool.batches) == 50


def test_unstarted_restarts_of_a_slow_batch_are_requeued():
    outcomes = run_restarts(2_000, FakeWorkerPool(lambda index: 5.0 if index % 97 == 50 else 0.001))
    assert not any(isinstance(outcome, RestartFailure) for outcome in outcomes)


def test_only_the_restart_that_crashes_its_worker_fails():
    outcomes = run_restarts(2_000, FakeWorkerPool(lambda index: None if index == 700 else 0.001))
    (failure,) = (outcome for outcome in outcomes if isinstance(outcome, RestartFailure))
    assert failure.index == 700
    assert "died 3 times (exit status -11)" in failure.message
