"""The rules that select the best policy, on given returns."""

import dataclasses

import numpy as np
import pytest

from qforest.training.history import EvaluationRecord, History
from qforest.training.selection import PolicySnapshot, SelectionState
from tests.policy.random_policies import make_random_env_policy
from tests.problems import Corridor

POLICY = make_random_env_policy(Corridor())
STEADY_RETURNS, FALLING_RETURNS = [90, 110] * 20, [90, 110] * 10 + [20, 30] * 10


def make_snapshot(steps, returns):
    policy = dataclasses.replace(POLICY, origin=dataclasses.replace(POLICY.origin, steps=steps))
    return PolicySnapshot(policy, np.array(returns, float))


@pytest.mark.parametrize(
    ("latest_returns", "best_steps", "is_best_checkpointed"),
    [
        ([14, 19, 33], 1, False),  # a lead of 1.3 standard errors
        ([14, 25, 33], 2, False),
        ([10, 20, 30], 2, False),
        ([6, 21, 27], 1, False),
        ([6, 15, 27], 1, True),
    ],
)
def test_only_a_clear_lead_or_equal_returns_replace_the_best_policy(latest_returns, best_steps, is_best_checkpointed):
    state = SelectionState(best=make_snapshot(1, [10, 20, 30]))
    state.update_best(make_snapshot(2, latest_returns), is_forced=False)
    assert (state.best.steps, bool(state.get_selected_policy(2))) == (best_steps, is_best_checkpointed)


@pytest.mark.parametrize(
    ("training_returns", "last_evaluation", "fresh_leads", "expected"),
    [
        (STEADY_RETURNS, [500, 500], [0, 0, 300], False),
        (STEADY_RETURNS, [500, 500], [200, 300], True),
        (STEADY_RETURNS, [500, 500], [300], False),
        (STEADY_RETURNS, [100, 150], [300], True),
        (STEADY_RETURNS, [100, 150], [0, 0], False),
        (FALLING_RETURNS, [500, 500], [0, 0], True),
        (FALLING_RETURNS, [500, 500], [], True),
        (FALLING_RETURNS, [500, 500], [0, -10], False),
    ],
)
def test_the_best_policy_needs_a_clear_lead_unless_there_is_other_evidence_of_a_collapse(
    training_returns, last_evaluation, fresh_leads, expected
):
    history = History()
    history.extend(np.array(training_returns), np.ones(40), np.arange(1, 41))
    history.evaluations.append(EvaluationRecord(35, np.array(last_evaluation, float), {}))
    assert make_snapshot(20, [500, 500]).is_preferred_to_last(np.array(fresh_leads, float), history) == expected
