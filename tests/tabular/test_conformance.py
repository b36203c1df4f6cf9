"""`solve` and `from_env` check that an environment's `step` and `reset` match its transition table."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

import qforest
from qforest import FiniteMDP, QForestError


def make_subclass(base, transform):
    """Return a class whose parent overrides `step` with `transform(env, state, reward, terminated)`."""

    class Parent(base):
        def reset(self, **options):
            self.step_count = 0
            return super().reset(**options)

        def step(self, action):
            self.step_count += 1
            *outcome, truncated, info = super().step(action)
            return *transform(self, *outcome), truncated, info

    return type("Child", (Parent,), {})


class CoinFlipEnv(gymnasium.Env):
    """Action 1 has mean reward 4 and ends the episode with probability 0.25, so the start value is 16."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, termination_probability=0.25, mean_reward=4, noise=0):
        self.parameters = termination_probability, mean_reward, noise
        self.P = {0: {0: [(1, 1, 0, True)], 1: [(0.75, 0, 4, False), (0.25, 1, 4, True)]}, 1: {}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        termination_probability, mean_reward, noise = self.parameters
        terminated = action == 0 or self.np_random.random() < termination_probability
        return int(terminated), action * self.np_random.normal(mean_reward, noise), terminated, False, {}


class ShiftedStartEnv(CliffWalkingEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 35
        return self.s, {}


@pytest.mark.parametrize(
    ("base", "transform", "message"),
    [
        (
            TaxiEnv,
            lambda _, state, reward, terminated: (state, 50 if terminated else reward, terminated),
            "reward 50, and P lists 20",
        ),
        (
            CliffWalkingEnv,
            lambda _, state, reward, terminated: (state, reward, terminated or reward == -100),
            "state 36 with terminated=True",
        ),
        (
            CliffWalkingEnv,
            lambda env, state, reward, terminated: (state, reward - (env.step_count > 300), terminated),
            "reward -",
        ),
        (FrozenLakeEnv, lambda _, state, reward, terminated: (15 - state, reward, terminated), "which P does not list"),
        (CoinFlipEnv, lambda _, state, reward, terminated: (state, reward * 1.001, terminated), "reward 4.004"),
        (BlackjackEnv, lambda _, state, reward, terminated: (state, 2 * reward, terminated), "Child overrides step"),
    ],
)
def test_inherited_step_that_differs_from_model_is_rejected(base, transform, message):
    with pytest.raises(QForestError, match=message):
        qforest.solve(make_subclass(base, transform)(), 0.9)


def test_equivalent_step_override_is_solved_without_rendering():
    env = make_subclass(FrozenLakeEnv, lambda _, *outcome: outcome)(render_mode="human")
    assert qforest.solve(env).start_value == pytest.approx(14 / 17)
    assert (env.render_mode, env.window_surface) == ("human", None)


def test_step_override_is_rejected_if_transition_is_too_rare_to_sample(monkeypatch):
    monkeypatch.setattr("qforest.tabular.conformance._MAX_STEPS", 20_000)
    env = make_subclass(CoinFlipEnv, lambda _, *outcome: outcome)()
    env.P[0][0] = [(1 - 1e-9, 1, 0, True), (1e-9, 0, 0, False)]
    with pytest.raises(QForestError, match="could not be verified"):
        qforest.solve(env)


@pytest.mark.parametrize("target", ["wrapper", "instance", "class"])
def test_monkeypatched_step_is_rejected(target, monkeypatch):
    env = gymnasium.make("FrozenLake-v1")
    owner = {"wrapper": env, "instance": env.unwrapped, "class": FrozenLakeEnv}[target]
    monkeypatch.setattr(owner, "step", lambda *_: (15, 1, True, False, {}))
    with pytest.raises(QForestError, match=r"\bstep\b"):
        FiniteMDP.from_env(env)


def test_finite_mdp_with_overridden_step_is_rejected():
    with pytest.raises(QForestError, match="overrides step"):
        qforest.solve(
            make_subclass(FiniteMDP, lambda _, state, reward, terminated: (state, -reward, terminated)).from_grid("S.G")
        )


@pytest.mark.parametrize("noise", [0, 3])
def test_custom_step_that_matches_table_is_solved(noise):
    assert qforest.solve(CoinFlipEnv(noise=noise)).start_value == pytest.approx(16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"termination_probability": 0.3}, "has the probability 0.75"),
        ({"mean_reward": 3.99}, "differs from that in P by -0.01"),
        ({"mean_reward": 4.5, "noise": 3}, r"differs from that in P by \+0\.[45]"),
    ],
)
def test_custom_step_that_contradicts_table_is_rejected(arguments, message):
    with pytest.raises(QForestError, match=message):
        qforest.solve(CoinFlipEnv(**arguments))


def test_reset_that_differs_from_start_distribution_requires_explicit_start():
    with pytest.raises(QForestError, match=r"ShiftedStartEnv\.reset: it returned state 35.*start="):
        qforest.solve(ShiftedStartEnv())
    assert qforest.solve(FiniteMDP.from_env(ShiftedStartEnv(), start=35)).start_value == pytest.approx(-1)
    env = ShiftedStartEnv()
    env.initial_state_distrib = np.bincount([35, 35, 35, 36], minlength=48) / 4
    with pytest.raises(QForestError, match="state 35 followed in"):
        qforest.solve(env)


def test_mask_missing_from_table_is_rejected_until_declared_per_state():
    class MaskedLake(FrozenLakeEnv):
        def action_masks(self):
            return [True, True, self.s != 0, True]

    env = MaskedLake(desc=["SG", "FF"], is_slippery=False)
    with pytest.raises(QForestError, match="forbids action 2 in state 0"):
        qforest.solve(env, 0.5)
    env.action_mask = lambda state: [True, True, state != 0, True]
    assert qforest.solve(env, 0.5).start_value == pytest.approx(0.25)


def test_subclass_without_overrides_is_solved_without_stepping():
    env = type("Corridor", (FrozenLakeEnv,), {})(desc=["SFFG"], is_slippery=False)
    assert qforest.solve(env, 0.5).start_value == pytest.approx(0.25)
    assert not hasattr(env, "s")
