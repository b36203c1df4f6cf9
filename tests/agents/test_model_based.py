import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest import FiniteMDP, QForestError
from qforest._core.storage import open_qf, write_qf
from tests.problems import OptimalStoppingEnv
from tests.small_mdps import compute_exact_score, make_inventory_mdp, make_random_continuing_mdp


@pytest.mark.parametrize("make_env", [make_inventory_mdp, make_random_continuing_mdp])
def test_policy_is_near_optimal_on_continuing_tasks(make_env):
    assert compute_exact_score(qforest.ModelBased(make_env(), seed=0).learn(500_000).policy(), make_env()) > 0.98


def test_directed_exploration_solves_a_combination_lock():
    correct_keys = np.random.default_rng(0).integers(3, size=20).tolist()
    rows = [
        (state, key, 1, state + 1 if key == correct_keys[state] else 0, (state, key) == (19, correct_keys[19]))
        for state in range(20)
        for key in range(3)
    ]
    policy = qforest.ModelBased(FiniteMDP.from_transitions(rows, terminal=[20]), seed=0).learn(20_000).policy()
    assert policy.predict(range(20)).tolist() == correct_keys


@pytest.mark.parametrize("wrap_env", [lambda env: env, gymnasium.Wrapper])
def test_values_are_exact_on_a_fully_explored_deterministic_mdp(wrap_env):
    mdp = FiniteMDP.from_grid("S..\n.#.\n..G")
    q = qforest.ModelBased(wrap_env(mdp), seed=0, gamma=0.9, epsilon=1).learn(2_000).q
    assert q[mdp.start_states] == pytest.approx(qforest.solve(mdp, 0.9).q[mdp.start_states])


def test_unvisited_state_has_a_pessimistic_value():
    agent = qforest.ModelBased(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2), gamma=0.9)
    for action, reward in ((0, -1), (1, -2)):
        agent.act(0)
        agent.observe(action, reward, False, True, action=action)
    assert agent.q == pytest.approx(np.array([[-10, -20], [-np.inf, -np.inf]]))


def test_undiscounted_positive_cycle_yields_a_policy():
    env = FiniteMDP.from_transitions([(0, "stay", 1, 0, 1), (0, "go", 1, 1, 5)], terminal=[1])
    assert qforest.ModelBased(env, seed=0, gamma=1).learn(500).policy()(0) == 0


@pytest.mark.parametrize(
    ("max_age", "growth", "time_limit", "best_age"),
    [(25, 0.004, None, 25), (30, 0.0002, None, 30), (12, 0.00001, 40, 12), (25, -0.001, None, 0)],
)
def test_the_default_policy_has_the_optimal_undiscounted_return(max_age, growth, time_limit, best_age):
    env = OptimalStoppingEnv(max_age, growth, action_count=3 if time_limit else 2)
    env = gymnasium.wrappers.TimeLimit(env, time_limit) if time_limit else env
    policy = qforest.ModelBased(env, seed=0).learn(20_000).policy()
    assert qforest.evaluate(policy, env, 1, baselines=False).mean == pytest.approx((1 + growth) ** best_age, abs=1e-9)


def test_default_gamma_is_small_if_the_time_limit_precludes_a_distant_reward():
    """Staying in state 0 has reward 0.45 per step, and state 8, 8 steps away, has 1. An episode has 10 steps."""
    rows = [(state, "walk", 1, min(state + 1, 8), float(state == 8)) for state in range(9)]
    env = gymnasium.wrappers.TimeLimit(FiniteMDP.from_transitions([*rows, (0, "stay", 1, 0, 0.45)]), 10)
    policy = qforest.ModelBased(env, seed=0).learn(5_000).policy()
    assert qforest.evaluate(policy, env, 1, baselines=False).mean == pytest.approx(4.5)


def test_rarely_allowed_action_is_weighted_by_its_frequency():
    """In state 0, action 0 has reward 3. Action 1 leads to state 1, where it has reward 10 and P(allowed) = 0.1."""
    agent = qforest.ModelBased(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2), seed=0)
    for is_allowed in np.random.default_rng(0).random(4_000) < 0.1:
        info, action = {"action_mask": [1, int(is_allowed)]}, agent.act(0)
        agent.observe(1, 3 * (action == 0), action == 0, False, info)
        if action == 1:
            agent.observe(1, 10 * agent.act(1, info), True, False, info)
    assert agent.q[0] == pytest.approx([3, 1], abs=0.6)


def test_explicit_gamma_is_used():
    assert qforest.ModelBased(OptimalStoppingEnv(25, 0.004), seed=0, gamma=0.99).learn(5_000).policy()(0) == 0


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    qforest.ModelBased("FrozenLake-v1", seed=0).learn(episodes=90).save(tmp_path / "uninterrupted.qf")
    qforest.ModelBased("FrozenLake-v1", seed=0).learn(episodes=40).save(tmp_path / "resumed.qf")
    qforest.resume(tmp_path / "resumed.qf").learn(episodes=50).save(tmp_path / "resumed.qf")
    assert (tmp_path / "resumed.qf").read_bytes() == (tmp_path / "uninterrupted.qf").read_bytes()


@pytest.mark.parametrize(("name", "offset"), [("entries", 10**6), ("counts", 1), ("rewards", 1e300)])
def test_resume_rejects_an_invalid_stored_model(tmp_path, name, offset):
    qforest.ModelBased("FrozenLake-v1", seed=0).learn(100).save(path := tmp_path / "agent.qf")
    with open_qf(path) as (header, arrays):
        write_qf(path, header, arrays | {f"agent.model.{name}": arrays[f"agent.model.{name}"] + offset})
    with pytest.raises(QForestError, match="is damaged"):
        qforest.resume(path)


def test_oversized_model_is_rejected():
    with pytest.raises(QForestError, match=r"10,000 states.*q-learning"):
        qforest.ModelBased(observation_space=spaces.Discrete(10_000), action_space=spaces.Discrete(2))
