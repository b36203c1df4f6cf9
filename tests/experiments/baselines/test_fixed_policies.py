import gymnasium
import pytest

from qforest import QForestError
from qforest.experiments.baselines.fixed_policies import FixedPolicy, RandomPolicy


def test_random_policy_return_matches_the_exact_blackjack_value():
    baseline = RandomPolicy(gymnasium.make("Blackjack-v1"), seed=0)
    baseline.learn(None, episodes=3000, callback=lambda _: None)
    assert baseline.history.returns.mean() == pytest.approx(-0.394175, abs=3 * 0.9 / 3000**0.5)


@pytest.mark.parametrize(
    ("steps", "episodes", "expected"), [(450, None, (450, 2)), (None, 3, (600, 3)), (900, 1, (200, 1))]
)
def test_baseline_stops_at_the_first_budget_and_reports_each_episode(steps, episodes, expected):
    baseline, records = FixedPolicy(gymnasium.make("MountainCar-v0"), seed=0, policy=lambda observation, info: 1), []
    baseline.learn(steps, episodes=episodes, callback=records.append)
    assert (baseline.steps, len(records)) == expected
    assert {episode.total_reward for episode in records} == {-200}


def test_non_finite_reward_is_rejected():
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: float("nan"))
    with pytest.raises(QForestError, match="At step 1, the reward is nan"):
        RandomPolicy(env, seed=0).learn(5, episodes=None, callback=print)
