import dataclasses

import gymnasium
import pytest

from qforest.agents.rl_orf.settings import RLORFSettings
from qforest.experiments.baselines.settings import DQNSettings
from qforest.experiments.reproduce.paper.design import BLACKJACK, CARTPOLE, LUNAR_LANDER, make_rl_orf_arm
from qforest.experiments.reproduce.paper.rewards import PaperRewards


def test_every_rl_orf_setting_is_explicit():
    assert {*make_rl_orf_arm(256).settings, "ranges"} == {field.name for field in dataclasses.fields(RLORFSettings)}


@pytest.mark.parametrize(
    ("design", "expected", "epsilons"),
    [
        (BLACKJACK, (1, "adam", 100, False), [0.05, 0.05, 0.05]),
        (LUNAR_LANDER, (0.9, "rmsprop", 10_000, False), [0.5, 0.495, 0.1]),
    ],
    ids=["blackjack", "lunar-lander"],
)
def test_every_dqn_has_the_settings_of_the_authors_script_for_its_problem(design, expected, epsilons):
    for arm in (design.dqn_arm, *design.dqn_grid):
        settings = DQNSettings.from_mapping(arm.settings)
        assert (settings.gamma, settings.optimizer, settings.buffer_size, settings.train_at_episode_end) == expected
        assert [settings.compute_epsilon(episode, 0) for episode in (0, 1, 999)] == pytest.approx(epsilons)


def test_the_full_size_allocates_most_restarts_to_the_tested_arms():
    def get_restart_counts(design):
        assert design.sizes["full"].episode_count == 1000
        return {arm.label: design.sizes["full"].get_restart_count(arm) for arm in design.arms}

    assert set(get_restart_counts(BLACKJACK).values()) == {100}
    assert set(get_restart_counts(LUNAR_LANDER).values()) == {5}
    assert min(get_restart_counts(CARTPOLE).values()) == 3
    assert {label: count for label, count in get_restart_counts(CARTPOLE).items() if count > 3} == {
        "RL-ORF η 256, 100 to 200 trees": 100,
        "RL-ORF η 256, 200 trees": 100,
        "RL-ORF η 256, 100 trees": 100,
        "DQN 128×128, α 0.005": 30,
        "ForestQ": 30,
        "ForestQ, exploring less": 10,
    }


@pytest.mark.parametrize(("time_limit", "last_reward"), [(500, -1000), (3, 1)])
def test_termination_gets_the_failure_reward_and_truncation_does_not(time_limit, last_reward):
    env = PaperRewards(gymnasium.make("CartPole-v1", max_episode_steps=time_limit), failure_reward=-1000)
    env.reset(seed=0)
    outcomes = [env.step(0)[1:4]]
    while not any(outcomes[-1][1:]):
        outcomes.append(env.step(0)[1:4])
    assert outcomes == [(1, False, False)] * (len(outcomes) - 1) + [(last_reward, True, False)]
