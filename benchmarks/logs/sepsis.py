"""The survival rate of `qforest.fit`'s policy on ICU-Sepsis: python -m benchmarks.logs.sepsis DIRECTORY

ICU-Sepsis (Choudhary et al., 2024) is a finite MDP with the clinicians' policy, so every value is exact. The log holds
each state's 47 mean measurements.
"""

import argparse
import functools
import importlib.metadata
import time
from pathlib import Path

import numpy as np
import polars as pl

import qforest
from benchmarks.caching import compute_cached
from benchmarks.logs.one_step_problems import sample_indices
from benchmarks.logs.runs import warm_up

STATE_COUNT = 713  # the terminal states follow these
SURVIVAL_STATE = 714


class SepsisProblem:
    def __init__(self):
        tables = np.load(
            importlib.metadata.distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")
        )
        self.transitions, self.initial, self.clinicians, centers = (
            tables[name][:STATE_COUNT] for name in ("tx_mat", "d_0", "expert_policy", "state_cluster_centers")
        )
        self.features = pl.DataFrame(centers)

    def compute_survival_rate(self, probabilities):
        """Return the value of the policy with `probabilities` [state, action]."""
        chain = np.einsum("sa,sat->st", probabilities, self.transitions)
        return self.initial @ np.linalg.solve(np.eye(STATE_COUNT) - chain[:, :STATE_COUNT], chain[:, SURVIVAL_STATE])

    def make_log(self, episode_count, seed):
        rng, episodes, frames = np.random.default_rng(seed), np.arange(episode_count), []
        states = rng.choice(STATE_COUNT, episode_count, p=self.initial)
        while len(episodes):
            actions = sample_indices(rng, self.clinicians[states])
            next_states = sample_indices(rng, self.transitions[states, actions])
            terminated, rewards = next_states >= STATE_COUNT, 1 * (next_states == SURVIVAL_STATE)
            columns = {
                "episode": episodes,
                "step": len(frames),
                "action": actions,
                "reward": rewards,
                "terminated": terminated,
            }
            frames.append(self.features[states].with_columns(**columns))
            episodes, states = episodes[~terminated], next_states[~terminated]
        return pl.concat(frames)

    def fit_log(self, log):
        return qforest.fit(
            log, action="action", reward="reward", episode="episode", order="step", terminal="terminated"
        )

    def score_policy(self, policy):
        return self.compute_survival_rate(np.eye(self.clinicians.shape[1])[policy.predict(self.features)])

    def measure_fit(self, episode_count, seed):
        log, start = self.make_log(episode_count, seed), time.process_time()
        policy = self.fit_log(log)
        record = {"seconds": time.process_time() - start, "selected": policy.report.selected}
        return record | {"score": self.score_policy(policy), **policy.report.gain._asdict()}


def main(options):
    warm_up()
    problem = SepsisProblem()
    logged = problem.compute_survival_rate(problem.clinicians)
    print(f"The clinicians' survival rate is {logged:.3f}.\n")
    print("| Seed | Selected | Survival rate | True gain | 90% interval | Seconds |\n" + "|---" * 6 + "|")
    for seed in options.seeds:
        path = options.directory / "sepsis" / f"{options.episodes}-{seed}.json"
        run = compute_cached(path, functools.partial(problem.measure_fit, options.episodes, seed))
        cells = f"{run['score']:.3f}", f"{run['score'] - logged:.3f}", f"{run['low']:.3f} to {run['high']:.3f}"
        print(f"| {seed} | {run['selected']} | {' | '.join(cells)} | {run['seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(2000, 2003))
    main(parser.parse_args())
