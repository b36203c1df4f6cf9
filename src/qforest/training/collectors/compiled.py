"""Training on the transition table of a finite MDP, in compiled code."""

import dataclasses

from qforest._core.arrays import Flags
from qforest.tabular.simulator import TabularSimulator
from qforest.training.collectors import Collector, TrainableAgent
from qforest.training.counters import TrainingCounters
from qforest.training.interrupts import InterruptGuard


@dataclasses.dataclass
class CompiledCollector(Collector):
    """`simulator` updates the agent's tables directly, without `act` and `observe`, for under a second per call."""

    simulator: TabularSimulator
    action_masks: Flags  # the tabular learner's, by state
    is_active: bool = False  # whether the learner's current episode and masks come from the simulator

    speedup = 20
    min_evaluation_interval = 500_000

    def collect(self, agent: TrainableAgent, limit: TrainingCounters, guard: InterruptGuard) -> None:
        recorder = agent.recorder
        if not self.is_active:
            agent.abandon_episode()
            self.simulator.restart_episode()
            self.is_active = True
            recorder.uses_masks |= not self.action_masks.all()
        episode_start = recorder.steps - self.simulator.episode_steps
        result = self.simulator.run_steps(limit.steps - recorder.steps, limit.episodes - len(recorder.history))
        recorder.history.extend(result.returns, result.lengths, episode_start + result.lengths.cumsum())
        recorder.steps += result.step_count
        recorder.cumulative_reward += result.cumulative_reward
