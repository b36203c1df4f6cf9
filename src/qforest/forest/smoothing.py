"""Shrink a linear forest's outputs, which are the levels of a continuous quantity, toward a cubic polynomial.

The argmax of a rough curve is mostly noise, and a polynomial has far fewer parameters than there are levels.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.jit import cold
from qforest._core.simd import broadcast_scalar, load_vector, store_vector
from qforest.forest.linear import PER_OUTPUT, LinearForest, allocate_vectors

_POLYNOMIAL_COUNT = 4
_SMOOTHING_PER_DECAY = 20  # the rate at which the outputs approach the polynomial, relative to the weight decay


class OutputSmoother(NamedTuple):
    basis: Floats  # [degree, output]: orthonormal polynomials
    coefficients: Floats  # scratch, one vector per polynomial


def make_output_smoother(output_count: int) -> OutputSmoother:
    """Return a smoother for evenly spaced levels. With an `output_count` of 0, it has no effect."""
    basis, _ = np.linalg.qr(np.vander(np.linspace(-1, 1, output_count), _POLYNOMIAL_COUNT))
    return OutputSmoother(basis.T.astype(np.float32, order="C"), allocate_vectors(_POLYNOMIAL_COUNT))


@cold
def smooth_outputs(smoother: OutputSmoother, forest: LinearForest, decay: float) -> None:
    """Move each leaf's output models toward their least-squares polynomial, while weights decay by exp(−`decay`)."""
    basis, coefficients, models = smoother.basis, smoother.coefficients, forest.leaves.models
    factor, (polynomial_count, output_count) = math.exp(-_SMOOTHING_PER_DECAY * decay), basis.shape
    if not (output_count and decay):
        return
    for tree in range(len(forest.trees.sizes)):
        for slot in range((forest.trees.sizes[tree] + 1) // 2):
            for degree in range(polynomial_count):
                total = broadcast_scalar(np.float32(0))
                for output in range(output_count):
                    total += basis[degree, output] * load_vector(models, (slot, tree, PER_OUTPUT + output))
                store_vector(coefficients, (degree,), (1 - factor) * total)
            for output in range(output_count):
                total = factor * load_vector(models, (slot, tree, PER_OUTPUT + output))
                for degree in range(polynomial_count):
                    total += basis[degree, output] * load_vector(coefficients, (degree,))
                store_vector(models, (slot, tree, PER_OUTPUT + output), total)
