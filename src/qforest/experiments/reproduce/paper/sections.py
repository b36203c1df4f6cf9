"""Run the paper's experiments, and build report sections that mirror its supplement."""

import functools
import sys
from collections.abc import Iterator, Sequence

import qforest
from qforest._core.files import choose_default_path
from qforest.envs.loading import open_env
from qforest.experiments.execution.executors import ExecutorConfig
from qforest.experiments.report.csv_files import save_scores
from qforest.experiments.report.sections import build_failure_sections, build_provenance_section
from qforest.experiments.reproduce.paper import claims
from qforest.experiments.reproduce.paper.claims import CLAIM_CRITERIA, ArmResults, TwoSampleTest
from qforest.experiments.reproduce.paper.design import (
    BLACKJACK,
    CARTPOLE,
    LUNAR_LANDER,
    N_EPISODES,
    N_RESTARTS,
    TESTED_EPISODES,
    UNEXPANDED_ARM,
    WINDOW,
    ExperimentDesign,
    RunSize,
)
from qforest.experiments.reproduce.paper.figures import FigureBuilder
from qforest.experiments.reproduce.registry import ExperimentRequest
from qforest.experiments.results import TrainingReturn
from qforest.experiments.runner import run_study
from qforest.experiments.specs import format_count
from qforest.experiments.statistics import run_mann_whitney_test, run_welch_t_test
from qforest.reporting.markdown import save_markdown
from qforest.reporting.page import Plot, ReportTable, Section

SectionParts = Iterator[str | ReportTable | Plot]

_METHOD = (
    f"A restart's score at an episode is its mean return over the last {WINDOW} episodes of training, exploration "
    "included. A lead is the difference between two mean scores."
)


def _build_blackjack_parts(builder: FigureBuilder) -> SectionParts:
    with open_env(BLACKJACK.env, **BLACKJACK.arguments) as env:
        optimum = qforest.solve(env).start_value
    yield from _build_claim_tables(builder, claims.list_blackjack_claims(), run_welch_t_test)
    yield builder.plot_settings(1, "DQN", BLACKJACK.dqn_grid)
    yield builder.plot_settings(2, "RL-ORF", BLACKJACK.rl_orf_grid)
    yield builder.plot_comparison(3, optimum)
    yield builder.make_normality_table(1, [BLACKJACK.dqn_arm, BLACKJACK.rl_orf_arm])
    yield builder.make_test_table(2, run_welch_t_test, BLACKJACK.rl_orf_arm, BLACKJACK.dqn_arm)


def _build_cartpole_parts(builder: FigureBuilder) -> SectionParts:
    yield (
        "RL-ORF and DQN train on a reward of −1,000 for the step that fails, and ForestQ on the problem's own rewards. "
        "Every curve and score is of the problem's own."
    )
    yield from _build_claim_tables(builder, claims.list_cartpole_claims(), run_mann_whitney_test)
    yield builder.plot_settings(4, "DQN", CARTPOLE.dqn_grid)
    yield builder.plot_settings(5, "RL-ORF", CARTPOLE.rl_orf_grid)
    yield builder.plot_comparison(6)
    yield builder.make_normality_table(3, [CARTPOLE.rl_orf_arm, UNEXPANDED_ARM])
    yield builder.make_test_table(4, run_mann_whitney_test, CARTPOLE.rl_orf_arm, UNEXPANDED_ARM)
    yield builder.make_normality_table(5, [CARTPOLE.dqn_arm, CARTPOLE.rl_orf_arm])
    yield builder.make_test_table(6, run_mann_whitney_test, CARTPOLE.rl_orf_arm, CARTPOLE.dqn_arm)


def _build_lunar_lander_parts(builder: FigureBuilder) -> SectionParts:
    yield (
        "The supplement gives no settings for this problem, so they are those of the authors' public scripts, which "
        "used the older LunarLander-v2."
    )
    yield from _build_claim_tables(builder, claims.list_lunar_lander_claims(), run_mann_whitney_test)
    yield builder.plot_comparison(7)


_PART_BUILDERS = {
    BLACKJACK.env: _build_blackjack_parts,
    CARTPOLE.env: _build_cartpole_parts,
    LUNAR_LANDER.env: _build_lunar_lander_parts,
}


def _build_claim_tables(
    builder: FigureBuilder, paper_claims: claims.LabeledClaims, test: TwoSampleTest
) -> SectionParts:
    yield builder.make_claims_table("the paper says", paper_claims, "The paper's claims.")
    caption = "ForestQ, with its defaults, against the paper's two learners."
    yield builder.make_claims_table("our aim", claims.list_forest_q_claims(builder.design, test), caption)


def _run_designs(designs: Sequence[ExperimentDesign], request: ExperimentRequest) -> list[Section]:
    """Run all `designs` as one study, so that no worker idles between them, and return the report's sections."""
    executor_config = ExecutorConfig(request.study.workers, request.study.scheduler)
    study = [
        series for design in designs for series in design.make_series(_get_run_size(design, request), request.seed)
    ]
    print(_describe_scope(request), file=sys.stderr)
    results = run_study(study, request.output_directory, executor_config, progress=True)
    sections = [
        Section("About this run", [_describe_scope(request), _METHOD, CLAIM_CRITERIA]),
        *build_failure_sections(results),
    ]
    for design in designs:
        size = _get_run_size(design, request)
        arm_results = ArmResults({result.agent: result for result in results if result.env == design.env})
        builder = FigureBuilder(design, arm_results, size.episode_count, request.output_directory)
        parts = _describe_size(size), *_PART_BUILDERS[design.env](builder), builder.make_scores_table()
        sections.append(Section(design.title, list(parts)))
    sections.append(build_provenance_section(results))
    metrics = [TrainingReturn(episode, WINDOW) for episode in TESTED_EPISODES]
    save_scores(choose_default_path(request.output_directory / "scores.csv"), results, metrics)
    save_markdown(choose_default_path(request.output_directory / "results.md"), sections)
    return sections


run_blackjack = functools.partial(_run_designs, [BLACKJACK])
run_cartpole = functools.partial(_run_designs, [CARTPOLE])
run_lunar_lander = functools.partial(_run_designs, [LUNAR_LANDER])
run_paper = functools.partial(_run_designs, [BLACKJACK, CARTPOLE, LUNAR_LANDER])


def _get_run_size(design: ExperimentDesign, request: ExperimentRequest) -> RunSize:
    return RunSize(N_EPISODES, request.restarts) if request.restarts else design.sizes[request.study.size or "quick"]


def _describe_scope(request: ExperimentRequest) -> str:
    paper_size = f"The paper ran {N_RESTARTS} restarts of {N_EPISODES:,} episodes"
    if request.restarts:
        return f"This run has {format_count(request.restarts, 'restart')} of every setting. {paper_size}."
    if request.study.size == "full":
        return f"This is the full run, which takes hours. {paper_size}; the slower settings have fewer restarts here."
    return (
        f"This is a quick run, of minutes, with low statistical power. {paper_size}: for that, give --restarts "
        f"{N_RESTARTS}, or --size full to allocate the restarts to the settings that it tests."
    )


def _describe_size(size: RunSize) -> str:
    counts = sorted({size.restart_count, *size.arms_by_restart_count})
    restarts = format_count(counts[0], "restart") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} restarts"
    return f"Each setting has {restarts} of {size.episode_count:,} episodes."
