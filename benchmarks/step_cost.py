"""The time of a training step, split between agent and simulator: python -m benchmarks.step_cost"""

import time

import gymnasium

import qforest
from benchmarks.problems import CONTROL, TASKS

N_STEPS = 100_000


class ActionRecorder(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        self.episodes.append((seed, []))
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        self.episodes[-1][1].append(action)
        return self.env.step(action)


def measure_microseconds_per_step(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return (time.process_time() - start) / N_STEPS * 1e6


def replay_episodes(env, episodes):
    for seed, actions in episodes:
        env.reset(seed=seed)
        for action in actions:
            env.step(action)


def main():
    print("| Problem | µs a step | The simulator alone | Our share |\n|---|--:|--:|--:|")
    for task in [*CONTROL, TASKS["Inventory"], TASKS["Maintenance"]]:
        episodes = qforest.ForestQ(ActionRecorder(task.make_env()), seed=1000).learn(N_STEPS).env.episodes
        total_time = measure_microseconds_per_step(qforest.ForestQ(task.make_env(), seed=1000).learn, N_STEPS)
        env_time = measure_microseconds_per_step(replay_episodes, task.make_env(), episodes)
        print(f"| {task.name} | {total_time:.0f} | {env_time:.0f} | {1 - env_time / total_time:.0%} |", flush=True)


if __name__ == "__main__":
    main()
