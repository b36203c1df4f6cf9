"""Metrics from an episode's last info: in evaluation, training, comparisons and TensorBoard's files."""

import csv

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qforest
from tests.problems import Corridor


class ReportingCorridor(Corridor):
    """Its info has the episode's return so far, as `total`, and values that are not finite numbers."""

    def reset(self, *, seed=None, options=None):
        self.total = 0.0
        return super().reset(seed=seed)

    def step(self, action):
        *result, _ = super().step(action)
        self.total += result[1]
        return *result, {
            "total": self.total,
            "label": "high",
            "ratio": np.float32([np.nan if self.position < 1 else 2]),  # Gymnasium batches only values of one shape
        }


def test_evaluation_reports_the_last_value_of_each_episode_for_each_baseline():
    result = qforest.evaluate(lambda *_: 1, ReportingCorridor(), 10, metrics=["total"])
    for evaluation in (result, *result.baselines):
        assert evaluation.metrics["total"].values.tolist() == evaluation.returns.tolist()
    expected = stats.ttest_1samp(result.returns, 0).confidence_interval()
    assert result.to_json()["metrics"]["total"]["interval"] == pytest.approx(list(expected))
    assert "Mean total at the end of an episode:" in str(result)


def test_a_metric_has_a_paired_difference_from_a_rule():
    result = qforest.evaluate(lambda *_: 1, ReportingCorridor(), 10, baselines={"left": lambda *_: 0}, metrics="total")
    expected = result.differences["left"]  # the metric is the return
    assert result.to_json()["metrics"]["total"]["differences"]["left"] == expected.to_json()
    assert f"  The paired difference from left is {expected}." in str(result).splitlines()


def test_a_nan_is_left_out_of_the_mean():
    result = qforest.evaluate(lambda *_: 1, ReportingCorridor(), 20, metrics="ratio")
    assert [item["metrics"]["ratio"]["mean"] for item in result.to_json()["baselines"][1:]] == [2]
    assert f"(missing in {np.isnan(result.baselines[0].metrics['ratio'].values).sum()})" in str(result)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["fill_rate"], "fill_rate is not in the info .* has the keys 'total', 'label', 'ratio'"),
        (["label"], r"info\['label'\] must be one number, got 'high'"),
        ([3], "metrics must list keys of info"),
    ],
)
def test_an_invalid_metric_is_rejected_before_the_budget_is_spent(metrics, message):
    with pytest.raises(qforest.QForestError, match=message):
        qforest.evaluate(lambda *_: 1, ReportingCorridor(), metrics=metrics)
    with pytest.raises(qforest.QForestError, match=message):
        qforest.ForestQ(ReportingCorridor()).learn(10**9, metrics=metrics)
    with pytest.raises(qforest.QForestError, match=message):
        qforest.compare(ReportingCorridor, "forest-q", steps=10**9, metrics=metrics)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_training_records_the_metric_of_each_episode(mode):
    env = SyncVectorEnv([ReportingCorridor] * 2, autoreset_mode=mode) if mode else ReportingCorridor()
    history = qforest.ForestQ(env, seed=0).learn(episodes=8, metrics=["total"]).history
    assert history.metrics["total"] == pytest.approx(history.returns)


def test_episodes_without_a_metric_are_blank_in_the_csv_of_a_resumed_agent(tmp_path):
    agent = qforest.ForestQ(ReportingCorridor(), seed=0).learn(episodes=1).learn(episodes=1, metrics=["total"])
    agent.save(tmp_path / "agent.qf")
    qforest.resume(tmp_path / "agent.qf", ReportingCorridor()).learn(episodes=1).history.write_csv(tmp_path / "run.csv")
    with (tmp_path / "run.csv").open() as file:
        assert [row["total"] for row in csv.DictReader(file)] == ["", str(agent.history.returns[1]), ""]


@pytest.mark.usefixtures("in_process_worker", "blank_plots")
def test_compare_scores_a_metric_and_reuses_it(tmp_path):
    options = {"restarts": 2, "eval_episodes": 2, "metrics": ["energy_cost", "discomfort_kh"], "workers": 1}
    for reused_count in (0, 2):
        result = qforest.compare("qforest/HVAC-v0", "random", output=tmp_path, **options)
        cost, discomfort = (result.scores("random", metric=key) for key in options["metrics"])
        assert -cost - 2 * discomfort == pytest.approx(result.scores("random"))
        assert result.to_json()["reused_restarts"] == reused_count
    assert ",energy_cost," in (tmp_path / "scores.csv").read_text()


def test_tensorboard_reads_each_episode_and_evaluation_of_two_calls(tmp_path):
    agent = qforest.ForestQ(ReportingCorridor(), seed=0)
    callbacks = [
        qforest.TensorBoardCallback(tmp_path),
        qforest.EvaluationCallback(ReportingCorridor, metrics=["total"]),
    ]
    history = (
        agent.learn(700, callback=callbacks, metrics=["total"])
        .learn(1_500, callback=callbacks, metrics=["total"])
        .history
    )
    reader = EventAccumulator(str(tmp_path)).Reload()
    evaluations = [(evaluation.steps, evaluation.mean) for evaluation in history.evaluations]
    expected = dict.fromkeys(["train/return", "train/metrics/total"], np.column_stack([history.steps, history.returns]))
    expected |= dict.fromkeys(["evaluation/return", "evaluation/metrics/total"], np.array(evaluations))
    for tag, points in expected.items():
        np.testing.assert_allclose(sorted((event.step, event.value) for event in reader.Scalars(tag)), points, 1e-6)


def test_tensorboard_averages_the_episodes_of_a_compiled_loop(tmp_path):
    agent = qforest.QLearning(gymnasium.make("FrozenLake-v1"), seed=0)
    agent.learn(episodes=5_000, callback=qforest.TensorBoardCallback(tmp_path))
    lengths = [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("train/length")]
    assert np.mean(lengths) == pytest.approx(agent.steps / 5_000, rel=0.01)
    assert len(lengths) < 5_000
