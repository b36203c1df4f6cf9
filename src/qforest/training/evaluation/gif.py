"""Render an episode as an animated GIF."""

import itertools
import math

import numpy as np
from PIL import Image

from qforest._core.exceptions import QForestError, validate_count
from qforest._core.files import PathLike, write_atomically
from qforest.envs.loading import Env, wrap_env_errors
from qforest.envs.masking import expose_action_mask
from qforest.spaces.introspection import describe_actions
from qforest.training.evaluation.rollout import make_epsilon_greedy, run_episode
from qforest.training.rules import PolicyFunction

MAX_GIF_STEPS = 1_000

_MAX_FPS = 30  # browsers play a GIF with a higher frame rate more slowly


def check_renderable(env: Env) -> None:
    """Raise QForestError unless `env` can render frames as arrays."""
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise QForestError('This environment cannot be rendered: its metadata lists no "rgb_array" render mode.')


def save_gif(
    policy: PolicyFunction, env: Env, seed: int, path: PathLike, *, explore: float = 0.0, max_steps: int | None = None
) -> None:
    """Write the first episode that `evaluate` runs with `seed`, in real time and for at most `MAX_GIF_STEPS`.

    `env` must have the render mode "rgb_array". `explore` is the probability of a random action.
    """
    policy = make_epsilon_greedy(policy, describe_actions(env), explore, seed) if explore else policy
    step_limit = MAX_GIF_STEPS if max_steps is None else min(validate_count("max_steps", max_steps, 1), MAX_GIF_STEPS)
    fps = env.metadata.get("render_fps") or _MAX_FPS
    stride, frames = math.ceil(fps / _MAX_FPS), []
    episode = run_episode(policy, expose_action_mask(env), seed)
    for step, (_, is_done, _) in enumerate(itertools.islice(episode, step_limit)):
        if step % stride == 0 or is_done:
            with wrap_env_errors("in render"):
                frames.append(Image.fromarray(np.asarray(env.render())).quantize(method=Image.Quantize.FASTOCTREE))
    with write_atomically(path) as temporary:
        frames[0].save(temporary, "GIF", save_all=True, append_images=frames[1:], duration=1000 * stride / fps, loop=0)
