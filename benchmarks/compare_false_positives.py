"""The false positive rate of `compare` on two independent copies of one agent. The nominal rate is 5%.

python -m benchmarks.compare_false_positives
"""

from scipy import stats

import qforest
from qforest.experiments.results import SeriesResult

N_RESTARTS = 20_000


def main():
    random_agents = dict.fromkeys(["one", "other"], "random")
    study = qforest.compare("CartPole-v1", random_agents, restarts=N_RESTARTS, steps=1, eval_episodes=3, progress=True)
    for size in (5, 10, 20):
        groups = [slice(start, start + size) for start in range(0, N_RESTARTS, size)]
        subsets = (
            qforest.Comparison([SeriesResult(runs.series, runs.restarts[group]) for runs in study.results])
            for group in groups
        )
        rejections = sum(subset.pairs[0].winner is not None for subset in subsets)
        low, high = stats.binomtest(rejections, len(groups)).proportion_ci()
        print(
            f"{size} restarts each: {rejections / len(groups):.1%} of {len(groups):,} studies ({low:.1%} to {high:.1%})"
        )


if __name__ == "__main__":
    main()
