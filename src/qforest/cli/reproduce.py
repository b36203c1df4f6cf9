"""`qforest reproduce`: run an experiment from the lecture or the paper."""

from pathlib import Path
from typing import Literal

from qforest.cli.parsing import OutputPath, Scheduler, Workers
from qforest.experiments.reproduce import registry


def reproduce(
    name: str | None = None,
    /,
    *,
    restarts: int | None = None,
    size: Literal["quick", "full"] | None = None,
    seed: int = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
    output: OutputPath = None,
) -> None:
    """Run an experiment from the lecture or the paper, and write its page. With no name, list them.

    Parameters
    ----------
    name
        The experiment to run.
    restarts
        Independent runs of each method. By default, as many as the lecture used, or the paper's quick size.
    size
        For the paper: quick ends in minutes, and full takes hours. Either can be stopped and run again.
    seed
        The random seed of all runs.
    output
        The directory for the page and the plots. By default, results/NAME.
    """
    if name is None:
        width = max(map(len, registry.EXPERIMENTS), default=0)
        for experiment_name, experiment in registry.EXPERIMENTS.items():
            print(f"{experiment_name:{width}}  {experiment.title}")
        return

    from qforest._core.files import choose_default_path
    from qforest.reporting.page import print_sections

    output_directory = output or Path("results", name)
    options = registry.StudyOptions(size, workers, scheduler)
    print_sections(registry.reproduce_experiment(name, output_directory, restarts, seed, options))
    print(f"Saved {choose_default_path(output_directory / registry.PAGE_FILENAME)}")
