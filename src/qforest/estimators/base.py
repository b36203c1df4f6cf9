"""The base class of the online forest regressor and classifier: validation, fitting, expansion and pickling."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from qforest._core.arrays import Arrays, Floats
from qforest._core.exceptions import QForestError, validate_count
from qforest._core.jit import bind_kernel, kernel
from qforest._core.rng import make_streams
from qforest._core.storage import flatten_state
from qforest.estimators.kernels import MIN_ETA, EstimatorState, learn_rows, make_estimator_state, predict_rows
from qforest.forest import online
from qforest.forest.moments import FIRST_TEST, compute_lane_count
from qforest.forest.online_learning import copy_tree
from qforest.forest.trees import count_used_slots
from qforest.spaces.columns import make_value_samples
from qforest.spaces.observations import MAX_FEATURES

_MIN_FIT_SAMPLES = 20_000  # `fit` repeats a smaller dataset to reach this, for up to _MAX_EPOCHS
_MAX_EPOCHS = 8
_CHUNK_ROWS = 1024  # per kernel call, since Ctrl-C cannot interrupt a kernel
_EMPTY_MATRIX = np.empty((0, 0))
_STORED_KEYS = {"_output_count": "_outputs", "_test_count": "_tests", "_class_indices": "_numbers"}  # in a pickle


class OnlineForestEstimator(BaseEstimator, abc.ABC):  # type: ignore[misc]
    """
    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_features : int, optional
        The number of random features that each leaf tests. By default 6, or more if there are over 36 features.
    eta : int, optional
        A leaf may split once it has more samples than this. By default the cube root of the number of training
        samples, and at least 8.
    min_gain : float, default=0.01
        The minimum decrease in standard deviation for a split. In regression, it is a fraction of the target's.
    max_depth : int, default=40
        The maximum depth of a leaf.
    phi : float, default=0.0
        The rate of temporal knowledge weighting: a tree older than 1/phi samples may be replaced, with its
        out-of-bag error as the probability. Set it for a stream with concept drift. At 0, no tree is replaced.
    memory_mb : float, default=1024.0
        The forest stops growing at this size, in MB.
    random_state : int or RandomState, optional
        Seeds the bagging and the candidate tests.

    Attributes
    ----------
    n_estimators_ : int
        The number of trees, after any expansion.
    oob_error_ : float
        The error rate or mean squared error of the out-of-bag trees, measured on each sample as it was learned.
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's fraction of the decrease in variance or Gini impurity.
    """

    _output_count: int
    _seed: int
    _test_count: int
    _settings: online.OnlineForestSettings

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_features: int | None = None,
        eta: int | None = None,
        min_gain: float = 0.01,
        max_depth: int = 40,
        phi: float = 0.0,
        memory_mb: float = 1024.0,
        random_state: Any = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.eta = eta
        self.min_gain = min_gain
        self.max_depth = max_depth
        self.phi = phi
        self.memory_mb = memory_mb
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a new forest to the samples in random order, with up to 8 epochs if there are fewer than 20,000.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            The target values or class labels.

        Returns
        -------
        self
        """
        rows, targets = self._initialize_model(X, y, None)
        order = np.random.default_rng(self._seed).permutation(len(rows))
        rows, targets, counters = rows[order], targets[order], self._state.counters
        epoch_count = min(math.ceil(_MIN_FIT_SAMPLES / len(rows)), _MAX_EPOCHS)
        counters["planned_row_count"] = epoch_count * len(rows)
        for _ in range(epoch_count):
            # Every epoch draws the same Poisson counts, so that an out-of-bag row stays out of bag.
            self._state.forest.members.bag_streams[:] = make_streams(self._seed, "bags", self.n_estimators_)
            counters["oob_row_count"] = counters["oob_loss"] = 0
            _call_in_chunks(self._learn_kernel, rows, targets, _EMPTY_MATRIX)
        return self

    def expand(self, n_estimators: int) -> Self:
        """Add copies of the fitted trees, which diverge as they learn.

        The trees are copied in turn, lowest out-of-bag error first. Copies of the best tree alone, as in the paper's
        Algorithm 4, would outvote the others.

        Parameters
        ----------
        n_estimators : int
            The new number of trees, at least `n_estimators_`.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        old_state, old_count = self._state, self.n_estimators_
        new_count = validate_count("n_estimators", n_estimators, minimum=old_count)
        tree_mb = self._settings.memory_mb / old_count  # unchanged, so that every existing tree still fits
        self._settings = dataclasses.replace(self._settings, memory_mb=tree_mb * new_count * (1 + 1e-9))
        self._allocate_state(new_count)
        slot_count = count_used_slots(old_state.forest.trees)
        self._load_arrays(slot_count, _get_learned_arrays(old_state, slot_count))
        ranking = old_state.forest.members.oob_errors.argsort(kind="stable")
        for tree in range(old_count, new_count):
            copy_tree(self._state.forest, ranking[tree % old_count], tree)
        return self

    @property
    def oob_error_(self) -> float:
        """The out-of-bag error rate or mean squared error. After `fit`, it covers the last epoch."""
        check_is_fitted(self)
        counters, scale = self._state.counters, self._state.target_column["scale"][0]
        unit = 1 / scale**2 if scale and self._output_count == 1 else 1
        return float(unit * counters["oob_loss"] / counters["oob_row_count"]) if counters["oob_row_count"] else math.nan

    @property
    def feature_importances_(self) -> Floats:
        """The impurity-based feature importances, which sum to 1 once any tree has split."""
        check_is_fitted(self)
        decreases = online.compute_impurity_decreases(self._state.forest)
        return decreases / (decreases.sum() or 1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes by stored key, with only the used part of the forest and no compiled code."""
        attributes = super().__getstate__().items()
        saved = {_STORED_KEYS.get(name, name): value for name, value in attributes if not name.endswith("_kernel")}
        if state := saved.pop("_state", None):
            slot_count = count_used_slots(state.forest.trees)
            saved["_saved"] = slot_count, _get_learned_arrays(state, slot_count)
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        names = {key: name for name, key in _STORED_KEYS.items()}
        super().__setstate__({names.get(key, key): value for key, value in saved.items() if key != "_saved"})
        if "_saved" in saved:
            slot_count, arrays = saved["_saved"]
            self._allocate_state(self.n_estimators_)
            format_1_samples = make_value_samples(self.n_features_in_, is_final=True)
            self._load_arrays(slot_count, flatten_state(format_1_samples, "estimator.value_samples") | arrays)

    def _load_arrays(self, slot_count: int, arrays: Arrays) -> None:
        """Copy `arrays`, which may come from a forest with fewer trees, to the start of the learned arrays."""
        for key, array in _get_learned_arrays(self._state, slot_count).items():
            array[tuple(map(slice, arrays[key].shape)) or ...] = arrays[key]

    def _learn_stream(self, X: Any, y: Any, classes: Any, *, predict: bool) -> Floats:
        """Learn the samples in order. With `predict`, return the outputs for each sample from before it was learned."""
        rows: Any
        targets: Any
        if not hasattr(self, "_state"):
            rows, targets = self._initialize_model(X, y, classes)
        else:
            rows, targets = self._try_convert_rows(X), self._try_encode_targets(y)
            if rows is None or targets is None or len(rows) != len(targets):
                rows, y = validate_data(self, X, y, reset=False, dtype=np.float64, order="C")
                targets = self._encode_targets(y)
        predictions = np.empty((len(rows), self._output_count)) if predict else _EMPTY_MATRIX
        _call_in_chunks(self._learn_kernel, rows, targets, predictions)
        return predictions

    def _predict_outputs(self, X: Any) -> Floats:
        if not hasattr(self, "_state"):
            check_is_fitted(self)
        if (rows := self._try_convert_rows(X)) is None:
            rows = validate_data(self, X, reset=False, dtype=np.float64, order="C")
        predictions = np.empty((len(rows), self._output_count))
        _call_in_chunks(self._predict_kernel, rows, predictions)
        return predictions

    def _try_convert_rows(self, X: Any) -> Floats | None:
        """Return `X` as float64 if it is a valid NumPy matrix, else None. This bypasses the slow `validate_data`."""
        is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "fiub"
        if not (is_matrix and X.size and X.shape[1] == self.n_features_in_) or hasattr(self, "feature_names_in_"):
            return None
        return try_convert_matrix(X)

    def _initialize_model(self, X: Any, y: Any, classes: Any) -> tuple[Floats, Floats]:
        """Reset to an untrained forest for this data, and return the validated rows and encoded targets.

        Validation runs on a clone, so that invalid input leaves a fitted model unchanged.
        """
        clone = type(self)(**self.get_params())
        rows, y = validate_data(clone, X, y, dtype=np.float64, order="C")
        if rows.shape[1] > MAX_FEATURES:
            raise ValueError(f"X must have at most {MAX_FEATURES:,} features, got {rows.shape[1]:,}.")
        clone._output_count = clone._fit_target_encoding(y, classes)
        targets = clone._encode_targets(y)
        clone._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        settings = {name: getattr(self, name) for name in ("min_gain", "max_depth", "phi", "memory_mb")}
        settings["eta"] = MIN_ETA if self.eta is None else self.eta
        # The square root of the feature count, as in a batch random forest, rounded up to fill whole SIMD vectors.
        default_test_count = compute_lane_count(math.sqrt(rows.shape[1])) - FIRST_TEST
        test_count = default_test_count if self.max_features is None else self.max_features
        try:
            clone._settings = online.OnlineForestSettings(**settings, replacement_scale=1, oob_error="mistakes")
            clone._test_count = validate_count("max_features", test_count, minimum=1)
            clone._allocate_state(validate_count("n_estimators", self.n_estimators, minimum=1))
        except QForestError as error:
            raise ValueError(str(error)) from None
        clone._state.counters["is_eta_adaptive"] = self.eta is None
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(clone))
        return rows, targets

    def _allocate_state(self, tree_count: int) -> None:
        """Allocate an untrained forest of `tree_count` trees, and bind the kernels to it."""
        counts = tree_count, self.n_features_in_, self._test_count, self._output_count
        state = make_estimator_state(online.make_online_forest(self._settings, *counts, self._seed), self._output_count)
        self._learn_kernel = bind_kernel(learn_rows, state, _EMPTY_MATRIX, _EMPTY_MATRIX, _EMPTY_MATRIX)
        self._predict_kernel = bind_kernel(predict_rows, state, _EMPTY_MATRIX, _EMPTY_MATRIX)
        self._state, self.n_estimators_ = state, tree_count

    @abc.abstractmethod
    def _fit_target_encoding(self, y: Any, classes: Any) -> int:
        """Set the attributes that `_encode_targets` needs, and return the number of outputs."""

    @abc.abstractmethod
    def _encode_targets(self, y: Any) -> Floats:
        """Return targets that scikit-learn has validated as a float64 column."""

    @abc.abstractmethod
    def _try_encode_targets(self, y: Any) -> Floats | None:
        """Return unvalidated targets as a float64 column, or None if they need scikit-learn's validation."""


def _call_in_chunks(bound_kernel: Callable[..., None], *arrays: Floats) -> None:
    if len(arrays[0]) <= _CHUNK_ROWS:  # slicing would be a large part of the cost of a single row
        bound_kernel(*arrays)
        return
    for start in range(0, len(arrays[0]), _CHUNK_ROWS):
        bound_kernel(*(array[start : start + _CHUNK_ROWS] for array in arrays))


def try_convert_matrix(values: Any) -> Floats | None:
    """Return `values` as a C-contiguous float64 array, or None if any is NaN or infinite."""
    matrix = np.ascontiguousarray(values, np.float64)
    return matrix if _is_finite(matrix) else None


@kernel
def _is_finite(matrix: Floats) -> bool:
    is_finite = True
    for value in matrix.flat:
        is_finite &= math.isfinite(value)
    return is_finite


def _get_learned_arrays(state: EstimatorState, slot_count: int) -> Arrays:
    """Return writable views of the learned arrays, by stored key."""
    parts = {"forest": online.get_online_forest_arrays(state.forest, slot_count), "tally": state.counters}
    parts |= {"columns": state.columns, "value_samples": state.value_samples, "target": state.target_column}
    return flatten_state(parts, "estimator")
