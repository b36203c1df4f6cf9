import dataclasses

import gymnasium
import numpy as np
import pytest

import qforest
from qforest.experiments.execution.serialization import SerializedObject
from qforest.experiments.parsing import parse_agents, parse_envs
from qforest.experiments.restart import run_batch
from qforest.experiments.specs import RunConfig, SeriesSpec


def build_series(agent, env="CartPole-v1", env_kwargs=None, restart_count=1, **overrides):
    (env_factory,), (agent_spec,) = parse_envs(env, env_kwargs or {}), parse_agents(agent)
    config = RunConfig(**{"steps": None, "episodes": 5, "eval_episodes": 0, "seed": 0} | overrides)
    return SeriesSpec(env_factory, agent_spec, config, restart_count)


def run_first_restart(series):
    return run_batch(series, [0], 0)[0][0]


class NonTerminatingEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


@pytest.mark.parametrize(("agent_type", "env"), [(qforest.ForestQ, "CartPole-v1"), (qforest.Sarsa, "Taxi-v4")])
def test_restart_matches_direct_training_with_its_seed(agent_type, env):
    series = build_series(agent_type, env, episodes=60, eval_episodes=3)
    restart, agent = run_first_restart(series), agent_type(env, seed=series.get_training_seed(0)).learn(episodes=60)
    assert restart.episodes["return"].tolist() == agent.history.returns.tolist()
    assert restart.final_return == qforest.evaluate(agent.policy(), env, 3, series.get_evaluation_seed(0)).mean
    assert 0 < restart.episodes["seconds"][0] < restart.episodes["seconds"][-1] <= restart.seconds


def test_reward_wrapper_changes_training_but_not_the_recorded_returns():
    unshaped = build_series("forest-q", episodes=60)
    wrapper = SerializedObject.from_object(lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: -reward))
    agent_spec = dataclasses.replace(unshaped.agent_spec, reward_wrapper=wrapper)
    shaped = run_first_restart(dataclasses.replace(unshaped, agent_spec=agent_spec))
    assert shaped.episodes["return"].tolist() == np.diff(shaped.episodes["steps"], prepend=0).tolist()
    assert shaped.steps < run_first_restart(unshaped).steps


def test_batch_stops_after_max_seconds():
    assert [len(run_batch(build_series("random"), range(5), seconds)[0]) for seconds in (0, 60)] == [1, 5]


@pytest.mark.parametrize(("agent", "module"), [("random", "baselines.base"), ("forest-q", "restart")])
def test_non_terminating_episode_fails_an_episode_budget_but_not_a_step_budget(agent, module, monkeypatch):
    monkeypatch.setattr(f"qforest.experiments.{module}.MAX_EPISODE_STEPS", 100)
    assert "Give the budget in steps" in run_first_restart(build_series(agent, NonTerminatingEnv)).message
    assert run_first_restart(build_series(agent, NonTerminatingEnv, steps=300, episodes=None)).steps == 300


def test_version_mismatch_fails_the_restart(monkeypatch):
    series = build_series("random")
    monkeypatch.setattr(qforest, "__version__", "99")
    assert "A worker has qforest 99" in run_first_restart(series).message


def test_key_depends_on_every_input_that_affects_the_results(monkeypatch):
    variants = [
        build_series({"a": "rl-orf"}),
        build_series({"b": "rl-orf"}),
        build_series({"a": "rl-orf:eta=7"}),
        build_series({"a": "forest-q"}),
        build_series({"a": lambda observation, info: 0}),
        build_series({"a": lambda observation, info: 1}),
        build_series({"a": "rl-orf"}, "Acrobot-v1"),
        build_series({"a": "rl-orf"}, env_kwargs={"max_episode_steps": 9}),
        *(build_series({"a": "rl-orf"}, **{name: 7}) for name in ("steps", "episodes", "eval_episodes", "seed")),
    ]
    assert build_series({"a": "rl-orf"}, restart_count=50).key == variants[0].key
    monkeypatch.setattr(qforest, "__version__", "99")
    variants.append(build_series({"a": "rl-orf"}))
    assert len({series.key for series in variants}) == len(variants)
