"""ForestQ on observations that hold a table with one row for each action."""

import functools

import gymnasium
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces, wrappers

import qforest
from qforest.envs.dispatch import Dispatch, reference_policy

ITEM_COUNT = 5


class OfferEnv(gymnasium.Env):
    """Each step has a new table. The reward is the selected row's first attribute, plus that item's hidden bonus."""

    observation_space, action_space = (
        spaces.Box(-np.inf, np.inf, (ITEM_COUNT, 2), np.float64),
        spaces.Discrete(ITEM_COUNT),
    )

    def __init__(self, bonuses=0.0, row_means=0.0):
        self.bonuses, self.row_means = np.broadcast_to(bonuses, ITEM_COUNT), np.reshape(row_means, (-1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.table = self.np_random.normal(size=(ITEM_COUNT, 2)) + self.row_means
        return self.table, {}

    def step(self, action):
        return self.table, float(self.table[action, 0] + self.bonuses[action]), True, False, {}


def declare_action_features(env, declaration):
    env.action_features = declaration
    return env


def sample_tables(count):
    return np.random.default_rng(0).normal(size=(count, ITEM_COUNT, 2))


def test_dispatch_approaches_its_reference_policy_and_logs_the_table_once(caplog):
    policy = qforest.ForestQ(Dispatch(), seed=0).learn(5_000).policy()
    reference = qforest.evaluate(reference_policy, Dispatch(), 10, seed=0)
    random_return = reference.baselines[0].mean
    mean_return = qforest.evaluate(policy, Dispatch(), 10, seed=0, baselines=False).mean
    assert (mean_return - random_return) / (reference.mean - random_return) > 0.9
    assert caplog.text.count("its own row of machines") == 1


def test_q_values_are_the_rewards_in_the_units_of_rows_with_different_distributions():
    row_means = 1_000 + np.arange(ITEM_COUNT) / 2
    agent = qforest.ForestQ(OfferEnv(bonuses=-1_000, row_means=row_means), seed=0, gap_penalty=0).learn(3_000)
    tables = sample_tables(50) + row_means[:, None]
    assert agent.uses_action_features
    assert agent.policy().values(tables) == pytest.approx(tables[..., 0] - 1_000, abs=0.1)


COINCIDENTAL_TABLES = {
    "stacked frames": lambda: wrappers.FrameStackObservation(gymnasium.make("MountainCar-v0"), 3),
    "reshaped": lambda: wrappers.ReshapeObservation(gymnasium.make("CartPole-v1"), (2, 2)),
    "hidden differences": lambda: OfferEnv(bonuses=np.linspace(-2, 2, ITEM_COUNT)),
}


@pytest.mark.parametrize("name", COINCIDENTAL_TABLES)
def test_table_that_does_not_explain_the_transitions_is_rejected(name):
    agent = qforest.ForestQ(COINCIDENTAL_TABLES[name](), seed=0).learn(2_048)
    assert not agent.uses_action_features
    assert agent.policy().item_layout is None


def test_joint_head_is_retrained_when_later_transitions_contradict_the_table(caplog):
    agent = qforest.ForestQ(env := OfferEnv(), seed=0).learn(512)
    assert agent.uses_action_features
    env.bonuses = np.array([0, 0, 0, 9, 0])
    assert (agent.learn(2_048 - 512).policy().predict(sample_tables(50)) == 3).mean() > 0.8
    assert "its own model again" in caplog.text


@pytest.mark.parametrize(("declaration", "bonuses"), [(True, np.linspace(-2, 2, ITEM_COUNT)), (False, 0)])
def test_declaration_overrides_the_test_and_is_saved(declaration, bonuses, tmp_path):
    qforest.ForestQ(declare_action_features(OfferEnv(bonuses), declaration), seed=0).save(tmp_path / "agent.qf")
    assert qforest.resume(tmp_path / "agent.qf", OfferEnv(bonuses)).learn(2_048).uses_action_features is declaration


@pytest.mark.parametrize("steps", [50, 128, 400])
def test_resumed_run_equals_the_uninterrupted_run(steps, tmp_path):
    make_agent = functools.partial(qforest.ForestQ, seed=0, replay_capacity=300, split_after=8)
    make_agent(OfferEnv()).learn(700).save(tmp_path / "uninterrupted.qf")
    make_agent(OfferEnv()).learn(steps).save(tmp_path / "part.qf")
    qforest.resume(tmp_path / "part.qf", OfferEnv()).learn(700 - steps).save(tmp_path / "resumed.qf")
    assert qforest.load(tmp_path / "resumed.qf").item_layout
    assert (tmp_path / "resumed.qf").read_bytes() == (tmp_path / "uninterrupted.qf").read_bytes()


def test_vector_env_acts_with_the_per_item_head():
    agent = qforest.ForestQ(gymnasium.vector.SyncVectorEnv([OfferEnv] * 3), seed=0, epsilon_start=0, epsilon=0).learn(
        1_000
    )
    assert agent.uses_action_features
    assert agent.history.returns[-400:].mean() > 1  # the expected maximum of five standard normal samples is 1.16


def test_learn_from_selects_the_per_item_head():
    agent, tables = qforest.ForestQ(OfferEnv(), seed=0), sample_tables(600)
    actions = np.arange(len(tables)) % ITEM_COUNT
    log = dict(zip(agent.observations.names, tables.reshape(len(tables), -1).T, strict=True))
    log |= {"action": actions, "reward": tables[np.arange(len(tables)), actions, 0]}
    policy = agent.learn_from(pl.DataFrame(log), action="action", reward="reward", independent=True).policy()
    assert agent.uses_action_features
    assert (policy.predict(tables) == tables[..., 0].argmax(axis=1)).mean() > 0.95
