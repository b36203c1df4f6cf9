"""Which candidate `fit` selects, on logs whose best policy is known."""

import json
import runpy

import numpy as np
import polars as pl
import pytest

import qforest
from qforest.cli import run_command
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.offline.candidates import Candidate
from qforest.offline.estimators.base import GainEstimate
from qforest.offline.inputs import PolicyInputs
from qforest.offline.selection import select_candidate
from tests.policy.export.runners import run_c, run_onnx, run_python

COLUMNS = {"action": "action", "reward": "reward", "independent": True}


def make_trial(compute_effects, seed=0):
    """Return a randomized trial of three arms. `compute_effects(x)` is what arm "c" adds."""
    rng = np.random.default_rng(seed)
    x, actions = rng.uniform(-1, 1, 1_500), rng.choice(["a", "b", "c"], 1_500)
    return pl.DataFrame(
        {"x": x, "action": actions, "reward": rng.normal(5 + compute_effects(x) * (actions == "c"), 0.5)}
    )


@pytest.mark.parametrize(
    ("compute_effects", "kinds"),
    [
        (lambda x: 0.3 + 0 * x, {"constant"}),
        (lambda x: 2 * x, {"linear", "forest"}),
        (lambda x: np.where(abs(x) < 0.5, 1, -1), {"forest"}),
    ],
)
def test_a_model_is_selected_only_if_it_beats_the_constant(compute_effects, kinds):
    policy = qforest.fit(log := make_trial(compute_effects), **COLUMNS)
    assert policy.report.selected in kinds
    assert np.mean((policy.predict(log) == "c") == (compute_effects(log["x"].to_numpy()) > 0)) > 0.93
    assert ("Changed" in str(policy.report)) == (kinds != {"constant"})  # a column of the table of rules
    assert policy.values(log)[:, 0].mean() == pytest.approx(5, abs=0.1)


def test_the_interval_allows_for_an_arm_that_the_winner_leads_by_chance():
    """The better of two equal arms has z = 2.3 in 2% of trials. Its bound is then still that of a two-sided test."""
    terms = np.random.default_rng(0).normal(size=4_000) / np.sqrt(4_000)
    arms = [Candidate("constant", GainEstimate(2.3 * sign, sign * terms, 0.0, 1.0, 4_000), None) for sign in (1, -1)]
    assert select_candidate(arms, True, None).gain.low == pytest.approx(2.3 - 1.96, abs=0.08)


def test_a_constant_is_not_extrapolated_to_states_that_never_take_its_action():
    log = make_trial(lambda x: 1).filter((pl.col("action") != "c") | (pl.col("x") > -0.85))
    policy = qforest.fit(log, **COLUMNS)
    assert policy.report.selected == "constant"
    assert (policy.predict([[-0.99], [-0.9], [-0.8], [0.99]]) == "c").tolist() == [False, False, True, True]
    expected_gain = (log["x"] > -0.85).mean() - (log["action"] == "c").mean()
    assert policy.report.gain.estimate == pytest.approx(expected_gain, abs=0.04)
    assert "'c' wherever the log supports it" in policy.report.headline


def test_a_randomized_trial_gives_a_true_constant_despite_chance_bounds():
    noise = np.random.default_rng(1).normal(size=(1_500, 30))
    log = make_trial(lambda x: 1).hstack(pl.DataFrame(noise))
    dataset = read_dataset(log, DatasetLayout(**COLUMNS))
    inputs = PolicyInputs(dataset, seed=0)
    assert not inputs.support.action_masks.all()
    assert inputs.constant_support.action_masks.all()


def test_a_partial_mask_applies_to_tables_rows_exports_and_the_weighted_report(tmp_path):
    log = make_trial(lambda x: 1).with_columns(allowed_c=pl.col("x") > 0, count=1 + 4 * (pl.col("action") == "c"))
    log = log.filter(pl.col("allowed_c") | (pl.col("action") != "c"))
    (fitted := qforest.fit(log, weight="count", **COLUMNS)).save(tmp_path / "policy.qf")
    policy = qforest.load(tmp_path / "policy.qf")
    actions = policy.predict(log)
    assert np.mean((actions == "c") == log["allowed_c"].to_numpy()) > 0.99
    with pytest.raises(qforest.QForestError, match=r"missing: allowed_c\."):
        policy.predict(log.drop("allowed_c"))
    qforest.export(policy, tmp_path / "policy.py")
    for select_action in (policy, lambda row: policy.predict([row])[0], runpy.run_path(tmp_path / "policy.py")["act"]):
        masks = {}, {"allowed_c": 1}, {"allowed_c": 0}, {"Allowed C": "false"}
        assert [select_action({"x": 0.5} | mask) == "c" for mask in masks] == [True, True, False, False]
        with pytest.raises((qforest.QForestError, ValueError), match="allowed_c is None, and must be 0 or 1"):
            select_action({"x": 0.5, "allowed_c": None})
    is_departure, weights = actions != log["action"].to_numpy(), log["count"]
    assert fitted.report.departures == pytest.approx(np.average(is_departure, weights=weights))
    support_table = next(each for each in fitted.report.sections if each.title == "Action support").parts[1]
    _, forbidden, unevaluable, bounds = support_table.rows[2]
    assert (forbidden, bounds) == (f"{np.average(~log['allowed_c'], weights=weights):.0%}", "")
    assert unevaluable in ("0%", "1%")  # the propensity model blurs the boundary of the mask


def test_a_randomizer_is_not_cloned_and_no_gain_is_claimed():
    report = qforest.fit(make_trial(lambda x: 0), **COLUMNS).report
    assert (report.selected, report.imitates) == ("constant", False)
    assert report.gain.low < 0 < report.gain.high
    assert "cannot show a gain for sure" in report.headline


def test_a_log_with_no_features_gives_the_arm_means_and_a_policy_that_exports(tmp_path):
    policy = qforest.fit(log := make_trial(lambda x: 0.3).drop("x"), **COLUMNS)
    means = log.group_by("action").mean().sort("action")["reward"].to_list()
    for key in ("raw", "adjusted"):
        assert [each[key] for each in policy.report.to_json()["actions"]] == pytest.approx(means, abs=0.005)
    low, high = policy.report.to_json()["actions"][0]["interval"]
    assert (high - low) / 2 == pytest.approx(1.645 * 0.5 / np.sqrt((log["action"] == "a").sum()), rel=0.1)
    assert str(policy.report).splitlines()[2] == "Outcome by action"
    policy.save(tmp_path / "policy.qf")
    restored = qforest.load(tmp_path / "policy.qf")
    assert (restored({}), set(restored.predict(log))) == ("c", {"c"})
    assert list(next(run_python(restored, tmp_path, np.empty((1, 0)), None))) == ["c"]
    for run_export in (run_c, run_onnx):
        assert list(run_export(restored, tmp_path, np.zeros((1, 1)), None)[0]) == [2]


def test_a_continuous_action_is_answered_as_a_number_near_the_optimum(tmp_path, capsys):
    rng = np.random.default_rng(0)
    x, doses = rng.uniform(-1, 1, 2_000), rng.uniform(10, 30, 2_000)
    log = pl.DataFrame({"x": x, "dose": doses, "reward": rng.normal(-((doses - 20 - 4 * x) ** 2), 5)})
    options = COLUMNS | {"action": "dose"}
    policy = qforest.fit(log, **options)
    answers = policy.predict(log)
    assert np.mean((answers - 20 - 4 * x) ** 2) < 0.5
    assert type(policy({"x": 1e6})) is float
    assert 10 <= policy({"x": -1e6}) <= 30
    assert "about" in str(policy.report)
    estimate = qforest.evaluate_policy_offline(lambda row, _: 20 + 4 * row["x"], log, **options)
    assert estimate.value == pytest.approx(0, abs=1.5)  # the bins smooth the maximum
    assert np.isnan(qforest.evaluate_policy_offline(lambda *_: 31, log.head(300), **options).value)
    policy.save(tmp_path / "policy.qf")
    for run_export in (run_python, run_c, run_onnx):
        exported, _ = run_export(qforest.load(tmp_path / "policy.qf"), tmp_path, x[:50, None].copy(), None)
        assert exported.ravel() == pytest.approx(answers[:50])
    log.head(3).write_csv(tmp_path / "new.csv")
    assert run_command(["predict", str(tmp_path / "policy.qf"), str(tmp_path / "new.csv")]) == 0
    assert capsys.readouterr().out.startswith("x,dose,reward,recommended_dose\n")
    json.dumps(policy.report.to_json(), allow_nan=False)


@pytest.mark.parametrize(("offset", "terminal_fraction"), [(100, 1), (-100, 0.5)])
def test_a_constant_in_the_rewards_of_equal_episodes_changes_no_decision(offset, terminal_fraction):
    rng, (episode, step) = np.random.default_rng(0), np.divmod(np.arange(2_000), 10)
    x, actions = rng.random(2_000), rng.integers(2, size=2_000)
    log = pl.DataFrame({"episode": episode, "x": x, "action": actions, "reward": offset + (actions == (x > 0.5))})
    log = log.with_columns(done=(step == 9) & (episode < 200 * terminal_fraction))
    policy = qforest.fit(log, action="action", reward="reward", episode="episode", terminal="done")
    assert (accuracy := np.mean(policy.predict(log) == (x > 0.5))) > 0.95
    assert policy.report.gain.low < 10 * (accuracy - 0.5) < policy.report.gain.high
