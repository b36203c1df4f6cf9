"""The baselines of `compare`: Stable-Baselines3's DQN and PPO, a random policy and users' fixed policies."""

from typing import Any

from qforest._core.exceptions import make_unknown_name_error
from qforest.agents.base import Agent
from qforest.agents.registry import AGENTS, get_agent_type
from qforest.experiments.baselines.base import Baseline
from qforest.experiments.baselines.deep import DQN, PPO
from qforest.experiments.baselines.fixed_policies import RandomPolicy

BASELINES: dict[str, type[Baseline[Any]]] = {baseline.name: baseline for baseline in (DQN, PPO, RandomPolicy)}


def get_agent_or_baseline_type(name: str) -> type[Agent[Any] | Baseline[Any]]:
    if name not in AGENTS | BASELINES:
        raise make_unknown_name_error("agent", name, AGENTS | BASELINES)
    return BASELINES.get(name) or get_agent_type(name)
