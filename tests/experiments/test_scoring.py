import random

import gymnasium
import numpy as np
import pytest

import qforest
from qforest.cli import run_command
from qforest.experiments.report.sections import build_report_sections, build_terminal_sections
from qforest.reporting.page import format_sections

pytestmark = pytest.mark.usefixtures("in_process_worker", "no_plots")


@pytest.fixture(autouse=True)
def lower_max_episode_steps(monkeypatch):
    monkeypatch.setattr("qforest.training.evaluation.MAX_EPISODE_STEPS", 4_000)


class DistanceEnv(gymnasium.Env):
    """Each step has reward −2 and subtracts the action from the remaining distance. There is no time limit."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(4)

    def __init__(self, distance=2_400):
        self.distance = distance

    def reset(self, *, seed=None, options=None):
        self.remaining_distance = self.distance
        return 0, {}

    def step(self, action):
        self.remaining_distance -= action
        return 0, -2.0, self.remaining_distance <= 0, False, {}


class NoisyRewardEnv(gymnasium.Env):
    """The reward is the action plus noise from three generators. Action 1 then consumes an extra draw."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        noise = self.np_random.random() + random.random() + np.random.random(1 + action)[0]  # noqa: NPY002
        return 0, 500 * noise + action / 4, True, False, {}


def compare_actions(env, actions, **kwargs):
    rules = {f"always {action}": lambda observation, info, action=action: action for action in actions}
    return qforest.compare(env, rules, **{"restarts": 4, "steps": 1, "eval_episodes": 2, "workers": 1} | kwargs)


def get_scores(comparison):
    return [set(comparison.scores(result.agent)) for result in comparison.results]


def test_non_terminating_policy_gets_a_step_limit_above_the_longest_mean_episode(tmp_path):
    comparison = compare_actions(DistanceEnv, [0, 1, 3], output=tmp_path)
    assert get_scores(comparison) == [{-2 * 5_000}, {-2 * 2_400}, {-2 * 800}]
    assert comparison.to_json()["step_limits"] == {"DistanceEnv": 5_000}
    expected = "step limit of 5,000 (--max-steps). Episodes stopped at the limit: 8 of 8 for always 0."
    for text in (
        repr(comparison),
        format_sections(build_terminal_sections(comparison)),
        format_sections(build_report_sections(comparison)),
    ):
        assert expected in text

    # The limit depends on the agents of each study, and not on the stored restarts.
    assert get_scores(compare_actions(DistanceEnv, [0], output=tmp_path)) == [{-2 * 1_000}]
    repeated = compare_actions(DistanceEnv, [0, 1, 3], output=tmp_path)
    assert (get_scores(repeated), repeated.to_json()["reused_restarts"]) == (get_scores(comparison), 12)


def test_no_step_limit_if_all_episodes_end():
    comparison = compare_actions(DistanceEnv, [1, 2], restarts=1)
    assert (get_scores(comparison), comparison.step_limits) == ([{-4_800}, {-2_400}], {"DistanceEnv": None})


def test_rare_long_episode_is_truncated_at_the_common_limit():
    class RareLongEpisodeEnv(DistanceEnv):
        def reset(self, *, seed=None, options=None):
            self.remaining_distance = 1_900 if seed % 5 == 0 else 10
            return 0, {}

    comparison = compare_actions(RareLongEpisodeEnv, [0, 1], restarts=1, eval_episodes=5)
    assert get_scores(comparison) == [{-2 * 1_000}, {-2 * (1_000 + 4 * 10) / 5}]


def test_max_steps_sets_the_limit(tmp_path, capsys):
    arguments = "CartPole-v1", "random", "--restarts=2", "--steps=1", "--max-steps=6", "--workers=1", f"-o={tmp_path}"
    assert run_command(["compare", *arguments]) == 0
    assert "step limit of 6 (--max-steps). Episodes stopped at the limit: 200 of 200" in capsys.readouterr().out
    with pytest.raises(qforest.QForestError, match="eval_episodes is 0"):
        compare_actions(DistanceEnv, [1], max_steps=5, eval_episodes=0)


def test_common_seeds_cancel_the_noise_of_every_generator():
    comparison = compare_actions(NoisyRewardEnv, [0, 1], restarts=7, eval_episodes=3)
    assert comparison.scores("always 1") - comparison.scores("always 0") == pytest.approx([0.25] * 7)
    assert comparison.scores("always 0").std() > 50
    assert comparison.verdict == "always 1 beats always 0 (p = 0.016, 7 paired restarts)."  # 2 of 2⁷ signs


class SingleValidActionEnv(gymnasium.Env):
    """One of three actions is allowed at each step, and any other raises. `convention` selects where the mask is."""

    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, convention):
        self.convention = convention
        entries = {"noise": gymnasium.spaces.Box(0, 1, (1,))}
        if convention == "observation":
            entries["action_mask"] = gymnasium.spaces.MultiBinary(3)
        if convention == "method":
            self.action_masks = lambda: self.mask
        self.observation_space = gymnasium.spaces.Dict(entries)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation()

    def sample_observation(self):
        self.mask = np.eye(3, dtype=np.int8)[self.np_random.integers(3)]
        masks = {self.convention: {"action_mask": self.mask}}
        return {"noise": self.np_random.random(1, np.float32), **masks.get("observation", {})}, masks.get("info", {})

    def step(self, action):
        assert self.mask[action]
        self.step_count += 1
        observation, info = self.sample_observation()
        return observation, 1.0, self.step_count == 6, False, info


@pytest.mark.parametrize("convention", ["info", "method", "observation"])
def test_every_agent_type_gets_the_action_mask_in_training_and_evaluation(convention):
    agents = {"learner": "forest-q", "random": "random", "rule": lambda _, info: int(info["action_mask"].argmax())}
    options = {"restarts": 1, "steps": 60, "eval_episodes": 4, "workers": 1, "env_kwargs": {"convention": convention}}
    comparison = qforest.compare(SingleValidActionEnv, agents, **options)
    assert (comparison.failures, get_scores(comparison)) == ([], [{6}] * 3)
