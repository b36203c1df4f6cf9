"""Test-then-train against river's adaptive random forest and Mondrian forest: python -m benchmarks.estimators"""

import time

import numpy as np
from river import forest

import qforest
from benchmarks.streams import CLASSIFICATION, REGRESSION

N_TREES = 100
SEED = 1000
N_REPEATS = 5  # of qforest's runs, which are too short to time once


def run_river(model, X, y):
    rows, predictions = [dict(enumerate(row)) for row in X.tolist()], []
    start = time.process_time()
    for row, target in zip(rows, y.tolist(), strict=True):
        predictions.append(model.predict_one(row))
        model.learn_one(row, target)
    return predictions, time.process_time() - start


def run_by_row(model, X, y, **classes):
    start = time.process_time()
    model.partial_fit(X[:1], y[:1], **classes)
    predictions = [None]
    for row in range(1, len(X)):
        features = X[row : row + 1]
        predictions.append(model.predict(features)[0])
        model.partial_fit(features, y[row : row + 1])
    return predictions, time.process_time() - start


def run_by_batch(model, X, y, **classes):
    start = time.process_time()
    return model.test_then_train(X, y, **classes), time.process_time() - start


def get_median_run(run):
    return sorted((run() for _ in range(N_REPEATS)), key=lambda result: result[1])[N_REPEATS // 2]


def measure_models(X, y, is_classification, seed):
    """Yield each model's prequential error and rows per second. The first row precedes all training and is skipped."""
    if is_classification:
        estimator_class = qforest.OnlineForestClassifier
        arf_class = forest.ARFClassifier
        amf_class = forest.AMFClassifier
        classes = {"classes": np.unique(y)}
    else:
        estimator_class = qforest.OnlineForestRegressor
        arf_class = forest.ARFRegressor
        amf_class = forest.AMFRegressor
        classes = {}
    estimator_class(N_TREES).partial_fit(X[:2], y[:2], **classes).predict(X[:1])  # loads the kernels
    for predictions, seconds in (
        get_median_run(lambda: run_by_row(estimator_class(N_TREES, random_state=seed), X, y, **classes)),
        get_median_run(lambda: run_by_batch(estimator_class(N_TREES, random_state=seed), X, y, **classes)),
        run_river(arf_class(n_models=N_TREES, seed=seed), X, y),
        run_river(amf_class(n_estimators=N_TREES, seed=seed), X, y),
    ):
        predicted = np.array(predictions[1:])
        error = np.mean(predicted != y[1:]) if is_classification else np.sqrt(np.mean((predicted - y[1:]) ** 2))
        yield error, len(y) / seconds


def main():
    print("| Data | Error | ARF's | AMF's | A row at a time, over ARF and AMF | Through a batch | Our rows a second |")
    print("|---|---|---|---|---|---|---|")
    for name, load in (CLASSIFICATION | REGRESSION).items():
        results = measure_models(*load(), name in CLASSIFICATION, SEED)
        (_, *errors), (by_row, by_batch, arf_speed, amf_speed) = zip(*results, strict=True)
        cells = [f"{error:.1%}" if name in CLASSIFICATION else f"{error:.3g}" for error in errors]
        cells += [f"{speed / arf_speed:.0f}×, {speed / amf_speed:.0f}×" for speed in (by_row, by_batch)]
        print(f"| {name} | {' | '.join(cells)} | {by_row:,.0f} and {by_batch:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
