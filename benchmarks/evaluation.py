"""The coverage of the paired interval, and the gain and the cost of periodic evaluation."""

import argparse
import contextlib
import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np

import qforest
from benchmarks.caching import compute_cached
from benchmarks.problems import EVALUATION_SEED
from qforest.agents.registry import get_agent_type, select_default_agent
from qforest.cli import run_command
from qforest.envs.loading import load_object
from qforest.envs.registration import BUILTIN_ENVS
from qforest.training.statistics import MeanEstimate, PairedDifference

SEED = 1000
SELECTION_SEEDS = range(2000, 2020)  # the selection rules were tuned on seeds 1000 to 1029
SIMULATORS = [env_id for env_id, (entry_point, _) in BUILTIN_ENVS.items() if entry_point.startswith("qforest.envs")]
SLOW_ENV_ID = "qforest/Staffing-v0"
STEPS, SLOW_STEPS = 20_000, 3_000
SELECTION_STEPS = {SLOW_ENV_ID: SLOW_STEPS, "qforest/Admission-v0": 80_000}  # a tabular agent evaluates less often
POOL_EPISODES, SLOW_POOL_EPISODES = 1_000, 200
SAMPLE_SIZES, RESAMPLE_COUNT = (20, 100, 500), 4_000
SCORE_EPISODES, SCORE_STEP_LIMIT = 200, 1_000
COLLAPSE_STEP, COLLAPSE_RUN_STEPS = 30_000, 40_000
TIMED_OPTIONS = {
    "CartPole-v1": [],
    "Taxi-v4": [],
    "qforest/Admission-v0": ["--steps", "300k"],
    "qforest/HVAC-v0": ["--steps", "50k", "--eval-episodes", "5"],
    SLOW_ENV_ID: ["--steps", str(SLOW_STEPS), "--eval-episodes", "5"],
}


class RewardReversal(gymnasium.RewardWrapper):
    """Negates the rewards after `COLLAPSE_STEP` steps, so that the agent learns the worst policy."""

    step_count = 0

    def reward(self, reward):
        self.step_count += 1
        return reward if self.step_count <= COLLAPSE_STEP else -reward


class ActionReversal(gymnasium.ActionWrapper):
    """Swaps two actions after `COLLAPSE_STEP` steps. Negated rewards do not make a policy that balances a pole fail."""

    step_count = 0

    def action(self, action):
        self.step_count += 1
        return action if self.step_count <= COLLAPSE_STEP else 1 - action


COLLAPSE_WRAPPERS = {
    "CartPole-v1": ActionReversal,
    "qforest/Inventory-v0": RewardReversal,
    "qforest/Maintenance-v0": RewardReversal,
}


def collect_differences(env_id):
    """Return the paired differences from the reference rule: of a trained policy, and of the rule with rare errors."""
    rule = load_object(BUILTIN_ENVS[env_id][0].partition(":")[0] + ":reference_policy")
    steps, episodes = (5_000, SLOW_POOL_EPISODES) if env_id == SLOW_ENV_ID else (20_000, POOL_EPISODES)
    evaluate = functools.partial(qforest.evaluate, env=env_id, episodes=episodes, seed=EVALUATION_SEED, baselines=False)
    reference, policy = evaluate(rule), qforest.ForestQ(env_id, seed=SEED).learn(steps).policy()
    results = {"trained policy": evaluate(policy), "rule with 1% random actions": evaluate(rule, explore=0.01)}
    return {name: result.subtract(reference).values.tolist() for name, result in results.items()}


def measure_coverage(pool, sample_size):
    """Return how often the interval of a sample from `pool` covers the pool's mean, which is the known difference."""
    samples = np.random.default_rng(0).choice(pool, (RESAMPLE_COUNT, sample_size))
    lows, highs = np.array([PairedDifference(sample).interval for sample in samples]).T
    return np.mean((lows <= np.mean(pool)) & (np.mean(pool) <= highs))


def measure_selection(env_id, seed, has_collapse=False):
    """Train as `qforest train` does. Return the selected policy's step, and its mean gain over the last policy."""
    env = gymnasium.make(env_id)
    agent_type = get_agent_type(select_default_agent(env))
    agent = agent_type(COLLAPSE_WRAPPERS[env_id](env) if has_collapse else env, seed=seed)
    steps = SELECTION_STEPS.get(env_id, STEPS if env_id in SIMULATORS else agent.default_steps)
    steps = COLLAPSE_RUN_STEPS if has_collapse else steps
    selected = agent.learn(steps, callback=qforest.EvaluationCallback(gymnasium.make(env_id))).policy()
    if selected.origin.steps == steps and not has_collapse:
        return {"steps": steps, "policy_steps": steps, "gain": 0.0}
    options = {
        "episodes": SCORE_EPISODES // (10 if has_collapse else 1),
        "max_steps": SCORE_STEP_LIMIT,
        "baselines": False,
    }
    first, last = (
        qforest.evaluate(policy, gymnasium.make(env_id), seed=EVALUATION_SEED, **options)
        for policy in (selected, agent.policy(latest=True))
    )
    return {
        "steps": steps,
        "policy_steps": selected.origin.steps,
        "gain": first.mean - last.mean,
        "last_return": last.mean,
    }


def measure_cpu_seconds(env_id):
    """Return the CPU seconds of `qforest train` outside periodic evaluation, and inside it. Call it in a new process.

    The difference between two runs would be mostly noise. What the final evaluation loads anyway is loaded first.
    """
    durations = []

    def add_timer(method):
        def call_and_time(callback):
            start = time.process_time()
            result = method(callback)
            durations.append(time.process_time() - start)
            return result

        return call_and_time

    for name in ("on_training_start", "on_due", "on_training_finished", "on_training_end"):
        setattr(qforest.EvaluationCallback, name, add_timer(getattr(qforest.EvaluationCallback, name)))
    policy = get_agent_type(select_default_agent(env := gymnasium.make(env_id)))(env, seed=0).policy()
    str(qforest.evaluate(policy, env, 2, max_steps=1, baselines=False))
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), contextlib.redirect_stdout(None):
        run_command(["train", env_id, "--seed", str(SEED), *TIMED_OPTIONS[env_id]])
    return time.process_time() - sum(durations), sum(durations)


def _measure_in_new_process(env_id):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_cpu_seconds, env_id).result()


def print_coverage(directory):
    print(f"| Problem | Policy | {' | '.join(f'{size} episodes' for size in SAMPLE_SIZES)} |\n|---|---|--:|--:|--:|")
    for env_id in SIMULATORS:
        pools = compute_cached(directory / f"{env_id}.json", functools.partial(collect_differences, env_id))
        for name, pool in pools.items():
            cells = (f"{measure_coverage(pool, size):.1%}" for size in SAMPLE_SIZES)
            print(f"| {env_id} | {name} | {' | '.join(cells)} |", flush=True)


def _load_selection_runs(directory, env_id, has_collapse):
    measure = functools.partial(measure_selection, env_id, has_collapse=has_collapse)
    paths = {seed: directory / f"{env_id}-{seed}.json" for seed in SELECTION_SEEDS}
    return [compute_cached(path, functools.partial(measure, seed)) for seed, path in paths.items()]


def print_selection(directory):
    print("| Problem | Steps | Earlier policy selected | Of those, worse | Mean gain | Standard error |")
    print("|---|--:|--:|--:|--:|--:|")
    for env_id in BUILTIN_ENVS:
        runs = _load_selection_runs(directory, env_id, has_collapse=False)
        gains, earlier_count = [run["gain"] for run in runs], sum(run["policy_steps"] < run["steps"] for run in runs)
        cells = f"{runs[0]['steps']:,} | {earlier_count} | {sum(gain < 0 for gain in gains)} | {np.mean(gains):+.3g}"
        print(f"| {env_id} | {cells} | {MeanEstimate(np.array(gains)).standard_error:.2g} |", flush=True)


def print_collapse(directory):
    print("| Problem | Selected before the reversal | Mean gain | The others' steps and returns |\n|---|--:|--:|---|")
    for env_id in COLLAPSE_WRAPPERS:
        runs = _load_selection_runs(directory, env_id, has_collapse=True)
        later_runs = [run for run in runs if run["policy_steps"] > COLLAPSE_STEP]
        others = [(run["policy_steps"], round(run["last_return"] + run["gain"])) for run in later_runs]
        gain = np.mean([run["gain"] for run in runs])
        print(f"| {env_id} | {len(runs) - len(others)} of {len(runs)} | {gain:+,.0f} | {others} |", flush=True)


def print_cost(directory):
    print("| Problem | CPU seconds without | Added |\n|---|--:|--:|")
    for env_id in TIMED_OPTIONS:
        base, added = compute_cached(directory / f"{env_id}.json", functools.partial(_measure_in_new_process, env_id))
        print(f"| {env_id} | {base:.1f} | {added / base:.0%} |", flush=True)


def main():
    tables = {"coverage": print_coverage, "selection": print_selection, "collapse": print_collapse, "cost": print_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="caches each run, so that the benchmark can be resumed")
    parser.add_argument("names", nargs="*", choices=tables, help="the tables to print. By default, all")
    arguments = parser.parse_args()
    for name in arguments.names or tables:
        tables[name](arguments.directory / name)


if __name__ == "__main__":
    main()
