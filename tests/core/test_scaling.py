import numpy as np
import pytest
import scipy.stats

from qforest._core.scaling import standardize


@pytest.mark.parametrize("constant", [0.1, 19.99, 3.0, np.nan])
@pytest.mark.parametrize("row_count", [100, 1_000, 3_000])
def test_standardize_returns_zeros_for_a_constant_column_and_z_scores_for_the_others(constant, row_count):
    varying, constants = np.random.default_rng(0).normal(5, 2, row_count), np.full(row_count, constant)
    assert not standardize(constants).any()
    scores = standardize(np.column_stack([constants, np.append(np.nan, constants[1:]), varying]))
    assert not scores[:, :2].any()
    assert scores[:, 2] == pytest.approx(scipy.stats.zscore(varying))
