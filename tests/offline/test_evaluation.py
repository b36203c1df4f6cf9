"""Off-policy evaluation of given rules and policies, against values in closed form."""

import contextlib
import json
import math

import numpy as np
import polars as pl
import pytest
import scipy.stats
from scipy.special import expit

import qforest
from qforest import QForestError
from qforest.cli import run_command
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.forest.frozen import make_frozen_forest
from qforest.offline.behavior_cloning import clone_behavior
from qforest.offline.confounding.adjustment import RegressionAdjustment
from qforest.offline.estimators.base import GainEstimate
from qforest.offline.estimators.stitching import StitchingEstimator
from qforest.offline.folds import Folds
from qforest.offline.inputs import PolicyInputs
from qforest.offline.nuisances.outcome import CrossFittedModel
from qforest.offline.nuisances.q_learning import partition_states
from tests.offline.logs import OFFER_COLUMNS, compute_mean_profits, fit_offer_policy, make_offer_log

COLUMNS = {"action": "action", "reward": "reward", "independent": True}


def make_confounded_log(row_count=1_500, seed=0):
    """Return a log with x ~ U(−1, 1), in which "b" adds x to the reward, and is taken where the baseline is high."""
    rng = np.random.default_rng(seed)
    x, risk = rng.uniform(-1, 1, (2, row_count))
    is_b = rng.random(row_count) < (probabilities := expit(2 * risk))
    columns = {"x": x, "risk": risk, "action": np.where(is_b, "b", "a")}
    columns |= {"reward": 3 * risk + is_b * x + rng.normal(0, 0.3, row_count)}
    return pl.DataFrame(columns | {"chance": np.where(is_b, probabilities, 1 - probabilities)})


def select_by_sign(row, _):
    return "b" if row["x"] > 0 else "a"


def test_interval_covers_the_gain_of_a_rule_under_confounding():
    estimate = qforest.evaluate_policy_offline(select_by_sign, log := make_confounded_log(), **COLUMNS)
    low, high = estimate.interval
    assert low < (log["x"].clip(0) - (log["action"] == "b") * log["x"]).mean() < high < low + 0.1
    assert estimate.value == pytest.approx(log["reward"].mean() + estimate.gain)
    assert estimate.overlap > 0.98


def test_given_propensities_remove_the_bias_of_a_confounder_that_the_log_lacks():
    log = make_confounded_log().drop("risk")
    estimate = qforest.evaluate_policy_offline(lambda *_: "b", log, propensity="chance", **COLUMNS)
    weights = (log["action"] == "b") / log["chance"]
    assert estimate.interval[0] < 0 < estimate.interval[1]
    assert estimate.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert qforest.evaluate_policy_offline(lambda *_: "b", log.drop("chance"), **COLUMNS).interval[0] > 0.5


@pytest.mark.parametrize(
    ("compute_propensities", "is_valid"),
    [
        (lambda true, treated: true, True),
        (lambda true, treated: true.clip(0.2, 0.8), True),
        (lambda true, treated: true.round(1).clip(0.1), True),
        (lambda true, treated: treated, False),
        (lambda true, treated: true / 1.5, False),
    ],
)
def test_propensities_are_rejected_only_if_their_inverses_average_over_one(compute_propensities, is_valid):
    rng = np.random.default_rng(0)
    treated = expit(2 * (x := rng.normal(size=6_000)) - 2)
    actions = rng.random(6_000) < treated
    chances, weights = compute_propensities(np.where(actions, treated, 1 - treated), treated), np.where(actions, 1, 3)
    log = pl.DataFrame({"action": actions, "reward": x, "chance": chances, "count": weights})
    layout = DatasetLayout(**COLUMNS, propensity="chance", weight="count")
    with contextlib.nullcontext() if is_valid else pytest.raises(QForestError, match="column, chance, cannot be"):
        read_dataset(log.filter(rng.random(6_000) < 1 / weights), layout)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (lambda *_: None, {}, "In row 0, the rule returns None"),
        (lambda *_: "sms", {}, "In row 0, the rule returns 'sms'"),
        (lambda row: "none", {}, r"not a function of \(row, info\)"),
        (lambda *_: "none", {"independent": False, "weight": "size"}, "pass --independent"),
    ],
)
def test_an_error_names_the_first_row_or_the_likely_cause(rule, options, message):
    with pytest.raises(QForestError, match=message):
        qforest.evaluate_policy_offline(rule, make_offer_log(row_count=200), **OFFER_COLUMNS | options)


def test_a_misspelled_mask_column_is_rejected():
    log = make_offer_log(row_count=400).with_columns(allowed_gifts=(pl.col("size") < 0.5).cast(int))
    with pytest.raises(QForestError, match=r"allowed_gifts looks like a misspelled .* to allowed_gift\."):
        read_dataset(log, DatasetLayout(**OFFER_COLUMNS))
    log = log.with_columns(allowed_gifts=pl.int_range(400) % 2)  # gifts are given where it is 0
    assert "allowed_gifts" in read_dataset(log, DatasetLayout(**OFFER_COLUMNS)).observations.names


def test_weights_undo_sampling_by_the_outcome():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=20_000)
    log = pl.DataFrame({"action": actions, "reward": 1 * (rng.random(20_000) < 0.02 + 0.02 * actions)})
    sample = log.filter((log["reward"] == 1).to_numpy() | (rng.random(20_000) < 0.1)).with_columns(
        count=10 - 9 * pl.col("reward")
    )
    estimate = qforest.evaluate_policy_offline(lambda *_: 1, sample, weight="count", **COLUMNS)
    assert (estimate.logged, estimate.value) == pytest.approx((0.03, 0.04), abs=0.005)
    assert estimate.interval[0] < 0.01 < estimate.interval[1]


def test_estimate_is_withheld_without_overlap():
    log = make_confounded_log(600).drop("chance")
    log = log.with_columns(action=np.where(log["x"] > 0, "b", "a"))
    estimate = qforest.evaluate_policy_offline(lambda *_: "b", log, **COLUMNS)
    assert np.isnan([estimate.value, estimate.gain, *estimate.interval]).all()
    assert estimate.overlap == pytest.approx(0.5, abs=0.1)  # rows near the boundary count as similar
    assert json.loads(json.dumps(estimate.to_json(), allow_nan=False))["interval"] == [None, None]
    assert "poor overlap" in str(estimate)


def test_interval_covers_the_gain_of_a_saved_policy():
    log, policy = make_offer_log(row_count=1_500, seed=2), fit_offer_policy()
    profits = compute_mean_profits(*(log[name].to_numpy() for name in ("size", "channel", "age")))
    chosen, logged = (
        [["none", "coupon", "gift"].index(x) for x in each] for each in (policy.predict(log), log["offer"])
    )
    low, high = qforest.evaluate_policy_offline(policy, log, **OFFER_COLUMNS).interval
    assert low < np.mean(profits[range(1_500), chosen] - profits[range(1_500), logged]) < high < low + 0.2


def test_interval_covers_a_delayed_gain_in_weighted_episodes():
    """Sowing costs 1, and pays 3 in the next of 5 steps in the episodes with weight 3, and 1 in those with weight 1."""
    rng, (episode, step) = np.random.default_rng(0), np.divmod(np.arange(3_000), 5)
    is_sown, price = rng.random(3_000) < 0.5, 1 + 2 * (episode % 2)
    is_ripe = np.roll(is_sown, 1) & (step > 0)
    log = pl.DataFrame({"episode": episode, "day": step, "price": price, "is_ripe": is_ripe, "action": is_sown})
    log = log.with_columns(reward=price * is_ripe - is_sown, done=step == 4, count=price)
    options = {"action": "action", "reward": "reward", "episode": "episode", "terminal": "done", "weight": "count"}
    estimate = qforest.evaluate_policy_offline(lambda row, _: row["day"] < 4, log, **options)
    value, logged = 4 * (2.5 - 1), (4 * 2.5 - 5) / 2
    assert estimate.interval[0] < value - logged < estimate.interval[1] < estimate.interval[0] + 1.5
    assert estimate.unit == "episode"


@pytest.mark.parametrize(
    ("column", "cell", "options", "message"),
    [
        ("chance", 0, {"propensity": "chance"}, r"row 7, chance is 0\.0, and a propensity must be in \(0, 1\]"),
        ("chance", 1.5, {"propensity": "chance"}, r"row 7, chance is 1\.5"),
        ("chance", None, {"propensity": "chance"}, "row 7, chance is blank"),
        ("chance", -1, {"weight": "chance"}, r"row 7, chance is -1\.0, and a weight must be a number >= 0"),
        ("x", 5, {}, "row 7, the rule returns 'c' for action, which is not among the logged actions: a, b"),
        ("x", None, {}, "The rule raised TypeError in row 7"),
        ("allowed_b", 0, {}, "row 7, the rule returns 'b' for action, which that row does not allow"),
        ("allowed_a", 0, {}, "row 7, action is 'a', which allowed_a forbids"),
        ("x", 0, {"wieght": "chance"}, "Did you mean weight"),
    ],
)
def test_invalid_input_is_reported_with_its_row_and_column(column, cell, options, message):
    log = make_confounded_log(200).with_columns(allowed_a=1, allowed_b=1)
    log[7, "action"], log[7, column] = "a", cell
    with pytest.raises(QForestError, match=message):
        qforest.evaluate_policy_offline(lambda row, _: "c" if row["x"] > 1 else "b", log, **COLUMNS | options)


def test_command_evaluates_a_rule_that_reads_typed_cells(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_confounded_log(600).with_columns(code=pl.lit("007")).write_csv("log.csv", separator=";", decimal_comma=True)
    (tmp_path / "rules.py").write_text(
        "def select(row, info):\n    assert row['code'] == '007' and 'reward' not in row\n"
        "    return info['actions'][row['x'] < 0]\n"
    )
    command = [
        "evaluate",
        "rules.py:select",
        "--data",
        "log.csv",
        "--action",
        "action",
        "--cost",
        "reward",
        "--independent",
        "--json",
    ]
    assert run_command(command) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["gain"], result["logged"] - result["value"]) == pytest.approx((0.25, 0.25), abs=0.06)
    assert run_command([*command, "--episodes", "3"]) == 2
    assert "cannot be used with --episodes" in capsys.readouterr().err


@pytest.mark.parametrize(("copy_count", "independent_count"), [(0, 0), (3, 0), (0, 1), (2, 4)])
def test_simultaneous_interval_matches_sidak_and_ignores_copies(copy_count, independent_count):
    influences = np.random.default_rng(0).normal(size=(1 + independent_count, 4_000)) / math.sqrt(4_000)
    selected, *others = (GainEstimate(0.0, terms, 0.0, 1.0, 4_000) for terms in influences)
    expected = scipy.stats.norm.ppf(0.95 ** (1 / (1 + independent_count)))
    assert selected.compute_interval([selected] * copy_count + others).high == pytest.approx(expected, rel=0.04)


def test_estimate_is_withheld_for_a_rule_that_drifts_out_of_the_logged_states():
    """Each action is taken in every logged state, but always pushing up leaves those states within a few steps."""
    rng, levels, actions = np.random.default_rng(0), np.zeros((21, 100)), np.zeros((20, 100), int)
    for step in range(20):
        actions[step] = np.where(rng.random(100) < expit(-2 * levels[step]), 1, -1)
        levels[step + 1] = levels[step] + actions[step] * rng.uniform(0.5, 1, 100)
    step, episode = np.divmod(np.arange(2_000), 100)
    log = pl.DataFrame({"episode": episode, "step": step, "level": levels[:-1].ravel(), "action": actions.ravel()})
    log = log.with_columns(reward=rng.normal(-(levels[:-1].ravel() ** 2)))
    options = {"action": "action", "reward": "reward", "episode": "episode", "order": "step"}
    assert np.isnan(qforest.evaluate_policy_offline(lambda *_: 1, log, **options).gain)


def test_estimated_propensities_correct_for_states_that_the_leaves_do_not_separate():
    """The action has no effect. It is taken in 90% of the rows with a reward of 1, and in 10% of the others."""
    rng, (episode, step) = np.random.default_rng(0), np.divmod(np.arange(2_000), 4)
    is_mild = rng.random(2_000) < 0.5
    log = pl.DataFrame({"episode": episode, "is_mild": is_mild, "action": rng.random(2_000) < 0.1 + 0.8 * is_mild})
    log = log.with_columns(reward=rng.normal(is_mild, 0.1), done=step == 3)
    dataset = read_dataset(log, DatasetLayout("action", "reward", episode="episode", terminal="done"))
    inputs, folds = PolicyInputs(dataset, seed=0), Folds(dataset, seed=0)
    one_leaf = CrossFittedModel(make_frozen_forest(1, 1, 2, 0), np.zeros((2_000, 2)))
    partition = partition_states(dataset, inputs, one_leaf, clone_behavior(dataset, inputs, folds.shuffled_rows, 0))
    partition = partition._replace(top_columns=np.zeros((2_000, 1)))  # no value correction can use the feature
    estimator = StitchingEstimator(RegressionAdjustment(dataset), folds, np.zeros(2_000), partition)
    assert estimator.estimate_gain(np.ones(2_000)).gain == pytest.approx(0, abs=0.2)  # a raw comparison gives 1.6


def test_the_better_of_two_opposite_arms_needs_a_two_sided_test_at_five_percent():
    terms = np.random.default_rng(0).normal(size=4_000) / math.sqrt(4_000)
    first, second = (GainEstimate(0.0, sign * terms, 0.0, 1.0, 4_000) for sign in (1, -1))
    assert first.compute_interval([second]).high == pytest.approx(1.96, rel=0.04)
