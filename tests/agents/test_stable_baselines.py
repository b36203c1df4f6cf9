"""An agent as a model of Stable-Baselines3."""

import gymnasium
import numpy as np
import pytest

import qforest
from tests.masked import RandomMaskEnv
from tests.problems import Corridor


@pytest.mark.parametrize("env_id", ["CartPole-v1", "qforest/HVAC-v0", "FrozenLake-v1"])
def test_evaluate_policy_gives_the_returns_of_evaluate(env_id):
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    env = evaluation.DummyVecEnv([lambda: gymnasium.make(env_id)] * 2)
    agent = qforest.ForestQ(env_id, seed=0).learn(300)
    env.seed(5)
    returns, _ = evaluation.evaluate_policy(agent, env, 2, return_episode_rewards=True, warn=False)
    expected = qforest.evaluate(agent.policy(), env_id, 2, seed=5, baselines=False).returns
    assert sorted(returns) == pytest.approx(sorted(expected), rel=1e-5)
    with pytest.raises(qforest.QForestError, match=r"DummyVecEnv is a VecEnv .* gymnasium\.make_vec"):
        qforest.ForestQ(env)


def test_predict_follows_training_and_takes_one_observation_or_a_batch():
    agent, batch = qforest.ForestQ(Corridor(), seed=0), np.full((3, 2), 0.5)
    assert agent.predict(batch)[0].tolist() == [0, 0, 0]
    assert agent.learn(3_000).predict(batch)[0].tolist() == [1, 1, 1]
    assert agent.predict(batch[0], state="state") == (1, "state")
    with pytest.raises(qforest.QForestError, match="deterministic must be True"):
        agent.predict(batch, deterministic=False)


def test_predict_obeys_masks_and_warns_once_without_them(caplog):
    agent, batch = qforest.ForestQ(RandomMaskEnv(), seed=0).learn(20), {"lot": np.array([0, 1, 1])}
    assert agent.predict(batch, action_masks=np.eye(3, dtype=bool))[0].tolist() == [0, 1, 2]
    assert agent.predict(batch | {"action_mask": np.eye(3)[::-1]})[0].tolist() == [2, 1, 0]
    assert "predict got none" not in caplog.text
    agent.predict(batch), agent.predict(batch)
    assert caplog.text.count("predict got none") == 1
