"""Logs whose optimal policy and true gain are known."""

import dataclasses
import functools

import numpy as np
import polars as pl

import qforest
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.offline.folds import Folds
from qforest.offline.inputs import PolicyInputs
from qforest.offline.nuisances.q_learning import QLearner
from tests.offline.problems import InventoryProblem

OFFER_LABELS = "none", "coupon", "gift"
OFFER_COLUMNS = {"action": "offer", "reward": "profit", "independent": True}


def compute_mean_profits(size, channel, age):
    """Return [row, offer]. A coupon is profitable on the web or if `age` is NaN. A gift's profit grows with `size`."""
    return np.column_stack([0 * size, np.where((channel == "web") | np.isnan(age), 1.0, -1.0), 4 * size - 0.5])


def make_offer_log(labels=OFFER_LABELS, row_count=3_000, seed=0):
    """Return a bandit log with uniformly random offers, except that a gift has no support above a size of 0.5."""
    rng = np.random.default_rng(seed)
    size, age = rng.random(row_count), np.where(rng.random(row_count) < 0.2, np.nan, rng.integers(18, 80, row_count))
    channel = np.array(["shop", "web", None])[rng.choice(3, row_count, p=[0.5, 0.4, 0.1])]
    actions = rng.integers(np.where(size < 0.5, 3, 2))
    profit = compute_mean_profits(size, channel, age)[np.arange(row_count), actions] + rng.normal(0, 0.5, row_count)
    offer = [labels[index] for index in actions]
    return pl.DataFrame({"size": size, "channel": channel.tolist(), "age": age, "offer": offer, "profit": profit})


@functools.cache
def fit_offer_policy(labels=OFFER_LABELS):
    return qforest.fit(make_offer_log(labels), **OFFER_COLUMNS)


@functools.cache
def fit_inventory_policy(row_count=10_000, seed=1009):
    """Return the Q-learning policy, without evaluating it. The log's base-stock policy regulates the features' sum."""
    problem = InventoryProblem()
    dataset = read_dataset(problem.make_log("habit", row_count, seed), DatasetLayout(**problem.layout))
    inputs = PolicyInputs(dataset, seed=0)
    model = QLearner(inputs, Folds(dataset, seed=0), 0.95, 0, lambda _: None).fit_q_model(dataset)
    return dataclasses.replace(
        inputs.make_policy("fit", model.forest, inputs.support.bounds), gap_scale=model.gap_scale
    )
