"""The experiments of `qforest reproduce`, by name, and the function that runs one and saves its page."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from qforest._core.exceptions import QForestError, make_unknown_name_error, validate_count
from qforest._core.progress import track_phase

if TYPE_CHECKING:
    from qforest.reporting.page import Section


class StudyOptions(NamedTuple):
    """Options of an experiment that runs as a resumable study on worker processes."""

    size: Literal["quick", "full"] | None = None
    workers: int | None = None
    scheduler: str | None = None


class ExperimentRequest(NamedTuple):
    """The arguments of one run of an experiment."""

    restarts: int | None  # None for the experiment's default
    seed: int
    output_directory: Path  # for any files beside the page and the plots
    study: StudyOptions = StudyOptions()


class Experiment(NamedTuple):
    entry_point: str  # `module:NAME` for this package's `module.run_NAME`, which returns sections
    title: str
    is_study: bool = False  # a study's entry point takes the request, and any other takes `(seed, run_count=default)`


LECTURE_EXPERIMENTS = {
    "random-walk": Experiment("lecture.random_walk:random_walk", "The random walk: estimates and RMS errors"),
    "random-walk-exercises": Experiment("lecture.random_walk:exercises", "Exercises 6.3 to 6.6, by experiment"),
    "bias-variance": Experiment("lecture.bias_variance:bias_variance", "The bias and variance of Monte Carlo and TD"),
    "two-doors": Experiment("lecture.two_doors:two_doors", "Greedy against ε-greedy on the two doors"),
    "windy-gridworld": Experiment("lecture.windy:windy_gridworld", "SARSA in the windy gridworld: curves and paths"),
    "cliff-walking": Experiment("lecture.cliff:cliff_walking", "SARSA and Q-learning on the cliff: rewards and routes"),
    "cliff-decay": Experiment("lecture.cliff:epsilon_decay", "SARSA with a decaying ε finds the short route"),
    "exploring-starts": Experiment("lecture.exploring_starts:exploring_starts", "Blackjack beside the exact policy"),
    "exercise-6.11": Experiment("lecture.off_policy:random_behavior", "Q-learning and SARSA under random behavior"),
    "exercise-6.12": Experiment("lecture.off_policy:greedy_behavior", "Q-learning and SARSA under greedy behavior"),
    "maximisation-bias": Experiment("lecture.maximization_bias:maximization_bias", "Figure 6.5: Double Q-learning"),
}
EXPERIMENTS = {"lecture": Experiment("", "Model-free control: the whole lecture"), **LECTURE_EXPERIMENTS}
EXPERIMENTS |= {
    "paper": Experiment("paper.sections:paper", "Q-learning with online random forests: the whole supplement", True),
    "blackjack": Experiment("paper.sections:blackjack", "The paper on Blackjack: Figures 1 to 3, Tables 1 and 2", True),
    "cartpole": Experiment("paper.sections:cartpole", "The paper on CartPole: Figures 4 to 6, Tables 3 to 6", True),
    "lunar-lander": Experiment("paper.sections:lunar_lander", "The paper on LunarLander: Figure 7", True),
}

PAGE_FILENAME = "index.html"


def reproduce_experiment(
    name: str, output_directory: Path, restarts: int | None = None, seed: int = 0, study: StudyOptions | None = None
) -> list[Section]:
    """Run an experiment, and write its page and a PNG file for each plot into `output_directory`."""
    from qforest._core.files import check_writable, choose_default_path, make_output_directory
    from qforest.reporting.page import save_page

    if name not in EXPERIMENTS:
        raise make_unknown_name_error("experiment", name, EXPERIMENTS)
    study = study or StudyOptions()
    if study != StudyOptions() and not EXPERIMENTS[name].is_study:
        raise QForestError(f"{name} runs in one process, at one size. Omit --size, --workers and --scheduler.")
    if study.size and restarts is not None:
        raise QForestError("A size sets the number of restarts. Give either --size or --restarts.")
    restarts = None if restarts is None else validate_count("restarts", restarts, minimum=1)
    request = ExperimentRequest(restarts, validate_count("seed", seed), make_output_directory(output_directory), study)
    check_writable(page_path := choose_default_path(request.output_directory / PAGE_FILENAME))
    sections = run_experiment(name, request)
    with track_phase(f"Writing {page_path.name}"):
        for plot in (plot for section in sections for plot in section.plots):
            plot.save(choose_default_path(request.output_directory / f"{plot.name}.png"))
        save_page(page_path, EXPERIMENTS[name].title, sections)
    return sections


def run_experiment(name: str, request: ExperimentRequest) -> list[Section]:
    """Return the report sections of the experiment `name`. "lecture" concatenates those of LECTURE_EXPERIMENTS."""
    if name == "lecture":
        return [section for part_name in LECTURE_EXPERIMENTS for section in run_experiment(part_name, request)]
    module, _, suffix = EXPERIMENTS[name].entry_point.partition(":")
    run = getattr(importlib.import_module(f"qforest.experiments.reproduce.{module}"), f"run_{suffix}")
    if EXPERIMENTS[name].is_study:
        return run(request)
    with track_phase(f"Running {name}"):
        return run(request.seed, request.restarts) if request.restarts else run(request.seed)
