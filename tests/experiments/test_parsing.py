import pytest

import qforest
from qforest import QForestError
from qforest.experiments.parsing import parse_agents, parse_envs


def test_value_lists_expand_to_a_grid():
    specs = parse_agents("rl-orf:eta=32,64, ranges=[[0,1],[2,3]],trees=5,7")
    assert [(spec.settings["eta"], spec.settings["trees"]) for spec in specs] == [(32, 5), (32, 7), (64, 5), (64, 7)]
    assert specs[1].label == "rl-orf:eta=32,ranges=[[0,1],[2,3]],trees=7"
    assert specs[1].settings["ranges"] == ((0, 1), (2, 3))


def test_agents_are_parsed_from_names_classes_and_functions_with_dict_labels():
    specs = parse_agents({"a": "random", "b": qforest.ForestQ, "c": lambda observation, info: 0})
    assert [(spec.label, spec.agent_name) for spec in specs] == [("a", "random"), ("b", "forest-q"), ("c", "rule")]


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ([], "Name the agents"),
        ("forestq", "Did you mean forest-q"),
        ("rlorf:eta=3", "Did you mean rl-orf"),
        ("rl-orf:etta=3", "Did you mean eta"),
        ("rl-orf:eta=-1", "eta must be"),
        ("rl-orf:32", "Expected settings as in"),
        ("rl-orf:eta=1,eta=2", "set twice"),
        ("random:seed=1", "no setting named 'seed'"),
        (["random", "random"], "Two agents are named 'random'"),
        ({"one": "rl-orf:eta=1,2"}, "can name one agent"),
        ("rules.py", "as in rules.py:my_rule"),
        ("missing.py:rule", "There is no file"),
        (lambda observation: 0, r"function of \(observation, info\)"),
        (42, r"function of \(observation, info\)"),
        ("rl-orf:" + ",".join(f"{key}=1,2,3,4,5,6,7,8,9" for key in "abcdefghijkl"), "at most 40 agents"),
    ],
)
def test_invalid_agent_raises_with_a_remedy(agents, message):
    with pytest.raises(QForestError, match=message):
        parse_agents(agents)


@pytest.mark.parametrize(
    ("envs", "env_kwargs", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("CartPole-v1", {"color": 1}, "Cannot make CartPole-v1"),
        (["CartPole-v1"] * 2, {}, "Two environments"),
        ([], {}, "must name 1 to 100"),
    ],
)
def test_invalid_environment_raises(envs, env_kwargs, message):
    with pytest.raises(QForestError, match=message):
        parse_envs(envs, env_kwargs)
