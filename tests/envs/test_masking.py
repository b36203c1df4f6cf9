import functools
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

import qforest
from qforest.envs.masking import expose_action_mask
from qforest.experiments.baselines.fixed_policies import RandomPolicy
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.introspection import describe_spaces
from qforest.spaces.observations import Feature, ObservationPart, ObservationSpace
from qforest.training.evaluation.rollout import make_policy_adapter
from tests.masked import CONVENTIONS, RandomMaskEnv

parametrize_conventions = pytest.mark.parametrize("convention", CONVENTIONS)


def select_highest_allowed(observation, info):
    return int(np.flatnonzero(info["action_mask"])[-1])


@pytest.mark.parametrize("sizes", [(3,), (2, 2), (3, 4)])
@pytest.mark.parametrize("agent_type", [qforest.ForestQ, qforest.RLORF, qforest.QLearning])
def test_an_agent_takes_the_same_steps_under_each_convention(agent_type, sizes):
    settings = {"trees": 2} if agent_type is qforest.RLORF else {}
    envs = (RecordEpisodeStatistics(RandomMaskEnv(convention, sizes, is_strict=False)) for convention in CONVENTIONS)
    expected, *others = (agent_type(env, seed=3, **settings).learn(150) for env in envs)
    for agent in others:
        assert agent.history.returns.tolist() == expected.history.returns.tolist()
        assert agent.observations.names == ["lot"]
        assert agent.policy().origin.uses_masks


@parametrize_conventions
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_is_masked_in_each_autoreset_mode(convention, mode):
    env = SyncVectorEnv([lambda: RecordEpisodeStatistics(RandomMaskEnv(convention, (2, 2)))] * 3, autoreset_mode=mode)
    agent = qforest.ForestQ(gymnasium.vector.VectorWrapper(env), seed=0).learn(200)
    assert agent.steps == 200
    assert agent.policy().origin.uses_masks


class OpaqueVectorEnv(VectorEnv):
    """Accesses its sub-environments through `call` alone, as AsyncVectorEnv does, without the cost of processes."""

    def __init__(self, make_env):
        inner = SyncVectorEnv([make_env] * 2)
        spaces = "observation_space", "single_observation_space", "single_action_space"
        for name in ("num_envs", "reset", "step", "call", *spaces):
            setattr(self, name, getattr(inner, name))


@pytest.mark.parametrize(
    "make_env", [lambda: RandomMaskEnv("method", is_strict=False), lambda: expose_action_mask(RandomMaskEnv("method"))]
)
def test_the_mask_method_is_invoked_through_call(make_env):
    assert qforest.ForestQ(OpaqueVectorEnv(make_env), seed=0).learn(100).policy().origin.uses_masks


@parametrize_conventions
def test_an_agent_applies_masks_in_a_manual_training_loop(convention):
    agent = qforest.ForestQ(env := RandomMaskEnv(convention), seed=0)
    for seed in range(20):
        observation, info = env.reset(seed=seed)
        while not env.has_ended:
            observation, *_, info = result = env.step(agent.act(observation, info))
            agent.observe(*result)
    assert agent.episodes == 20


@parametrize_conventions
def test_a_random_baseline_applies_masks(convention):
    baseline = RandomPolicy(RandomMaskEnv(convention), seed=0)
    baseline.learn(200, episodes=None, callback=None)
    assert baseline.steps == 200


@parametrize_conventions
def test_policy_functions_baselines_and_the_log_receive_the_mask(convention, tmp_path):
    result = qforest.evaluate(select_highest_allowed, RandomMaskEnv(convention), 30, log=tmp_path / "log.csv")
    assert result.is_better_than(result.baselines[0])
    log = pd.read_csv(tmp_path / "log.csv").dropna()
    masks = log[["allowed_0", "allowed_1", "allowed_2"]]
    assert set(masks.sum(axis=1)) == {2}
    assert log.action.tolist() == np.where(masks.allowed_2, 2, 1).tolist()
    assert (
        qforest.evaluate(select_highest_allowed, RandomMaskEnv(convention), 30, explore=0.5, baselines=False).mean
        < result.mean
    )


def test_uses_masks_is_set_by_a_forbidden_action_and_persists(tmp_path):
    agent = qforest.ForestQ(observation_space=gymnasium.spaces.Discrete(2), action_space=gymnasium.spaces.Discrete(2))
    agent.act(0, {"action_mask": [1, 1]})
    agent.observe(1, 0.0, True, False, {"action_mask": [0, 0]})
    assert not agent.policy().origin.uses_masks
    agent.act(0, {"action_mask": [0, 1]})
    agent.save(tmp_path / "agent.qf")
    policy = qforest.resume(tmp_path / "agent.qf").policy()
    assert policy.origin.uses_masks
    assert qforest.explain(policy, table=np.arange(40)[:, None] % 2, max_rules=1).rules.origin.uses_masks


def test_the_compiled_collector_records_masks_and_is_disabled_by_a_mask_method():
    assert qforest.QLearning("Taxi-v4", seed=0).learn(10).policy().origin.uses_masks
    env = gymnasium.make("FrozenLake-v1")
    assert not qforest.QLearning(env, seed=0).learn(10).policy().origin.uses_masks
    env.unwrapped.action_masks = lambda: [True, True, False, False]
    agent = qforest.QLearning(env, seed=0)
    assert not agent.compiled
    assert {agent.act(env.reset(seed=seed)[0]) for seed in range(30)} == {0, 1}


@pytest.mark.parametrize("agent_type", [qforest.ForestQ, qforest.QLearning])
def test_a_policy_whose_features_include_the_mask_resumes_and_applies_it(agent_type, tmp_path, monkeypatch):
    env = RandomMaskEnv("observation")
    env.observation_space["action_mask"], env.feature_names = gymnasium.spaces.MultiBinary(3), None
    with monkeypatch.context() as patch:  # as in a file of format 1
        patch.setattr(
            agent_type, "_describe_spaces", staticmethod(functools.partial(describe_spaces, mask_as_features=True))
        )
        agent_type(env, seed=0).learn(300).save(tmp_path / "agent.qf")
    policy = qforest.resume(tmp_path / "agent.qf", env).learn(50).policy()
    qforest.evaluate(policy, env, 5, log=tmp_path / "log.csv")
    log = pd.read_csv(tmp_path / "log.csv")
    assert (policy.predict(log) == log.action)[log.action.notna()].all()
    table = pd.DataFrame(np.eye(3, dtype=int), columns=[f"action_mask[{index}]" for index in range(3)]).assign(lot=0)
    assert set(policy.observations.names) == set(table.columns)
    assert policy.predict(table).tolist() == [0, 1, 2]


def test_a_policy_from_a_log_finds_mask_features_by_name():
    env = RandomMaskEnv("observation")
    env.feature_names = None
    observations = ObservationSpace((ObservationPart((), (2,)),), (Feature("lot"), Feature("action_mask[2]")))
    policy = SimpleNamespace(observations=observations, actions=DiscreteActionSpace((3,), (0,), choices=(0, 1, 2)))
    assert make_policy_adapter(policy, env).get_features({"lot": 1, "action_mask": [1, 1, 0]}).tolist() == [1, 0]


def test_an_error_in_the_mask_method_is_named():
    env = RandomMaskEnv("method")
    env.action_masks = lambda: 1 / 0
    with pytest.raises(qforest.QForestError, match=r"ZeroDivisionError in action_masks\(\)"):
        qforest.ForestQ(env).learn(10)
