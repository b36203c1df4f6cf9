"""Callback scheduling, on each collector."""

import gc
import signal
import time
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import qforest
from qforest.training.callbacks import ScheduledCallback
from qforest.training.counters import TrainingCounters
from qforest.training.trainer import Trainer


class StepCallback(ScheduledCallback):
    """Records the step count every `interval` steps, and returns the result of `function`."""

    def __init__(self, interval, function=lambda: None):
        self.interval, self.function, self.due_steps, self.has_ended = interval, function, [], False

    def get_next_due(self, now):
        return TrainingCounters(steps=now.steps + self.interval)

    def on_due(self):
        self.due_steps.append(self.agent.steps)
        return self.function()

    def on_training_end(self):
        self.has_ended = True


def make_continuing_env():
    return qforest.FiniteMDP.from_grid("S.\n..", slip=0.2)


AGENT_FACTORIES = {
    "single": lambda: qforest.QLearning(gymnasium.Wrapper(make_continuing_env()), seed=0),
    "compiled": lambda: qforest.QLearning(make_continuing_env(), seed=0),
    "vector": lambda: qforest.ForestQ(SyncVectorEnv([make_continuing_env] * 2), seed=0),
}


def train_agent(agent, steps, *callbacks):
    Trainer(agent, agent._select_collector(), callbacks).train(TrainingCounters(steps))
    return agent


@pytest.mark.parametrize("make_agent", AGENT_FACTORIES.values(), ids=AGENT_FACTORIES)
class TestCollectors:
    def test_step_callbacks_run_on_a_continuing_task_without_changing_results(self, make_agent):
        frequent, rare = StepCallback(70), StepCallback(300)
        agent = train_agent(make_agent(), 650, frequent, rare)
        assert (frequent.due_steps, rare.due_steps, agent.episodes) == (list(range(70, 650, 70)), [300, 600], 0)
        np.testing.assert_equal(agent.get_state_arrays(), make_agent().learn(650).get_state_arrays())

    def test_callback_stops_training_and_every_callback_is_finalized(self, make_agent):
        callbacks = StepCallback(1_000), StepCallback(30, lambda: True)
        assert train_agent(make_agent(), 650, *callbacks).steps == 30
        assert all(callback.has_ended for callback in callbacks)

    def test_progress_bar_does_not_change_results(self, make_agent):
        agent = make_agent().learn(650, progress=True)
        assert agent.history.reward_rates[-1][0] == 650
        np.testing.assert_equal(agent.get_state_arrays(), make_agent().learn(650).get_state_arrays())


@pytest.mark.parametrize("is_interruptible", [True, False])
def test_sigint_is_deferred_only_in_uninterruptible_callbacks(is_interruptible):
    completed = []
    callback = StepCallback(5, lambda: completed.append(signal.raise_signal(signal.SIGINT)))
    callback.is_interruptible = is_interruptible
    with pytest.raises(KeyboardInterrupt):
        train_agent(AGENT_FACTORIES["single"](), 100, callback)
    assert (callback.due_steps, callback.has_ended, bool(completed)) == ([5], True, not is_interruptible)


def test_checkpoint_interval_uses_wall_clock_time_when_step_latency_increases(monkeypatch):
    def delay_reward(reward):
        if agent.steps >= 1_000:
            time.sleep(0.03)
        return reward

    monkeypatch.setattr("qforest.training.callbacks.CHECKPOINT_INTERVAL_SECONDS", 0.02)
    agent, saved_steps = qforest.QLearning(gymnasium.wrappers.TransformReward(make_continuing_env(), delay_reward)), []
    agent.learn(1_004, checkpoint=lambda: saved_steps.append(agent.steps))
    assert set(saved_steps) >= {1_001, 1_002, 1_003, 1_004}


def test_agent_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        reference = weakref.ref(qforest.ForestQ("CartPole-v1").learn(50, callback=print))
        assert reference() is None
    finally:
        gc.enable()


class RecordingCallback(qforest.Callback):
    step_interval = 25

    def on_training_start(self):
        self.steps, self.episodes = [], []

    def on_step(self):
        self.steps.append(self.agent.steps)
        return self.agent.steps >= 100

    def on_episode_end(self, episode):
        self.episodes.append((episode.number, self.agent.steps))


def test_a_users_callback_sees_the_agent_by_step_and_by_episode_and_can_stop_it():
    agent, callback, records = qforest.ForestQ("CartPole-v1", seed=0), RecordingCallback(), []
    agent.learn(10).learn(500, callback=[callback, records.append])
    assert (callback.steps, agent.steps) == ([25, 50, 75, 100], 100)
    assert callback.episodes == [(record.number, record.steps) for record in records] != []


@pytest.mark.parametrize("callback", [RecordingCallback, "stop", [None]])
def test_an_invalid_callback_is_rejected(callback):
    with pytest.raises(qforest.QForestError, match="callback must be"):
        qforest.ForestQ("CartPole-v1").learn(5, callback=callback)
