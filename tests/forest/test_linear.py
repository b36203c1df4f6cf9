import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest._core.jit import kernel
from qforest.forest import linear
from tests.problems import ContextualBanditEnv


@kernel
def predict_outputs(forest, x, output_count):
    tree_count = len(forest.first_input)
    leaf_offsets, values = np.zeros(tree_count, np.uint32), np.zeros(output_count, np.float32)
    linear.find_leaves(forest, x, np.zeros(tree_count, np.uint16), leaf_offsets, np.zeros(tree_count, np.uint32))
    linear.predict_outputs(forest, x, leaf_offsets, values)
    return values, leaf_offsets


@kernel
def fit_sample(forest, x, leaf_offsets, output, target):
    return linear.fit_sample(forest, x, leaf_offsets, output, target)


@pytest.fixture(params=[3, 40])
def agent(request):
    """Without averaging or decay, and right after a training update, the policy equals the current forest."""
    env = ContextualBanditEnv(spaces.Box(-1, 1, (request.param,)), spaces.Discrete(3), lambda x: int(x[0] * x[-1] > 0))
    return qforest.ForestQ(env, seed=0, averaging=0, regularization=False).learn(2_048)


def test_frozen_policy_matches_the_forest_predictions(agent):
    buffer = agent._state.buffer
    assert agent._state.q_function.forest.trees.sizes.max() > 5
    raw_values = np.array([predict_outputs(agent._state.q_function.forest, x, 3)[0] for x in buffer.rows.x[:100]])
    expected = raw_values + agent.settings.gap_penalty * (raw_values.max(axis=1, keepdims=True) - raw_values)
    assert agent.policy().values(buffer.calibration_features[:100]) == pytest.approx(expected, abs=1e-4)


def test_nlms_step_removes_the_configured_fractions_of_the_error(agent):
    forest, x, settings = agent._state.q_function.forest, agent._state.buffer.rows.x[7], agent.settings
    before, leaf_offsets = predict_outputs(forest, x, 3)
    assert fit_sample(forest, x, leaf_offsets, 1, before[1] + 10) == pytest.approx(10)
    step_sizes = settings.shared_step_size + settings.step_size * np.array([0, 1, 0])
    assert predict_outputs(forest, x, 3)[0] - before == pytest.approx(10 * step_sizes, rel=1e-4)
