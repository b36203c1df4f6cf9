"""Loading a rule, and attributing its errors to it."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest.training.rules import load_rule
from tests.masked import CONVENTIONS, MixedActionEnv, RandomMaskEnv
from tests.policy.random_policies import make_random_env_policy
from tests.problems import Corridor, SingleStateEnv

VALID_ACTION = {"mode": 2, "power": [20.0], "valves": [1, 0]}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (VALID_ACTION | {"power": [31.0]}, r"power in \[10, 30\], got 31"),
        (VALID_ACTION | {"power": [np.nan]}, "got nan"),
        (VALID_ACTION | {"mode": 1.5}, r"mode in 1\.\.3, got 1\.5"),
        (VALID_ACTION | {"speed": 1}, "only the entries .* got .*speed"),
        ({"mode": 2, "power": [20.0]}, r"action\['valves'\] must be"),
        ([2, 20.0, 1, 0], r"action\['mode'\] must be"),
        (None, "got the action None"),
    ],
)
def test_an_action_outside_the_space_names_the_rule(action, message):
    def select_action(observation, info):
        return action

    expected = rf"(?s)The rule select_action \(test_rules.py, line \d+\) returned .*{message}.*observation was"
    with pytest.raises(qforest.QForestError, match=expected):
        qforest.evaluate(select_action, MixedActionEnv(None))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_masked_action_names_the_rule(convention):
    with pytest.raises(qforest.QForestError, match="returned action 1, which the action mask forbids"):
        qforest.evaluate(lambda *_: 1, RandomMaskEnv(convention))
    with pytest.raises(qforest.QForestError, match=r"returned (mode=2|valves\[0\]=1), which the action mask forbids"):
        qforest.evaluate(lambda *_: VALID_ACTION, MixedActionEnv(convention))


def test_the_environment_receives_an_element_of_its_action_space():
    result = qforest.evaluate(lambda *_: VALID_ACTION | {"power": 21.3}, MixedActionEnv(None), 1, baselines=False)
    assert result.mean == pytest.approx(3 * 2, abs=1e-5)


def test_an_exception_in_a_baseline_is_the_cause_of_an_error_that_names_it():
    def divide_by_zero(observation, info):
        return 1 / 0

    with pytest.raises(qforest.QForestError, match=r"The rule divide_by_zero raised ZeroDivisionError") as caught:
        qforest.evaluate(lambda *_: 1, Corridor(), 2, baselines={"rule": divide_by_zero})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert re.search(r"Its features are position=\S+, draught=\S+$", caught.value.__notes__[0])


def test_a_rule_acts_in_a_space_that_no_agent_supports():
    env = gymnasium.wrappers.TransformAction(SingleStateEnv((0, 3), terminated=True), len, spaces.Text(1))
    assert qforest.evaluate(lambda *_: "a", env, 2, baselines=False).mean == 3


def test_a_rule_loads_from_a_python_file_or_a_policy_file(tmp_path):
    (tmp_path / "rules.py").write_text("def add(observation, info): return observation + info")
    make_random_env_policy(Corridor()).save(tmp_path / "policy.qf")
    assert load_rule(f"{tmp_path}/rules.py:add")(1, 2) == 3
    assert isinstance(load_rule(f"{tmp_path}/policy.qf"), qforest.Policy)


@pytest.mark.parametrize(
    ("code", "suffix", "message"),
    [
        ("", "", r"as in .*rules.py:my_rule"),
        ("def act(observation): ...", ":act", r"not a function of \(observation, info\)"),
        ("def act(observation, info): ...", ":acts", "Did you mean act"),
        ("1 / 0", ":act", "Loading .* raised ZeroDivisionError"),
    ],
)
def test_an_invalid_rule_source_is_rejected(code, suffix, message, tmp_path):
    (tmp_path / "rules.py").write_text(code)
    with pytest.raises(qforest.QForestError, match=message):
        load_rule(f"{tmp_path}/rules.py{suffix}")
