"""Convergence and public behavior of the tabular agents, with the compiled and the Gymnasium collector."""

import functools
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import DiscretizeObservation, TimeLimit, TransformObservation, TransformReward

import qforest
from qforest import FiniteMDP, QForestError
from qforest._core.storage import open_qf, write_qf
from qforest.tabular import problems
from qforest.tabular.policy_evaluation import evaluate_v, start_value
from tests.problems import AliasedMaskEnv, ContextualBanditEnv

AGENT_CLASS_NAMES = "QLearning", "Sarsa", "DoubleQLearning", "MonteCarloControl", "MonteCarloES"
EPSILON_DECAY = {"epsilon": 0, "epsilon_start": 1}


@pytest.fixture(params=AGENT_CLASS_NAMES)
def make_agent(request):
    return functools.partial(getattr(qforest, request.param), seed=0)


@pytest.fixture(params=AGENT_CLASS_NAMES[:-1])
def make_epsilon_greedy_agent(request):
    """Return a seeded constructor, parametrized over the agents that do not require exploring starts."""
    return functools.partial(getattr(qforest, request.param), seed=0)


@pytest.fixture(params=["compiled", "gymnasium"])
def wrap_env(request):
    """Return the identity for the compiled collector, or a wrapper, which selects the Gymnasium collector."""
    return (lambda env: env) if request.param == "compiled" else gymnasium.Wrapper


def make_slippery_grid():
    return TimeLimit(FiniteMDP.from_grid("S..\n..G", slip=0.3), 9)


class TestLearning:
    @pytest.mark.parametrize(
        ("agent", "env", "settings", "steps", "tolerance"),
        [
            ("QLearning", "Taxi-v4", EPSILON_DECAY | {"gamma": 0.99}, 1e6, 1e-6),
            ("QLearning", "FrozenLake-v1", EPSILON_DECAY | {"gamma": 0.99, "epsilon_episodes": 10_000}, 2e6, 0.01),
            ("Sarsa", "qforest/WindyGridworldStochastic-v0", EPSILON_DECAY | {"gamma": 1}, 3e6, 0.05),
            ("DoubleQLearning", "CliffWalkingSlippery-v1", EPSILON_DECAY | {"gamma": 0.95}, 3e6, 0.1),
            ("MonteCarloControl", "Blackjack-v1", {"gamma": 1, "epsilon_episodes": 500_000}, 4e6, 0.002),
            ("MonteCarloES", "Blackjack-v1", {"gamma": 1}, 2e6, 0.002),
        ],
    )
    def test_each_method_converges_with_decaying_schedules(self, agent, env, settings, steps, tolerance):
        policy = getattr(qforest, agent)(env, seed=0, **settings).learn(steps).policy()
        solution = qforest.solve(env, settings["gamma"])
        assert start_value(solution.mdp, policy, solution.gamma) == pytest.approx(solution.start_value, abs=tolerance)

    @pytest.mark.parametrize("env", ["qforest/WindyGridworld-v0", "CliffWalking-v1"])
    def test_collectors_agree_exactly_on_deterministic_mdps(self, make_epsilon_greedy_agent, env):
        base_env = gymnasium.make(env, max_episode_steps=60)
        compiled, stepped = (
            make_epsilon_greedy_agent(variant).learn(1_500) for variant in (base_env, gymnasium.Wrapper(base_env))
        )
        assert (compiled.compiled, stepped.compiled) == (True, False)
        assert np.array_equal(compiled.q, stepped.q)
        for column in ("returns", "lengths", "steps"):
            assert np.array_equal(getattr(compiled.history, column), getattr(stepped.history, column))

    def test_exploring_starts_visits_unreachable_states(self, wrap_env):
        rows = [("here", "leave", 1, "end", 1), ("island", "leave", 1, "end", 2), ("island", "swim", 1, "here", -5)]
        env = wrap_env(FiniteMDP.from_transitions(rows, terminal=["end"]))
        assert qforest.MonteCarloES(env, seed=0, gamma=1).learn(200).q[:2].tolist() == [[1, 0], [2, -4]]

    def test_exploring_starts_requires_a_settable_state(self):
        with pytest.raises(QForestError, match="whose state can be set"):
            qforest.MonteCarloES(gymnasium.Wrapper(gymnasium.make("Blackjack-v1")))

    def test_monte_carlo_learns_on_a_continuing_task(self, wrap_env):
        env = wrap_env(FiniteMDP.from_transitions([(0, 0, 1, 0, 1)]))
        agent = qforest.MonteCarloControl(env, gamma=0.9, horizon=5, alpha=0.5).learn(1_000)
        assert agent.q[0, 0] == pytest.approx(10)


class TestPrediction:
    @pytest.mark.parametrize("predict", [qforest.td_prediction, qforest.monte_carlo_prediction])
    @pytest.mark.parametrize("policy", [None, [[0.3, 0.7]] * 7, lambda observation, info: 1])
    def test_estimates_converge_to_exact_values(self, predict, policy, wrap_env):
        mdp = problems.random_walk()
        values = predict(wrap_env(mdp), policy, episodes=1_000, gamma=0.9, seed=0)
        assert values[2:5] == pytest.approx(evaluate_v(mdp, policy, 0.9)[2:5], abs=0.06)

    def test_a_saved_policy_is_evaluated_for_each_observation(self):
        solution = qforest.solve("Blackjack-v1")
        values = qforest.monte_carlo_prediction("Blackjack-v1", solution.policy(), episodes=300_000, seed=0)
        expected = solution.values[solution.mdp.states.number((20, 10, 0))]
        assert values.reshape(32, 11, 2)[20, 10, 0] == pytest.approx(expected, abs=0.025)


OBSERVATION_CASES = {
    "discrete": (spaces.Discrete(6, start=-2), lambda x: x in (-1, 2)),
    "multi-discrete": (spaces.MultiDiscrete([3, 4], start=[5, -1]), lambda x: x[0] - 5 == x[1]),
    "integer box": (spaces.Box(-1, 1, (2, 1), np.int16), lambda x: x[0, 0] > x[1, 0]),
    "nested": (
        spaces.Dict(a=spaces.Tuple([spaces.Discrete(3)]), b=spaces.MultiBinary(2)),
        lambda x: x["a"][0] == x["b"][1],
    ),
}


class TestSpaces:
    @pytest.mark.parametrize("space_name", OBSERVATION_CASES)
    def test_agent_learns_and_resumes_on_each_discrete_space(self, space_name, tmp_path):
        space, get_optimal_action = OBSERVATION_CASES[space_name]
        env = ContextualBanditEnv(
            space, spaces.MultiDiscrete([2, 2], start=[1, 10]), lambda x: [1 + get_optimal_action(x), 11]
        )
        qforest.QLearning(env, seed=0, epsilon=1).learn(600).save(tmp_path / "agent.qf")
        assert qforest.evaluate(qforest.resume(tmp_path / "agent.qf").policy(), env, baselines=False).mean == 1

    def test_continuous_observation_error_suggests_a_working_wrapper(self, make_epsilon_greedy_agent):
        with pytest.raises(QForestError, match=r"obs\[0\] is continuous.*DiscretizeObservation\(env, bins=10\)"):
            make_epsilon_greedy_agent("MountainCar-v0")
        assert (
            make_epsilon_greedy_agent(DiscretizeObservation(gymnasium.make("MountainCar-v0"), bins=10)).learn(50).steps
            == 50
        )

    @pytest.mark.parametrize("space", [spaces.MultiBinary(500), spaces.Box(0, np.inf, (1,), np.int64)])
    def test_oversized_table_is_rejected(self, space):
        with pytest.raises(QForestError, match=r"over a trillion states.*forest-q"):
            qforest.Sarsa(observation_space=space, action_space=spaces.Discrete(2))


class TestMasks:
    def test_masks_apply_to_actions_and_bootstrap_values(self, make_agent, wrap_env):
        """A masked action keeps its initial value of 0, which exceeds the allowed action's value of −4."""
        env = wrap_env(
            FiniteMDP.from_transitions([("a", "on", 1, "b", 0), ("b", "pay", 1, "end", -4)], terminal=["end"])
        )
        agent = make_agent(env, gamma=0.5, alpha=0.5).learn(600)
        assert agent.q[:2] == pytest.approx(np.array([[-2, 0], [0, -4]]))
        assert agent.policy().predict([0, 1]).tolist() == [0, 1]

    def test_model_masks_are_restored_after_an_unmasked_act(self):
        agent = qforest.QLearning(problems.maximisation_bias(), seed=0, epsilon=1).learn(episodes=1)
        agent.act(0)
        assert not agent.learn(500).q[0, 2:].any()

    def test_mask_may_vary_for_one_observation(self, make_epsilon_greedy_agent):
        policy = make_epsilon_greedy_agent(AliasedMaskEnv(), gamma=0.5).learn(2_000).policy()
        assert qforest.evaluate(policy, AliasedMaskEnv(), 5).mean == 11

    def test_empty_mask_is_accepted_only_at_episode_end(self, make_epsilon_greedy_agent):
        agent, empty_mask_info = make_epsilon_greedy_agent(AliasedMaskEnv()), {"action_mask": [0, 0]}
        with pytest.raises(QForestError, match="allows no action"):
            agent.act(0, empty_mask_info)
        for end_flags in [(True, False), (False, True)]:
            agent.act(0)
            with pytest.raises(QForestError, match="allows no action"):
                agent.observe(0, 1.0, False, False, empty_mask_info)
            agent.observe(0, 1.0, *end_flags, empty_mask_info)
        assert 0 < agent.q.max() <= 2


@pytest.mark.parametrize(("next_state", "value"), [("here", 2), ("end", 1)])
def test_truncation_bootstraps_unless_it_is_also_termination(make_agent, wrap_env, next_state, value):
    rows = [("here", "go", 1, next_state, 1), ("end", "go", 1, "end", 0)]
    env = wrap_env(TimeLimit(FiniteMDP.from_transitions(rows, terminal=["end"]), 1))
    agent = make_agent(env, gamma=0.5, alpha=0.5, initial_value=7).learn(300)
    assert (agent.episodes, agent.q[0, 0]) == (300, pytest.approx(value))


@pytest.mark.parametrize(
    ("invalid_value", "message"), [(np.nan, "obs is nan"), (6, "obs is 6"), (np.inf, "the reward is inf")]
)
def test_invalid_value_error_names_the_step_and_preserves_state(make_agent, invalid_value, message):
    def corrupt_value(value):
        return invalid_value if agent.steps == 49 else value

    env = (
        TransformReward(make_slippery_grid(), corrupt_value)
        if "reward" in message
        else TransformObservation(make_slippery_grid(), corrupt_value, None)
    )
    agent = make_agent(env)
    with pytest.raises(QForestError, match=f"step 50, {message}"):
        agent.learn(100)
    assert np.array_equal(agent.q, make_agent(gymnasium.Wrapper(make_slippery_grid())).learn(49).q)


class TestSeedsAndResume:
    def test_same_seed_gives_a_byte_identical_file(self, make_agent, wrap_env, tmp_path):
        for name, seed in (("first", 5), ("same", 5), ("other", 6)):
            make_agent(wrap_env(make_slippery_grid()), seed=seed).learn(200).save(tmp_path / name)
        assert (
            (tmp_path / "first").read_bytes() == (tmp_path / "same").read_bytes() != (tmp_path / "other").read_bytes()
        )

    @pytest.mark.parametrize("episodes", [0, 17])
    def test_run_resumed_at_episode_end_equals_uninterrupted_run(self, make_agent, wrap_env, tmp_path, episodes):
        make_agent(wrap_env(make_slippery_grid())).learn(episodes=40).save(tmp_path / "uninterrupted.qf")
        make_agent(wrap_env(make_slippery_grid())).learn(episodes=episodes).save(tmp_path / "part.qf")
        resumed = qforest.resume(tmp_path / "part.qf", wrap_env(make_slippery_grid()))
        resumed.learn(episodes=40 - episodes).save(tmp_path / "resumed.qf")
        assert (tmp_path / "resumed.qf").read_bytes() == (tmp_path / "uninterrupted.qf").read_bytes()

    def test_split_learn_calls_and_callbacks_do_not_change_results(self, make_agent, wrap_env):
        records, single_call = [], make_agent(wrap_env(make_slippery_grid())).learn(300)
        incremental = make_agent(wrap_env(make_slippery_grid())).learn(1).learn(100, callback=records.append).learn(199)
        assert np.array_equal(incremental.q, single_call.q)
        assert np.array_equal(incremental.history.steps, single_call.history.lengths.cumsum())
        assert [episode.steps for episode in records] == [
            steps for steps in single_call.history.steps if 1 < steps <= 101
        ]

    def test_manual_and_compiled_steps_never_share_an_episode(self):
        chain = FiniteMDP.from_transitions([(state, 0, 1, state + 1, 1) for state in range(3)], terminal=[3])
        agent = qforest.MonteCarloControl(chain, gamma=1).learn(1)
        agent.act(2)
        agent.observe(3, 1, True, False)
        agent.act(0)
        agent.observe(1, 100, False, False)
        assert agent.learn(episodes=1).q[:3, 0].tolist() == [3, 2, 1]
        assert agent.history.returns.tolist() == [1, 3]

    def test_resume_rejects_a_larger_state_space(self, tmp_path):
        qforest.QLearning("FrozenLake-v1").save(tmp_path / "lake.qf")
        with pytest.raises(QForestError, match=r"table has 16 states.*has 64"):
            qforest.resume(tmp_path / "lake.qf", "FrozenLake8x8-v1")

    @pytest.mark.parametrize(
        ("name", "corrupt_array"),
        [
            ("agent.table.values", lambda array: array[:-1]),
            ("agent.table.values", lambda array: array * np.nan),
            ("agent.second.updates", lambda array: array - 1),
            ("agent.allowed", np.zeros_like),
            ("history.forgotten", lambda array: array - 1),
        ],
    )
    def test_resume_rejects_invalid_stored_arrays(self, tmp_path, name, corrupt_array):
        path = tmp_path / "agent.qf"
        qforest.DoubleQLearning("FrozenLake-v1", seed=0).learn(100).save(path)
        with open_qf(path) as (header, arrays):
            write_qf(path, header, arrays | {name: corrupt_array(arrays[name])})
        with pytest.raises(QForestError, match="is damaged"):
            qforest.resume(path)


def test_sigint_saves_a_consistent_agent(wrap_env, tmp_path):
    """The episode never ends, so the compiled collector returns only because each call is bounded."""
    env = wrap_env(FiniteMDP.from_grid("S.\n..", slip=0.2))
    agent = qforest.Sarsa(env, seed=0).learn(1)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        agent.learn(10**15, checkpoint=tmp_path / "stopped.qf")
    saved = qforest.resume(tmp_path / "stopped.qf", env)
    assert np.array_equal(saved.q, qforest.Sarsa(env, seed=0).learn(saved.steps).q)


def test_policy_is_unchanged_by_later_training(make_agent):
    agent = make_agent(make_slippery_grid()).learn(100)
    policy, before = agent.policy(), agent.q
    assert not np.array_equal(agent.learn(100).q, before)
    assert np.array_equal(policy.values(np.arange(6)), before)
