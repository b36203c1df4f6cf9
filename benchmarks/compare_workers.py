"""The speedup of `compare` with two workers, and its scheduling overhead on 10,000 one-episode restarts.

python -m benchmarks.compare_workers [scaling] [tiny] [--scheduler ADDRESS]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import qforest
from qforest.experiments.parsing import parse_agents, parse_envs
from qforest.experiments.restart import run_batch
from qforest.experiments.specs import RunConfig, SeriesSpec

N_RESTARTS = 20
RESTART_SECONDS = 3.0
SHORT_RESTARTS = 10_000


def time_comparison(env, agent, **options):
    """Return the wall time, including worker start-up, the store and the report, and the comparison."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        comparison = qforest.compare(env, agent, eval_episodes=0, output=Path(directory), **options)
        return time.perf_counter() - start, comparison


def measure_machine_scaling():
    """Return the speedup of two busy loops over one, an upper bound for two workers on this machine."""
    busy_loop_command = [sys.executable, "-c", "sum(i * i for i in range(30_000_000))"]

    def time_processes(count):
        start = time.perf_counter()
        for process in [subprocess.Popen(busy_loop_command) for _ in range(count)]:
            process.wait()
        return time.perf_counter() - start

    return 2 * time_processes(1) / time_processes(2)


def measure_scaling(_):
    calibration_agent = qforest.ForestQ("CartPole-v1", seed=0).learn(seconds=RESTART_SECONDS)
    seconds = {}
    for workers in (1, 2):
        seconds[workers], comparison = time_comparison(
            "CartPole-v1", "forest-q", restarts=N_RESTARTS, steps=calibration_agent.steps, workers=workers
        )
        restart_seconds = sum(restart.seconds for restart in comparison.results[0].restarts) / N_RESTARTS
        print(f"workers={workers}: {N_RESTARTS} restarts of {restart_seconds:.1f} CPU s in {seconds[workers]:.1f} s")
    print(f"Two workers give {seconds[1] / seconds[2]:.2f} times the throughput of one.")
    print(f"Two bare Python loops give {measure_machine_scaling():.2f} times that of one.")


def measure_overhead(scheduler):
    (env_factory,), (agent_spec,) = parse_envs("CartPole-v1", {}), parse_agents("random")
    series = SeriesSpec(env_factory, agent_spec, RunConfig(None, 1, 0, 0), SHORT_RESTARTS)
    _, loop_seconds = run_batch(series, range(SHORT_RESTARTS), float("inf"))
    print(f"{SHORT_RESTARTS:,} restarts of one episode, in a plain loop: {loop_seconds:.1f} s")
    for executor_options in [{"scheduler": scheduler}] if scheduler else [{"workers": 1}, {"workers": 2}]:
        seconds, _ = time_comparison("CartPole-v1", "random", restarts=SHORT_RESTARTS, episodes=1, **executor_options)
        print(f"as a study with {executor_options}: {seconds:.1f} s, {seconds / loop_seconds:.2f} times the loop")


if __name__ == "__main__":
    parts = {"scaling": measure_scaling, "tiny": measure_overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="scaling, tiny or, by default, both")
    parser.add_argument("--scheduler", help="run the tiny restarts on this Dask cluster")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.scheduler)
