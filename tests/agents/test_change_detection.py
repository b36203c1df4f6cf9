import gymnasium
import numpy as np
import pytest

import qforest
from qforest.agents.forest_q.change_detection import detect_return_drop
from qforest.envs.inventory import Inventory
from qforest.training.history import History

EPISODES = np.arange(1_500)


def find_detections(returns):
    history, detections = History(), []
    for episode, total_reward in enumerate(returns):
        history.append(total_reward, 1, episode)
        if detect_return_drop(history):
            detections.append(episode)
    return detections


def sample_noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(EPISODES))


@pytest.mark.parametrize("slope", [0, -0.2])
def test_noise_and_trends_are_not_detected_as_changes(slope):
    assert find_detections(slope * EPISODES + sample_noise()) == []


@pytest.mark.parametrize("period", [90, 400])
@pytest.mark.parametrize("waveform", [np.sin, lambda phase: np.sign(np.sin(phase))], ids=["sine", "square"])
def test_periodic_returns_are_not_detected_after_the_first_period(waveform, period):
    detections = find_detections(40 * waveform(2 * np.pi * EPISODES / period) + sample_noise())
    assert [episode for episode in detections if episode > period] == []


@pytest.mark.parametrize(("drop", "max_delay"), [(10, 8), (2, 24)])
def test_an_abrupt_drop_is_detected_after_early_learning(drop, max_delay):
    learning_curve = -50 * np.exp(-EPISODES / 20)
    detections = find_detections(learning_curve - drop * (EPISODES >= 1_000) + sample_noise())
    assert 1_000 < detections[0] < 1_000 + max_delay


def test_a_drop_is_detected_when_exploration_gives_the_returns_a_heavy_lower_tail():
    returns = sample_noise() - 20 * (EPISODES % 7 == 0) - 4 * (EPISODES >= 1_000)
    assert 1_000 < find_detections(returns)[0] < 1_024


@pytest.mark.parametrize("env_count", [1, 2])
def test_warm_restart_keeps_the_forest_and_adapts_to_higher_demand(env_count, caplog):
    inventories = [Inventory() for _ in range(env_count)]
    env_factories = [lambda inventory=inventory: inventory for inventory in inventories]
    env = gymnasium.vector.SyncVectorEnv(env_factories) if env_count > 1 else inventories[0]
    agent = qforest.ForestQ(env, seed=0).learn(30_000)
    sizes = agent.policy().forest.trees.sizes
    assert "restarts=False" not in caplog.text
    for inventory in inventories:
        inventory.mean_demand = 5.5
    policy = agent.learn(6_000).policy()
    assert caplog.text.count("restarts=False") == 1
    assert (policy.forest.trees.sizes >= sizes).all()
    assert qforest.evaluate(policy, Inventory(5.5), baselines=False).mean > -850


def test_run_resumed_after_a_warm_restart_equals_the_uninterrupted_run(tmp_path, caplog):
    agent = qforest.ForestQ(inventory := Inventory(), seed=1, trees=6).learn(15_000)
    inventory.mean_demand = 6.5
    agent.learn(2_000).save(tmp_path / "agent.qf")
    resumed = qforest.resume(tmp_path / "agent.qf", Inventory(6.5))
    assert "restarts=False" in caplog.text
    assert np.array_equal(*(run.learn(1_000).policy().forest.intercepts for run in (agent, resumed)))


def test_constant_reward_shift_causes_no_restart_and_keeps_the_return(tmp_path, caplog):
    shifted_env = gymnasium.wrappers.TransformReward(Inventory(), lambda reward: reward - 30)
    qforest.ForestQ(Inventory(), seed=0).learn(30_000).save(tmp_path / "inventory.qf")
    agent = qforest.resume(tmp_path / "inventory.qf", shifted_env)
    for _ in range(3):
        assert qforest.evaluate(agent.learn(900).policy(), Inventory(), 30, baselines=False).mean > -700
    assert "restarts=False" not in caplog.text
