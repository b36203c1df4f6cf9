import copy
import importlib.metadata
import importlib.util

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from qforest import QForestError
from qforest.experiments.baselines.deep import DQN, PPO
from qforest.experiments.baselines.settings import DQNSettings
from tests.problems import ActionRewardEnv

requires_torch = pytest.mark.skipif(not importlib.util.find_spec("stable_baselines3"), reason="needs the deep extra")


class MaskedBanditEnv(gymnasium.Env):
    """The action that equals the `shown` feature has reward 1. Action 7 is masked."""

    observation_space = spaces.Dict(shown=spaces.Discrete(2, start=5), noise=spaces.Tuple([spaces.Box(0, 1, (1,))]))
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = {
            "shown": int(self.np_random.integers(5, 7)),
            "noise": (self.np_random.random(1, np.float32),),
        }
        return self.observation, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action in (5, 6)
        return self.observation, float(action == self.observation["shown"]), True, False, {}


class SkewedRewardEnv(gymnasium.Env):
    """Every fifth step has reward 10: the mean is 2, and the Huber loss is minimal at 0.25."""

    observation_space = action_space = spaces.Discrete(1)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, 10.0 * (self.step_count % 5 == 0), True, False, {}


def train_baseline(baseline_type, env, steps=None, episodes=None, seed=0, **settings):
    baseline = baseline_type(env, seed=seed, **settings)
    baseline.learn(steps, episodes=episodes, callback=lambda _: None)
    return baseline


@requires_torch
@pytest.mark.parametrize(
    ("baseline_type", "settings"),
    [(DQN, {"preset": "paper", "one_hot": True, "width": 16}), (PPO, {"n_steps": 64, "learning_rate": 0.01})],
)
def test_deep_baseline_learns_from_nested_observations_and_applies_masks(baseline_type, settings):
    baseline = train_baseline(baseline_type, MaskedBanditEnv(), episodes=300, **settings)
    policy, noise = baseline.policy(), (np.float32([0.5]),)
    assert len(baseline.history) == 300
    assert [policy({"shown": action, "noise": noise}, {"action_mask": [1, 1, 0]}) for action in (5, 6)] == [5, 6]
    assert policy({"shown": 5, "noise": noise}, {"action_mask": [0, 1, 0]}) == 6


@requires_torch
def test_ppo_learns_continuous_components_in_their_own_units():
    space = spaces.Dict(flow=spaces.Box(1000, 3000, (1,)), valve=spaces.Box(0, 100, (), np.int32))
    env = ActionRewardEnv(space, lambda action: -abs(action["flow"][0] - 2500) / 2000 - action["valve"] / 100)
    action = train_baseline(PPO, env, 512, n_steps=64, n_epochs=4, learning_rate=0.03, layers=0).policy()(0, {})
    assert space.contains(action)
    assert env.get_reward(action) > -0.2


@requires_torch
@pytest.mark.parametrize("component_count", [2, 7])  # joint, and factored
def test_ppo_learns_discrete_components_and_applies_their_masks(component_count):
    space = spaces.MultiDiscrete([3] * component_count, start=[5] * component_count)
    env = ActionRewardEnv(space, lambda action: (action[0] == 7) + (action[1] == 6))
    baseline = train_baseline(PPO, env, 256, n_steps=64, n_epochs=4, learning_rate=0.03, layers=0)
    assert baseline.model.action_space == spaces.MultiDiscrete([3] * component_count)
    assert baseline.policy()(0, {})[:2].tolist() == [7, 6]
    masks = ([1, 0, 0], *[[1, 1, 1]] * (component_count - 1))
    assert baseline.policy()(0, {"action_mask": masks})[:2].tolist() == [5, 6]


@requires_torch
@pytest.mark.parametrize(("loss", "value"), [("squared", 2), ("huber", 0.25)])
def test_squared_loss_converges_to_the_mean_and_huber_loss_does_not(loss, value):
    import torch

    baseline = train_baseline(
        DQN, SkewedRewardEnv(), 300, preset="paper", width=8, learning_rate=0.02, batch_size=512, loss=loss
    )
    assert baseline.model.q_net(torch.zeros(1, 1)).item() == pytest.approx(value, abs=0.2)


@requires_torch
@pytest.mark.parametrize("optimizer_name", ["Adam", "RMSprop"])
@pytest.mark.parametrize("layers", [0, 2])
def test_numpy_updates_match_pytorch(layers, optimizer_name):
    import torch

    settings = {"preset": "paper", "layers": layers, "width": 16, "gamma": 0.9, "learning_starts": 1000}
    model = train_baseline(DQN, gymnasium.make("CartPole-v1"), 100, optimizer=optimizer_name.lower(), **settings).model
    batch = model.replay_buffer.sample(32)
    model.replay_buffer.sample = lambda _: batch
    observations, actions, next_observations, dones, rewards = map(torch.as_tensor, batch[:5])
    targets = rewards + (1 - dones) * 0.9 * model.q_net_target(next_observations).amax(dim=1, keepdim=True).detach()
    oracle = copy.deepcopy(model.q_net)
    optimizer = getattr(torch.optim, optimizer_name)(oracle.parameters(), 0.005)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(oracle(observations).gather(1, actions.long()), targets).backward()
        optimizer.step()
    model.train(20)
    for actual, expected in zip(model.q_net.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@requires_torch
@pytest.mark.parametrize("train_at_episode_end", [True, False])
def test_dqn_uses_the_selected_optimizer_and_can_skip_updates_at_episode_ends(train_at_episode_end):
    settings = {"optimizer": "rmsprop", "learning_starts": 0, "train_freq": 1, "buffer_size": 8, "width": 4}
    env = gymnasium.make("MountainCar-v0", max_episode_steps=4)
    # The budget ends the run at step 21, before that step's update. Five of the first 20 steps end an episode.
    optimizer = train_baseline(
        DQN, env, 21, train_at_episode_end=train_at_episode_end, **settings
    ).model.policy.optimizer
    assert type(optimizer).__name__ == "RMSprop"
    assert {int(state["step"]) for state in optimizer.state.values()} == {20 if train_at_episode_end else 15}


@requires_torch
def test_seed_makes_a_deep_baseline_reproducible():
    runs = [train_baseline(DQN, gymnasium.make("CartPole-v1"), 150, seed=seed, preset="paper") for seed in (1, 2, 1)]
    first, other, repeated = (run.model.policy.parameters_to_vector().tolist() for run in runs)
    assert first == repeated != other
    assert runs[0].model.exploration_rate == 0.5 * 0.99 ** len(runs[0].history)


def test_setting_overrides_preset_and_presets_have_distinct_epsilon_schedules():
    paper = DQNSettings.from_mapping({"preset": "paper", "width": 32})
    assert (paper.width, paper.gamma, paper.compute_epsilon(0, 0.5), paper.compute_epsilon(1000, 0.5)) == (
        32,
        1,
        0.5,
        0.01,
    )
    assert [DQNSettings().compute_epsilon(1000, fraction) for fraction in (0, 0.05, 0.5)] == pytest.approx(
        [1, 0.525, 0.05]
    )


def test_missing_dependency_error_names_the_extra(monkeypatch):
    def raise_not_found(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", raise_not_found)
    with pytest.raises(QForestError, match=r'pip install "qforest\[deep\]"'):
        DQN.get_versions.__wrapped__()
