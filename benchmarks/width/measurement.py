"""Measure the CPU time and the peak memory of one benchmark case at each of its sizes, in a subprocess."""

import multiprocessing
import os
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MAX_CALLS, TIME_BUDGET_SECONDS = 5, 10


def measure_case(case, directory):
    """Return seconds and megabytes at each size, once a first call has imported and compiled what it needs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        executor.submit(_warm_up, case, directory).result()  # a separate process excludes the compiler's memory
        return executor.submit(_measure_in_process, case, directory).result()


def _get_cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _warm_up(case, directory):
    os.chdir(directory)
    case.prepare(case.sizes[0])()


def _measure_in_process(case, directory):
    _warm_up(case, directory)
    return [_measure_size(case.prepare(size)) for size in case.sizes]


def _measure_size(call):
    """Return the median time of up to `MAX_CALLS` calls, and the peak memory of the first."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    seconds = [_time_call(call)]
    peak_kb = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    while len(seconds) < MAX_CALLS and sum(seconds) < TIME_BUDGET_SECONDS:
        seconds.append(_time_call(call))
    return statistics.median(seconds), int(peak_kb) / 1024


def _time_call(call):
    start = _get_cpu_seconds()
    call()
    return _get_cpu_seconds() - start
