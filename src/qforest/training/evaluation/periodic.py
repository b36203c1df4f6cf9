"""Periodic greedy evaluation during training, with selection of the best policy and early stopping."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qforest._core.exceptions import QForestError
from qforest._core.progress import track_phase
from qforest._core.rng import derive_seed_sequence
from qforest.envs.loading import Env, close_env_on_exit, make_env
from qforest.envs.masking import expose_action_mask
from qforest.envs.restoring import open_restored_env
from qforest.policy import Policy
from qforest.training.callbacks import ScheduledCallback
from qforest.training.counters import TrainingCounters
from qforest.training.evaluation.budgeted_runner import BudgetedRunner
from qforest.training.evaluation.rollout import (
    MIN_STEP_LIMIT,
    estimate_metrics,
    make_policy_function,
)
from qforest.training.history import EvaluationRecord
from qforest.training.metrics import validate_metric_keys
from qforest.training.selection import PolicySnapshot, SelectionState
from qforest.training.statistics import MeanEstimate

_PERIODIC_FRACTION = 0.6  # of the step allowance. The rest is reserved for confirmations
_INTERVAL_FRACTION = 1 / 8  # of the training steps so far
_EPISODE_COUNTS = 3, 6, 12, 24, 48, 96, 192  # few sizes, so that most consecutive evaluations have the same seeds
_MIN_TARGET_EPISODES = 5
_TARGET_CONFIDENCE = 0.9  # one-sided
_LENGTH_WINDOW_EPISODES = 20
# Validation seeds start in [2**29, 2**29 + 2**27), and confirmation seeds 2**27 later. Training seeds start at 2**30.
_MIN_SEED, _SEED_SPAN = 2**29, 2**27


class EvaluationCallback(ScheduledCallback):
    """Evaluates the greedy policy during training, selects the best one, and stops at a target return.

    The evaluations share their seeds, and are appended to `agent.history.evaluations`. When training ends, the best
    policy and the last policy run on new seeds. If the former is clearly better, or is no worse and the training return
    has fallen since, it is what `agent.policy()` returns and `agent.save` writes. Training itself is never changed.

    Parameters
    ----------
    env : str, gymnasium.Env or callable, optional
        The evaluation environment, its name, or a function that constructs it. By default, a new instance of the
        registered environment that the agent trains on.
    target_return : float, optional
        Stop training when episodes on new seeds confirm that the mean return is at least this.
    metrics : sequence of str, default ()
        Keys of `info` whose values at the end of each episode are recorded too.
    step_fraction : float, default 0.1
        The most evaluation steps for each training step, in (0, 1].

    Attributes
    ----------
    has_reached_target : bool
        Whether `target_return` stopped the last call of `learn`.
    confirmation : MeanEstimate or None
        The paired differences of the best policy from the last one, if that call compared them.
    """

    def __init__(
        self,
        env: str | Env | Callable[[], Env] | None = None,
        *,
        target_return: float | None = None,
        metrics: Iterable[str] = (),
        step_fraction: float = 0.1,
    ) -> None:
        if not (target_return is None or (isinstance(target_return, numbers.Real) and math.isfinite(target_return))):
            raise QForestError(f"target_return must be a finite number, got {target_return!r}.")
        if not (isinstance(step_fraction, numbers.Real) and 0 < step_fraction <= 1):
            raise QForestError(f"step_fraction must be in (0, 1], got {step_fraction!r}.")
        self.env: Any = env
        self.target_return: float | None = target_return
        self.step_fraction: float = step_fraction
        self.metrics: Sequence[str] = validate_metric_keys(metrics)
        self.has_reached_target: bool = False
        self.confirmation: MeanEstimate | None = None

    def on_training_start(self) -> None:
        self.has_reached_target, self.confirmation = False, None
        self._state: SelectionState = self.agent.selection
        self._min_interval = max(self.agent.min_evaluation_interval, self.collector.min_evaluation_interval)
        self._rate = self.step_fraction / self.collector.speedup
        self._first_seed = (
            _MIN_SEED + int(derive_seed_sequence(self.agent.seed, "validation").generate_state(1)[0]) % _SEED_SPAN
        )
        self._exit_stack = contextlib.ExitStack()
        self._get_env = functools.cache(self._open_env)
        if not callable(self.env):  # a function is first called when an evaluation is due
            with self._exit_stack:
                make_policy_function(self.agent.policy(), self._get_env())
                self._exit_stack = self._exit_stack.pop_all()
        if not self._state.due_step:  # earlier training without evaluation adds nothing to the periodic allowance
            self._state.spent_steps = int(_PERIODIC_FRACTION * self._rate * self.agent.steps)
            self._state.due_step = self.agent.steps + self._min_interval
        if self._state.get_selected_policy(self.agent.steps):
            self._state.selected_until_step = math.inf

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        """Wait for `due_step`, and then for the end of the training episode, in case the environments share state."""
        if now.steps < self._state.due_step or self._is_due():
            return TrainingCounters(self._state.due_step)
        return TrainingCounters(self._state.due_step + self._compute_step_limit(), now.episodes + 1)

    def on_due(self) -> bool:
        if not self._is_due():
            return False
        state, steps, length = self._state, self.agent.steps, self._estimate_episode_length()
        interval = max(int(_INTERVAL_FRACTION * steps), self._min_interval)
        affordable_count = _PERIODIC_FRACTION * self._rate * interval / length
        count = max((count for count in _EPISODE_COUNTS if count <= affordable_count), default=_EPISODE_COUNTS[0])
        if steps < (first_step := self._find_first_affordable_step(count, length)):
            state.due_step = first_step
            return False
        with self._open_runner("Evaluating the greedy policy") as runner:
            self._evaluate_latest_policy(runner, count)
        state.spent_steps, state.due_step = state.spent_steps + runner.step_count, steps + interval
        return self.has_reached_target

    def on_training_finished(self) -> None:
        """Compare the best policy with the last. The steps are not recorded, since a resumed run did not stop here."""
        state, steps = self._state, self.agent.steps
        if state.best is None or state.best.steps == steps:
            return
        with self._open_runner("Confirming the best policy") as runner:
            policies = state.best.policy, self.agent.policy(latest=True)
            runs = (self._generate_fresh_returns(runner, policy) for policy in policies)
            differences = np.array([best - last for best, last in zip(*runs, strict=False)])
        self.confirmation = MeanEstimate(differences) if len(differences) else None
        state.selected_until_step = steps if state.best.is_preferred_to_last(differences, self.agent.history) else -1

    def on_training_end(self) -> None:
        self._state.selected_until_step = min(self._state.selected_until_step, self.agent.steps)
        del self._get_env  # a reference cycle
        self._exit_stack.close()

    def _evaluate_latest_policy(self, runner: BudgetedRunner, count: int) -> None:
        """Run up to `count` validation episodes, as the allowance permits, and update the best policy."""
        state, seeds = self._state, range(self._first_seed, self._first_seed + count)
        policy = self.agent.policy(latest=True)
        episodes = list(runner.run_episodes(policy, seeds))
        latest = runner.extend_snapshot(PolicySnapshot(policy), episodes)
        episode_length = int(np.mean([episode.length for episode in episodes] or [runner.step_count]))
        if len(episodes) < 2:  # too few to record, but the final confirmation needs some earlier policy
            state.best = state.best or latest
        else:
            self._extend_best_snapshot(runner, seeds)
            self.has_reached_target = self._confirm_target(runner, latest)
            state.update_best(latest, is_forced=self.has_reached_target)
            means = {key: estimate.mean for key, estimate in estimate_metrics(episodes, self.metrics).items()}
            self.agent.history.evaluations.append(EvaluationRecord(self.agent.steps, latest.returns, means))
        state.episode_length = episode_length

    def _extend_best_snapshot(self, runner: BudgetedRunner, seeds: range) -> None:
        """Run the best policy on the `seeds` that are new to it. That dilutes any lucky returns."""
        if best := self._state.best:
            if best.step_limit not in (None, runner.step_limit):
                best = PolicySnapshot(best.policy)
            episodes = list(runner.run_episodes(best.policy, seeds[len(best.returns) :]))
            self._state.best = runner.extend_snapshot(best, episodes)

    def _confirm_target(self, runner: BudgetedRunner, snapshot: PolicySnapshot) -> bool:
        """Return whether `snapshot` is near the target on the validation seeds, and clearly above it on new ones."""
        validation = MeanEstimate(snapshot.returns)
        if self.target_return is None or validation.mean + validation.standard_error < self.target_return:
            return False
        fresh = MeanEstimate(np.fromiter(self._generate_fresh_returns(runner, snapshot.policy), np.float64))
        lower_bound = fresh.mean - fresh.compute_margin(_TARGET_CONFIDENCE)
        return len(fresh.values) >= _MIN_TARGET_EPISODES and lower_bound >= self.target_return

    def _generate_fresh_returns(self, runner: BudgetedRunner, policy: Policy) -> Iterator[float]:
        """Yield returns on seeds that are new at this training step, until the allowance is spent."""
        start = self._first_seed + _SEED_SPAN + self.agent.steps % _SEED_SPAN
        for episode in runner.run_episodes(policy, range(start, start + _EPISODE_COUNTS[-1])):
            yield episode.total_reward

    def _find_first_affordable_step(self, count: int, length: float) -> int:
        """Return the training step at which the allowance covers an evaluation of `count` episodes of `length`."""
        best_count = max(count - len(self._state.best.returns), 0) if self._state.best else 0
        periodic_steps = self._state.spent_steps + (count + best_count) * length
        target_count = 0 if self.target_return is None else max(2 * count, _MIN_TARGET_EPISODES)
        total_steps = periodic_steps + target_count * length
        return math.ceil(max(periodic_steps / _PERIODIC_FRACTION, total_steps) / self._rate)

    def _is_due(self) -> bool:
        history, overdue_steps = self.agent.history, self.agent.steps - self._state.due_step
        is_episode_end = bool(history) and history.get_last_episode().steps == self.agent.steps
        return overdue_steps >= (0 if is_episode_end else self._compute_step_limit())

    def _estimate_episode_length(self) -> float:
        lengths = self.agent.history.get_recent_lengths(_LENGTH_WINDOW_EPISODES) or [self._compute_step_limit()]
        return max(float(np.mean(lengths)), self._state.episode_length)

    def _compute_step_limit(self) -> int:
        """Return the environment's time limit, or else one that only a policy that is stuck should reach."""
        longest = max(self.agent.history.get_recent_lengths(_LENGTH_WINDOW_EPISODES), default=0)
        return (self.agent.env_spec or {}).get("time_limit") or max(MIN_STEP_LIMIT, 2 * longest)

    @contextlib.contextmanager
    def _open_runner(self, description: str) -> Iterator[BudgetedRunner]:
        allowance = int(self._rate * self.agent.steps) - self._state.spent_steps
        with track_phase(description):
            yield BudgetedRunner(self._get_env(), self._compute_step_limit(), self.metrics, allowance)

    def _open_env(self) -> Env:
        """Return the evaluation environment. One that is constructed here is closed when training ends."""
        if callable(self.env):
            with contextlib.chdir(Path.cwd()):  # a constructor may change the directory of the training environment
                context: Any = close_env_on_exit(make_env(self.env()))
        else:
            context = open_restored_env(self.agent.env_spec, self.env)
        return expose_action_mask(self._exit_stack.enter_context(context))
