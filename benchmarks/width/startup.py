"""Start-up time of the command, against a minimal program on Numba and Gymnasium."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASELINE_SOURCE = """import gymnasium, numba

@numba.njit(cache=True)
def kernel(x):
    return x + 1

kernel(1)
"""
TRAIN = "qforest train CartPole-v1 --steps 1000 --eval-episodes 2"
N_ROUNDS = 7


def measure_startup():
    """Return each command's wall time with an empty kernel cache, and its median over interleaved warm runs."""
    commands = {"Import Numba and Gymnasium, and call one kernel": ["bare.py"]}
    commands |= {f"`{line}`": ["-m", *line.split()] for line in ("qforest --help", TRAIN)}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "bare.py").write_text(BASELINE_SOURCE)
        rounds = [[_time_command(directory, arguments) for arguments in commands.values()] for _ in range(1 + N_ROUNDS)]
    by_command = zip(commands, zip(*rounds, strict=True), strict=True)
    return {name: (first, statistics.median(later)) for name, (first, *later) in by_command}


def _time_command(directory, arguments):
    start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": directory}
    subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start
