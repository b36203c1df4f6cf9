"""Build the learning-curve figures and the test tables of the paper's supplement."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from qforest._core.files import choose_default_path
from qforest.experiments import statistics
from qforest.experiments.report.curves import add_legend, plot_learning_curves
from qforest.experiments.reproduce.paper.claims import ArmResults, LabeledClaims, TwoSampleTest
from qforest.experiments.reproduce.paper.design import TESTED_EPISODES, WINDOW, ExperimentArm, ExperimentDesign
from qforest.experiments.statistics import SignificanceResult, format_sample_sizes
from qforest.reporting.page import Plot, ReportTable


@dataclasses.dataclass(frozen=True)
class FigureBuilder:
    design: ExperimentDesign
    arm_results: ArmResults
    episode_count: int
    output_directory: Path

    def plot_settings(self, number: int, family: str, arms: Sequence[ExperimentArm]) -> Plot:
        return self._plot_arms(number, f"every setting of {family}", arms, show_bands=False)

    def plot_comparison(self, number: int, optimum: float | None = None) -> Plot:
        arms = [self.design.rl_orf_arm, self.design.dqn_arm, *self.design.extra_arms]
        plot = self._plot_arms(number, "RL-ORF against DQN", arms, show_bands=True)
        if optimum is not None:
            plot.figure.axes[0].axhline(optimum, color="black", linestyle=":", label=f"exact optimum, {optimum:.4f}")
            add_legend(plot.figure)
        return plot

    def make_normality_table(self, number: int, arms: Sequence[ExperimentArm]) -> ReportTable:
        rows = []
        for arm, episode in itertools.product(arms, self._tested_episodes):
            result = statistics.run_shapiro_wilk_test(self.arm_results.get_scores_at(arm, episode))
            rows.append([arm.label, f"{episode:,}", *_format_test_cells(result, "not normal")])
        caption = f"Table {number}. Shapiro-Wilk tests. A small p-value is evidence that the scores are not normal."
        return ReportTable(["learner", "episode", "restarts", "W", "p", "at 5%"], rows, caption, is_text=True)

    def make_test_table(
        self, number: int, test: TwoSampleTest, first: ExperimentArm, second: ExperimentArm
    ) -> ReportTable:
        results = {
            episode: test(*(self.arm_results.get_scores_at(arm, episode) for arm in (first, second)))
            for episode in self._tested_episodes
        }
        rows = [[f"{episode:,}", *_format_test_cells(result, "higher")] for episode, result in results.items()]
        name = next(iter(results.values())).test
        caption = f"Table {number}. {name}, one-sided: does “{first.label}” score higher than “{second.label}”?"
        return ReportTable(["episode", "restarts", "statistic", "p", "at 5%"], rows, caption, is_text=True)

    def make_scores_table(self) -> ReportTable:
        rows = []
        for arm in self.design.arms:
            restarts = self.arm_results.by_label[arm.label].restarts
            samples = (self.arm_results.get_scores_at(arm, episode) for episode in self._tested_episodes)
            means = (statistics.estimate_mean(sample).formatted_value for sample in samples)
            seconds = sum(restart.seconds for restart in restarts)
            rows.append([arm.label, f"{len(restarts):,}", *means, f"{seconds:,.1f}"])
        columns = ["learner", "restarts", *(f"episode {episode:,}" for episode in self._tested_episodes), "CPU s"]
        caption = "Mean scores with 95% intervals, and the process CPU time of all the restarts."
        return ReportTable(columns, rows, caption)

    def make_claims_table(self, heading: str, claims: LabeledClaims, caption: str) -> ReportTable:
        rows = [(statement, *claim.evaluate_claim(self.arm_results)) for statement, claim in claims.items()]
        return ReportTable([heading, "measured, with its 95% interval", "status"], rows, caption, is_text=True)

    @property
    def _tested_episodes(self) -> list[int]:
        return sorted({min(episode, self.episode_count) for episode in TESTED_EPISODES})

    def _plot_arms(self, number: int, subject: str, arms: Sequence[ExperimentArm], *, show_bands: bool) -> Plot:
        results = [self.arm_results.by_label[arm.label] for arm in arms]
        figure = plot_learning_curves(
            results, "episode", WINDOW, f"Figure {number}. {self.design.title}: {subject}", show_bands=show_bands
        )
        caption = f"Figure {number}. Returns in training: the mean over the restarts that the legend states"
        name = choose_default_path(self.output_directory / f"figure-{number}.png").stem  # results.md links to it
        return Plot(name, figure, caption + ", with a band of one standard error" * show_bands + ".")


def _format_test_cells(result: SignificanceResult, conclusion: str) -> list[str]:
    statistic = "-" if result.statistic is None else f"{result.statistic:,.{1 if abs(result.statistic) >= 100 else 3}f}"
    outcome = result.note or (conclusion if result.is_significant else "not significant")
    return [format_sample_sizes(result), statistic, result.formatted_value, outcome]
