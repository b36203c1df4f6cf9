import importlib.util
import re

import numpy as np
import pytest
from scipy import stats

from qforest.cli import run_command
from qforest.experiments.reproduce.paper import sections
from qforest.experiments.reproduce.paper.design import BLACKJACK, CARTPOLE, LUNAR_LANDER, RunSize
from qforest.experiments.restart import run_restart
from qforest.experiments.results import SeriesResult
from tests.experiments.helpers import make_restart

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["stable_baselines3", "Box2D"])), reason="needs the deep and box2d extras"
)


@pytest.mark.parametrize(
    ("design", "episodes"), [(BLACKJACK, 30), (CARTPOLE, 3), (LUNAR_LANDER, 1)], ids=["1", "2", "3"]
)
def test_each_agent_runs_and_is_scored_on_unshaped_rewards(design, episodes):
    plotted_labels = {arm.label for arm in (design.rl_orf_arm, design.dqn_arm, *design.extra_arms)}
    for series in design.make_series(RunSize(episodes, 1), seed=0):
        if series.agent_spec.label in plotted_labels:
            restart = run_restart(series, 0)
            assert len(restart.episodes) == episodes
            if design is CARTPOLE:
                assert restart.episodes["return"].sum() == restart.steps


@pytest.mark.usefixtures("plots_without_layout")
def test_the_report_has_every_figure_and_table_of_the_supplement(tmp_path, monkeypatch, capsys):
    rng, scores = np.random.default_rng(0), {}

    def generate_results(study, *_, **__):
        """Yield synthetic results with a mean return of 100 for RL-ORF and 0 for the other agents."""
        for series in study:
            center = 100 * (series.agent_spec.agent_name == "rl-orf")
            scores[series.env_factory.label, series.agent_spec.label] = values = rng.normal(
                center, 1, series.restart_count
            )
            yield SeriesResult(series, [make_restart(0, np.full(series.config.episodes, value)) for value in values])

    monkeypatch.setattr(
        sections, "run_study", lambda *arguments, **options: list(generate_results(*arguments, **options))
    )
    assert run_command(["reproduce", "paper", "--restarts=6", "-o", str(tmp_path)]) == 0
    text = (tmp_path / "results.md").read_text(encoding="utf-8")

    assert re.findall(r"\]\((figure-\d)\.png\)", text) == [f"figure-{number}" for number in range(1, 8)]
    assert len(list(tmp_path.glob("figure-*.png"))) == 7
    assert re.findall(r"^Table (\d)\. ", text, re.MULTILINE) == list("123456")
    assert "This run has 6 restarts of every setting" in text
    welch = stats.ttest_ind(*(scores[BLACKJACK.env, arm.label] for arm in (BLACKJACK.rl_orf_arm, BLACKJACK.dqn_arm)))
    assert f"| 1,000 | 6 and 6 | {welch.statistic:,.1f} |" in text
    statuses = dict(re.findall(r"^\| (.*?) \| .* \| (holds|contradicted|open) \|$", text, re.MULTILINE))
    assert statuses["Table 6: RL-ORF beats DQN at episode 1,000."] == "holds"
    assert statuses["Figure 7: DQN beats RL-ORF at episode 300."] == "contradicted"
    assert "Table 6: RL-ORF beats DQN" in capsys.readouterr().out


@pytest.mark.usefixtures("blank_plots")
def test_user_files_are_kept_and_earlier_outputs_are_overwritten(tmp_path, monkeypatch, capsys):
    def make_results(study, *_, **__):
        return [SeriesResult(series, [make_restart(0, np.zeros(series.config.episodes))]) for series in study]

    monkeypatch.setattr(sections, "run_study", make_results)
    user_paths = [tmp_path / name for name in ("index.html", "figure-7.png", "results.md", "scores.csv")]
    for path in user_paths:
        path.write_text("my own work")
    for _ in range(2):
        assert run_command(["reproduce", "lunar-lander", "-o", str(tmp_path)]) == 0
    assert {path.read_text() for path in user_paths} == {"my own work"}
    assert set(tmp_path.iterdir()) == {*user_paths, *(path.with_stem(f"{path.stem}-2") for path in user_paths)}
    assert "](figure-7-2.png)" in (tmp_path / "results-2.md").read_text(encoding="utf-8")
    assert capsys.readouterr().out.endswith("index-2.html\n")


def test_the_default_size_is_printed_before_the_run(tmp_path, monkeypatch, capsys):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(sections, "run_study", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_command(["reproduce", "cartpole", "-o", str(tmp_path)])
    assert "This is a quick run" in capsys.readouterr().err


def test_size_and_restarts_options_are_mutually_exclusive(tmp_path, capsys):
    assert run_command(["reproduce", "cartpole", "--size=full", "--restarts=3", "-o", str(tmp_path)]) == 2
    assert "either --size or --restarts" in capsys.readouterr().err
