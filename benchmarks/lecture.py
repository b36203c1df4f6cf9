"""CPU time of `qforest reproduce lecture`, against a NumPy Q-learning loop: python -m benchmarks.lecture"""

import os
import resource
import subprocess
import sys
import tempfile

from benchmarks.tabular_loop import SETTINGS, measure_steps_per_second, run_numpy_q_learning

N_STEPS = 2_000_000


def measure_lecture_seconds(directory: str) -> float:
    """Return the CPU time of the whole command, with its imports, its plots and any compilation."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "qforest", "reproduce", "lecture", "-o", directory]
    subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": directory}, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    baseline_seconds = N_STEPS / measure_steps_per_second(
        lambda steps, seed: run_numpy_q_learning(steps, seed, **SETTINGS), N_STEPS, seed=0
    )
    print(f"plain loop, {N_STEPS:,} steps  {baseline_seconds:5.1f} s")
    with tempfile.TemporaryDirectory() as directory:
        for run in ("first run, compiling", "second run"):
            seconds = measure_lecture_seconds(directory)
            print(f"lecture, {run:20}{seconds:5.1f} s, {seconds / baseline_seconds:.2f} of the plain loop's time")


if __name__ == "__main__":
    main()
