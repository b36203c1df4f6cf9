"""`qforest compare`: train agents from many seeds, and test the differences between them."""

import json
import re
import sys
from pathlib import Path

import qforest
from qforest._core.key_values import parse_key_values
from qforest.cli.parsing import (
    AsJson,
    EnvArguments,
    Metrics,
    OutputPath,
    Scheduler,
    Workers,
    parse_count,
    parse_optional_count,
)

FAILED_RESTARTS_STATUS = 1


def compare(
    env: str,
    /,
    *agents: str,
    restarts: str = "10",
    steps: str | None = None,
    episodes: str | None = None,
    eval_episodes: int = 100,
    max_steps: str | None = None,
    at: tuple[str, ...] = (),
    window: int = 100,
    metrics: Metrics = (),
    seed: int = 0,
    env_arguments: EnvArguments = (),
    workers: Workers = None,
    scheduler: Scheduler = None,
    output: OutputPath = None,
    as_json: AsJson = False,
) -> None:
    """Train several agents from many seeds, test which is better, and write a report.

    Parameters
    ----------
    env
        A Gymnasium id, module:Name or path/file.py:Name, or several with commas between them.
    agents
        Each is a name from `qforest settings`, with any settings as in rl-orf:eta=32,64,trees=50; or a fixed rule, as
        path/file.py:name or a .qf file.
    restarts
        Independent runs (seeds) of each agent.
    steps
        The step budget of each restart, such as 50000 or 50k. With no budget, 100k.
    episodes
        The episode budget of each restart.
    eval_episodes
        Episodes that evaluate each final policy. At 0, the score is the final training return.
    max_steps
        The step limit of every agent's evaluation episodes. By default there is none, unless an episode never ends.
    at
        Also test the training returns at these episodes, as in 300,1000.
    window
        The number of episodes over which a training return is averaged.
    seed
        The random seed of all restarts.
    output
        The directory for the results. Its stored restarts are reused, unless their code or data has changed. By
        default, results/ENV.
    """
    from qforest.experiments.comparing import EPISODES_FILENAME, REPORT_FILENAME, SCORES_FILENAME
    from qforest.experiments.report.sections import build_terminal_sections
    from qforest.reporting.page import print_sections

    env_names = [name.strip() for name in env.split(",") if name.strip()]
    output_directory = output or Path("results", "+".join(re.split(r"[:/]", name)[-1] for name in env_names)[:100])
    comparison = qforest.compare(
        env_names,
        agents,
        restarts=parse_count(restarts),
        steps=parse_optional_count(steps),
        episodes=parse_optional_count(episodes),
        eval_episodes=eval_episodes,
        max_steps=parse_optional_count(max_steps),
        at=[parse_count(episode) for argument in at for episode in argument.split(",")],
        window=window,
        metrics=metrics,
        seed=seed,
        env_kwargs=parse_key_values(env_arguments),
        workers=workers,
        scheduler=scheduler,
        output=output_directory,
        progress=True,
    )
    if as_json:
        print(json.dumps(comparison.to_json()))
    else:
        print_sections(build_terminal_sections(comparison))
    print(
        f"Saved {output_directory / REPORT_FILENAME}, {EPISODES_FILENAME} and {SCORES_FILENAME}",
        file=sys.stderr if as_json else sys.stdout,
    )
    if comparison.failures:
        sys.exit(FAILED_RESTARTS_STATUS)
