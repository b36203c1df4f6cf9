"""Create or resume the agent and the environment for `qforest train`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qforest._core.exceptions import QForestError
from qforest.agents.base import Agent
from qforest.agents.registry import AGENTS, get_agent_type, resume_with_env_factory, select_default_agent
from qforest.envs.loading import Env, close_env_on_exit, make_env_in_directory
from qforest.envs.restoring import resolve_env, restore_env, warn_if_changed
from qforest.envs.spec import EnvSpecDict
from qforest.envs.vector import make_async_vector_env
from qforest.training.evaluation import evaluate
from qforest.training.rules import PolicyFunction

_RULE_CHECK_STEPS = 100


def create_agent(
    env: str, kwargs: Mapping[str, Any], env_count: int, name: str | None, seed: int | None, settings: dict[str, Any]
) -> Agent[Any]:
    """Return a new agent called `name`. Without a name, it is chosen from the environment's spaces."""
    if name and name not in AGENTS:
        from qforest.experiments.baselines import BASELINES

        if name in BASELINES:
            raise QForestError(f"{name} is a baseline, which has no policy file. Run it with `qforest compare`.")
    agent_class = get_agent_type(name or "forest-q")
    env_factory = functools.partial(make_env_in_directory, Path.cwd(), env, **kwargs)
    env_instance: Any = env_factory() if env_count == 1 else make_async_vector_env(env_factory, env_count)
    if name is None and env_count == 1 and (default_name := select_default_agent(env_instance)) != agent_class.name:
        agent_class = get_agent_type(default_name)
        print(
            "This problem has few states, so a tabular agent is used. For the forest: --agent forest-q", file=sys.stderr
        )
    agent_class.settings_type.from_mapping(settings)  # so that --set seed=1 is an unknown setting
    return agent_class(env_instance, seed=seed, **settings)


def resume_agent(file: Path, env: str | None, kwargs: Mapping[str, Any], env_count: int, is_strict: bool) -> Agent[Any]:
    """Resume the agent in `file`. `is_strict` is as for `restore_env`."""

    def restore_agent_env(agent_class: type[Agent[Any]], env_spec: EnvSpecDict | None) -> Any:
        directory, restored_env = Path.cwd(), restore_env(env_spec, env, kwargs, is_strict)
        if env_count == 1:
            return restored_env
        with close_env_on_exit(restored_env):
            name, arguments = resolve_env(env_spec, env, kwargs)
        env_factory = functools.partial(make_env_in_directory, directory, name, **arguments)
        return agent_class.make_env(make_async_vector_env(env_factory, env_count))

    return resume_with_env_factory(file, restore_agent_env)


def make_evaluation_env(
    directory: Path, env_spec: EnvSpecDict | None, env: str | None, kwargs: Mapping[str, Any]
) -> Env:
    """Construct a second instance of the training environment, whose spec is `env_spec`."""
    try:
        name, arguments = resolve_env(env_spec, env, kwargs)
        instance = make_env_in_directory(directory, name, **arguments)
    except QForestError as error:
        error.add_note("Periodic evaluation needs a second instance. To train without it, pass --eval-fraction 0.")
        raise
    warn_if_changed(env_spec, instance)
    return instance


def check_rules(rules: Mapping[str, PolicyFunction], env_factory: Callable[[], Env]) -> None:
    """Run each rule for a few steps, so that most of its errors are reported before training and not after it."""
    if rules:
        with contextlib.chdir(Path.cwd()), close_env_on_exit(env_factory()) as env:
            for rule in rules.values():
                evaluate(rule, env, 1, max_steps=_RULE_CHECK_STEPS, baselines=False)
