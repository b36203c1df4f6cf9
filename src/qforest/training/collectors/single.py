"""The interaction loop on a single Gymnasium environment."""

import time
from typing import Any

from qforest.training.collectors import EnvCollector, TrainableAgent
from qforest.training.counters import TrainingCounters
from qforest.training.env_calls import reset_env, step_env
from qforest.training.interrupts import InterruptGuard


class SingleEnvCollector(EnvCollector):
    """Resets each episode with its own seed. An episode is abandoned if it raises, or other code uses the env."""

    _paused_episode: tuple[Any, Any, Any] | None = None  # (observation, info, fingerprint)

    def collect(self, agent: TrainableAgent, limit: TrainingCounters, guard: InterruptGuard) -> None:
        paused, self._paused_episode = self._paused_episode, None
        if paused and paused[2] == self._compute_fingerprint():
            observation, info, _ = paused
        else:
            agent.abandon_episode()
            with guard.allow_interrupts():
                observation, info = self.start_episode()
        act, observe, recorder, env, get_time = agent.act, agent.observe, agent.recorder, self.env, time.perf_counter
        max_steps, max_episodes, deadline = limit
        while True:
            action = act(observation, info)
            guard.is_deferring = False  # `allow_interrupts`, inlined because this runs at every step
            try:
                observation, reward, terminated, truncated, info = step_env(env, action, recorder.steps + 1)
            finally:
                guard.is_deferring = True
            observe(observation, reward, terminated, truncated, info)
            must_stop = recorder.steps >= max_steps or get_time() >= deadline or guard.is_pending
            if terminated or truncated:
                if must_stop or len(recorder.history) >= max_episodes:
                    return
                with guard.allow_interrupts():
                    observation, info = self.start_episode()
            elif must_stop:
                self._paused_episode = observation, info, self._compute_fingerprint()
                return

    def start_episode(self) -> tuple[Any, Any]:
        """Reset the environment with the next seed, and return `(observation, info)`."""
        return reset_env(self.env, self._reserve_seeds(1))

    def _compute_fingerprint(self) -> Any:
        """Return a value that changes when the environment is seeded, draws a random number or counts a step."""
        elapsed_steps = self.env.has_wrapper_attr("_elapsed_steps") and self.env.get_wrapper_attr("_elapsed_steps")
        generator = self.env.np_random
        return elapsed_steps, hasattr(generator, "bit_generator") and repr(generator.bit_generator.state)
