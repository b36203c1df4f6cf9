"""Periodic evaluation: its step allowance, policy selection, early stopping and resumption."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import qforest
from qforest._core.storage import open_qf, write_qf
from tests.problems import Corridor, SingleStateEnv


class NoisyBandit(gymnasium.Env):
    """Episodes of `horizon` steps, in which action 1 earns `gap` more than action 0, until `reversal_step`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, gap=1.0, reversal_step=np.inf, horizon=5):
        self.gap, self.reversal_step, self.horizon = gap, reversal_step, horizon
        self.step_count, self.seeds, self.is_closed = 0, [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.time, self.action_sum = 0, 0
        return 0, {}

    def step(self, action):
        self.step_count, self.time, self.action_sum = self.step_count + 1, self.time + 1, self.action_sum + action
        mean = action * self.gap * (1 if self.step_count < self.reversal_step else -1)
        reward = mean + 0.3 * self.np_random.normal(size=2)[action]
        return 0, reward, self.time == self.horizon, False, {"action_sum": self.action_sum}

    def close(self):
        self.is_closed = True


def make_learner(env, seed=0):
    return qforest.QLearning(env, seed=seed, alpha=0.1, gamma=0.0, epsilon=0.5)


@pytest.fixture(scope="module")
def collapsed_run():
    callback = qforest.EvaluationCallback(NoisyBandit())
    return make_learner(NoisyBandit(reversal_step=4_000)).learn(5_000, callback=callback), callback


@settings(max_examples=8)
@given(st.integers(1, 60), st.integers(1, 4_000), st.sampled_from([None, 0.0, 1e9]))
def test_evaluation_takes_at_most_a_tenth_of_the_steps_and_has_its_own_seeds(horizon, steps, target):
    training_env, evaluation_env = NoisyBandit(horizon=3), NoisyBandit(horizon=horizon)
    agent = make_learner(training_env).learn(
        steps, callback=qforest.EvaluationCallback(evaluation_env, target_return=target)
    )
    assert evaluation_env.step_count <= agent.steps / 10
    assert all(10**8 < seed < min(training_env.seeds) for seed in evaluation_env.seeds)


def test_evaluation_records_the_greedy_return_and_leaves_training_unchanged():
    evaluation_env = NoisyBandit()
    agent = make_learner(NoisyBandit()).learn(
        3_000, callback=qforest.EvaluationCallback(evaluation_env, metrics=["action_sum"])
    )
    np.testing.assert_equal(agent.get_state_arrays(), make_learner(NoisyBandit()).learn(3_000).get_state_arrays())
    first, *_, last = agent.history.evaluations
    expected = qforest.evaluate(
        lambda *_: 1, NoisyBandit(), len(last.returns), evaluation_env.seeds[0], baselines=False
    )
    assert (first.steps, last.returns.tolist(), last.metrics) == (1_000, expected.returns.tolist(), {"action_sum": 5})
    assert not evaluation_env.is_closed


def test_the_policy_from_before_a_collapse_is_selected_and_saved(collapsed_run, tmp_path):
    agent, callback = collapsed_run
    agent.save(tmp_path / "agent.qf")
    resumed = qforest.resume(tmp_path / "agent.qf")
    for policy in (
        agent.policy(),
        qforest.load(tmp_path / "agent.qf"),
        resumed.policy(),
        pickle.loads(pickle.dumps(agent)).policy(),
    ):
        assert (policy(0), policy.origin.steps <= 4_000) == (1, True)
    assert (resumed.steps, resumed.policy(latest=True)(0), agent.predict([0])[0].tolist()) == (5_000, 0, [1])
    assert callback.confirmation.mean == pytest.approx(5, abs=0.5)


def test_a_policy_whose_evaluation_exceeds_the_allowance_still_guards_against_a_collapse():
    callback = qforest.EvaluationCallback(NoisyBandit(horizon=60))
    agent = make_learner(NoisyBandit(reversal_step=1_500)).learn(3_500, callback=callback)
    assert (agent.policy().origin.steps, agent.history.evaluations) == (1_000, [])


def test_training_without_evaluation_ends_the_selection(collapsed_run):
    assert copy.deepcopy(collapsed_run[0]).learn(5).policy().origin.steps == 5_005


def test_noise_rarely_selects_an_earlier_policy_of_the_same_value():
    callback = qforest.EvaluationCallback(NoisyBandit(gap=0))
    agents = [make_learner(NoisyBandit(gap=0), seed).learn(2_500, callback=callback) for seed in range(12)]
    assert sum(agent.selection.best.policy(0) != agent.policy(latest=True)(0) for agent in agents) >= 3
    assert sum(agent.policy().origin.steps < 2_500 for agent in agents) <= 2


@pytest.mark.parametrize("first_steps", [500, 2_000, 2_900])
def test_a_resumed_run_writes_the_file_of_an_uninterrupted_run(first_steps, tmp_path):
    def train(agent, steps, name):
        agent.learn(
            steps, callback=qforest.EvaluationCallback(NoisyBandit(), metrics=["action_sum"]), metrics=["action_sum"]
        )
        agent.save(tmp_path / name)
        return (tmp_path / name).read_bytes()

    expected = train(make_learner(NoisyBandit(reversal_step=1_500)), 4_000, "whole.qf")
    train(make_learner(env := NoisyBandit(reversal_step=1_500)), first_steps, "parts.qf")
    assert train(qforest.resume(tmp_path / "parts.qf", env), 4_000 - first_steps, "parts.qf") == expected


@pytest.mark.parametrize("target", [4.0, 5.5])
def test_training_stops_only_at_a_target_that_the_mean_return_reaches(target):
    callback = qforest.EvaluationCallback(NoisyBandit(), target_return=target, step_fraction=0.2)
    agent = make_learner(NoisyBandit()).learn(4_000, callback=callback)
    assert (agent.steps < 4_000) == callback.has_reached_target == (target < 5)  # the optimal return is 5


def test_a_continuing_task_is_evaluated_with_a_step_limit_and_gets_csv_rows(tmp_path):
    callback = qforest.EvaluationCallback(SingleStateEnv, step_fraction=1)
    agent = qforest.ForestQ(SingleStateEnv(), seed=0).learn(6_500, callback=callback)
    agent.history.write_csv(tmp_path / "run.csv")
    assert (tmp_path / "run.csv").read_text().splitlines()[1:] == [",,,6000,1000.0"]


def test_a_vector_environment_divides_the_allowance_and_a_constructed_environment_is_closed():
    envs = []
    callback = qforest.EvaluationCallback(lambda: envs.append(NoisyBandit()) or envs[-1])
    agent = qforest.ForestQ(SyncVectorEnv([NoisyBandit] * 2), seed=0).learn(3_000, callback=callback)
    assert (len(envs), envs[0].is_closed, bool(agent.history.evaluations)) == (1, True, True)
    assert envs[0].step_count <= 3_000 / 10 / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": Corridor()}, "The policy was trained on"),
        ({}, "custom or wrapped environment"),
        ({"target_return": "high"}, "target_return must be a finite number, got 'high'"),
        ({"step_fraction": 0}, r"step_fraction must be in \(0, 1\], got 0"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_first_step(arguments, message):
    agent = make_learner(NoisyBandit())
    with pytest.raises(qforest.QForestError, match=message):
        agent.learn(5, callback=qforest.EvaluationCallback(**arguments))
    assert agent.steps == 0


@pytest.mark.parametrize("damage", ["index", "missing", "return"])
def test_a_damaged_best_policy_is_rejected(damage, tmp_path):
    agent = make_learner(NoisyBandit()).learn(1_500, callback=qforest.EvaluationCallback(NoisyBandit()))
    agent.save(path := tmp_path / "agent.qf")
    with open_qf(path) as (header, arrays):
        if damage == "index":
            arrays["best.policy.forest.trees.nodes.child"][0] = 10**6
        elif damage == "missing":
            del arrays["best.policy.forest.slopes"]
        else:
            header["training"]["selection"]["best"]["returns"][0] = np.nan
    write_qf(path, header, arrays)
    with pytest.raises(qforest.QForestError, match="is damaged"):
        qforest.resume(path)
