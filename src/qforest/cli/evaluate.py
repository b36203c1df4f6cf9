"""`qforest evaluate`: estimate the mean return of a saved policy or a rule, and record its rollouts."""

import contextlib
import json
import os
import sys
from pathlib import Path

import qforest
from qforest._core.exceptions import QForestError, validate_count
from qforest._core.files import make_absolute_path
from qforest._core.key_values import parse_key_values
from qforest._core.progress import track_phase
from qforest.cli.evaluate_offline import evaluate_offline
from qforest.cli.log_options import NO_LOG_OPTIONS, LogOptions
from qforest.cli.parsing import AsJson, Baselines, EnvArguments, Metrics, check_output_paths, redirect_stdout_for_json


def evaluate(
    file: str,
    /,
    *,
    env: str | None = None,
    env_arguments: EnvArguments = (),
    baselines: Baselines = (),
    metrics: Metrics = (),
    episodes: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    explore: float = 0.0,
    log: Path | None = None,
    gif: Path | None = None,
    data: Path | None = None,
    log_options: LogOptions = NO_LOG_OPTIONS,
    as_json: AsJson = False,
) -> None:
    """Evaluate a saved policy or a rule against random actions, the best constant action and your own baselines.

    Parameters
    ----------
    file
        A .qf file, or a rule as path/file.py:function.
    env
        A Gymnasium id, module:Name or path/file.py:Name. By default, the registered one that it was trained on.
    episodes
        The number of episodes. By default 100, or as few as 5 if they are very long.
    seed
        The first episode's seed. The others follow in order.
    max_steps
        The step limit of each episode.
    explore
        The probability of a random action (ε). A log for offline RL needs some exploration.
    log
        Write the episodes to this .csv, .tsv or .parquet file, for `qforest fit`.
    gif
        Render the first episode to this GIF file.
    data
        Estimate the return from this log of past decisions (off-policy evaluation), with no environment.
    """
    if data or log_options != NO_LOG_OPTIONS:
        env_options: dict[str, object] = {
            "env": env,
            "env-arg": env_arguments,
            "episodes": episodes,
            "max-steps": max_steps,
        }
        env_options |= {"explore": explore, "log": log, "gif": gif, "baseline": baselines, "metric": metrics}
        evaluate_offline(file, data, log_options, seed, as_json, env_options)
        return
    from qforest.envs.loading import open_env
    from qforest.envs.restoring import open_restored_env, resolve_env
    from qforest.training.evaluation.rollout import make_policy_function
    from qforest.training.rules import load_baselines, load_rule

    kwargs = parse_key_values(env_arguments)
    check_output_paths((gif, ".gif"), (log, None))
    log_path, gif_path = log and make_absolute_path(log), gif and make_absolute_path(gif)
    with redirect_stdout_for_json(as_json):
        with contextlib.chdir(Path.cwd()):
            policy, rules = load_rule(file), load_baselines(baselines)
        if not (env or isinstance(policy, qforest.Policy)):
            raise QForestError(
                f"A rule records no environment. Name one, as in: qforest evaluate {file} --env CartPole-v1"
            )
        env_spec = policy.origin.env if isinstance(policy, qforest.Policy) else None
        if gif_path:  # before the evaluation, since rendering is more likely to fail
            from qforest.training.evaluation.gif import check_renderable, save_gif

            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame needs no display then
            with open_restored_env(env_spec, env, **kwargs) as env_instance:
                check_renderable(env_instance)
                make_policy_function(policy, env_instance)
            (env, kwargs), env_spec = resolve_env(env_spec, env, kwargs), None  # already validated
            with (
                open_env(env, **kwargs | {"render_mode": "rgb_array"}) as env_instance,
                track_phase(f"Rendering {gif}"),
            ):
                policy_function, first_seed = make_policy_function(policy, env_instance), validate_count("seed", seed)
                save_gif(policy_function, env_instance, first_seed, gif_path, explore=explore, max_steps=max_steps)
        with open_restored_env(env_spec, env, **kwargs) as env_instance:
            result = qforest.evaluate(
                policy,
                env_instance,
                episodes,
                seed,
                max_steps=max_steps,
                baselines=rules,
                metrics=metrics,
                explore=explore,
                log=log_path,
            )
    print(json.dumps(result.to_json()) if as_json else result)
    if gif or log:
        print(f"Saved {', '.join(map(str, filter(None, [log, gif])))}", file=sys.stderr if as_json else sys.stdout)
