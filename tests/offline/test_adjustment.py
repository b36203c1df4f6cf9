"""Logs in which a column that is not a feature confounds the action. The true effect of `new` is known."""

import numpy as np
import pandas as pd
import pytest

import qforest
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.offline.confounding.adjustment import RegressionAdjustment

STORE_COUNT, DAY_COUNT = 110, 30
INDEPENDENT = {"action": "offer", "reward": "sales", "independent": True}
EPISODIC = {"action": "offer", "reward": "sales", "episode": "shop", "order": "day"}


def build_panel(confounder, effect, seed=0, strength=6.0):
    """Return a row for each store and day. `confounder` raises both the baseline sales and the use of the new offer."""
    rng = np.random.default_rng(seed)
    stores, days = np.divmod(np.arange(STORE_COUNT * DAY_COUNT), DAY_COUNT)
    by_store, by_day = rng.random(STORE_COUNT)[stores], days / (DAY_COUNT - 1)
    levels = {
        "store": by_store,
        "date": by_day,
        "both": (by_store + by_day) / 2,
        "weekday": days % 7 >= 5,
        "cutover": by_day > 0.5,
        "none": np.full(len(days), 0.5),
    }[confounder]
    is_new = rng.random(len(days)) < (levels if confounder == "cutover" else 0.15 + 0.7 * levels)
    dates = pd.Timestamp("2025-06-02") + pd.to_timedelta(days, unit="D")
    frame = pd.DataFrame({"shop": [f"shop {store}" for store in stores], "day": dates, "x": rng.normal(size=len(days))})
    sales = frame.x + strength * levels + effect * is_new + rng.normal(0, 2, len(days))
    return frame.assign(offer=np.where(is_new, "new", "old"), sales=sales)


def estimate_effect(frame, **options):
    """Return the difference between the two actions' mean adjusted rewards."""
    dataset = read_dataset(frame, DatasetLayout(**INDEPENDENT | options))
    rewards = RegressionAdjustment(dataset).dataset.rewards
    return rewards[dataset.action_indices == 0].mean() - rewards[dataset.action_indices == 1].mean()


def compute_true_gain(policy, frame, effect):
    return effect * (np.mean(policy.predict(frame) == "new") - np.mean(frame.offer == "new"))


@pytest.mark.parametrize("confounder", ["store", "date", "both", "weekday"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.assign(day=frame.day.dt.strftime("%d/%m/%Y")),
        lambda frame: frame.assign(day=frame.day + pd.to_timedelta(frame.index * 7919 % 86_400, unit="s")),
        lambda frame: frame.assign(day=frame.day.dt.strftime("%Y%m%d").astype(int), shop_id=frame.index // DAY_COUNT),
    ],
    ids=["typed", "text", "timestamps", "numbers"],
)
def test_the_adjusted_rewards_show_the_true_effect(confounder, convert):
    frame = build_panel(confounder, effect=-0.5)
    assert frame.groupby("offer").sales.mean().diff(-1)["new"] > 0
    assert estimate_effect(convert(frame)) == pytest.approx(-0.5, abs=0.2)


def test_row_number_is_a_proxy_for_time_unless_excluded():
    frame = build_panel("date", effect=-0.5).sort_values("day").drop(columns=["day", "shop"])
    frame["ticket"] = [f"T{index}" for index in range(len(frame))]
    assert estimate_effect(frame) == pytest.approx(-0.5, abs=0.2)
    assert estimate_effect(frame, exclude=["ticket"]) == pytest.approx(
        frame.groupby("offer").sales.mean().diff(-1)["new"]
    )


def test_independent_columns_are_not_confounders():
    frame = build_panel("none", effect=0.5).sort_values("offer").assign(row=np.arange(STORE_COUNT * DAY_COUNT))
    assert RegressionAdjustment(read_dataset(frame, DatasetLayout(**INDEPENDENT))).confounders == []


@pytest.mark.parametrize(
    ("layout", "episode_length"), [(INDEPENDENT, 1), (EPISODIC, DAY_COUNT)], ids=["rows", "episodes"]
)
def test_policy_avoids_harmful_action_confounded_by_date_and_store(layout, episode_length):
    frame = build_panel("both", effect=-1.0, strength=12.0)
    policy = qforest.fit(frame, **layout)
    assert (
        0 < policy.report.gain.low < episode_length * compute_true_gain(policy, frame, -1.0) < policy.report.gain.high
    )
    assert "The gain is adjusted for day, shop." in policy.report.headline
    assert policy.report.logged_return == pytest.approx(episode_length * frame.sales.mean())


def test_no_gain_is_claimed_where_action_is_confounded_with_survival():
    rng, rows = np.random.default_rng(4), []
    for customer, loyalty in enumerate(rng.random(900)):
        for month in range(12):
            is_new, churned = rng.random(2) < [0.1 + 0.8 * loyalty, 0.35 - 0.33 * loyalty]
            rows.append((customer, month, rng.normal(), is_new, 1 - churned - 0.05 * is_new, churned))
            if churned:
                break
    frame = pd.DataFrame(rows, columns=["shop", "day", "x", "offer", "sales", "left"])
    report = qforest.fit(frame, **EPISODIC, terminal="left").report
    assert report.gain.low < 0
    assert "allows for confounding by shop" in report.headline


def test_no_gain_is_claimed_where_the_date_determines_the_action():
    report = qforest.fit(build_panel("cutover", effect=-0.5), **INDEPENDENT).report
    assert report.imitates
    assert np.isnan(report.gain).all()
    assert "The action hardly varies within day" in report.headline


def test_gain_accounts_for_behavior_policy_that_targets_by_group():
    frame = build_panel("store", effect=0.0, strength=0.0)
    is_new = frame.offer == "new"
    effects = 0.5 + 10 * (is_new.groupby(frame.shop).transform("mean") - 0.5)
    policy = qforest.fit(frame.assign(sales=frame.sales + effects * is_new), **INDEPENDENT)
    true_gain = np.mean(effects * (policy.predict(frame) == "new")) - np.mean(effects * is_new)
    assert policy.report.gain.low < true_gain < min(policy.report.gain.high, 0)


def test_column_omitted_from_features_cannot_cause_a_false_gain():
    frame = build_panel("date", effect=-0.5)
    frame = frame.assign(week=[f"w{day // 5}" for day in frame.index % DAY_COUNT]).drop(columns="day")
    report = qforest.fit(frame, **INDEPENDENT, features=["x"]).report
    assert report.gain.low < 0
    assert "allows for confounding by week" in report.headline


def test_post_action_columns_are_not_covariates():
    frame, rng = build_panel("none", effect=1.0), np.random.default_rng(1)
    is_new, is_sold = frame.offer == "new", frame.sales > 0
    frame = frame.assign(sales=frame.sales * is_sold, sent_on=frame.day.where(is_new), paid_on=frame.day.where(is_sold))
    frame = frame.assign(
        revenue=frame.sales + rng.random(len(frame)), fee=is_new * rng.random(len(frame)), sold=is_sold
    )
    dataset = read_dataset(frame, DatasetLayout(**INDEPENDENT, features=["x"]))
    assert [covariate.name for covariate in dataset.covariates] == ["day", "shop"]


def test_no_gain_is_claimed_from_an_action_that_a_row_does_not_allow():
    frame = build_panel("none", effect=2.0)
    frame["allowed_new"], frame["allowed_old"] = frame.index % 4 == 0, 1
    frame = frame[frame.allowed_new | (frame.offer == "old")]
    policy = qforest.fit(frame, **INDEPENDENT)
    assert policy.origin.uses_masks
    assert not (policy.predict(frame) == "new")[~frame.allowed_new].any()
    assert 0 < policy.report.gain.low < compute_true_gain(policy, frame, 2.0) < policy.report.gain.high


def build_numbered_stores(store_count, effect):
    """Return rows in which the stores with high sales use the new offer most. `effect` maps x to the offer's effect."""
    rng = np.random.default_rng(11)
    stores, x = rng.integers(store_count, size=4_000), rng.normal(size=4_000)
    levels = rng.normal(0, 10, store_count)[stores]
    is_new = rng.random(4_000) < np.where(levels > 0, 0.8, 0.2)
    sales = levels + effect(x) * is_new + rng.normal(0, 3, 4_000)
    return pd.DataFrame({"Mag.": 500 + 3 * stores, "x": x, "offer": np.where(is_new, "new", "old"), "sales": sales})


@pytest.mark.parametrize(
    ("store_count", "effect"), [(45, lambda x: -2), (250, lambda x: -2), (120, lambda x: 3 * np.sign(x))]
)
def test_a_numeric_store_is_adjusted_for_as_a_group(store_count, effect):
    frame = build_numbered_stores(store_count, effect)
    policy = qforest.fit(frame, **INDEPENDENT)
    true_gain = np.mean(effect(frame.x) * (1.0 * (policy.predict(frame) == "new") - (frame.offer == "new")))
    assert 0 < policy.report.gain.low < true_gain < policy.report.gain.high
    assert policy.report.headline.endswith("The gain is adjusted for Mag.")


@pytest.mark.parametrize(
    "rule",
    [lambda age: age / 90, lambda age: 0.05 + 0.9 * (age > 40), lambda age: age % 40 < 20, lambda age: 0.5],
    ids=["smooth", "threshold", "bands", "unused"],
)
def test_an_integer_feature_with_a_smooth_or_threshold_effect_is_not_a_group(rule):
    rng = np.random.default_rng(12)
    age = rng.integers(18, 85, 5_000)
    frame = pd.DataFrame({"age": age, "offer": rng.random(5_000) < rule(age), "sales": rng.normal(age)})
    assert RegressionAdjustment(read_dataset(frame, DatasetLayout(**INDEPENDENT))).confounders == []
