"""The cost of an RL-ORF step at the paper's CartPole settings: python -m benchmarks.rl_orf_speed"""

import resource
import time

import gymnasium
import numpy as np

import qforest
from qforest.experiments.reproduce.paper.design import CARTPOLE, make_rl_orf_arm
from qforest.experiments.reproduce.paper.rewards import PaperRewards

SEEDS = range(1000, 1005)
EPISODES_PER_ROUND = 10


def make_agent(max_trees, seed):
    env = PaperRewards(gymnasium.make(CARTPOLE.env), failure_reward=CARTPOLE.failure_reward)
    return qforest.RLORF(env, seed=seed, ranges=CARTPOLE.ranges, **make_rl_orf_arm(256, 100, max_trees).settings)


def time_env_steps(steps):
    env, start = gymnasium.make(CARTPOLE.env), time.process_time()
    env.reset(seed=0)
    for step_index in range(steps):
        if any(env.step(step_index % 2)[2:4]):
            env.reset()
    return time.process_time() - start


def time_training_and_env(agent, episodes):
    """Return µs per training step, µs per environment step, and their ratio. Interleaving cancels machine load."""
    training_time = env_time = 0.0
    for _ in range(episodes // EPISODES_PER_ROUND):
        steps, start = agent.steps, time.process_time()
        agent.learn(episodes=EPISODES_PER_ROUND)
        training_time += time.process_time() - start
        env_time += time_env_steps(agent.steps - steps)
    return training_time / agent.steps * 1e6, env_time / agent.steps * 1e6, training_time / env_time


def main():
    print("| Trees for each action | Episodes | µs a step | µs a bare step | Ratio |\n|---|---|---|---|---|")
    for label, max_trees in (("100", 100), ("100, then 200", 200)):
        step_time, env_time, ratio = np.median(
            [time_training_and_env(make_agent(max_trees, seed), 200) for seed in SEEDS], 0
        )
        print(f"| {label} | 200 | {step_time:.0f} | {env_time:.1f} | {ratio:.1f} |", flush=True)
    agent = make_agent(200, SEEDS[0])
    step_time, env_time, ratio = time_training_and_env(agent, 1_000)
    print(f"| 100, then 200 | 1,000 | {step_time:.0f} | {env_time:.1f} | {ratio:.1f} |")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"\nThe last: {agent.steps * step_time / 1e6:.0f} s for {agent.steps:,} steps. Peak memory: {peak:.0f} MB.")


if __name__ == "__main__":
    main()
