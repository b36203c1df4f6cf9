"""The exact score of `train`'s default agent on small finite MDPs: python -m benchmarks.small_problems"""

import gymnasium
import numpy as np

from qforest.agents.registry import get_agent_type, select_default_agent
from tests.small_mdps import SMALL_ENV_IDS, compute_exact_score, make_inventory_mdp, make_random_continuing_mdp

N_STEPS = 500_000
SEEDS = range(1000, 1010)


def main():
    print("| Problem | Agent | Median | Worst | `q-learning`'s median |\n|---|---|--:|--:|--:|")
    for title, env in (
        {name: gymnasium.make(name) for name in SMALL_ENV_IDS}
        | {"Shelf": make_inventory_mdp(), "Tangle": make_random_continuing_mdp()}
    ).items():
        scores, q_learning_scores = (
            [compute_exact_score(get_agent_type(name)(env, seed=seed).learn(N_STEPS).policy(), env) for seed in SEEDS]
            for name in (select_default_agent(env), "q-learning")
        )
        cells = (f"{score:.3f}" for score in (np.median(scores), min(scores), np.median(q_learning_scores)))
        print(f"| {title} | {select_default_agent(env)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
