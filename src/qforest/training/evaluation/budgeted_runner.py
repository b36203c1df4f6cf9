"""Run the episodes of periodic evaluation within an allowance of steps."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from qforest.envs.loading import Env
from qforest.policy import Policy
from qforest.training.evaluation.rollout import EpisodeResult, make_policy_function, record_episode
from qforest.training.selection import PolicySnapshot


@dataclasses.dataclass
class BudgetedRunner:
    """Runs episodes of at most `step_limit` steps, until they have taken `allowance` steps in total."""

    env: Env
    step_limit: int
    metrics: Sequence[str]
    allowance: int
    step_count: int = 0

    def run_episodes(self, policy: Policy, seeds: range) -> Iterator[EpisodeResult]:
        """Yield an episode for each seed. The one in which the allowance runs out is discarded."""
        function = make_policy_function(policy, self.env)
        for seed in seeds:
            if (limit := min(self.step_limit, self.allowance - self.step_count)) < 1:
                return
            episode = record_episode(function, self.env, seed, limit, self.metrics)
            self.step_count += episode.length
            if episode.is_finished or limit == self.step_limit:
                yield episode

    def extend_snapshot(self, snapshot: PolicySnapshot, episodes: Sequence[EpisodeResult]) -> PolicySnapshot:
        """Return `snapshot` with the returns of `episodes` appended."""
        returns = np.append(snapshot.returns, [episode.total_reward for episode in episodes])
        is_stopped = not all(episode.is_finished for episode in episodes)
        return PolicySnapshot(snapshot.policy, returns, self.step_limit if is_stopped else snapshot.step_limit)
