"""Convert an agent to the header and arrays of a `.qf` file, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from qforest._core.arrays import Arrays
from qforest._core.exceptions import validate_count
from qforest._core.storage import MAX_STORED_COUNT, check_stored
from qforest.policy import Policy
from qforest.training.collectors import EnvCollector, TrainableAgent
from qforest.training.selection import PolicySnapshot, SelectionState


class PersistentAgent(TrainableAgent, Protocol):
    """The members of `Agent` that saving reads."""

    settings: Any
    env_collector: EnvCollector | None
    selection: SelectionState

    def policy(self) -> Policy: ...

    def get_state_arrays(self) -> Arrays: ...


def get_training_state(agent: PersistentAgent, policy: Policy) -> tuple[dict[str, Any], Arrays]:
    """Return the resumable state besides the agent's `policy`: the header's `training` entry, and the arrays."""
    history = agent.recorder.history
    reset_count = agent.env_collector.reset_count if agent.env_collector else len(history)
    training, arrays = history.serialize()
    training = {"settings": dataclasses.asdict(agent.settings), "resets": reset_count, **training}
    if agent.selection.due_step:
        selection, best_arrays = agent.selection.serialize(policy)
        training |= {"steps": agent.recorder.steps, "selection": selection}
        arrays |= best_arrays
    return training, arrays | agent.get_state_arrays()


def serialize_agent(agent: PersistentAgent) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays of the agent's file."""
    policy = agent.policy()
    (header, policy_arrays), (training, arrays) = policy.serialize(), get_training_state(agent, policy)
    return header | {"training": training}, policy_arrays | arrays


def restore_agent(agent_type: Any, policy: Policy, training: Mapping[str, Any], arrays: Arrays, env: Any) -> Any:
    """Construct an `Agent` subclass on `env`, which may be None, and load the saved state into it."""
    origin, settings = policy.origin, training["settings"]
    agent_type.settings_type.from_mapping(settings)  # so that no key can collide with a constructor parameter
    agent_type.check_saved_size(policy, arrays)
    agent = agent_type(env, seed=validate_count("The saved seed", origin.seed), _saved_policy=policy, **settings)
    agent.recorder.steps, agent.recorder.uses_masks = training.get("steps", origin.steps), origin.uses_masks
    agent.history.load_state(training, arrays)
    check_stored(agent.episodes <= agent.steps <= MAX_STORED_COUNT, "the step or episode count is out of range")
    if env is None:
        agent.env_spec = origin.env
    else:
        agent.env_collector.reset_count = training["resets"]
    if selection := training.get("selection"):
        agent.selection = SelectionState.deserialize(selection, arrays, policy, agent.steps)
        if agent.selection.best and agent.env_spec != origin.env:  # its returns are from another problem
            agent.selection.best = PolicySnapshot(agent.selection.best.policy)
    agent.load_state_arrays(arrays)
    agent.abandon_episode()
    return agent
