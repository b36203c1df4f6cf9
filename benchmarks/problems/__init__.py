"""The benchmark tasks, each with its threshold and its normalization of returns."""

import dataclasses
import functools
from collections.abc import Callable

import gymnasium

import qforest
from benchmarks.problems import held_out, public, tuning
from benchmarks.problems.operations.autoscaling import Autoscaling
from benchmarks.problems.operations.budget_pacing import BudgetPacing
from benchmarks.problems.operations.market_making import MarketMaking
from benchmarks.problems.operations.reservoir import Reservoir
from benchmarks.problems.operations.traffic_signal import TrafficSignal
from benchmarks.problems.operations.warfarin_dosing import WarfarinDosing
from qforest.envs import admission, dispatch, hvac, inventory, maintenance, pricing, replenishment, staffing

EVALUATION_SEED = 10**6


@dataclasses.dataclass(frozen=True)
class BenchmarkTask:
    name: str
    make_env: Callable[[], gymnasium.Env]
    threshold: float  # the score that solves it
    reference: Callable | None = None  # with one, scores run from 0 for random to 1 for it. Without, they are returns
    episodes: int = 100  # for a final score
    screening_return: float | None = None  # a first episode below it ends a periodic evaluation, to save time

    def normalize_return(self, mean_return, episodes, seed=EVALUATION_SEED):
        random_return, reference_return = _compute_reference_returns(self, episodes, seed) if self.reference else (0, 1)
        return (mean_return - random_return) / (reference_return - random_return)


@functools.cache
def _compute_reference_returns(task, episodes, seed):
    reference = qforest.evaluate(task.reference, task.make_env(), episodes, seed=seed)
    return reference.baselines[0].mean, reference.mean


def _make_control_task(env_id, threshold, *evaluation):
    make_env = functools.partial(gymnasium.make, env_id)
    return BenchmarkTask(env_id.partition("-")[0], make_env, threshold, None, *evaluation)


def _make_normalized_task(problem, episodes, reference=None):
    return BenchmarkTask(problem.__name__, problem, 0.9, reference or problem.reference_policy, episodes)


CONTROL = [
    _make_control_task("CartPole-v1", 475, 100, 100),
    _make_control_task("Acrobot-v1", -100, 100, -499),
    _make_control_task("MountainCar-v0", -110, 100, -199),
    _make_control_task("LunarLander-v3", 200, 100, -100),
]
# Each task with ForestQ's step budget. A threshold is tuned PPO's published final return, except the last one.
CONTINUOUS = {
    _make_control_task("Pendulum-v1", -172): 20_000,
    _make_control_task("MountainCarContinuous-v0", 88, 100, 30): 20_000,
    _make_control_task("LunarLanderContinuous-v3", 271, 50, 150): 100_000,
    _make_control_task("Hopper-v5", 2_410, 20, 1_200): 200_000,
    _make_control_task("HalfCheetah-v5", 5_819, 10, 2_900): 200_000,
    _make_control_task("BipedalWalker-v3", 288, 10, 150): 200_000,
    _make_control_task("InvertedDoublePendulum-v5", 9_000, 20, 4_500): 100_000,
}
TUNING = [
    _make_normalized_task(inventory.Inventory, 300, inventory.reference_policy),
    _make_normalized_task(maintenance.Maintenance, 500, maintenance.reference_policy),
    _make_normalized_task(admission.Admission, 200, admission.reference_policy),
    _make_normalized_task(pricing.Pricing, 500, pricing.reference_policy),
    _make_normalized_task(tuning.Offers, 3000),
    _make_normalized_task(tuning.Rooms, 100),
    _make_normalized_task(tuning.Orchard, 50),
    _make_normalized_task(tuning.Put, 3000),
]
HELD_OUT = [
    _make_normalized_task(held_out.Battery, 100),
    _make_normalized_task(held_out.Routing, 100),
    _make_normalized_task(held_out.Fishery, 100),
]
# Problems with a practitioner's rule, each with ForestQ's step budget.
BUILT_IN_OPERATIONS = {
    _make_normalized_task(dispatch.Dispatch, 100, dispatch.reference_policy): 20_000,
    _make_normalized_task(replenishment.Replenishment, 100, replenishment.reference_policy): 200_000,
    _make_normalized_task(hvac.HVAC, 100, hvac.reference_policy): 200_000,
    _make_normalized_task(staffing.Staffing, 100, staffing.reference_policy): 6_000,
}
TUNING_OPERATIONS = {
    _make_normalized_task(Autoscaling, 50): 200_000,
    _make_normalized_task(MarketMaking, 200): 200_000,
    _make_normalized_task(TrafficSignal, 50): 200_000,
}
HELD_OUT_OPERATIONS = {
    _make_normalized_task(BudgetPacing, 200): 200_000,
    _make_normalized_task(Reservoir, 100): 200_000,
    _make_normalized_task(WarfarinDosing, 400): 200_000,
}
# Public problems, each with the step budget. A threshold is a published return, or else the optimum.
PUBLIC = {
    BenchmarkTask("DoorKey", public.make_door_key, 0.964): 100_000,
    BenchmarkTask("ICU-Sepsis", public.make_icu_sepsis, 0.88, episodes=10_000): 1_000_000,
    BenchmarkTask("Breakout", functools.partial(public.make_minatar, "breakout"), 9): 1_000_000,
    BenchmarkTask("Freeway", functools.partial(public.make_minatar, "freeway"), 48, episodes=10): 1_000_000,
    BenchmarkTask("DeepSea", public.DeepSea, 0.99, episodes=2): 100_000,
}
TASKS = {task.name: task for task in CONTROL + TUNING + HELD_OUT}
