import numpy as np
import pytest
from gymnasium import spaces

import qforest
from tests.masked import MixedActionEnv
from tests.problems import ActionRewardEnv


def find_best_constant(space, get_reward, episodes=100):
    """Return the baseline's result, and the number of episodes that selected it."""
    env = ActionRewardEnv(space, get_reward)
    result = qforest.evaluate(lambda *_: None, env, episodes, explore=1.0)
    return result.baselines[1], len(env.actions) - 3 * episodes


@pytest.mark.parametrize("optimum", [15.0, 21.3, 24.0])
def test_a_set_point_is_found_within_a_256th_of_its_range(optimum):
    result, _ = find_best_constant(spaces.Box(15, 24, (1,)), lambda action: -abs(action[0] - optimum))
    assert result.episodes == 100
    assert float(result.name.removeprefix("always action=")) == pytest.approx(optimum, abs=9 / 256)


def test_each_element_of_a_matrix_is_optimized_in_its_own_units():
    scales, optimum = np.array([[1e-3, 1], [50, 1e6]]), np.array([[0.1, 0.9], [0.4, 1.0]])
    space = spaces.Box(0, scales, dtype=np.float64)
    result, _ = find_best_constant(space, lambda action: -abs(action / scales - optimum).sum())
    assert result.mean > -4 / 256


def test_a_wide_integer_box_is_searched_over_integers():
    result, _ = find_best_constant(spaces.Box(0, 200, (), np.int32), lambda action: -abs(action - 137))
    assert result.name == "always action=137"


@pytest.mark.parametrize("sizes", [[4] * 5, [5] * 20])
def test_unordered_levels_are_found_without_enumerating_joint_actions(sizes):
    optimum = np.random.default_rng(0).integers(sizes) - 1
    space = spaces.MultiDiscrete(sizes, start=[-1] * len(sizes))
    result, episode_count = find_best_constant(space, lambda action: np.sum(action == optimum))
    assert result.mean == len(sizes)
    assert episode_count <= 400


def test_an_optimum_behind_a_shared_cost_is_found():
    result, _ = find_best_constant(spaces.MultiBinary(12), lambda action: action.sum() - 20 * (not action.all()) - 12)
    assert result.mean == 0


def test_every_action_of_a_large_discrete_space_is_tried_once():
    result, episode_count = find_best_constant(spaces.Discrete(1024, start=7), lambda action: action == 901)
    assert (result.name, episode_count) == ("always action 901", 1024)


def test_the_search_of_a_wide_box_stops_at_1024_candidates():
    assert find_best_constant(spaces.Box(0, 1, (256,)), np.sum, episodes=2)[1] == 1024


def test_a_long_action_name_is_in_the_users_units_and_has_its_own_line():
    env = MixedActionEnv(convention=None)
    result = qforest.evaluate(lambda *_: env.action_space.sample(), env, 30)
    *_, random_line, name_line, mean_line, verdict = str(result).splitlines()
    assert name_line == "  always mode=2, power=21.3, valves[0]=1, valves[1]=0"
    assert mean_line.index("95%") == random_line.index("95%")
    assert "is worse than the best constant action" in verdict
    assert result.to_json()["baselines"][1]["name"] == name_line.strip()


def test_only_the_masked_components_of_a_constant_action_are_replaced():
    """With the best power and second valve, a step gains 1 for mode 2, allowed in 2/3, and 1 for the first valve."""
    env = MixedActionEnv()
    result = qforest.evaluate(lambda *_: None, env, 100, explore=1.0)
    assert result.baselines[1].mean == pytest.approx(3 * (2 / 3 + 1 / 2), abs=0.5)
    assert result.baselines[0].mean == pytest.approx(3 * (1 / 3 - (11.3**2 + 8.7**2) / 40), abs=1.5)
