"""The online random forest regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from qforest._core.arrays import Floats
from qforest.estimators.base import OnlineForestEstimator, try_convert_matrix


class OnlineForestRegressor(RegressorMixin, OnlineForestEstimator):  # type: ignore[misc]
    __doc__ = f"An online random forest for regression, at any scale of the target.\n{OnlineForestEstimator.__doc__}"

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Update the forest with more samples, in their order.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The target values.

        Returns
        -------
        self
        """
        self._learn_stream(X, y, None, predict=False)
        return self

    def predict(self, X: Any) -> Floats:
        """Predict the target of each sample, as the mean of the trees' predictions.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted values.
        """
        return self._predict_outputs(X)[:, 0]

    def test_then_train(self, X: Any, y: Any) -> Floats:
        """Predict each sample and then learn it, in order (prequential evaluation).

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The target values.

        Returns
        -------
        ndarray of shape (n_samples,)
            The value that was predicted for each sample before it was learned.
        """
        return self._learn_stream(X, y, None, predict=True)[:, 0]

    def _fit_target_encoding(self, y: Any, classes: Any) -> int:
        return 1

    def _encode_targets(self, y: Any) -> Floats:
        return check_array(y, dtype=np.float64, order="C", ensure_2d=False, input_name="y").reshape(-1, 1)

    def _try_encode_targets(self, y: Any) -> Floats | None:
        values = np.asarray(y)
        return try_convert_matrix(values[:, None]) if values.ndim == 1 and values.dtype.kind in "fiub" else None
