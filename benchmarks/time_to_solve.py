"""Measure the CPU time and the steps until a greedy policy reaches a task's threshold, for any algorithm."""

import dataclasses
import itertools
import math
import time

import numpy as np

from benchmarks.problems import EVALUATION_SEED

MIN_EVALUATION_EPISODES = 20


def generate_checkpoint_steps():
    return (round(500 * 1.2**index) for index in itertools.count())


def compute_mean_return(task, predict, episodes, seed=EVALUATION_SEED):
    """Return the mean return of episodes run in lockstep. `predict` takes a batch, since a network is slow per call."""
    envs = [task.make_env() for _ in range(episodes)]
    active_observations, total = {env: env.reset(seed=seed + index)[0] for index, env in enumerate(envs)}, 0.0
    while active_observations:
        for env, action in zip(list(active_observations), predict(list(active_observations.values())), strict=True):
            active_observations[env], reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                del active_observations[env]
    return float(total / episodes)


def reaches_threshold(task, predict):
    """Return whether the policy solves `task`. If it has a `screening_return`, one episode can rule that out."""
    if task.screening_return is not None and compute_mean_return(task, predict, 1) < task.screening_return:
        return False
    episodes = max(MIN_EVALUATION_EPISODES, task.episodes // 5)
    return task.normalize_return(compute_mean_return(task, predict, episodes), episodes) >= task.threshold


@dataclasses.dataclass
class RunResult:
    solved: bool = False
    steps: int = 0  # until solved, or else the whole budget
    seconds: float = 0.0
    total_steps: int = 0
    total_seconds: float = 0.0
    setup_seconds: float = 0.0  # imports and compilation, which the other times exclude
    final: float | None = None


class SolveTimer:
    """Measures the CPU time of training, and excludes that of the periodic evaluations."""

    def __init__(self, task):
        self.task, self.result, self._checkpoints = task, RunResult(), generate_checkpoint_steps()
        self.next_evaluation_step, self._start = next(self._checkpoints), time.process_time()

    @property
    def seconds(self):
        return time.process_time() - self._start

    def exclude_seconds(self, seconds):
        self._start += seconds

    def evaluate_policy(self, steps, get_predict_function):
        seconds = self.seconds
        if reaches_threshold(self.task, get_predict_function()):
            self.result.solved, self.result.steps, self.result.seconds = True, steps, seconds
        self.next_evaluation_step = (
            math.inf if self.result.solved else next(step for step in self._checkpoints if step > steps)
        )
        self.exclude_seconds(self.seconds - seconds)

    def finalize_result(self, steps, get_predict_function=None):
        result, task = self.result, self.task
        result.total_steps, result.total_seconds = steps, self.seconds
        if not result.solved:
            result.steps, result.seconds = result.total_steps, result.total_seconds
        if get_predict_function:
            test_seed = 2 * EVALUATION_SEED
            result.final = task.normalize_return(
                compute_mean_return(task, get_predict_function(), task.episodes, test_seed), task.episodes, test_seed
            )
        return result


def run_forest_q(task, seed, budget, *, use_full_budget=True, should_score=True, **settings):
    """Train until `task` is solved, or with `use_full_budget` to the end. Score a run that used its whole budget."""
    import qforest

    agent = qforest.ForestQ(task.make_env(), seed=seed, **settings)
    timer = SolveTimer(task)
    while agent.steps < budget and (use_full_budget or not timer.result.solved):
        agent.learn(min(timer.next_evaluation_step, budget) - agent.steps)
        if not timer.result.solved:
            timer.evaluate_policy(agent.steps, lambda: agent.policy().predict)
    has_final_score = should_score and (use_full_budget or not timer.result.solved)
    return timer.finalize_result(agent.steps, has_final_score and (lambda: agent.policy().predict))


def compute_median(results, field):
    return float(np.median([getattr(result, field) for result in results]))


def is_solved(results):
    """Return whether most of the runs solved their task."""
    return compute_median(results, "solved") > 0.5
