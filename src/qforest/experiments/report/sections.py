"""Build the report sections of a comparison: a short form for the terminal, and a full form for the HTML page."""

import importlib.metadata
import platform
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from qforest.experiments.comparison import ComparisonResult, MetricSummary, PairwiseComparison
from qforest.experiments.report.curves import X_LABELS, XAxis, plot_learning_curves
from qforest.experiments.results import FinalPolicyMetric, SeriesResult, describe_reuse
from qforest.experiments.specs import AgentSpec, SeriesSpec, format_count
from qforest.experiments.statistics import RESAMPLE_COUNT, SIGNIFICANCE_LEVEL, IntervalEstimate, SignificanceResult
from qforest.reporting.page import Plot, ReportTable, Section

_MAX_LISTED_PAIRS = 10
_DIFFERENCE_COLUMN = "A − B (95%)"

_METHOD_SECTION = Section(
    "Statistical methods",
    [
        "Each restart trains a new agent from its own seed and gives one score. Final policies are evaluated on "
        "common seeds, so their scores are paired by restart number. A failed restart removes its pair. Training "
        "returns are unpaired.",
        "Confidence intervals are 95%: Student's for a mean or a paired difference, Welch's for an unpaired "
        f"difference, and from {RESAMPLE_COUNT:,} bootstrap resamples for the interquartile mean (IQM, the mean of the "
        "middle half). P(A > B) is the probability that a restart of A scores higher than one of B, with Wilson's "
        "interval if paired and a bootstrap interval if not. Bootstrap intervals tend to be too narrow with fewer than "
        "ten restarts.",
        "The verdict is a two-sided test on the final scores, with Holm's correction over every pair on every "
        "environment. For paired scores it is Wilcoxon's signed-rank test, or the paired t-test if there are too few "
        "restarts for a rank test to reject. For unpaired scores it is the Mann-Whitney U test. The significance level "
        f"is {SIGNIFICANCE_LEVEL:.0%}. A non-significant result does not show that two agents are equivalent.",
        "The one-sided tests ask whether A, the agent listed first, scores higher than B. They are not corrected for "
        "multiple comparisons, so they suit one prespecified hypothesis. The t-test assumes roughly normal scores, "
        "and a small Shapiro-Wilk p-value is evidence against that.",
    ],
)


def build_terminal_sections(comparison: ComparisonResult) -> list[Section]:
    """Return a section per environment, with the scores, the verdict and the tests for `at`, and then any failures."""
    final, *intermediate = comparison.metric_summaries
    sections = []
    for env in comparison.envs:
        estimates = (estimate for agent in final.get_agents(env) for estimate in (agent.mean, agent.interquartile_mean))
        parts: list[str | ReportTable] = [_build_score_table(final, env), *_merge_notes(estimates)]
        parts += _explain_missing_curves(comparison, env)
        parts += _build_difference_tables(final, env)
        parts += _describe_verdict(comparison, env)
        for summary in intermediate:
            if isinstance(summary.metric, FinalPolicyMetric):
                parts += _build_score_table(summary, env), *_build_difference_tables(summary, env)
            else:
                parts += _build_metric_tables(summary, env)
        sections.append(Section(env, parts))
    return sections + build_failure_sections(comparison.results, show_tracebacks=True)


def build_report_sections(comparison: ComparisonResult) -> list[Section]:
    """Return the sections of report.html: failures, verdicts, tables, learning curves, methods and provenance."""
    final, *intermediate = comparison.metric_summaries
    sections = build_failure_sections(comparison.results)
    for env in comparison.envs:
        verdict = *_describe_verdict(comparison, env), *_build_metric_tables(final, env)
        curves = _explain_missing_curves(comparison, env) or tuple(_build_curve_plots(comparison, env))
        sections += Section(f"{env}: verdict", verdict), Section(f"{env}: learning curves", curves)
        for summary in intermediate:
            sections.append(Section(f"{env}: {summary.metric.name}", _build_metric_tables(summary, env)))
    return [*sections, _METHOD_SECTION, build_provenance_section(comparison.results)]


def build_notebook_sections(comparison: ComparisonResult) -> list[Section]:
    """Return the terminal's sections, with each environment's learning curves by step."""
    sections = build_terminal_sections(comparison)
    for index, env in enumerate(comparison.envs):
        if not _explain_missing_curves(comparison, env):
            sections[index] = Section(env, [*sections[index].parts, *_build_curve_plots(comparison, env, ["steps"])])
    return sections


def build_failure_sections(results: Sequence[SeriesResult], *, show_tracebacks: bool = False) -> list[Section]:
    """Return a section on the failed restarts, if any. Tracebacks contain local paths, so shared pages omit them."""
    count = sum(len(result.failures) for result in results)
    parts = [f"{format_count(count, 'restart')} failed. The statistics exclude failures, which may bias scores upward."]
    for result in results:
        parts += (f"{message}\n{trace * show_tracebacks}".rstrip() for message, trace in result.describe_failures())
    return [Section("Failures", parts)] if count else []


def build_provenance_section(results: Sequence[SeriesResult]) -> Section:
    """Return the section with the settings, seeds and library versions that reproduce the study."""
    env_rows, agent_rows = {}, []
    versions = {"python": platform.python_version()}
    versions |= {library: importlib.metadata.version(library) for library in ("numpy", "numba", "scipy")}
    for result in results:
        series = result.series
        env_rows[result.env] = result.env, series.env_factory.description, series.config.describe_budget()
        agent_rows.append((result.agent, _format_settings(series.agent_spec), _format_seed_range(series)))
        versions |= series.agent_spec.versions
    parts: list[str | ReportTable] = [
        ReportTable(["environment", "source", "training budget per restart"], list(env_rows.values()), is_text=True),
        ReportTable(["agent", "settings", "seeds"], list(dict.fromkeys(agent_rows)), is_text=True),
        f"All seeds are derived from the study's seed, {results[0].series.config.seed}.",
        *filter(None, [describe_reuse(results)]),
        f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}.",
    ]
    return Section("Settings, seeds and versions", parts, is_html_only=True)


def _format_settings(spec: AgentSpec) -> str:
    if spec.rule and (origin := spec.policy_origin):
        steps = f" after {origin.steps:,} steps" * bool(origin.steps)
        return f"a saved policy from {origin.agent}{steps}, with digest {spec.rule.digest[:12]}"
    if spec.rule:
        return f"a fixed rule, whose code has digest {spec.rule.digest[:12]}"
    return ", ".join([spec.agent_name, *(f"{name}={value}" for name, value in spec.settings.items())])


def _format_seed_range(series: SeriesSpec) -> str:
    first, last = series.get_training_seed(0), series.get_training_seed(series.restart_count - 1)
    return f"{first} to {last}" if last > first else str(first)


def _describe_verdict(comparison: ComparisonResult, env: str) -> list[str]:
    """Return the paragraphs with the verdict and the step limit on `env`."""
    lines = comparison.get_verdicts(env)
    if len(lines) > _MAX_LISTED_PAIRS:
        lines = list(_summarize_by_winner(comparison.metric_summaries[0].get_pairs(env)))
    return list(filter(None, ["\n".join(lines), comparison.describe_step_limit(env)]))


def _summarize_by_winner(pairs: Sequence[PairwiseComparison]) -> Iterator[str]:
    """Yield a line per agent that wins a pair, most wins first, and then the count of non-significant pairs."""
    lower_scoring: dict[str, list[str]] = {}
    for pair in pairs:
        if pair.winner:
            lower_scoring.setdefault(pair.winner, []).append(pair.get_other_agent(pair.winner))
    for winner in sorted(lower_scoring, key=lambda winner: -len(lower_scoring[winner])):
        yield f"{winner} beats {'; '.join(lower_scoring[winner])}."
    if nonsignificant_count := sum(pair.winner is None for pair in pairs):
        yield f"No significant difference in {nonsignificant_count:,} of the {len(pairs):,} pairs."


def _explain_missing_curves(comparison: ComparisonResult, env: str) -> list[str]:
    """Return a note if `env` has finished restarts but no completed training episode."""
    results = [result for result in comparison.results if result.env == env and result.series.has_training]
    if not results:
        return ["No agent learns, so there are no learning curves."]
    restarts = (restart for result in results for restart in result.restarts)
    episode_counts = {len(restart.episodes) for restart in restarts}
    return ["No episode ended in training, so there are no learning curves."] if episode_counts == {0} else []


def _build_curve_plots(comparison: ComparisonResult, env: str, axes: Iterable[XAxis] = X_LABELS) -> Iterator[Plot]:
    """Yield the learning curves on `env` by episode, by step and by CPU second."""
    results = [result for result in comparison.results if result.env == env]
    trained = (restart for result in results if result.series.has_training for restart in result.restarts)
    min_episode_count = min((len(restart.episodes) for restart in trained), default=0)
    window = max(min(comparison.window, min_episode_count // 10), 1)
    for axis in axes:
        unit = axis.removesuffix("s")
        caption = (
            f"Training return by {unit}, exploration included: the mean over restarts, with a band of one "
            "standard error. A curve ends where its shortest restart does."
        ) + " A dashed line is a fixed policy's mean evaluation return." * any(
            not result.series.has_training for result in results
        )
        yield Plot(f"by-{unit}", plot_learning_curves(results, axis, window, f"{env}, by {unit}"), caption)


def _build_difference_tables(summary: MetricSummary, env: str) -> list[ReportTable]:
    """Return the table of mean differences, unless there are no pairs or too many."""
    if not 0 < len(pairs := summary.get_pairs(env)) <= _MAX_LISTED_PAIRS:
        return []
    rows = [[_format_pair_label(pair), pair.mean_difference.formatted_value] for pair in pairs]
    return [ReportTable(["A vs B", _DIFFERENCE_COLUMN], rows)]


def _build_metric_tables(summary: MetricSummary, env: str) -> list[str | ReportTable]:
    """Return the table of agents and the table of pairs for one metric, and the notes on their missing values."""
    agents, pairs = summary.get_agents(env), summary.get_pairs(env)
    tables, rows = [_build_score_table(summary, env, show_normality=True)], []
    results = [result for agent in agents for result in (agent.mean, agent.interquartile_mean, agent.shapiro_wilk)]
    for pair in pairs:
        cells = pair.mean_difference, pair.improvement, pair.t_test, pair.rank_test, pair.difference
        rows.append([_format_pair_label(pair), pair.formatted_sizes, *(cell.formatted_value for cell in cells)])
        results += cells
    if pairs:
        columns = "A vs B", "restarts", _DIFFERENCE_COLUMN, "P(A > B)", "t-test p", "rank test p", "Holm p"
        tests = "paired t-test and Wilcoxon's signed-rank" if pairs[0].paired else "Welch t-test and Mann-Whitney U"
        verdict_tests = " or ".join(dict.fromkeys(pair.difference.test for pair in pairs))
        caption = (
            f"The {tests} test are one-sided, for A above B. Holm's p is two-sided ({verdict_tests}), and "
            f"corrected for {format_count(pairs[0].test_count, 'pair')}."
        )
        tables.append(ReportTable(columns, rows, caption))
    return [*tables, *_merge_notes(results)]


def _merge_notes(results: Iterable[IntervalEstimate | SignificanceResult]) -> list[str]:
    """Return one paragraph with a note per cause of a missing value, or no paragraph if no value is missing."""
    by_cause = {note.partition(", and ")[0]: note for result in results if (note := result.note)}
    return [" ".join(by_cause.values())] if by_cause else []


def _build_score_table(summary: MetricSummary, env: str, *, show_normality: bool = False) -> ReportTable:
    """Return a row per agent, with its mean, its IQM, and its Shapiro-Wilk p-value or else its mean CPU time."""
    columns = "agent", "restarts", "mean (95%)", "IQM (95%)", "Shapiro-Wilk p" if show_normality else "CPU s"
    rows = [
        [
            agent.result.agent,
            f"{len(agent.result.restarts):,}",
            agent.mean.formatted_value,
            agent.interquartile_mean.formatted_value,
            agent.shapiro_wilk.formatted_value if show_normality else _format_mean_seconds(agent.result),
        ]
        for agent in summary.get_agents(env)
    ]
    caption = f"A restart's score is {summary.metric.description}. IQM is the interquartile mean."
    return ReportTable(columns, rows, caption)


def _format_mean_seconds(result: SeriesResult) -> str:
    return (
        f"{np.mean([restart.seconds for restart in result.restarts]):,.2f}"
        if result.restarts and result.series.has_training
        else "-"
    )


def _format_pair_label(pair: PairwiseComparison) -> str:
    return f"{pair.first.name} vs {pair.second.name}"
