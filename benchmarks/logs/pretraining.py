"""ForestQ's return with and without pretraining on a log, over 5 seeds: python -m benchmarks.logs.pretraining"""

import tempfile
from pathlib import Path

import numpy as np

import qforest

COLUMNS = {"action": "action", "reward": "reward", "episode": "episode", "order": "step", "terminal": "terminated"}
EVALUATION_STEPS = 500, 1_500, 3_000
BEHAVIOR_POLICIES = {  # a policy, which also takes a random action with probability 0.2, and its episode count
    "MountainCar-v0": (lambda observation, _: 2 * int(observation[1] >= 0), 60),
    "CartPole-v1": (lambda observation, _: int(observation[2] + 0.1 * observation[3] > 0), 20),
    "qforest/Maintenance-v0": (lambda observation, _: int(observation[0] > 150e-6), 100),
}


def measure_learning_curve(env, log, seed):
    agent = qforest.ForestQ(env, seed=seed)
    if log:
        agent.learn_from(log, **COLUMNS)
    return [
        qforest.evaluate(agent.learn(steps - agent.steps).policy(), env, 20, baselines=False).mean
        for steps in EVALUATION_STEPS
    ]


def main(log):
    print(f"| Problem | Start | {' | '.join(f'{steps:,} steps' for steps in EVALUATION_STEPS)} |\n" + "|---" * 5 + "|")
    for env, (policy, episode_count) in BEHAVIOR_POLICIES.items():
        logged_return = qforest.evaluate(policy, env, episode_count, 1000, explore=0.2, log=log, baselines=False).mean
        for name, start in (("none", None), (f"a log with return {logged_return:,.0f}", log)):
            medians = np.median([measure_learning_curve(env, start, seed) for seed in range(1000, 1005)], axis=0)
            print(f"| {env} | {name} | {' | '.join(f'{median:,.0f}' for median in medians)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory, "log.parquet"))
