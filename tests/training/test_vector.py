import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import qforest
from qforest.spaces.introspection import describe_actions
from qforest.training.collectors.vector import VectorEnvCollector
from qforest.training.evaluation.rollout import make_random_policy
from qforest.training.history import EpisodeRecorder
from qforest.training.trainer import Trainer
from tests.masked import CONVENTIONS, MixedActionEnv
from tests.problems import ActionRewardEnv


class ChainEnv(gymnasium.Env):
    """Action 6 increments `stair` up to 3, with the new value as the reward. Action 5 is a no-op, and 7 is masked."""

    observation_space, action_space = spaces.Dict(stair=spaces.Discrete(4)), spaces.Discrete(3, start=5)
    action_names = ("wait", "climb", "jump")

    def reset(self, *, seed=None, options=None):
        self.stair = 0
        return {"stair": 0}, {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action != 7
        self.stair += int(action == 6)
        reward = float((action == 6) * self.stair)
        return {"stair": self.stair}, reward, self.stair == 3, False, {"action_mask": np.array([1, 1, 0], np.int8)}


def make_vector_env(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([lambda: gymnasium.wrappers.TimeLimit(ChainEnv(), 4)] * 3, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_transition_spans_two_episodes_in_any_autoreset_mode(mode):
    agent = qforest.ForestQ(make_vector_env(mode), seed=0, gamma=0.5, gap_penalty=0, epsilon=0.3).learn(6_000)
    values = np.array([agent.policy().q_values({"stair": stair})[:2] for stair in range(3)])
    assert values == pytest.approx(np.array([[1.375, 2.75], [1.75, 3.5], [1.5, 3]]), abs=0.02)
    assert agent.steps == 6_000
    assert set(agent.history.returns) == {0, 1, 3, 6}
    assert set(agent.history.lengths) == {3, 4}
    assert agent.actions.names == ChainEnv.action_names


def test_split_run_equals_one_call_and_resumes_on_single_or_vector_env(tmp_path):
    single_call, incremental = (qforest.ForestQ(gymnasium.make_vec("CartPole-v1", 4, "sync"), seed=1) for _ in range(2))
    single_call.learn(2_000)
    incremental.learn(777).learn(1_223).save(tmp_path / "a.qf")
    assert single_call.policy().q_values(np.zeros(4)).tolist() == incremental.policy().q_values(np.zeros(4)).tolist()
    assert qforest.resume(tmp_path / "a.qf").learn(10).env.spec.id == "CartPole-v1"
    assert qforest.resume(tmp_path / "a.qf", gymnasium.make_vec("CartPole-v1", 2)).learn(100).steps == 2_100


def test_forest_q_solves_cartpole_on_eight_sub_environments():
    policy = qforest.ForestQ(gymnasium.make_vec("CartPole-v1", 8), seed=0).learn(30_000).policy()
    assert qforest.evaluate(policy, "CartPole-v1", 10, baselines=False).mean >= 475


def test_other_agents_reject_a_vector_env():
    with pytest.raises(qforest.QForestError, match="Only ForestQ"):
        qforest.QLearning(make_vector_env())


class RandomAgent:
    """Takes random allowed actions in a vector environment, and records the transitions that it is given."""

    def __init__(self, env):
        self.actions, self.recorder, self.transitions = describe_actions(env.envs[0]), EpisodeRecorder(), []
        self.env_actions = self.actions
        self._policy = make_random_policy(self.actions, seed=0)
        Trainer(self, VectorEnvCollector(env, seed=0), []).train(
            self.recorder.get_counters().add_budget(90, None, None)
        )

    def select_vector_env_action(self, env_count, env_index, observation, info):
        return self._policy(observation, info)

    def act(self, observation, info):
        self._observation = observation

    def observe(self, observation, reward, terminated, truncated, info, action):
        self.recorder.record_step(reward, terminated or truncated)
        self.transitions.append((self._observation, action, reward, observation))


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_sub_environment_gets_its_own_masked_dict_action(mode, convention):
    agent = RandomAgent(SyncVectorEnv([lambda: MixedActionEnv(convention)] * 3, autoreset_mode=mode))
    assert len(agent.transitions) == 90
    for observation, action, reward, next_observation in agent.transitions:
        mode_reward, valve_reward = action["mode"] == 2, action["valves"] @ [1, -1]
        assert reward == pytest.approx(mode_reward + valve_reward - abs(action["power"][0] - 21.3), abs=1e-5)
        assert next_observation["power"] == observation["power"] + 1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, dtype=np.uint8),
        spaces.Box(-1, 1, ()),
        spaces.Box(0, 255, (2, 2), np.uint8),
        spaces.MultiBinary(11),
        spaces.Tuple([spaces.Discrete(2, dtype=np.uint8), spaces.Dict(x=spaces.Box(0, 1, (2,), np.float64))]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*Casting input")  # Gymnasium unbatches a Box of shape () to a scalar
def test_a_batch_of_actions_has_the_structure_and_dtype_of_its_space(space):
    def get_reward(action):
        return spaces.flatten(space, action).sum(dtype=float)

    agent = RandomAgent(SyncVectorEnv([lambda: ActionRewardEnv(space, get_reward)] * 2))
    assert all(reward == get_reward(action) for _, action, reward, _ in agent.transitions)
