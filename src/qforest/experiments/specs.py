"""The specification of a study: its environments, agents, training budgets, seeds and cache keys."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import gymnasium

import qforest
from qforest._core.exceptions import QForestError, validate_count
from qforest._core.rng import derive_seed_sequence
from qforest.agents.base import Agent
from qforest.envs.loading import Env, make_env, wrap_env_errors
from qforest.experiments.baselines import BASELINES, get_agent_or_baseline_type
from qforest.experiments.baselines.base import Baseline
from qforest.experiments.baselines.fixed_policies import FixedPolicy
from qforest.experiments.execution.serialization import SerializedObject
from qforest.experiments.execution.sources import SourceBundle
from qforest.policy import PolicyOrigin

type AgentOrBaseline = Agent[Any] | Baseline[Any]

MAX_RESTARTS = 1_000_000  # per study

_BASE_SEED_MODULUS = 10**9 - MAX_RESTARTS  # keeps every seed within nine digits


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """Creates an environment in any process."""

    label: str
    description: str  # shown in the report, without credentials
    source: SerializedObject  # a name, an instance, or a function that returns one
    kwargs: SerializedObject
    registrations: SerializedObject | None = None  # the caller's custom Gymnasium ids that the environment uses
    is_builtin: bool = False  # whether it is an unmodified id of Gymnasium or qforest

    @property
    def serialized_objects(self) -> list[SerializedObject]:
        return list(filter(None, (self.source, self.kwargs, self.registrations)))

    def make_env(self) -> Env:
        with wrap_env_errors(f"while {self.label} was being created"):
            source, kwargs = self.source.load(), self.kwargs.load()
            return make_env(source(**kwargs) if callable(source) else source, **kwargs)


@dataclasses.dataclass(frozen=True)
class AgentSpec:
    """An agent or baseline with its settings, or else a fixed `rule`: a function of (observation, info)."""

    label: str
    agent_name: str = FixedPolicy.name
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rule: SerializedObject | None = None
    reward_wrapper: SerializedObject | None = None  # shapes the training rewards. Recorded returns are unshaped
    policy_origin: PolicyOrigin | None = None  # if `rule` is a Policy
    versions: Mapping[str, str] = dataclasses.field(init=False)  # in the process that created this spec

    def __post_init__(self) -> None:
        """Fill in the default settings, so that a changed default changes the cache key."""
        settings = self.agent_class.settings_type.from_mapping(self.settings)
        object.__setattr__(self, "settings", dataclasses.asdict(settings))
        object.__setattr__(self, "versions", self.get_installed_versions())

    @property
    def agent_class(self) -> type[AgentOrBaseline]:
        return FixedPolicy if self.rule else get_agent_or_baseline_type(self.agent_name)

    @property
    def is_fixed(self) -> bool:
        """Whether this is a policy that does not learn: a rule, or random actions."""
        return issubclass(self.agent_class, FixedPolicy)

    def get_installed_versions(self) -> dict[str, str]:
        """Return the versions, in this process, of the libraries that the agent's results depend on."""
        baseline_versions = BASELINES[self.agent_name].get_versions() if self.agent_name in BASELINES else {}
        return {"qforest": qforest.__version__, "gymnasium": gymnasium.__version__, **baseline_versions}


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """A restart trains until it reaches `steps` or `episodes`. Its policy is then evaluated for `eval_episodes`."""

    steps: int | None
    episodes: int | None
    eval_episodes: int
    seed: int
    max_steps: int | None = None  # per evaluation episode
    metrics: tuple[str, ...] = ()  # keys of the evaluation episodes' last info

    def __post_init__(self) -> None:
        for name, minimum in (("steps", 1), ("episodes", 1), ("eval_episodes", 0), ("seed", 0), ("max_steps", 1)):
            if minimum == 0 or getattr(self, name) is not None:  # the limits, whose minimum is 1, are optional
                object.__setattr__(self, name, validate_count(name, getattr(self, name), minimum))
        if self.steps is None and self.episodes is None:
            raise QForestError("steps and episodes are both None. Set at least one as the training budget.")
        if self.max_steps and not self.eval_episodes:
            raise QForestError("max_steps limits the evaluation episodes, but eval_episodes is 0. Omit one of them.")
        if self.metrics and not self.eval_episodes:
            raise QForestError("metrics are read in the evaluation episodes, but eval_episodes is 0. Omit one of them.")

    def describe_budget(self) -> str:
        limits = {"step": self.steps, "episode": self.episodes}
        return " or ".join(format_count(limit, unit) for unit, limit in limits.items() if limit)


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesSpec:
    """A series: `restart_count` independent training runs of one agent on one environment."""

    env_factory: EnvFactory
    agent_spec: AgentSpec
    config: RunConfig
    restart_count: int
    has_training: bool = True  # False for a fixed policy whose training episodes nothing scores

    def get_training_seed(self, restart_index: int) -> int:
        """Return a seed that depends on the agent's label, because the tests on training returns are unpaired."""
        return self._base_training_seed + restart_index

    def get_evaluation_seed(self, restart_index: int) -> int:
        """Return a seed that all agents share. It is hashed per restart, since episodes use consecutive seeds."""
        return self._derive_seed(f"evaluation of restart {restart_index}")

    @property
    def has_user_code(self) -> bool:
        return not self.env_factory.is_builtin or bool(self.agent_spec.rule or self.sources)

    @functools.cached_property
    def sources(self) -> frozenset[SourceBundle]:
        """The user's source files that the environment and the agent need."""
        objects = *self.env_factory.serialized_objects, self.agent_spec.rule, self.agent_spec.reward_wrapper
        return frozenset(bundle for serialized in objects if serialized for bundle in serialized.sources)

    @functools.cached_property
    def source_digests(self) -> frozenset[str]:
        return frozenset(bundle.digest for bundle in self.sources)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that determines a restart's result, except its index and the files that it reads at run time.

        This is stored in restarts.sqlite, so changing a key invalidates every stored restart.
        """
        spec, config = self.agent_spec, self.config
        evaluation: dict[str, dict[str, Any]] = {"evaluation": {"seeds": "common", "max_steps": config.max_steps}}
        evaluation["evaluation"] |= {"metrics": sorted(config.metrics)} if config.metrics else {}
        evaluation["evaluation"] |= {} if self.has_training else {"skips_training": True}
        return {
            "environment": [serialized.digest for serialized in self.env_factory.serialized_objects],
            "label": spec.label,
            "agent": spec.agent_name,
            "settings": spec.settings,
            "code": [serialized and serialized.digest for serialized in (spec.rule, spec.reward_wrapper)],
            "protocol": {key: getattr(config, key) for key in ("steps", "episodes", "eval_episodes", "seed")},
            "versions": spec.versions,
        } | (evaluation if config.eval_episodes else {})

    @functools.cached_property
    def key(self) -> str:
        """The cache key: a hash of `identity`."""
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:32]

    @functools.cached_property
    def _base_training_seed(self) -> int:
        return self._derive_seed(f"restarts of {self.agent_spec.label}")

    def _derive_seed(self, purpose: str) -> int:
        return int(derive_seed_sequence(self.config.seed, purpose).generate_state(1)[0]) % _BASE_SEED_MODULUS


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
