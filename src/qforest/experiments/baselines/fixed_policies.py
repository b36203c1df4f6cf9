"""The baselines of `compare` that do not learn: a user's fixed policy, and the uniform random policy."""

from typing import Any

from qforest._core.settings import Settings
from qforest.envs.loading import Env
from qforest.experiments.baselines.base import Baseline
from qforest.spaces.introspection import describe_actions
from qforest.training.callbacks import EpisodeCallback
from qforest.training.evaluation.rollout import make_policy_function, make_random_policy
from qforest.training.rules import PolicyFunction
from qforest.training.trainer import Trainer


class FixedPolicy(Baseline[Settings]):
    """Follows a saved policy or a function of `(observation, info)` from the first episode on."""

    name = "rule"
    settings_type = Settings

    def __init__(self, env: Env, *, seed: int, policy: PolicyFunction) -> None:
        super().__init__(env, seed=seed)
        self._policy, self._select_action = policy, make_policy_function(policy, env)

    def act(self, observation: Any, info: Any) -> Any:
        return self._select_action(observation, info)

    def policy(self) -> PolicyFunction:
        return self._policy

    def _run_training(self) -> None:
        Trainer(self, self.collector, [EpisodeCallback(self._callback)] if self._callback else []).train(self._end)


class RandomPolicy(FixedPolicy):
    """Samples uniformly from the allowed actions. For `qforest compare` only."""

    name = "random"

    def __init__(self, env: Env, *, seed: int, **_: Any) -> None:
        super().__init__(env, seed=seed, policy=make_random_policy(describe_actions(env), seed))
