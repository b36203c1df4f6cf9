"""The interaction loop on a Gymnasium vector environment, which buffers each sub-environment's transitions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from qforest.envs.loading import wrap_env_errors
from qforest.training.collectors import EnvCollector
from qforest.training.collectors.unbatching import Unbatcher
from qforest.training.counters import TrainingCounters
from qforest.training.interrupts import InterruptGuard

_SEGMENT_LENGTH = 32  # consecutive transitions of one sub-environment, across which λ-returns can propagate


class _BufferedTransition(NamedTuple):
    state: tuple[Any, Any]  # (observation, info)
    action: Any
    step_result: tuple[Any, float, bool, bool, Any]
    episode_totals: tuple[float, int]  # the episode's return and length before this transition


class _SubEnvBuffer:
    """The current episode of one sub-environment, and its transitions that the agent has not yet observed."""

    def __init__(self, state: tuple[Any, Any]) -> None:
        self.state = state
        self.transitions: list[_BufferedTransition] = []
        self.episode_return, self.episode_length, self.is_done = 0.0, 0, False

    def add_transition(self, action: Any, reward: float, flags: tuple[bool, bool], next_state: tuple[Any, Any]) -> None:
        step_result, totals = (next_state[0], reward, *flags, next_state[1]), (self.episode_return, self.episode_length)
        self.transitions.append(_BufferedTransition(self.state, action, step_result, totals))
        self.episode_return += reward
        self.episode_length += 1
        self.state, self.is_done = next_state, any(flags)


class VectorEnvCollector(EnvCollector):
    """Steps all sub-environments together, and replays their transitions to the agent one segment at a time.

    The agent must have `select_vector_env_action`, and an `observe` that takes `action=`, as ForestQ does.
    """

    _transitions: Iterator[_BufferedTransition | None] | None = None

    def __init__(self, env: Any, seed: int) -> None:
        super().__init__(env, seed)
        self.speedup = env.num_envs

    def collect(self, agent: Any, limit: TrainingCounters, guard: InterruptGuard) -> None:
        transitions = self._transitions or self._generate_transitions(agent)
        self._transitions, recorder = None, agent.recorder  # after an exception, the next call resets the environment
        for transition in transitions:
            if transition:
                recorder.episode_return, recorder.episode_length = transition.episode_totals
                agent.act(*transition.state)
                agent.observe(*transition.step_result, action=transition.action)
            if guard.is_pending or recorder.get_counters().has_reached(limit):
                break
        self._transitions = transitions

    def _generate_transitions(self, agent: Any) -> Iterator[_BufferedTransition | None]:
        """Yield transitions indefinitely, and None after each vector step so that the caller can stop."""
        env, seed = self.env, self._reserve_seeds(self.env.num_envs)
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        with wrap_env_errors(f"in reset(seed={seed})"):
            batch = Unbatcher(env, agent.env_actions)
            batch.load_batch(*env.reset(seed=seed))
        buffers = [_SubEnvBuffer(batch.read_state(index)) for index in range(env.num_envs)]
        actions: list[Any] = [None] * env.num_envs
        while True:
            for index, buffer in enumerate(buffers):
                if not buffer.is_done:  # a sub-environment that resets in this step ignores its action
                    actions[index] = agent.select_vector_env_action(env.num_envs, index, *buffer.state)
            action_batch = _batch_actions(env.single_action_space, actions)
            with wrap_env_errors("in step"):
                observations, rewards, terminations, truncations, infos = env.step(action_batch)
            batch.load_batch(observations, infos)
            for index, buffer in enumerate(buffers):
                if buffer.is_done:
                    buffers[index] = _SubEnvBuffer(batch.read_state(index))
                    continue
                flags = bool(terminations[index]), bool(truncations[index])
                if any(flags) and mode is AutoresetMode.SAME_STEP:
                    next_state = batch.read_final_state(index)
                    buffers[index] = _SubEnvBuffer(batch.read_state(index))
                else:
                    next_state = batch.read_state(index, *flags)
                buffer.add_transition(actions[index], float(rewards[index]), flags, next_state)
                if buffer.is_done or len(buffer.transitions) == _SEGMENT_LENGTH:
                    yield from buffer.transitions
                    buffer.transitions = []
            if mode is AutoresetMode.DISABLED and any(reset_mask := [buffer.is_done for buffer in buffers]):
                with wrap_env_errors("in reset"):
                    batch.load_batch(*env.reset(options={"reset_mask": np.array(reset_mask)}))
                for index in np.flatnonzero(reset_mask).tolist():
                    buffers[index] = _SubEnvBuffer(batch.read_state(index))
            yield None


def _batch_actions(space: Any, actions: list[Any]) -> Any:
    """Return an element of the batched `space`, in new arrays, since the environment may keep or modify them."""
    batch: Any = create_empty_array(space, len(actions))
    typed_actions = space.from_jsonable(space.to_jsonable(actions))  # `concatenate` cannot cast an int to unsigned
    return concatenate(space, typed_actions, batch)
