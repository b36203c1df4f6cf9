"""Small finite MDPs, and the exact score of a policy on one."""

import itertools

import numpy as np

from qforest import FiniteMDP
from qforest.tabular.env_models import get_time_limit
from qforest.tabular.mdp import extract_model
from qforest.tabular.policies import tabulate_policy

SMALL_ENV_IDS = "Taxi-v4", "FrozenLake-v1", "CliffWalking-v1", "Blackjack-v1"


def compute_exact_return(mdp, steps, probabilities=None):
    """Return the expected return over `steps`, by backward induction. With no `probabilities`, it is the optimum."""
    outcomes, values = mdp.outcomes, np.zeros(len(mdp.states))
    for _ in range(steps):
        returns = outcomes.reward + ~outcomes.terminated * values[outcomes.next_state]
        q = np.bincount(outcomes.pair, outcomes.probability * returns, mdp.allowed.size).reshape(mdp.allowed.shape)
        values = (
            np.where(mdp.allowed, q, -np.inf).max(axis=1) if probabilities is None else (probabilities * q).sum(axis=1)
        )
        values[mdp.terminal] = 0
    return mdp.start @ values


def compute_exact_score(policy, env):
    """Return the policy's expected return, normalized from 0 for random actions to 1 for the optimum."""
    mdp, steps = extract_model(env), get_time_limit(env) or 1_000
    random_return, optimum = compute_exact_return(mdp, steps, tabulate_policy(mdp)), compute_exact_return(mdp, steps)
    return (compute_exact_return(mdp, steps, tabulate_policy(mdp, policy)) - random_return) / (optimum - random_return)


def make_inventory_mdp(capacity=12):
    """Return a continuing inventory problem with a fixed cost for each order."""
    rows = []
    for on_hand, stock in itertools.combinations_with_replacement(range(capacity), 2):
        order = stock - on_hand
        for demand, probability in enumerate((0.1, 0.3, 0.3, 0.2, 0.1)):
            remaining = max(stock - demand, 0)
            rows.append(
                (
                    on_hand,
                    order,
                    probability,
                    remaining,
                    6 * (stock - remaining) - 3 * order - 4 * (order > 0) - remaining / 4,
                )
            )
    return FiniteMDP.from_transitions(rows)


def make_random_continuing_mdp(state_count=300, action_count=6):
    """Return a continuing MDP in which each action has a random reward and three random successors."""
    rng, probabilities = np.random.default_rng(1000), np.zeros((state_count, action_count, state_count))
    for pair in np.ndindex(state_count, action_count):
        probabilities[pair][rng.choice(state_count, 3, replace=False)] = rng.dirichlet(np.ones(3))
    return FiniteMDP.from_arrays(probabilities, rng.random((state_count, action_count)))
