"""Re-derive each reference policy's parameters, and print the returns of random, best constant and rule policies.

Run `python -m operations.rule_tuning [CLASS ...]` in `benchmarks/problems`. The searches share common random numbers,
and the printed returns come from other seeds.
"""

import functools
import itertools
import sys

import numpy as np
from gymnasium import spaces
from scipy import optimize, stats

from .autoscaling import Autoscaling
from .budget_pacing import BudgetPacing
from .market_making import MarketMaking
from .reservoir import Reservoir
from .traffic_signal import TrafficSignal
from .warfarin_dosing import WarfarinDosing

EVALUATION_SEED = 10**6
# Each problem's episode count for one evaluation in a search, and the bounds of its rule's parameters.
SEARCHES = {
    Reservoir: (100, [(50, 800), (0.1, 1), (0, 400), (0, 400), (0, 1.5), (0.05, 1)]),
    TrafficSignal: (16, [(0.1, 4), (0.1, 6), (0.1, 4), (0, 1.5), (0.5, 6), (15, 60)]),
    Autoscaling: (30, [(0.5, 0.95), (0, 0.2), (1, 6), (0, 3)]),
    MarketMaking: (50, [(0.5, 4), (0, 2), (0, 0.6), (0, 0.6), (0, 3)]),
    WarfarinDosing: (250, [(3, 10), (0, 1), (0, 1), (0, 0.25), (0, 1.5), (0.5, 1)]),
    BudgetPacing: (50, [(0.2, 0.8), (0, 0.2), (0, 1.5), (0, 1.5)]),
}


def compute_returns(env, policy, seeds):
    returns = np.zeros(len(seeds))
    for index, seed in enumerate(seeds):
        observation, info = env.reset(seed=seed)
        episode_return, terminated, truncated = 0.0, False, False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, info = env.step(policy(observation, info))
            episode_return += reward
        returns[index] = episode_return
    return returns


def make_rule_policy(env, parameters):
    return functools.partial(env.reference_policy, parameters=[float(value) for value in parameters])


def make_constant_policy(env, action):
    return lambda observation, info: action


def make_random_policy(env):
    env.action_space.seed(0)
    return lambda observation, info: env.action_space.sample(**({"mask": info["action_mask"]} if info else {}))


def search_parameters(env, make_policy, bounds, seeds, max_evaluations):
    """Maximize the mean return with COBYQA from the center of `bounds`. Its wide first steps suit step functions."""
    low, high = np.array(bounds, float).T

    def compute_loss(point):
        return -compute_returns(env, make_policy(env, low + point * (high - low)), seeds).mean()

    options = {"maxfev": max_evaluations, "initial_tr_radius": 0.3, "final_tr_radius": 0.003}
    unit_bounds = [(0, 1)] * len(low)
    result = optimize.minimize(compute_loss, [0.5] * len(low), method="COBYQA", bounds=unit_bounds, options=options)
    return tuple(float(f"{value:.3g}") for value in low + result.x * (high - low))


def search_constant_action(env, seeds):
    space = env.action_space
    if isinstance(space, spaces.Box):
        return search_parameters(env, make_constant_policy, np.column_stack([space.low, space.high]), seeds, 40)
    actions = range(space.n) if isinstance(space, spaces.Discrete) else itertools.product(*map(range, space.nvec))
    return max(actions, key=lambda action: compute_returns(env, make_constant_policy(env, action), seeds).mean())


def main():
    for problem, (episode_count, bounds) in SEARCHES.items():
        if sys.argv[1:] and problem.__name__ not in sys.argv[1:]:
            continue
        env, seeds = problem(), range(episode_count)
        parameters = search_parameters(env, make_rule_policy, bounds, seeds, 80)
        action = search_constant_action(env, seeds)
        policies = {
            "random": make_random_policy(env),
            f"constant {action}": make_constant_policy(env, action),
            f"rule {parameters}": make_rule_policy(env, parameters),
        }
        for name, policy in policies.items():
            returns = compute_returns(env, policy, range(EVALUATION_SEED, EVALUATION_SEED + 5 * episode_count))
            print(f"{problem.__name__}, {name}: {returns.mean():.1f} ± {stats.sem(returns):.1f}", flush=True)


if __name__ == "__main__":
    main()
