"""Loaders of the data sets that scikit-learn and river bundle, as `(X, y)` arrays for prequential evaluation."""

import numpy as np
from river import datasets as river_datasets
from sklearn import datasets


def load_from_sklearn(load):
    """Return `(X, y)` shuffled once, since some of these datasets are sorted by class."""
    X, y = load(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return X[order], y[order]


def load_from_river(stream):
    rows, targets = zip(*stream, strict=True)
    return np.array([list(row.values()) for row in rows], float), np.array(targets)


# The estimators' defaults were chosen on the first two groups. The last two are held out.
TUNING_CLASSIFICATION = {
    "Phishing": lambda: load_from_river(river_datasets.Phishing()),
    "ImageSegments": lambda: load_from_river(river_datasets.ImageSegments()),
    "Bananas": lambda: load_from_river(river_datasets.Bananas()),
}
TUNING_REGRESSION = {
    "diabetes": lambda: load_from_sklearn(datasets.load_diabetes),
    "TrumpApproval": lambda: load_from_river(river_datasets.TrumpApproval()),
}
HELD_OUT_CLASSIFICATION = {
    "breast cancer": lambda: load_from_sklearn(datasets.load_breast_cancer),
    "digits": lambda: load_from_sklearn(datasets.load_digits),
    "Shuttle": lambda: load_from_river(river_datasets.Shuttle()),
}
HELD_OUT_REGRESSION = {"ChickWeights": lambda: load_from_river(river_datasets.ChickWeights())}

CLASSIFICATION = TUNING_CLASSIFICATION | HELD_OUT_CLASSIFICATION
REGRESSION = TUNING_REGRESSION | HELD_OUT_REGRESSION
