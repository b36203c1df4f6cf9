import numpy as np
import pytest

from qforest._core.jit import kernel
from qforest.forest.linear import PER_OUTPUT, LinearForestSettings, make_linear_forest
from qforest.forest.smoothing import make_output_smoother, smooth_outputs

LEVEL_COUNT = 17


@kernel
def smooth_forest(smoother, forest, decay):
    smooth_outputs(smoother, forest, decay)


@pytest.mark.parametrize(("decay", "residual_fraction"), [(0.0, 1), (np.log(2) / 20, 0.5), (10.0, 0)])
def test_output_models_move_toward_their_least_squares_cubic(decay, residual_fraction):
    forest = make_linear_forest(LinearForestSettings(trees=1, max_leaves=1), 3, LEVEL_COUNT)
    models, levels = forest.leaves.models[0, 0, PER_OUTPUT:], np.arange(LEVEL_COUNT)
    models[:] = np.random.default_rng(0).normal(size=models.shape)
    cubics = np.vander(levels, 4) @ np.polyfit(levels, models, 3)
    expected = cubics + residual_fraction * (models - cubics)
    smooth_forest(make_output_smoother(LEVEL_COUNT), forest, decay)
    np.testing.assert_allclose(models, expected, atol=1e-5)
