import functools
import os
import pickle
import sys

import psutil
import pytest

from qforest.experiments.execution.process import ProcessDiedError, call_in_child, stop_children
from tests.experiments.helpers import has_exited, wait_until


def run_in_child(pool_id, function, *arguments):
    return pickle.loads(call_in_child(pool_id, pickle.dumps(functools.partial(function, *arguments))))


def test_child_is_reused_until_it_dies_or_the_pool_changes():
    first = run_in_child("one", os.getpid)
    assert run_in_child("one", print, "noise") is None
    assert run_in_child("one", os.getpid) == first != os.getpid()
    with pytest.raises(ProcessDiedError, match="exit status 3"):
        run_in_child("one", os._exit, 3)
    assert len({first, run_in_child("one", os.getpid), run_in_child("two", os.getpid)}) == 3
    stop_children("two")
    with pytest.raises(ProcessDiedError, match="stopped"):
        run_in_child("two", os.getpid)


def test_child_is_replaced_after_running_source_files_that_a_call_does_not_use():
    request = pickle.dumps(os.getpid)
    groups = {"env"}, {"env", "rule"}, {"env", "other rule"}
    first, second, third = (call_in_child("sources", request, frozenset(group)) for group in groups)
    stop_children("sources")
    assert first == second != third


def test_stopping_a_child_terminates_its_subprocesses():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    simulator = psutil.Process(run_in_child("three", os.spawnv, os.P_NOWAIT, sys.executable, command))
    stop_children("three")
    assert wait_until(lambda: has_exited(simulator))
