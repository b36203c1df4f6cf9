import json

import gymnasium
import pytest

import qforest
from qforest.cli import run_command
from qforest.tabular.policy_evaluation import start_value


def test_the_solution_is_saved_as_a_loadable_policy_file(tmp_path, capsys):
    path = str(tmp_path / "taxi.qf")
    assert run_command(["solve", "Taxi-v4", "--env-arg", "is_rainy=true", "-o", path, "--json"]) == 0
    assert round(json.loads(capsys.readouterr().out)["start_value"], 6) == 3.954575
    assert qforest.load(path).origin.env.items() >= {"id": "Taxi-v4", "kwargs": {"is_rainy": True}}.items()
    rainy_mdp = qforest.FiniteMDP.from_env(gymnasium.make("Taxi-v4", is_rainy=True))
    assert round(start_value(rainy_mdp, qforest.load(path)), 6) == 3.954575
    assert run_command(["evaluate", path, "--episodes", "10"]) == 0
    assert "The policy beats" in capsys.readouterr().out


def test_a_custom_mdp_is_printed_with_its_state_and_action_names(tmp_path, capsys):
    source = (
        "import qforest\ndef shop(): return qforest.FiniteMDP.from_transitions([('[b]open', 'sell', 1, '[b]open', 3)])"
    )
    (tmp_path / "shop.py").write_text(source)
    assert run_command(["solve", f"{tmp_path}/shop.py:shop", "--gamma", "0.5", "--method", "value-iteration"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["[b]open", "sell", "6"]
    assert run_command(["solve", f"{tmp_path}/shop.py:shop"]) == 2
    assert "state '[b]open' has no finite value" in capsys.readouterr().err


def test_solve_reports_that_it_ignores_the_time_limit(capsys):
    assert run_command(["solve", "FrozenLake-v1"]) == 0
    assert "truncates episodes at 100 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPole-v1"], "no table of transitions"),
        (["Taxi-v4", "--method", "policy"], "no method named"),
        (["Taxi-v4", "-o", "missing/taxi.qf"], "Cannot write"),
    ],
)
def test_invalid_arguments_exit_with_status_2(arguments, message, capsys):
    assert run_command(["solve", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_tabular_agent_trains_from_the_command_line(tmp_path, capsys):
    arguments = ["qforest/WindyGridworld-v0", "--agent", "q-learning", "--seed", "0", "--eval-episodes", "0"]
    assert run_command(["train", *arguments, "-o", str(tmp_path / "windy.qf")]) == 0
    assert qforest.evaluate(qforest.load(tmp_path / "windy.qf"), arguments[0], 1, baselines=False).mean == -15
