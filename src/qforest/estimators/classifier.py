"""The online random forest classifier."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from qforest._core.arrays import Floats
from qforest.estimators.base import OnlineForestEstimator


class OnlineForestClassifier(ClassifierMixin, OnlineForestEstimator):  # type: ignore[misc]
    __doc__ = f"An online random forest for classification.\n{OnlineForestEstimator.__doc__}"

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Update the forest with more samples, in their order.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.
        classes : array-like of shape (n_classes,), optional
            Every label that the stream can contain. It is required on the first call to an unfitted estimator.

        Returns
        -------
        self
        """
        self._check_classes(classes)
        self._learn_stream(X, y, classes, predict=False)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable class of each sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels.
        """
        class_indices = self._predict_outputs(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_proba(self, X: Any) -> Floats:
        """Predict class probabilities: the class frequencies in each sample's leaves, averaged over the trees.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        probabilities = self._predict_outputs(X)
        return probabilities if len(self.classes_) > 1 else np.ones((len(probabilities), 1))

    def test_then_train(self, X: Any, y: Any, classes: Any = None) -> NDArray[Any]:
        """Predict each sample and then learn it, in order (prequential evaluation).

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.
        classes : array-like of shape (n_classes,), optional
            Every label that the stream can contain. It is required on the first call to an unfitted estimator.

        Returns
        -------
        ndarray of shape (n_samples,)
            The label that was predicted for each sample before it was learned.
        """
        self._check_classes(classes)
        class_indices = self._learn_stream(X, y, classes, predict=True).argmax(axis=1)
        return self.classes_[class_indices]

    def _check_classes(self, classes: Any) -> None:
        """Require `classes` on the first call, and the same set on later ones. The messages are scikit-learn's."""
        if not hasattr(self, "classes_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is not None and set(np.asarray(classes).tolist()) != self._class_indices.keys():
            raise ValueError(f"`{classes=}` is not the same as on last call to partial_fit, was: {self.classes_!r}")

    def _fit_target_encoding(self, y: Any, classes: Any) -> int:
        if classes is None:
            check_classification_targets(y)
        self.classes_ = unique_labels(y if classes is None else classes)
        self._class_indices = {label: float(index) for index, label in enumerate(self.classes_.tolist())}
        return max(len(self.classes_), 2)  # the kernels treat one output as a regression

    def _encode_targets(self, y: Any) -> Floats:
        if (targets := self._try_encode_targets(y)) is None:
            check_classification_targets(y)
            unseen = sorted(set(y.tolist()) - self._class_indices.keys())
            raise ValueError(f"The target label(s) {unseen} in y do not exist in the initial classes {self.classes_}")
        return targets

    def _try_encode_targets(self, y: Any) -> Floats | None:
        try:
            return np.array([self._class_indices[label] for label in np.asarray(y).tolist()])[:, None]
        except KeyError, TypeError:
            return None
