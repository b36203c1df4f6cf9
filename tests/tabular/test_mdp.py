"""`FiniteMDP`: its constructors, their validation, and its behavior as a Gymnasium environment."""

import collections
import pickle

import gymnasium
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from gymnasium.utils.env_checker import check_env

import qforest
from qforest import FiniteMDP, QForestError
from qforest.envs.registration import BUILTIN_ENVS
from qforest.tabular import problems
from qforest.tabular.policy_evaluation import evaluate_q

PROBABILITIES = np.array([[[0.5, 0.5], [1, 0]], [[0, 1], [0.25, 0.75]]])
REWARDS = np.array([[1.0, 0], [-1, 2]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "env_id", [name for name, (entry_point, _) in BUILTIN_ENVS.items() if ".tabular." in entry_point]
)
def test_builtin_mdps_pass_gymnasium_env_checker(env_id):
    env = gymnasium.make(env_id).unwrapped
    check_env(env)
    assert isinstance(env, FiniteMDP)


def test_all_constructors_give_same_action_values():
    rows = [
        (state, action, PROBABILITIES[state, action, next_state], next_state, REWARDS[state, action])
        for state, action, next_state in np.ndindex(2, 2, 2)
    ]
    transition_rewards = REWARDS[..., None] + [[[1, -1], [0, 9]], [[9, 0], [3, -1]]]
    mdps = [
        FiniteMDP.from_arrays(PROBABILITIES, REWARDS),
        FiniteMDP.from_arrays(PROBABILITIES.astype(np.float32).tolist(), transition_rewards),
        FiniteMDP.from_arrays(scipy.sparse.coo_matrix(PROBABILITIES.reshape(4, 2)), REWARDS),
        FiniteMDP.from_transitions(reversed(rows)),
    ]
    values = np.linalg.solve(np.eye(2) - 0.9 * PROBABILITIES.mean(axis=1), REWARDS.mean(axis=1))
    for mdp in mdps:
        assert evaluate_q(mdp, gamma=0.9) == pytest.approx(REWARDS + 0.9 * PROBABILITIES @ values)


def test_mutating_input_arrays_does_not_change_mdp():
    matrix, rewards = scipy.sparse.csr_array(PROBABILITIES.reshape(4, 2)), REWARDS.copy()
    mdp = FiniteMDP.from_arrays(matrix, rewards)
    expected = evaluate_q(mdp, gamma=0.9)
    matrix.data[:], matrix.indices[:], rewards[:] = 0, 0, 0
    assert np.array_equal(evaluate_q(mdp, gamma=0.9), expected)


def test_step_and_reset_follow_their_distributions():
    rows = [
        (source, "go", probability, "end", reward)
        for source in "ab"
        for reward, probability in enumerate([0.1, 0, 0.6, 0.3])
    ]
    mdp = pickle.loads(pickle.dumps(FiniteMDP.from_transitions(rows, start={"a": 0.2, "b": 0.8}, terminal="end")))
    mdp.reset(seed=0)
    counts = collections.Counter((mdp.reset()[0], mdp.step(0)[1]) for _ in range(3_000))
    expected = 3_000 * np.outer([0.2, 0.8], [0.1, 0.6, 0.3]).ravel()
    assert scipy.stats.chisquare([count for _, count in sorted(counts.items())], expected).pvalue > 0.01


def test_reward_noise_is_gaussian_from_explicit_start_state():
    mdp = problems.maximisation_bias()
    mdp.reset(seed=0)
    rewards = [mdp.step(5)[1] for _ in range(2_000) if mdp.reset(options={"state": 1})]
    assert scipy.stats.kstest(rewards, scipy.stats.norm(-0.1, 1).cdf).pvalue > 0.01


def test_forbidden_action_is_replaced_by_first_allowed_action():
    mdp = problems.maximisation_bias()
    assert mdp.reset(seed=0)[1]["action_mask"].tolist() == [1, 1] + [0] * 10
    state, _, terminated, _, info = mdp.step(7)
    assert (state, terminated, info["action_mask"].tolist()) == (1, False, [0, 0] + [1] * 10)


def test_invalid_reset_and_step_calls_are_rejected():
    mdp = problems.two_doors()
    with pytest.raises(QForestError, match="nonterminal state, got 1"):
        mdp.reset(options={"state": 1})
    mdp.reset()
    with pytest.raises(QForestError, match=r"in \[0, 1\], got 2"):
        mdp.step(2)
    mdp.step(np.int64(0))
    with pytest.raises(QForestError, match="Call reset"):
        mdp.step(0)


def test_solved_policy_keeps_action_names():
    assert qforest.solve(problems.two_doors()).policy().actions.labels == ["left", "right"]


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([("a", "go", 0.333, "a", 0)] * 3, {}, "For state 'a' and action 'go', .* sum to 1, got 0.999"),
        ([("a", "go", 1.5, "a", 0), ("a", "go", -0.5, "a", 0)], {}, "state 'a'.*probability.*got -0.5"),
        ([("a", "go", np.nan, "a", 0)], {}, "state 'a'.*probability.*got nan"),
        ([("a", "go", 1, "a", np.inf)], {}, "state 'a'.*reward.*got inf"),
        ([("a", "go", 1, "a", 0, -1)], {}, "state 'a'.*noise.*got -1"),
        ([("a", "go", 1, (1, 2), 0)], {}, r"no action in state \(1, 2\).*terminal="),
        ([("a", "go", 1, "b", 0)], {"terminal": ["c"]}, "no state 'c'"),
        ([("a", "go", 1, "b", 0)], {"terminal": ["b"], "start": "b"}, "cannot start in terminal state 'b'"),
        ([("a", "go", 1, "a", 0)], {"start": {"a": 0.5}}, "start probabilities.*got a sum of 0.5"),
        ([("a", "go", 1, "a", 0)], {"start": [0.5, 0.5]}, "a probability for each"),
        ([("a", "go", "a", 1, 0)], {}, r"must be \(state, action, probability"),
        ([("a", "go", 1)], {}, r"must be \(state, action, probability"),
        ([], {}, "transitions is empty"),
    ],
)
def test_invalid_transitions_are_rejected_with_state_name(rows, arguments, message):
    with pytest.raises(QForestError, match=message):
        FiniteMDP.from_transitions(rows, **arguments)


@pytest.mark.parametrize(
    ("probabilities", "arguments", "message"),
    [
        (PROBABILITIES * [[[1], [1]], [[0], [1]]], {}, "For state 1 and action 0, .* sum to 1, got 0"),
        (PROBABILITIES, {"allowed": [[1, 1], [0, 0]]}, "no action in state 1"),
        (PROBABILITIES[:1], {}, r"shapes are \(1, 2, 2\) and \(2, 2\)"),
        (PROBABILITIES, {"allowed": [1, 1, 1]}, "are inconsistent"),
        (PROBABILITIES, {"terminal": [2]}, "no state 2"),
    ],
)
def test_invalid_arrays_are_rejected_with_state_index(probabilities, arguments, message):
    with pytest.raises(QForestError, match=message):
        FiniteMDP.from_arrays(probabilities, REWARDS, **arguments)


def test_solved_policy_accepts_state_names():
    rows = [("good", "run", 1, "worn", 5), ("worn", "run", 1, "worn", 0), ("worn", "mend", 1, "good", -1)]
    policy = qforest.solve(FiniteMDP.from_transitions(rows), 0.9).policy()
    assert [policy({"state": state}) for state in ("good", "worn", 1)] == [0, 1, 1]
