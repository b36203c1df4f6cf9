"""Train a deep RL baseline (Stable-Baselines3's DQN, PPO or SAC, or SBX's PPO), and measure its time to solve."""

import copy
import math
import time

import numpy as np
from gymnasium import spaces, wrappers

from benchmarks.peers import zoo
from benchmarks.time_to_solve import SolveTimer


def run_baseline(name, task, seed, seconds=math.inf, *, use_full_budget=True):
    """Return the `RunResult` of `name`. SBX is the same algorithm as SB3's PPO, so it stops once solved."""
    use_full_budget &= name != "SBX PPO"
    start = time.process_time()
    model, budget, predict = _build_model(name, task, seed)
    setup_seconds, timer, rollout_starts = time.process_time() - start, SolveTimer(task), []

    def on_step(variables, _):
        if name == "SBX PPO" and variables["n_steps"] == 0 and len(rollout_starts) < 3:
            rollout_starts.append(timer.seconds)
            if len(rollout_starts) == 3:  # the first rollout includes JAX compilation, so use the second's time
                timer.result.setup_seconds = max(-np.diff(rollout_starts, 2)[0], 0) + rollout_starts[0]
                timer.exclude_seconds(timer.result.setup_seconds)
        if model.num_timesteps >= timer.next_evaluation_step and (name != "SBX PPO" or len(rollout_starts) != 2):
            timer.evaluate_policy(model.num_timesteps, lambda: predict)
        return timer.seconds < seconds and (use_full_budget or not timer.result.solved)

    model.learn(budget, callback=on_step)
    timer.result.setup_seconds += setup_seconds
    return timer.finalize_result(
        model.num_timesteps, (use_full_budget or not timer.result.solved) and (lambda: predict)
    )


def _build_model(name, task, seed):
    import stable_baselines3
    import torch
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    algorithm = name.split()[1]
    settings = copy.deepcopy(getattr(zoo, algorithm).get(task.name, zoo.UNTUNED_PPO))
    if activation := settings.get("policy_kwargs", {}).get("activation_fn"):
        settings["policy_kwargs"]["activation_fn"] = getattr(torch.nn, activation)
    budget, is_normalized = settings.pop("budget"), settings.pop("normalize", False)
    encode, first_action = _make_input_encoder(task.make_env()), getattr(task.make_env().action_space, "start", 0)
    envs = DummyVecEnv([lambda: _make_network_env(task)] * settings.pop("envs", 1))
    envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99)) if is_normalized else envs
    library = __import__("sbx") if name == "SBX PPO" else stable_baselines3
    model = getattr(library, algorithm)("MlpPolicy", envs, seed=seed, device="cpu", **settings)
    model.set_logger(Logger(None, []))

    def predict(observations):
        rows = np.array([encode(observation) for observation in observations], np.float32)
        return first_action + model.predict(envs.normalize_obs(rows) if is_normalized else rows, deterministic=True)[0]

    return model, budget, predict


def _make_input_encoder(env):
    """Return a function that encodes an observation as ForestQ does, with categories one-hot."""
    from qforest.spaces.introspection import describe_spaces

    observations = describe_spaces(env)[0]

    def encode(observation):
        cells = zip(observations.read_features(observation), observations.features, strict=True)
        return np.hstack(
            [np.arange(len(feature.levels)) == cell if feature.levels else cell for cell, feature in cells]
        )

    return encode if any(feature.levels for feature in observations.features) else observations.read_features


def _make_network_env(task):
    env = task.make_env()
    if task.name in zoo.PPO:
        return env
    encode, actions = _make_input_encoder(env), env.action_space
    env = wrappers.TransformObservation(env, encode, spaces.Box(-np.inf, np.inf, encode(env.reset()[0]).shape))
    return wrappers.TransformAction(env, lambda action: actions.start + action, spaces.Discrete(actions.n))
