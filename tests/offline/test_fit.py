import dataclasses
import json
import pickle

import gymnasium
import numpy as np
import polars as pl
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import qforest
from qforest import QForestError
from qforest.cli import run_command
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.envs import maintenance
from qforest.offline.behavior_features import fit_discriminant_projections
from qforest.offline.confounding.adjustment import RegressionAdjustment
from qforest.offline.cross_fitting import cross_fit
from qforest.offline.estimators.stitching import StitchingEstimator
from qforest.offline.folds import Folds, group_duplicate_episodes
from qforest.offline.horizon import resolve_episode_boundaries
from qforest.offline.inputs import compute_support_bounds
from qforest.offline.nuisances.q_learning import StatePartition
from tests.browser import inspect_in_chromium
from tests.offline.logs import (
    OFFER_COLUMNS,
    OFFER_LABELS,
    compute_mean_profits,
    fit_inventory_policy,
    fit_offer_policy,
    make_offer_log,
)
from tests.offline.problems import CartPoleProblem, DebtProblem, InventoryProblem
from tests.problems import SPECIAL_CHARACTER_NAMES, Corridor

RECORDED_COLUMNS = {
    "action": "action",
    "reward": "reward",
    "episode": "episode",
    "order": "step",
    "terminal": "terminated",
}
MAINTENANCE_ENV = "qforest/Maintenance-v0"


def apply_wear_threshold(observation, _):
    return int(observation[0] > 150e-6)


@pytest.fixture(scope="module")
def maintenance_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "machines.csv"
    qforest.evaluate(apply_wear_threshold, MAINTENANCE_ENV, 100, explore=0.1, log=path, baselines=False)
    return path


@pytest.fixture(scope="module")
def policy(maintenance_log):
    return qforest.fit(maintenance_log, **RECORDED_COLUMNS)


def evaluate_mean_return(policy, env=MAINTENANCE_ENV, **options):
    return qforest.evaluate(policy, env, 200, seed=10_000, baselines=False, **options).mean


def test_policy_outperforms_behavior_policy_by_the_reported_gain(policy):
    logged = evaluate_mean_return(apply_wear_threshold, explore=0.1)
    learned, best = evaluate_mean_return(policy), evaluate_mean_return(maintenance.reference_policy)
    assert learned - logged > 0.5 * (best - logged)
    assert 0 < policy.report.gain.low < learned - logged < policy.report.gain.high
    assert policy.report.headline.startswith("The policy should raise reward by about")
    assert "<p>The policy should raise reward by about" in policy.report._repr_html_()


def test_policy_takes_best_supported_action_and_uses_missing_values():
    policy, test_log = fit_offer_policy(), make_offer_log(seed=1)
    profits = compute_mean_profits(*(test_log[name].to_numpy() for name in ("size", "channel", "age")))
    profits[test_log["size"].to_numpy() > 0.5, 2] = -np.inf
    chosen = policy.predict(test_log)
    assert np.mean(chosen == np.take(OFFER_LABELS, profits.argmax(axis=1))) > 0.93
    assert "gift" not in chosen[test_log["size"].to_numpy() > 0.5]
    assert (
        policy.report.gain.low < profits.max(axis=1).mean() - test_log["profit"].mean() < policy.report.gain.high + 0.03
    )
    row = {"Size": 0.9, "channel": "SHOP", "age": 40, "name": "extra"}
    assert [policy(row), policy(row | {"age": None}), policy(row, {"action_mask": [1, 0, 0]})] == [
        "none",
        "coupon",
        "coupon",
    ]
    with pytest.raises(QForestError, match="channel is 1, and must be one of shop, web"):
        policy(row | {"channel": 1})


@pytest.mark.parametrize("seed", [0, 400, 800])
def test_policy_avoids_termination_and_gain_counts_the_extra_steps(seed, tmp_path):
    qforest.evaluate(lambda *_: 0, Corridor(), 200, seed, explore=1, log=tmp_path / "log.csv", baselines=False)
    policy = qforest.fit(
        pl.read_csv(tmp_path / "log.csv").with_columns(reward=pl.col("reward") * 0 + 1), **RECORDED_COLUMNS
    )
    assert evaluate_mean_return(policy, Corridor()) > 15  # random actions return 9
    assert 0 < policy.report.gain.low < 20 - policy.report.logged_return < policy.report.gain.high < 6


def test_fit_learns_delayed_reward_from_a_single_episode():
    rng = np.random.default_rng(0)
    is_sown = rng.random(3_000) < 0.5  # it costs 1, and gives a reward of 3 one step later
    stream = pl.DataFrame({"is_ripe": np.roll(is_sown, 1), "sow": is_sown, "profit": 3 * np.roll(is_sown, 1) - is_sown})
    policy = qforest.fit(stream, action="sow", reward="profit")
    assert policy({"is_ripe": False}) is True
    assert policy.report.gain.estimate / policy.report.dataset.episode_lengths.mean() == pytest.approx(1, abs=0.1)
    myopic_policy = qforest.fit(stream, action="sow", reward="profit", gamma=0)  # it ignores the delayed reward
    assert myopic_policy({"is_ripe": False}) is False


@pytest.mark.parametrize("age_weight", [0, 0.01], ids=["a threshold", "a linear score"])
def test_fit_falls_back_to_behavior_cloning_without_a_gain(age_weight, caplog):
    log, rng = make_offer_log(row_count=1_500).drop_nans("age"), np.random.default_rng(1)
    logged_actions = np.where(log["size"] + age_weight * (log["age"] - 50) > 0.6, "call", "wait")
    policy = qforest.fit(log.with_columns(offer=logged_actions, profit=rng.normal(size=len(log))), **OFFER_COLUMNS)
    assert policy.report.imitates
    assert np.mean(policy.predict(log) == logged_actions) > 0.99
    assert policy.report.headline.startswith("The log is too short to trust")
    assert "cannot show a gain" in caplog.text


def test_policy_is_invariant_to_file_format_and_row_and_column_order(maintenance_log, policy, tmp_path):
    log = pl.read_csv(maintenance_log)
    days = (pl.date(2024, 1, 1) + pl.duration(weeks="step")).dt.strftime("%d.%m.%Y")
    other = log.with_columns(step=days).sample(fraction=1, shuffle=True, seed=0)[log.columns[::-1]]
    (tmp_path / "log.csv").write_text(other.write_csv(separator=";", decimal_comma=True), "utf-16")
    assert np.array_equal(qforest.fit(tmp_path / "log.csv", **RECORDED_COLUMNS).values(log), policy.values(log))


def test_saved_and_pickled_policies_keep_support_bounds_and_drop_the_dataset(tmp_path):
    log = make_offer_log().vstack(
        pl.DataFrame([[0.987654, "web", 61.25, "rare", 1.0]], make_offer_log().schema, orient="row")
    )
    policy = qforest.fit(log, **OFFER_COLUMNS)
    policy.save(tmp_path / "policy.qf")
    for restored in (qforest.load(tmp_path / "policy.qf"), pickle.loads(pickle.dumps(policy))):
        assert type(restored) is qforest.Policy
        assert np.array_equal(restored.values(log), policy.values(log))
    assert "rare" not in policy.predict(log)
    assert (policy.support_bounds.action_min[policy.actions.encode_action("rare")] > 1e20).all()


def test_support_bounds_apply_only_where_chance_cannot_explain_the_range():
    x = np.random.default_rng(0).random((5_000, 30)).astype(np.float32)
    bounds = compute_support_bounds(x, ((x[:, 0] > 0.7) & (x[:, 1] * 1000 % 1 < 0.1)).astype(int), 2, x[:0])
    assert bounds.action_min[1, 0] == pytest.approx(0.7, abs=0.02)
    assert (bounds.action_min[1] > bounds.column_min).sum() + (bounds.action_max[1] < bounds.column_max).sum() <= 3


def test_projection_is_fishers_discriminant_unless_one_column_suffices():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(5_000, 4)) * [1, 5, 0.1, 1]).astype(np.float32)
    actions = np.digitize(x @ [1, 0.2, -10, 0] + rng.normal(size=len(x)), [-1, 1])
    (weights,) = fit_discriminant_projections(x, actions, 3)
    expected = LinearDiscriminantAnalysis().fit(x[:, :3], actions).scalings_[:, 0]
    assert weights / weights[0] == pytest.approx([*expected / expected[0], 0], rel=0.01)
    x[:, 1] = x[:, 0] + rng.normal(size=len(x))
    assert not len(fit_discriminant_projections(x, (x[:, 0] > 0).astype(int), 2))


@pytest.mark.parametrize(("row_count", "seed"), [(10_000, 1009), (5_000, 1001)])
def test_policy_uses_the_sum_that_the_behavior_policy_regulates(row_count, seed):
    """In these logs, small pipeline orders imply a high stock. A policy that relies on that lets the stock drift."""
    policy, problem = fit_inventory_policy(row_count, seed), InventoryProblem()
    weights, scales = policy.support_bounds.projections[0], policy.columns["scale"]
    assert weights * scales / scales[0] == pytest.approx(np.full(3, weights[0]), rel=0.1)
    learned = problem.compute_mean_return(lambda states, _: problem.adapt_policy(policy)(states), 100)
    assert learned > problem.compute_mean_return(problem.make_behavior_policy("habit", 100, 0), 100)


def test_stitching_interval_covers_exact_gain_with_arbitrary_values():
    """Each reward is 1, and `stay` never terminates. A logged step terminates with probability 1/4; the limit is 6."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(2_000):
        for step in range(6):
            is_stay, is_terminal = (draw := rng.random()) < 0.5, draw > 0.75
            rows.append((episode, step, rng.random(), "stay" if is_stay else "try", 1.0, is_terminal))
            if is_terminal:
                break
    frame = pl.DataFrame(rows, ["episode", "step", "noise", "action", "reward", "terminated"], orient="row")
    dataset = dataclasses.replace(read_dataset(frame, DatasetLayout(**RECORDED_COLUMNS)), covariates=())
    slots = np.zeros((len(dataset), 1), np.uint16)
    one_leaf = StatePartition(slots, dataset.features, dataset.action_masks, np.full(len(dataset), 0.5))
    values, stay_actions = 5 * dataset.features[:, 0], np.zeros(len(dataset), int)
    estimator = StitchingEstimator(RegressionAdjustment(dataset), Folds(dataset, 0), values, one_leaf)
    gain = estimator.estimate_gain(stay_actions).compute_interval()
    assert gain.low < 6 - (1 - 0.75**6) / 0.25 < gain.high < gain.low + 2


def test_pretraining_on_a_log_speeds_up_online_learning(maintenance_log, tmp_path):
    env, log = "MountainCar-v0", tmp_path / "log.csv"
    qforest.evaluate(
        lambda observation, _: 2 * int(observation[1] >= 0), env, 60, explore=0.2, log=log, baselines=False
    )
    agent = qforest.ForestQ(env, seed=0).learn_from(log, **RECORDED_COLUMNS)
    assert (agent.steps, agent.episodes) == (0, 0)
    agent.save(tmp_path / "agent.qf")
    agents = qforest.resume(tmp_path / "agent.qf"), qforest.ForestQ(env, seed=0)
    pretrained, from_scratch = (
        qforest.evaluate(agent.learn(1_000).policy(), env, 10, baselines=False).mean for agent in agents
    )
    assert pretrained > -140 > from_scratch
    with pytest.raises(QForestError, match="no column named 'position'"):
        qforest.ForestQ(Corridor()).learn_from(maintenance_log, **RECORDED_COLUMNS)


def test_learn_from_bootstraps_only_from_allowed_actions():
    """Action 1 gives 10 in the first of two steps, and is forbidden in the second, so Q(first step, 1) = 10 + 1."""
    step = np.arange(4_000) % 2
    action = np.random.default_rng(0).integers(2, size=4_000) * (1 - step)
    columns = {"episode": np.arange(4_000) // 2, "step": step, "terminated": step == 1, "allowed_1": 1 - step}
    log = pl.DataFrame(columns | {"obs": step, "action": action, "reward": 1.0 + 9 * action, "allowed_0": 1})
    spaces = {"observation_space": gymnasium.spaces.Discrete(2), "action_space": gymnasium.spaces.Discrete(2)}
    policy = qforest.ForestQ(**spaces, seed=0, gamma=1).learn_from(log, **RECORDED_COLUMNS).policy()
    assert policy.q_values(0) == pytest.approx([2, 11], abs=0.3)
    assert policy.origin.uses_masks


def test_explain_accepts_fitted_policy_with_env_or_table_with_missing_values(policy):
    in_simulator = qforest.explain(policy, MAINTENANCE_ENV, max_rules=1, episodes=5)
    assert next(iter(in_simulator.importances)) == "wear_m"
    explanation = qforest.explain(fit_offer_policy(), table=make_offer_log(), at={"size": 0.9, "age": ""}, max_rules=6)
    assert explanation.agreement > 0.85
    assert "age is unknown" in str(explanation) or "age is known" in str(explanation)
    assert "not tried here in the log" in str(explanation)
    with pytest.raises(QForestError, match="The log has the feature 'wear_m'"):
        qforest.evaluate(policy, "CartPole-v1")


def test_command_saves_policy_and_report_with_escaped_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_offer_log(("none", "<script>alert(1)</script>", "=gift")).rename(
        {"size": SPECIAL_CHARACTER_NAMES[0]}
    ).write_parquet("log.parquet")
    (tmp_path / "log.qf").write_text("another policy")
    command = ["fit", "log.parquet", "--action", "offer", "--cost", "profit", "--independent"]
    assert run_command([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["path"], result["report"], result["imitates"]) == ("log-2.qf", "log-2-report.html", False)
    assert result["interval"][0] < result["gain"] < result["interval"][1]
    assert qforest.load("log-2.qf")({SPECIAL_CHARACTER_NAMES[0]: 0.9, "channel": "web", "age": 30}) == "none"
    page = inspect_in_chromium(tmp_path / "log-2-report.html")
    assert "should lower profit" in page["text"]
    assert "<script>alert(1)</script>" in page["text"]
    assert (len(page["images"]), page["fetched"], page["overflow"]) == (2, 0, 0)
    assert run_command([*command, "--features", "age,chanel"]) == 2
    assert "Did you mean channel?" in capsys.readouterr().err


def test_observable_time_limit_counts_as_termination_and_interval_covers_gain():
    problem = DebtProblem()
    policy = qforest.fit(problem.make_log("operators", 50_000, 0), **problem.layout)
    score = problem.compute_score(problem.adapt_policy(policy))
    true_gain = (score - problem.compute_behavior_score("operators")) * problem.return_range
    assert "treated as terminated there" in policy.report.headline
    assert 0 < policy.report.gain.low < true_gain < policy.report.gain.high


def test_fixed_horizon_episodes_are_stitched_by_timestep():
    """Only the action at timestep 4 matters. Action 1 then has reward 1, and the log took it half the time."""
    rng, (season, day) = np.random.default_rng(0), np.divmod(np.arange(6_000), 10)
    actions = rng.integers(2, size=6_000)
    log = pl.DataFrame({"episode": season, "step": day, "day": day, "action": actions, "terminated": day == 9})
    log = log.with_columns(reward=(day == 4) * actions + 5 + rng.normal(0, 0.1, 6_000))
    gain = qforest.fit(log, **RECORDED_COLUMNS).report.gain
    assert 0.3 < gain.low < 0.5 < gain.high < 0.8


def test_time_limit_of_continuing_task_does_not_count_as_termination(maintenance_log):
    log = pl.read_csv(maintenance_log).with_columns(week=pl.col("step"))
    dataset = resolve_episode_boundaries(read_dataset(log, DatasetLayout(**RECORDED_COLUMNS)))
    assert not dataset.terminated.any()
    assert "say so with --terminal" in dataset.warning


def test_predict_warns_of_feature_far_outside_logged_range(tmp_path, capsys):
    fit_offer_policy().save(tmp_path / "offers.qf")
    make_offer_log(seed=1).head(7).with_columns(size=10 + pl.col("size")).write_csv(tmp_path / "new.csv")
    assert (
        run_command(["predict", str(tmp_path / "offers.qf"), str(tmp_path / "new.csv"), "-o", str(tmp_path / "o.csv")])
        == 0
    )
    assert capsys.readouterr().err.splitlines()[:-1] == [
        "In 7 of 7 rows, size is far outside the log's range. Check its units."
    ]


@pytest.mark.parametrize("length", [1, 20])
def test_duplicate_episodes_do_not_narrow_the_interval(length):
    """If four copies of each episode counted as independent samples, the interval would be half as wide."""
    rng, rows = np.random.default_rng(0), np.arange(2_000)
    columns = {name: rng.normal(size=2_000).round(2) for name in ("x", "y", "reward")}
    log = pl.concat([pl.DataFrame(columns | {"step": rows % length, "action": rng.integers(3, size=2_000)})] * 4)
    log = log.with_columns(episode=np.arange(8_000) // length, terminated=length == 1)
    assert np.array_equal(
        group_duplicate_episodes(read_dataset(log, DatasetLayout(**RECORDED_COLUMNS))),
        np.tile(np.arange(2_000 // length), 4),
    )
    datasets = (read_dataset(frame, DatasetLayout(**RECORDED_COLUMNS)) for frame in (log.head(2_000), log))
    fits = (cross_fit(dataset, None, 0, lambda _: None) for dataset in datasets)
    original, duplicated = (
        fit.estimator.estimate_gain(fit.forest_model.values.argmax(axis=1)).compute_interval() for fit in fits
    )
    assert (duplicated.high - duplicated.low) / (original.high - original.low) == pytest.approx(1, abs=0.2)


def test_episodes_equal_by_chance_are_not_duplicates(tmp_path):
    qforest.evaluate(lambda *_: 1, "FrozenLake-v1", 2_000, explore=0.2, log=tmp_path / "lake.csv", baselines=False)
    dataset = read_dataset(tmp_path / "lake.csv", DatasetLayout(**RECORDED_COLUMNS, features=["obs"]))
    assert np.array_equal(group_duplicate_episodes(dataset), np.arange(2_000))


@pytest.mark.parametrize("sentinel", [9_999_999_999, -1e30])
def test_frequent_sentinel_value_does_not_reduce_feature_precision(sentinel):
    rng = np.random.default_rng(0)
    size, is_missing, offer = rng.random(2_000), rng.random(2_000) < 0.6, rng.integers(2, size=2_000)
    profit = (offer == (size > 0.5)) * ~is_missing + rng.normal(0, 0.1, 2_000)
    log = pl.DataFrame({"size": np.where(is_missing, sentinel, size), "offer": offer, "profit": profit})
    assert np.mean((qforest.fit(log, **OFFER_COLUMNS).predict(log) == (size > 0.5))[~is_missing]) > 0.9


@pytest.mark.usefixtures("blank_plots")
def test_command_reads_code_page_and_does_not_overwrite_existing_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = make_offer_log(("нет", "купон", "подарок"), row_count=400).with_columns(total=2 * pl.col("profit"))
    (tmp_path / "log.csv").write_text(log.write_csv(), "cp1251")
    (tmp_path / "log-report.html").write_text("my notes")
    command = "fit log.csv --action offer --reward profit --independent --json --encoding cp1251 --exclude total,age"
    assert run_command(command.split()) == 0
    assert json.loads(capsys.readouterr().out)["report"] == "log-report-2.html"
    assert (tmp_path / "log-report.html").read_text() == "my notes"
    policy = qforest.load("log.qf")
    assert (policy.observations.names, policy.actions.labels) == (["size", "channel"], ["купон", "нет", "подарок"])


def test_an_estimate_beyond_the_feasible_returns_does_not_select_its_policy():
    problem = CartPoleProblem()  # on this log, the linear policy's estimate is several times the longest episode
    report = qforest.fit(problem.make_log("operators", 2_000, 2000), **problem.layout).report
    assert report.selected != "linear"
    assert report.estimate.value <= problem.horizon
