"""Tabular policies: conversion to action probabilities [state, action], and greedy policy improvement."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.outcomes import SUM_TOLERANCE, Labels, validate_fraction

TIE_TOLERANCE = 1e-12  # relative; a smaller difference between two values is rounding error


def tabulate_policy(mdp: FiniteMDP, policy: Any = None) -> Floats:
    """Return the probabilities [state, action] of `policy`, with rows of zeros for terminal states.

    `policy` is None for the uniform random policy, an action index for each state, probabilities [state, action],
    a mapping from state names to action names, or a function of (observation, info), which is called once per state.
    """
    if policy is None:
        return mdp.allowed / mdp.allowed.sum(axis=1, keepdims=True).clip(min=1)
    if callable(policy) or isinstance(policy, Mapping):
        policy = [0 if mdp.terminal[state] else _query_policy(mdp, policy, state) for state in range(len(mdp.states))]
    table = read_policy_table(policy, mdp.states, len(mdp.actions), mdp.terminal)
    if (is_forbidden := (table > 0) & ~mdp.allowed).any():
        state, action = np.argwhere(is_forbidden)[0]
        raise QForestError(
            f"policy takes {mdp.actions.describe_item(action)}, which {mdp.states.describe_item(state)} does not allow."
        )
    return table


def _query_policy(mdp: FiniteMDP, policy: Any, state: int) -> Any:
    if callable(policy):
        return policy(mdp.get_observation(state), mdp.get_info(state))
    if mdp.states.names[state] not in policy:
        raise QForestError(f"policy has no action for {mdp.states.describe_item(state)}. Add one to the mapping.")
    return mdp.actions.number(policy[mdp.states.names[state]])


def read_policy_table(policy: Any, states: Labels, action_count: int, terminal: Any = False) -> Floats:
    """Return validated probabilities [state, action], from such an array or from an action index for each state."""
    try:
        table = np.array(policy, np.float64)
    except TypeError, ValueError:
        table = np.empty(())
    if table.shape == (len(states),):
        table = (table[:, None] == np.arange(action_count)).astype(np.float64)
    if table.shape != (len(states), action_count):
        raise QForestError(
            f"policy must be an action index for each of the {len(states):,} states, or probabilities of shape "
            f"{len(states), action_count}, got {policy!r:.80}."
        )
    table[terminal] = 0
    totals = table.sum(axis=1, keepdims=True)
    is_valid = (table >= 0).all(axis=1) & (np.abs(totals[:, 0] - 1) <= SUM_TOLERANCE) | terminal
    if not is_valid.all():
        raise QForestError(
            f"In {states.describe_item(is_valid.argmin())}, policy must give an action in [0, {action_count - 1}], or "
            "probabilities that sum to 1."
        )
    return table / np.where(totals > 0, totals, 1)


def greedy_over_q(mdp: FiniteMDP, q: Floats, epsilon: float = 0.0) -> Floats:
    """Return the probabilities [state, action] of the greedy policy π'(s) = argmax Q(s, a). Ties are split equally.

    Parameters
    ----------
    mdp
        The MDP. Only its action masks are used, not its transitions.
    q
        The action values, indexed [state, action].
    epsilon
        The probability of a uniformly random allowed action, for an ε-greedy policy.
    """
    validate_fraction("epsilon", epsilon)
    if np.shape(q) != mdp.allowed.shape or not np.isfinite(np.asarray(q)[mdp.allowed]).all():
        raise QForestError(f"q must have shape {mdp.allowed.shape} (got {np.shape(q)}), and be finite where allowed.")
    masked_q = np.where(mdp.allowed, q, -np.inf)
    max_q = masked_q.max(axis=1, keepdims=True)
    is_greedy = mdp.allowed & (masked_q >= max_q - TIE_TOLERANCE * np.abs(max_q))
    return (1 - epsilon) * is_greedy / is_greedy.sum(axis=1, keepdims=True).clip(min=1) + epsilon * tabulate_policy(mdp)
