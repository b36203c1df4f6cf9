import numpy as np
from scipy.special import softmax

from qforest._core.rng import make_stream
from qforest.forest.linear import LinearForestSettings, freeze_forest, make_linear_forest
from qforest.forest.softmax import fit_softmax

SETTINGS = LinearForestSettings(trees=1, max_leaves=1, step_size=0.001, shared_step_size=0)


def fit_linear_model(inputs, allowed, logits):
    """Return the slopes and intercepts of a single leaf, fitted to labels that are drawn from the softmax of logits."""
    labels = np.argmax(np.where(allowed, logits + np.random.default_rng(1).gumbel(size=logits.shape), -np.inf), axis=1)
    forest = make_linear_forest(SETTINGS, inputs.shape[2], allowed.shape[1] // inputs.shape[1])
    fit_softmax(forest, inputs, allowed, labels, make_stream(0, "test"))
    frozen = freeze_forest(forest, inputs.shape[2])
    return frozen.slopes[0, 0], frozen.intercepts[0, 0]


def test_a_single_leaf_recovers_the_probabilities_of_a_multinomial_logit():
    inputs = np.random.default_rng(0).normal(size=(4_000, 1, 2))
    logits = inputs[:, 0] @ [[1, -1, 0], [0.5, 0, -1]] + [0, 1, -0.5]
    slopes, intercepts = fit_linear_model(inputs, np.ones(logits.shape, bool), logits)
    predicted = inputs[:, 0] @ slopes.T + intercepts
    assert abs(softmax(predicted, axis=1) - softmax(logits, axis=1)).mean() < 0.02
    assert abs(np.log(np.exp(predicted).sum(axis=1)).mean()) < 0.05


def test_a_single_leaf_recovers_the_coefficients_of_a_conditional_logit_with_masked_classes():
    inputs = np.random.default_rng(0).normal(size=(4_000, 4, 2))
    allowed = inputs[..., 0] < 0.5
    allowed[:, 0] = True
    slopes, _ = fit_linear_model(inputs, allowed, inputs @ [1, -0.5])
    assert np.allclose(slopes[0], [1, -0.5], atol=0.12)
