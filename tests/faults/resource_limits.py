"""Run a function in a subprocess under resource limits, so that a crash, hang or huge allocation fails one test."""

import faulthandler
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

MEMORY_LIMITS = {resource.RLIMIT_DATA: 2 * 2**30}
TIMEOUT_SECONDS = 120  # long enough to compile

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [
        "clevercsv",
        "qforest.cli.agent_factory",
        "qforest.experiments.comparing",
        "qforest.offline.report_sections",
        "tests.faults.preload",
    ]
)


def call_with_limits(limits, function, *arguments):
    with ProcessPoolExecutor(1, PROCESS_CONTEXT, _set_limits, (limits,)) as executor:
        return executor.submit(function, *arguments).result()


def reset_watchdog():
    """Restart the timer after which the process dumps its traceback and exits."""
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)


def _set_limits(limits):
    faulthandler.enable()
    reset_watchdog()
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
