"""Score a policy on a benchmark task, against the task's reference rule if it has one."""

import functools

import numpy as np

import qforest
from benchmarks.problems import EVALUATION_SEED
from qforest.training.statistics import PairedDifference


def score_policy(task, policy):
    """Return the score, and the sign of the difference from the rule: 0 unless the paired 95% interval excludes 0."""
    returns = _compute_returns(task, policy)
    low, high = PairedDifference(returns - _compute_rule_returns(task)).interval if task.reference else (0, 0)
    return float(task.normalize_return(returns.mean(), task.episodes)), int(low > 0) - int(high < 0)


def format_scores(task, results):
    """Return cells for results of `score_policy`: the median, the range, and the counts above and below the rule."""
    scores, signs = np.transpose(results)
    cells = f"{np.median(scores):.3f} | {min(scores):.3f} to {max(scores):.3f}".replace("-", "−")
    return f"{cells} | {sum(signs > 0)} | {sum(signs < 0)}" if task.reference else f"{cells} | |"


def _compute_returns(task, policy):
    return qforest.evaluate(policy, task.make_env(), task.episodes, seed=EVALUATION_SEED, baselines=False).returns


@functools.cache
def _compute_rule_returns(task):
    return _compute_returns(task, task.reference)
