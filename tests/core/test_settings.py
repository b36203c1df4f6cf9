import pytest

import qforest
from qforest import QForestError
from qforest.experiments.baselines.settings import DQNSettings, PPOSettings

FOREST_Q, RL_ORF, Q_LEARNING = (agent.settings_type for agent in (qforest.ForestQ, qforest.RLORF, qforest.QLearning))


@pytest.mark.parametrize(
    ("settings_type", "name", "expected"),
    [
        (FOREST_Q, "buffer_size", "replay_capacity"),
        (FOREST_Q, "learning_rate", "step_size"),
        (FOREST_Q, "n_estimators", "trees"),
        (FOREST_Q, "max_depth", "max_leaves"),
        (FOREST_Q, "exploration_fraction", "epsilon_steps"),
        (FOREST_Q, "learning_starts", "warm_up"),
        (FOREST_Q, "train_freq", "train_every"),
        (FOREST_Q, "lambda", "trace_decay"),
        (FOREST_Q, "gae_lambda", "trace_decay"),
        (FOREST_Q, "discount", "gamma"),
        (RL_ORF, "buffer_size", "replay_capacity"),
        (RL_ORF, "exploration_fraction", "epsilon_decay"),
        (Q_LEARNING, "learning_rate", "alpha"),
        (Q_LEARNING, "exploration_fraction", "epsilon_episodes"),
        (DQNSettings, "replay_capacity", "buffer_size"),
        (PPOSettings, "lambda", "gae_lambda"),
    ],
)
def test_unknown_setting_error_names_the_agents_counterpart(settings_type, name, expected):
    with pytest.raises(QForestError, match=f"no setting named '{name}'. Its counterpart is {expected}: "):
        settings_type.from_mapping({name: 1})


def test_unknown_setting_without_a_counterpart_lists_the_valid_names():
    with pytest.raises(QForestError, match=r"no setting named 'buffer_size'\. Choose from gamma, "):
        qforest.QLearning("FrozenLake-v1", buffer_size=1)


def test_out_of_range_error_names_the_setting_its_range_and_the_value():
    with pytest.raises(QForestError, match=r"gamma must be a number in \[0, 1\], got 2"):
        FOREST_Q(gamma=2)
