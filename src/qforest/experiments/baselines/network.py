"""A NumPy multilayer perceptron, and the Adam and RMSprop optimizers with PyTorch's default constants."""

import math
from collections.abc import Sequence

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.jit import kernel

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
_RMSPROP_ALPHA = 0.99


class MultilayerPerceptron:
    """A ReLU network whose parameters are views of `weights`. `shapes` alternates each layer's matrix and bias."""

    def __init__(self, weights: Floats, shapes: Sequence[tuple[int, ...]]) -> None:
        self.weights, self._gradient = weights, np.zeros_like(weights)
        self._layers, self._layer_gradients = _split_layers(weights, shapes), _split_layers(self._gradient, shapes)

    def compute_outputs(self, inputs: Floats) -> Floats:
        return self._compute_activations(inputs)[-1]

    def compute_gradient(self, inputs: Floats, actions: Ints, targets: Floats) -> Floats:
        """Backpropagate the mean squared error of each row's output for its action. The next call reuses the array."""
        *activations, outputs = self._compute_activations(inputs)
        rows, errors = np.arange(len(inputs)), np.zeros_like(outputs)
        errors[rows, actions] = (outputs[rows, actions] - targets) * (2 / len(inputs))
        for layer in reversed(range(len(self._layers))):
            matrix_gradient, bias_gradient = self._layer_gradients[layer]
            np.dot(errors.T, activations[layer], out=matrix_gradient)
            errors.sum(axis=0, out=bias_gradient)
            if layer:
                errors = errors.dot(self._layers[layer][0]) * (activations[layer] > 0)
        return self._gradient

    def _compute_activations(self, inputs: Floats) -> list[Floats]:
        activations = [inputs]
        for layer, (matrix, bias) in enumerate(self._layers, 1):
            sums = activations[-1].dot(matrix.T) + bias
            activations.append(sums if layer == len(self._layers) else np.maximum(sums, 0))
        return activations


class Adam:
    """The optimizer of Kingma and Ba (2015). It updates `weights` in place."""

    def __init__(self, weights: Floats, learning_rate: float) -> None:
        self._weights, self._learning_rate, self._step_count = weights, learning_rate, 0
        self._moments = np.zeros_like(weights), np.zeros_like(weights)

    def apply_gradient(self, gradient: Floats) -> None:
        self._step_count += 1
        _apply_adam_update(self._weights, gradient, *self._moments, self._learning_rate, self._step_count)


@kernel
def _apply_adam_update(
    weights: Floats, gradient: Floats, means: Floats, mean_squares: Floats, learning_rate: float, step_count: int
) -> None:
    step_size = np.float32(learning_rate / (1 - _BETA_1**step_count))
    correction = np.float32(1 / (1 - _BETA_2**step_count))
    for index in range(len(weights)):
        means[index] += np.float32(1 - _BETA_1) * (gradient[index] - means[index])
        mean_squares[index] += np.float32(1 - _BETA_2) * (gradient[index] ** 2 - mean_squares[index])
        weights[index] -= step_size * means[index] / (np.sqrt(mean_squares[index] * correction) + np.float32(_EPSILON))


class RMSprop:
    """The optimizer of Tieleman and Hinton (2012), with no momentum or centering. It updates `weights` in place."""

    def __init__(self, weights: Floats, learning_rate: float) -> None:
        self._weights, self._learning_rate, self._mean_squares = weights, learning_rate, np.zeros_like(weights)

    def apply_gradient(self, gradient: Floats) -> None:
        self._mean_squares += (1 - _RMSPROP_ALPHA) * (gradient**2 - self._mean_squares)
        self._weights -= self._learning_rate * gradient / (np.sqrt(self._mean_squares) + _EPSILON)


def _split_layers(vector: Floats, shapes: Sequence[tuple[int, ...]]) -> list[tuple[Floats, Floats]]:
    """Return a `(matrix, bias)` pair of views of `vector` for each layer."""
    parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    views = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return list(zip(views[::2], views[1::2], strict=True))
