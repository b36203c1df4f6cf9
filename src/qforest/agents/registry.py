"""Look up an agent class by its name, or by the name that a saved file records."""

import math
import pkgutil
from collections.abc import Callable
from typing import Any

from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest._core.files import PathLike
from qforest._core.storage import open_qf
from qforest.agents.base import Agent
from qforest.envs.loading import Env, VectorEnv
from qforest.envs.restoring import restore_env, warn_if_changed
from qforest.envs.spec import EnvSpecDict, is_reconstructible
from qforest.policy import Policy
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.introspection import describe_spaces
from qforest.training.persistence import restore_agent

# Each class is imported on first use, so that start-up does not load every agent's kernels.
AGENTS = {
    "forest-q": "qforest.agents.forest_q:ForestQ",
    "rl-orf": "qforest.agents.rl_orf:RLORF",
    "q-learning": "qforest.agents.tabular:QLearning",
    "sarsa": "qforest.agents.tabular:Sarsa",
    "double-q": "qforest.agents.tabular:DoubleQLearning",
    "monte-carlo": "qforest.agents.tabular:MonteCarloControl",
    "monte-carlo-es": "qforest.agents.tabular:MonteCarloES",
    "model-based": "qforest.agents.tabular.model_based:ModelBased",
}
_MAX_TABLE_ENTRIES = 5_000
_MAX_MODEL_ENTRIES = 25_000_000  # transition counts: one for each state, action and next state


def get_agent_type(name: str) -> type[Agent[Any]]:
    if name not in AGENTS:
        raise make_unknown_name_error("agent", name, AGENTS)
    return pkgutil.resolve_name(AGENTS[name])


def select_default_agent(env: Env) -> str:
    """Return "model-based", which is exact, if every state-action pair can be visited often, or else "forest-q".

    A single discrete feature is usually a state index, whose order says nothing that a forest could generalize from.
    So it gets a table whenever its model fits in memory.
    """
    observations, actions = describe_spaces(env)
    if not isinstance(actions, DiscreteActionSpace):
        return "forest-q"
    state_count = math.prod(
        feature.codes[1] - feature.codes[0] + 1 if feature.codes else math.inf for feature in observations.features
    )
    pair_count = state_count * actions.count
    is_state_index = len(observations.features) == 1 and pair_count * state_count <= _MAX_MODEL_ENTRIES
    return "model-based" if is_state_index or pair_count <= _MAX_TABLE_ENTRIES else "forest-q"


def resume(path: PathLike, env: str | Env | VectorEnv | None = None) -> Agent[Any]:
    """Load a saved agent, to continue training it.

    Parameters
    ----------
    path : path
        A `.qf` file from `Agent.save` or `qforest train`.
    env : str or gymnasium.Env, optional
        By default, the registered environment that the file records. If there is none, the agent supports `act` and
        `observe`, but not `learn`. The name that it was trained on gets the arguments of training.

    Returns
    -------
    Agent
        The agent, with its settings, seed, history and learned state.
    """

    def make_env(agent_type: type[Agent[Any]], env_spec: EnvSpecDict | None) -> Any:
        if env is None and not is_reconstructible(env_spec):
            return None
        if env is None or isinstance(env, str):
            return restore_env(env_spec, env, {}, is_strict=True)
        warn_if_changed(env_spec, env)
        return env

    return resume_with_env_factory(path, make_env)


def resume_with_env_factory(
    path: PathLike, make_env: Callable[[type[Agent[Any]], EnvSpecDict | None], Any]
) -> Agent[Any]:
    """Load a saved agent. `make_env(agent_type, saved_env_spec)` returns its environment, or None."""
    with open_qf(path) as (header, arrays):
        if "training" not in header:
            raise QForestError(f"{path} holds a policy alone. To resume training, save the agent with agent.save.")
        policy = Policy.deserialize(header, arrays)
        agent_type = get_agent_type(policy.origin.agent)
        return restore_agent(agent_type, policy, header["training"], arrays, make_env(agent_type, policy.origin.env))
