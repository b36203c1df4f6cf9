"""Inference latency, against Stable-Baselines3's default PPO network: python -m benchmarks.decisions"""

import ctypes
import functools
import runpy
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from stable_baselines3 import PPO

import qforest
from qforest.envs.loading import make_env
from qforest.training.evaluation.rollout import run_episode

SEED, STATE_COUNT, ROUND_COUNT = 1000, 4_000, 5
CASES = [
    ("ForestQ", "CartPole-v1", 25_000),
    ("ForestQ", "LunarLander-v3", 150_000),
    ("ForestQ", "qforest/Inventory-v0", 50_000),
    ("QLearning", "Taxi-v4", 100_000),
    ("RLORF", "CartPole-v1", 40_000),
]
C_LOOP_SOURCE = """
int qforest_act(const double *, const unsigned char *);
void predict_batch(const double *rows, int count, int width, int *actions) {
    for (int row = 0; row < count; row++) actions[row] = qforest_act(rows + row * width, 0);
}
"""


def collect_observations(policy, env):
    observations = []

    def record_observation(observation, info):
        observations.append(observation)
        return policy(observation, info)

    while len(observations) < STATE_COUNT:
        list(run_episode(record_observation, env, SEED + len(observations)))
    return observations[:STATE_COUNT]


def make_per_row_job(predict, observations):
    return lambda: [predict(observation) for observation in observations]


def make_export_jobs(policy, rows, directory):
    for suffix in ("py", "c", "onnx"):
        qforest.export(policy, directory / f"policy.{suffix}")
    (directory / "loop.c").write_text(C_LOOP_SOURCE)
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", "policy.c", "loop.c", "-o", "policy.so"], cwd=directory, check=True
    )
    library, actions = ctypes.CDLL(str(directory / "policy.so")), np.zeros(len(rows), np.intc)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "policy.onnx", options, ["CPUExecutionProvider"])

    def predict_in_c():
        library.predict_batch(rows.ctypes, *rows.shape, actions.ctypes)
        return actions

    return {
        "c": predict_in_c,
        "python": make_per_row_job(runpy.run_path(directory / "policy.py")["act"], rows[:200].tolist()),
        "onnx": lambda: session.run(["action"], {"features": rows[:1_000]})[0],
    }


def measure_microseconds(jobs):
    """Return each job's median CPU time per action. The jobs are interleaved, and each returns its actions."""
    times = {name: [] for name in jobs}
    for _ in range(ROUND_COUNT):
        for name, job in jobs.items():
            start = time.process_time()
            count = len(job())
            times[name].append(1e6 * (time.process_time() - start) / count)
    return {name: np.median(samples) for name, samples in times.items()}


def main():
    torch.set_num_threads(1)
    print("| Policy | One call | PPO's | Ratio | Batch, rows a second | C | Python file | ONNX, a row |")
    print("|---|---|---|---|---|---|---|---|")
    for agent, name, steps in CASES:
        policy, env = getattr(qforest, agent)(name, seed=SEED).learn(steps).policy(), make_env(name)
        observations = collect_observations(policy, env)
        rows = policy.observations.read_batch(observations)
        ppo = PPO("MultiInputPolicy" if isinstance(observations[0], dict) else "MlpPolicy", env, device="cpu")
        with tempfile.TemporaryDirectory() as directory:
            jobs = {
                "call": make_per_row_job(policy, observations),
                "ppo": make_per_row_job(functools.partial(ppo.predict, deterministic=True), observations[:500]),
                "batch": functools.partial(policy.predict, rows),
            }
            latency = measure_microseconds(jobs | make_export_jobs(policy, rows, Path(directory)))
        cells = f"{latency['call']:.1f} | {latency['ppo']:.0f} | {latency['ppo'] / latency['call']:.0f}×"
        cells += f" | {round(1e6 / latency['batch'], -3):,.0f}"
        cells += f" | {latency['c']:.2f} | {latency['python']:.0f} | {latency['onnx']:.1f}"
        print(f"| {agent}, {name}, {steps:,} steps | {cells} |", flush=True)


if __name__ == "__main__":
    main()
