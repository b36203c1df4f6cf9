"""`qforest train`: train an agent with checkpoints, then evaluate its greedy policy."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

from cyclopts import Parameter

import qforest
from qforest._core.exceptions import QForestError, validate_count
from qforest._core.key_values import parse_key_values
from qforest._core.progress import track_phase
from qforest.cli.parsing import (
    AsJson,
    Baselines,
    EnvArguments,
    OutputPath,
    check_output_paths,
    parse_optional_count,
    parse_seconds,
    redirect_stdout_for_json,
)
from qforest.cli.resume_command import ResumeCommand

_MAX_ENV_COUNT = 256
_EVAL_FRACTION = 0.1


def train(
    env: str | None = None,
    /,
    *,
    agent_name: Annotated[str | None, Parameter(name="--agent")] = None,
    steps: str | None = None,
    episodes: str | None = None,
    duration: Annotated[str | None, Parameter(name="--time")] = None,
    seed: int | None = None,
    settings: Annotated[tuple[str, ...], Parameter(name="--set")] = (),
    env_arguments: EnvArguments = (),
    envs: int = 1,
    resume: Path | None = None,
    output: OutputPath = None,
    csv: Path | None = None,
    plot: Path | None = None,
    tensorboard: Path | None = None,
    warm_start: str | None = None,
    baselines: Baselines = (),
    metrics: Annotated[tuple[str, ...] | None, Parameter(name="--metric", negative="--no-metric")] = None,
    target_return: float | None = None,
    eval_fraction: float = _EVAL_FRACTION,
    eval_episodes: int | None = None,
    as_json: AsJson = False,
) -> None:
    """Train an agent, save it and evaluate its policy.

    Parameters
    ----------
    env
        A Gymnasium id, module:Name or path/file.py:Name.
    agent_name
        The agent. By default forest-q, or model-based if the problem has few states. `qforest settings` lists them.
    steps
        The step budget, such as 50000 or 50k. With no budget, the agent's default.
    episodes
        The episode budget.
    duration
        The wall-clock budget, such as 30s or 5m.
    seed
        The random seed of the whole run. By default, one is drawn and printed.
    settings
        A hyperparameter of the agent, as key=value. `qforest settings AGENT` lists them.
    envs
        The number of parallel environments, each in its own process. For slow simulators.
    resume
        Resume training the agent in this file.
    output
        Where to save the agent. By default the resumed file, or a new one named after the environment.
    csv
        Write each episode's return, and each periodic evaluation, to this file.
    plot
        Plot the learning curve to this PNG file.
    tensorboard
        Write TensorBoard event files to this directory.
    warm_start
        Imitate this rule in the first 5,000 steps, and then improve on it: path/file.py:function, or a .qf file.
    metrics
        A key of info to report at the end of each episode. Repeat it for more. By default, those of the resumed run.
    target_return
        Stop once evaluation confirms a mean return of at least this.
    eval_fraction
        The most steps of periodic evaluation for each training step, on a second environment. 0 turns it off.
    eval_episodes
        Episodes for the final evaluation, or 0 for none. By default 100, or as few as 5 if they are very long.
    """
    budget: dict[str, Any] = {
        "steps": parse_optional_count(steps),
        "episodes": parse_optional_count(episodes),
        "seconds": None if duration is None else parse_seconds(duration),
    }
    _check_evaluation_options(eval_episodes, eval_fraction, target_return, baselines)
    if validate_count("--envs", envs, minimum=1) > _MAX_ENV_COUNT:
        raise QForestError(f"--envs is {envs:,}, and the limit is {_MAX_ENV_COUNT}. Use one for each core.")
    if not (env or resume):
        raise QForestError("Name an environment, as in: qforest train CartPole-v1")
    if resume and (agent_name or settings or seed is not None):
        raise QForestError("A resumed run keeps its agent, settings and seed. Omit --agent, --set and --seed.")
    output_path = (output or resume or Path(f"{re.split(r'[:/]', str(env))[-1]}.qf")).expanduser()
    is_in_place = resume is not None and output_path.resolve() == resume.expanduser().resolve()
    check_output_paths((output_path, None if is_in_place else ".qf"), (csv, ".csv"), (plot, ".png"))

    env_kwargs = parse_key_values(env_arguments)
    resume_options = {
        "csv": csv,
        "plot": plot,
        "tensorboard": tensorboard,
        "envs": envs if envs > 1 else None,
        "target-return": target_return,
        "eval-fraction": None if eval_fraction == _EVAL_FRACTION else eval_fraction,
    }

    from qforest._core.compile_timer import measure_without_compilation
    from qforest.cli.agent_factory import check_rules, create_agent, make_evaluation_env, resume_agent
    from qforest.cli.train_outputs import RunOutputs
    from qforest.envs.loading import close_env_on_exit
    from qforest.training.checkpoints import CheckpointFile, DisplayPath
    from qforest.training.rules import load_baselines, load_rule

    checkpoint, directory = CheckpointFile(DisplayPath(output_path), is_in_place), Path.cwd()
    csv_path, plot_path = (DisplayPath(path) if path else None for path in (csv, plot))
    callbacks: list[Any] = [qforest.TensorBoardCallback(tensorboard)] if tensorboard else []
    with redirect_stdout_for_json(as_json), contextlib.chdir(directory), contextlib.ExitStack() as stack:
        with track_phase("Preparing the agent"):
            with contextlib.chdir(directory):
                rules = load_baselines(baselines)
                initial_rule = None if warm_start is None else load_rule(warm_start)
            if resume:
                agent = resume_agent(resume, env, env_kwargs, envs, is_strict=is_in_place)
            else:
                agent_name = agent_name or (None if warm_start is None else qforest.ForestQ.name)
                agent = create_agent(str(env), env_kwargs, envs, agent_name, seed, parse_key_values(settings))
        stack.enter_context(close_env_on_exit(cast(Any, agent.env)))
        if initial_rule is not None:
            agent.warm_start(initial_rule, steps=0)
        metrics = tuple(agent.history.metric_keys) if metrics is None else metrics
        periodic = None
        if eval_fraction:
            env_factory = functools.partial(make_evaluation_env, directory, agent.env_spec, env, env_kwargs)
            check_rules(rules, env_factory)
            periodic = qforest.EvaluationCallback(
                env_factory, target_return=target_return, metrics=metrics, step_fraction=eval_fraction
            )
            callbacks.insert(0, periodic)
        title = f"{agent.name} on {env or (agent.env_spec and agent.env_spec['id'])}, seed {agent.seed}"
        print(f"Training {title}", file=sys.stderr)
        outputs = RunOutputs(agent, title, checkpoint, csv_path, plot_path, tensorboard, periodic)
        budget = budget if any(budget.values()) else {"steps": agent.default_steps}
        end_step = budget["steps"] and agent.steps + budget["steps"]
        command = ResumeCommand(agent, env, env_arguments, resume_options, baselines, metrics, warm_start, end_step)
        with (
            outputs.write_files_on_interrupt(),
            checkpoint.guard_run(agent, command.list_arguments),
            measure_without_compilation() as stopwatch,
        ):
            save_agent = functools.partial(checkpoint.save, agent)
            agent.learn(**budget, callback=callbacks, metrics=metrics, progress=True, checkpoint=save_agent)
        if output:
            checkpoint.move_to_destination(agent)
        try:
            stack.callback(outputs.write_files)  # however the evaluation ends
            print(*outputs.describe_training(stopwatch.seconds), sep="\n")
            if eval_episodes != 0:
                outputs.evaluate_policy(eval_episodes, rules, metrics)
            stack.close()
        except (QForestError, KeyboardInterrupt) as error:
            error.add_note(f"Training had finished, and the agent is saved in {checkpoint.path}.")
            raise
    print(json.dumps(outputs.to_json(stopwatch.seconds)) if as_json else outputs.describe_result())


def _check_evaluation_options(
    eval_episodes: int | None, eval_fraction: float, target_return: float | None, baselines: Sequence[str]
) -> None:
    validate_count("--eval-episodes", eval_episodes or 0)
    if not 0 <= eval_fraction <= 1:
        raise QForestError(f"--eval-fraction must be in [0, 1], got {eval_fraction}.")
    if target_return is not None and not eval_fraction:
        raise QForestError("--target-return needs periodic evaluation, and --eval-fraction is 0. Omit one of them.")
    if baselines and eval_episodes == 0:
        raise QForestError("--baseline needs the final evaluation, and --eval-episodes is 0. Omit one of them.")
