"""The return of the rules that `explain` distills, on held-out episodes: python -m benchmarks.rules"""

import time

import numpy as np

import qforest
from qforest.envs import maintenance

SEEDS = range(1000, 1006)
TEST_SEED = 5_000


def train_and_explain(env, steps, seed, **options):
    policy, start = qforest.ForestQ(env, seed=seed).learn(steps).policy(), time.process_time()
    return qforest.explain(policy, seed=seed, **options), time.process_time() - start


def compute_mean_return(policy, env, episodes):
    return qforest.evaluate(policy, env, episodes, TEST_SEED, baselines=False).mean


def main():
    env = "CartPole-v1"
    for seed in SEEDS:
        explanation, seconds = train_and_explain(env, 25_000, seed, max_rules=8)
        rules_return = compute_mean_return(explanation.rules, env, 100)
        print(
            f"{env}: {explanation.chosen.count} rules return {rules_return:.1f}, "
            f"agree {explanation.agreement:.0%}, {seconds:.0f} s"
        )
    env = "qforest/Maintenance-v0"
    reference = qforest.evaluate(maintenance.reference_policy, env, 500, TEST_SEED)
    random_return, reference_return = reference.baselines[0].mean, reference.mean
    for seed in SEEDS:
        explanation, seconds = train_and_explain(env, 50_000, seed)
        scores = (
            np.array([compute_mean_return(policy, env, 500) for policy in (explanation.rules, explanation.policy)])
            - random_return
        ) / (reference_return - random_return)
        top_features = ", ".join(
            f"{name} {importance:.0%}" for name, importance in list(explanation.importances.items())[:3]
        )
        print(
            f"{env}: {explanation.chosen.count} rules score {scores[0]:.3f} to the forest's {scores[1]:.3f}, "
            f"agree {explanation.agreement:.0%}, {seconds:.0f} s; {top_features}"
        )


if __name__ == "__main__":
    main()
