"""Parse the `envs` and `agents` arguments of `qforest.compare` into environment factories and agent specs."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from qforest._core.credentials import redact_arguments
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest._core.key_values import parse_key_values
from qforest.agents.base import Agent
from qforest.agents.registry import AGENTS
from qforest.envs.loading import is_python_file, open_env
from qforest.experiments.baselines import BASELINES
from qforest.experiments.execution.registrations import Registrations, record_used_specs
from qforest.experiments.execution.serialization import SerializedObject
from qforest.experiments.specs import AgentSpec, EnvFactory
from qforest.policy import Policy
from qforest.training.rules import (
    PolicyFunction,
    check_rule_signature,
    get_callable_name,
    get_source_label,
    is_function_source,
    load_rule,
)

_MAX_AGENTS = 40
_MAX_ENVS = 100


def parse_envs(envs: Any, env_kwargs: Mapping[str, Any]) -> list[EnvFactory]:
    """Return a factory for each of `envs`, which is one environment, a list, or a dict by label."""
    items = _list_labeled_items(envs)
    if not 0 < len(items) <= _MAX_ENVS:
        raise QForestError(f"envs must name 1 to {_MAX_ENVS} environments, got {len(items):,}.")
    factories = [_make_env_factory(label or _get_env_label(env), env, env_kwargs) for label, env in items]
    _check_unique_labels(factories, "environments")
    return factories


def parse_agents(agents: Any) -> list[AgentSpec]:
    """Return a spec for each of `agents`, which is one agent, a list, or a dict by label. Grids are expanded."""
    specs: list[AgentSpec] = []
    for label, agent in _list_labeled_items(agents):
        grid = list(_generate_agent_specs(agent))
        if label and len(grid) > 1:
            raise QForestError(f"The label {label!r} can name one agent, but {agent!r} expands to {len(grid)}.")
        specs += [dataclasses.replace(grid[0], label=label)] if label else grid
        _check_agent_count(len(specs))
    if not specs:
        raise QForestError("Name the agents to compare, as in: qforest compare CartPole-v1 forest-q random")
    _check_unique_labels(specs, "agents")
    return specs


def _list_labeled_items(value: Any) -> list[tuple[str | None, Any]]:
    """Return (label, item) pairs. The label is None unless `value` is a mapping."""
    if isinstance(value, Mapping):
        return [(str(label), item) for label, item in value.items()]
    return [(None, item) for item in (value if isinstance(value, list | tuple) else [value])]


def _make_env_factory(label: str, env: Any, env_kwargs: Mapping[str, Any]) -> EnvFactory:
    """Serialize `env`, its arguments and the custom Gymnasium registrations that it uses."""
    redacted = redact_arguments(sorted_kwargs := dict(sorted(env_kwargs.items())))
    # Credentials reach the workers in memory but stay out of the digest: a short password's hash could be inverted.
    kwargs = SerializedObject.from_object(sorted_kwargs)
    kwargs = dataclasses.replace(kwargs, digest=SerializedObject.from_object(redacted).digest)
    with record_used_specs() as used_specs:
        source = _validate_and_serialize_env(label, env, kwargs)
    custom, registrations = Registrations.from_specs(used_specs), None
    parts = [env if isinstance(env, str) else _get_env_label(env)]
    parts += (f"{key}={value!r}" for key, value in redacted.items())
    if source.sources or not isinstance(env, str):
        parts.append(f"code with digest {source.digest[:12]}")
    if custom.specs:
        registrations = SerializedObject.from_object(custom)
        parts.append(f"registration of {' and '.join(custom.specs)} with digest {registrations.digest[:12]}")
    is_builtin = isinstance(env, str) and ":" not in env and not custom.specs
    return EnvFactory(label, ", ".join(parts), source, kwargs, registrations, is_builtin)


def _validate_and_serialize_env(label: str, env: Any, kwargs: SerializedObject) -> SerializedObject:
    """Serialize `env`, and create it once, which validates it and looks up the Gymnasium ids that it uses."""
    if isinstance(env, str):
        with open_env(env, **kwargs.load()):
            pass
        return SerializedObject.from_name(env)
    if kwargs.load() and not callable(env):
        raise QForestError("An environment instance takes no arguments. Omit env_kwargs, or pass its name or class.")
    source = SerializedObject.from_object(env)
    if callable(env):
        with contextlib.chdir(Path.cwd()):  # restores the working directory if the user's code changes it
            EnvFactory(label, "", source, kwargs).make_env().close()
    return source


def _generate_agent_specs(agent: Any) -> Iterator[AgentSpec]:
    """Yield the specs for an agent's name or class, a hyperparameter grid, a policy file or a fixed rule."""
    if isinstance(agent, type) and issubclass(agent, Agent) and agent.__module__.startswith("qforest."):
        agent = agent.name
    if isinstance(agent, Agent):
        raise QForestError(
            f"{agent!r} is an agent instance. Pass its name, {agent.name!r}, or its .policy() as a rule."
        )
    if not isinstance(agent, str):
        check_rule_signature(agent, repr(agent))
        yield _make_rule_spec(get_callable_name(agent), agent)
    elif (name := agent.partition(":")[0]) in AGENTS or name in BASELINES:
        for pairs in _expand_grid(agent.partition(":")[2]):
            yield AgentSpec(f"{name}:{','.join(pairs)}" if pairs else name, name, parse_key_values(pairs))
    elif agent.lower().endswith(".qf"):
        yield _make_rule_spec(get_source_label(agent), load_rule(agent))
    elif is_python_file(agent) or is_function_source(agent):
        load_rule(agent)
        yield AgentSpec(get_source_label(agent), rule=SerializedObject.from_name(agent))
    else:
        raise make_unknown_name_error("agent", name, [*AGENTS, *BASELINES])


def _make_rule_spec(label: str, rule: PolicyFunction) -> AgentSpec:
    origin = rule.origin if isinstance(rule, Policy) else None
    return AgentSpec(label, rule=SerializedObject.from_object(rule), policy_origin=origin)


def _expand_grid(text: str) -> Iterator[Sequence[str]]:
    """Return the Cartesian product: `eta=32,64,trees=10` gives `eta=32,trees=10` and `eta=64,trees=10`."""
    assignments: dict[str, list[str]] = {}
    for item in _split_outside_brackets(text):
        if match := re.fullmatch(r"([\w-]+) *= *(.*)", item):
            key, item = match.groups()
            if key in assignments:
                raise QForestError(f"{key} is set twice in {text!r}. For several values, write {key}=1,2.")
        elif not assignments:
            raise QForestError(f"Expected settings as in rl-orf:eta=32,trees=50, got {text!r}.")
        assignments.setdefault(key, []).append(f"{key}={item}")
    _check_agent_count(math.prod(map(len, assignments.values())))
    return itertools.product(*assignments.values())


def _split_outside_brackets(text: str) -> list[str]:
    """Split `text` at the commas that are outside any brackets, and drop blank items."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def _get_env_label(env: Any) -> str:
    if isinstance(env, gymnasium.Env):
        return env.spec.id if env.spec else type(env.unwrapped).__name__
    return get_source_label(env) if isinstance(env, str) else get_callable_name(env)


def _check_agent_count(count: int) -> None:
    if count > _MAX_AGENTS:
        raise QForestError(f"agents must expand to at most {_MAX_AGENTS} agents, got {count:,} or more. Compare fewer.")


def _check_unique_labels(items: Sequence[AgentSpec | EnvFactory], kind: str) -> None:
    label, count = Counter(item.label for item in items).most_common(1)[0]
    if count > 1:
        raise QForestError(f"Two {kind} are named {label!r}. Remove one, or in Python pass a dict of unique labels.")
