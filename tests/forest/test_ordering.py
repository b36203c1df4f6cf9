import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import qforest
from qforest._core.jit import kernel
from qforest.forest.ordering import OrderStatistics, compute_order_z_score
from tests.problems import ContextualBanditEnv

LEVEL_COUNT = 24


@kernel
def compute_z_score(sample_counts, mean_targets):
    return compute_order_z_score(OrderStatistics(sample_counts, mean_targets))


def test_z_score_is_standard_normal_for_an_arbitrary_order_with_an_outlier():
    rng, values = np.random.default_rng(0), np.append(np.arange(LEVEL_COUNT - 1.0), 1e9)
    z_scores = [compute_z_score(np.ones(LEVEL_COUNT, np.int64), rng.permutation(values)) for _ in range(4_000)]
    assert (np.mean(z_scores), np.std(z_scores)) == pytest.approx((0, 1), abs=0.06)


def test_z_score_matches_the_rank_von_neumann_ratio_of_the_sampled_outputs():
    sample_counts, values = np.arange(LEVEL_COUNT) % 3, np.sin(np.arange(LEVEL_COUNT) / 3).round(1)
    ranks = stats.rankdata(values[sample_counts > 0])
    ratio = (np.diff(ranks) ** 2).sum() / ((ranks - ranks.mean()) ** 2).sum()
    assert compute_z_score(sample_counts, values) == pytest.approx((2 - ratio) / np.sqrt(20 / (5 * len(ranks) + 7)))


class QuadraticRewardEnv(ContextualBanditEnv):
    """The reward is a parabola in `levels[action]`. The actions in `masked_actions` are never allowed."""

    def __init__(self, levels, masked_actions=()):
        super().__init__(spaces.Box(0, 1, (1,)), spaces.Discrete(LEVEL_COUNT), None)
        self.rewards, self.mask = -(((levels - 12) / 6) ** 2), ~np.isin(np.arange(LEVEL_COUNT), masked_actions)

    def action_masks(self):
        return self.mask

    def step(self, action):
        return self.observation, self.rewards[action], True, False, {}


def test_ordered_action_that_is_never_taken_is_interpolated_from_its_neighbors():
    env = QuadraticRewardEnv(np.arange(LEVEL_COUNT), masked_actions=[3, 11])
    q_values = qforest.ForestQ(env, seed=0, epsilon=1, gap_penalty=0).learn(1_000).policy().q_values([0.5])
    assert q_values[11] - q_values[3] > (env.rewards[11] - env.rewards[3]) / 4  # without sharing, they are equal


def test_unordered_actions_share_nothing_once_each_has_samples():
    env = QuadraticRewardEnv(np.random.default_rng(0).permutation(LEVEL_COUNT), masked_actions=[3, 11])
    agent = qforest.ForestQ(env, seed=0, epsilon=1, gap_penalty=0, averaging=0, regularization=False).learn(500)
    early, late = (agent.learn(steps).policy().q_values([0.5]) for steps in (0, 500))
    assert not agent._state.q_function.forest.neighbor_weights.any()
    assert late[11] - late[3] == pytest.approx(early[11] - early[3], abs=1e-5)
    assert abs(late[11] - late[3]) < 0.05  # the first few samples can appear ordered by chance


def test_run_resumed_while_sharing_equals_the_uninterrupted_run(tmp_path):
    agent = qforest.ForestQ(QuadraticRewardEnv(np.arange(LEVEL_COUNT)), seed=0).learn(600)
    agent.save(tmp_path / "agent.qf")
    resumed = qforest.resume(tmp_path / "agent.qf", QuadraticRewardEnv(np.arange(LEVEL_COUNT)))
    assert np.array_equal(*(run.learn(300).policy().forest.intercepts for run in (agent, resumed)))
