import gymnasium
import numpy as np
import pytest

import qforest
from tests.agents.rl_orf_oracle import RLORFOracle
from tests.problems import Corridor

SMALL_SETTINGS = {"trees": 3, "max_trees": 5, "expand_at": 12, "eta": 8, "batch_size": 6, "replay_capacity": 64}
SMALL_SETTINGS |= {"phi": 1 / 128, "min_gain": 0.05}
FLOAT32_TOLERANCE = 5e-7  # a mean that lies halfway between two float32s may round either way
VARIANTS = {
    "relative oob error": {"replacement_scale": 20},
    "printed pseudocode": {"replacement_scale": 1, "oob_error": "mistakes", "gamma": 0.9},
    "shallow and optimistic": {"max_depth": 2, "initial_value": 5, "min_gain": 0.01, "replacement_scale": 5},
    "leaf cache smaller than the replay buffer": {
        "replay_capacity": 30_000,
        "memory_mb": 2,
        "replacement_scale": 9,
    },
}


@pytest.mark.parametrize("feature_count", [2, 9])
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_the_reference_implementation_after_every_step(variant, feature_count):
    def expand_features(observation):
        return np.cos(observation[0] + np.arange(feature_count) * observation[1]).astype(np.float32)

    space = gymnasium.spaces.Box(-1, 1, (feature_count,))
    env = gymnasium.wrappers.TransformObservation(Corridor(12), expand_features, space)
    agent = qforest.RLORF(env, seed=3, ranges=[(0, 1)] * feature_count, **SMALL_SETTINGS | VARIANTS[variant])
    oracle, max_node_count = RLORFOracle(agent.settings, action_count=2, seed=3), 0
    for episode in range(35):
        (x, _), is_done, is_first = env.reset(seed=episode), False, True
        while not is_done:
            action = agent.act(x)
            assert action == oracle.next_action(x.tolist())
            next_x, reward, terminated, truncated, _ = env.step(action)
            agent.observe(next_x, reward, terminated, truncated)
            oracle.observe(x.tolist(), action, reward, next_x.tolist(), terminated, truncated, is_first)
            assert_same_trees(agent, oracle)
            expected = oracle.compute_q_values(x.tolist())
            assert agent.policy().q_values(x) == pytest.approx(expected, rel=1e-6) or agent.steps < 6
            max_node_count = max(max_node_count, *(tree.node_count for tree in oracle.ensembles[0]))
            x, is_done, is_first = next_x, terminated or truncated, False
    assert max_node_count >= 7
    assert oracle.replacement_count >= 2
    assert len(oracle.ensembles[0]) == 5


def assert_same_trees(agent, oracle):
    forest = agent._state.forest
    for action, ensemble in enumerate(oracle.ensembles):
        trees = slice(5 * action, 5 * action + len(ensemble))
        assert forest.trees.sizes[trees].tolist() == [tree.node_count for tree in ensemble]
        assert forest.members.ages[trees].tolist() == [tree.age for tree in ensemble]
        assert forest.members.oob_errors[trees] == pytest.approx(
            [tree.oobe for tree in ensemble], abs=FLOAT32_TOLERANCE
        )


def test_default_settings_are_invariant_to_the_reward_scale():
    def learn_q_values(scale):
        env = gymnasium.wrappers.TransformReward(Corridor(), lambda reward: reward * scale)
        return qforest.RLORF(env, seed=0, trees=4, phi=0).learn(1_000).policy().q_values([0.5, 0.5]) / scale

    assert learn_q_values(2.0**-20).tolist() == learn_q_values(1).tolist() == learn_q_values(2.0**20).tolist()


def test_thresholds_lie_within_the_observed_range_when_ranges_is_unset():
    policy = qforest.RLORF(Corridor(scale=[1, 50], shift=[0, 100]), seed=0, trees=4, eta=16).learn(500).policy()
    nodes = policy.forest.trees.nodes
    scaled = nodes["threshold"][(nodes["child"] > 0) & (nodes["first"] == 1)]
    thresholds = scaled / policy.columns["scale"][1] + policy.columns["offset"][1]
    assert 100 <= thresholds.min() < 110
    assert 140 < thresholds.max() <= 150


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranges": [(0, 1)]}, "a pair for each of 2 features"),
        ({"ranges": [(0, 1), (1, 0)]}, "low < high"),
        ({"trees": 10, "max_trees": 5}, "at least trees"),
        ({"oob_error": "square"}, "relative or mistakes"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(qforest.QForestError, match=message):
        qforest.RLORF(Corridor(), **settings)
