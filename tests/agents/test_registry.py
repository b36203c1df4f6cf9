import pytest
from gymnasium import spaces

import qforest
from qforest.agents.registry import AGENTS, get_agent_type, select_default_agent
from tests.problems import ActionRewardEnv

FACTORED_SPACES = [spaces.Box(0, 1, (1,)), spaces.MultiBinary(11), spaces.Dict(mode=spaces.Discrete(2))]


@pytest.mark.parametrize("space", FACTORED_SPACES, ids=str)
@pytest.mark.parametrize("name", sorted(set(AGENTS) - {"forest-q"}))
def test_other_agents_reject_a_factored_space_and_name_forest_q(name, space):
    with pytest.raises(qforest.QForestError, match=r"requires a Discrete.*ForestQ"):
        get_agent_type(name)(ActionRewardEnv(space))


@pytest.mark.parametrize("space", FACTORED_SPACES, ids=str)
def test_forest_q_is_the_default_for_a_factored_space_with_few_states(space):
    assert select_default_agent(ActionRewardEnv(space)) == "forest-q"


@pytest.mark.parametrize(
    ("observation_space", "expected"),
    [
        (spaces.Discrete(700), "model-based"),
        (spaces.MultiDiscrete([70, 10]), "forest-q"),
        (spaces.Discrete(1_001), "forest-q"),
    ],
    ids=str,
)
def test_a_state_index_gets_a_table_while_its_model_fits(observation_space, expected):
    env = ActionRewardEnv(spaces.Discrete(25))
    env.observation_space = observation_space
    assert select_default_agent(env) == expected


def test_solve_names_forest_q_for_continuous_actions():
    with pytest.raises(qforest.QForestError, match="ForestQ"):
        qforest.solve("qforest/HVAC-v0")
