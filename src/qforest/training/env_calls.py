"""The validated `reset` and `step` calls that training, the baselines and evaluation share."""

from typing import Any

from qforest._core.exceptions import MAX_ABS_REWARD, QForestError
from qforest.envs.loading import Env, make_env_error

_FLAG_VALUES = False, True, None


def reset_env(env: Env, seed: int) -> tuple[Any, Any]:
    """Return `(observation, info)`. Raise QForestError if `reset` raises or returns anything else."""
    try:
        result = env.reset(seed=seed)
    except (Exception, SystemExit) as error:
        raise make_env_error(error, f"in reset(seed={seed})") from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise QForestError("The environment's reset must return (observation, info), where info is a dict.")
    return result


def step_env(env: Env, action: Any, step: int, seed: int | None = None) -> tuple[Any, Any, Any, Any, Any]:
    """Return the result of `env.step(action)`. Raise QForestError if it raises, or its result is invalid.

    Messages cite `step`, which counts from the start of training, or of the evaluation episode with `seed`.
    """
    try:
        result = env.step(action)
    except (Exception, SystemExit) as error:
        raise make_env_error(error, f"at {_describe_step(step, seed)}") from error
    try:
        observation, reward, terminated, truncated, info = result
        if terminated in _FLAG_VALUES and truncated in _FLAG_VALUES:
            validate_reward(reward, step, seed)
            return observation, reward, terminated, truncated, info
        detail = f"True or False for each flag, got {terminated!r} and {truncated!r}"
    except TypeError, ValueError:
        detail = "one True or False for each flag"
    raise QForestError(
        f"The environment's step must return (observation, reward, terminated, truncated, info), with {detail}."
    )


def validate_reward(reward: Any, step: int, seed: int | None = None) -> float:
    """Return `reward` as a float. `step` and `seed` are as for `step_env`."""
    try:
        if abs(value := float(reward)) <= MAX_ABS_REWARD:
            return value
        reason = f"the reward is {reward}, and must be finite and within ±{MAX_ABS_REWARD:g}"
    except TypeError, ValueError, OverflowError:
        reason = f"the reward is {reward!r}, and must be a scalar number"
    raise make_step_error(reason, step, seed)


def make_step_error(reason: str, step: int, seed: int | None = None) -> QForestError:
    note = " What was learned before this step is kept." if seed is None else ""
    return QForestError(f"At {_describe_step(step, seed)}, {reason}.{note}")


def _describe_step(step: int, seed: int | None) -> str:
    return f"step {step:,}" if seed is None else f"step {step:,} of the episode with seed {seed}"
