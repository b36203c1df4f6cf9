import json

import pandas as pd
import pytest

import qforest
from qforest.cli import run_command

RULES = """
def lean(observation, info):
    return int(observation[2] + observation[3] > 0)

def fail_left(observation, info):
    if observation[0] < -0.17:
        raise ValueError("too far left")
    return 0
"""


@pytest.fixture(autouse=True)
def use_directory_with_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.py").write_text(RULES)


def run_compare(capsys, *arguments):
    status = run_command(["compare", *arguments, "--episodes=3", "--eval-episodes=2", "--workers=1"])
    return status, *capsys.readouterr()


@pytest.mark.usefixtures("in_process_worker", "blank_plots")
def test_compare_prints_its_verdict_and_reuses_only_matching_restarts(capsys):
    arguments = "CartPole-v1", "rules.py:lean", "random", "--at=2"
    status, stdout, _ = run_compare(capsys, *arguments, "--restarts=5")
    assert status == 0
    assert "lean beats random (p = 0.0" in stdout
    episodes, scores = (pd.read_csv(f"results/CartPole-v1/{name}.csv") for name in ("episodes", "scores"))
    assert len(episodes) == 2 * 5 * 3
    assert (episodes["return"] == episodes["length"]).all()
    expected_scores = episodes.query("episode <= 2").groupby(["agent", "restart"], sort=False)["return"].mean()
    assert scores.query("measure == 'episode 2'")["score"].tolist() == expected_scores.tolist()

    _, stdout, stderr = run_compare(capsys, *arguments, "--restarts=6", "--json")
    assert "Running 2 restarts, with 10 already done" in stderr
    _, random = json.loads(stdout)["scoreboards"][0]["agents"]
    assert random["scores"][:5] == scores.query("agent == 'random' and measure == 'final policy'")["score"].tolist()

    _, stdout, stderr = run_compare(capsys, *arguments, "--restarts=2", "--env-arg=max_episode_steps=4", "--json")
    assert "Running 4 restarts\n" in stderr
    assert [agent["scores"] for agent in json.loads(stdout)["scoreboards"][0]["agents"]] == [[4, 4], [4, 4]]


@pytest.mark.usefixtures("blank_plots")
def test_failed_restarts_show_the_user_traceback_and_the_others_are_reported(capsys):
    with pytest.raises(SystemExit, match="1"):
        run_compare(capsys, "CartPole-v1,MountainCar-v0", "rules.py:fail_left", "random", "--restarts=20", "-o", "out")
    stdout = capsys.readouterr().out
    assert "fail_left raised ValueError: too far left" in stdout
    assert 'rules.py", line 7, in fail_left' in stdout
    restart_counts = pd.read_csv("out/scores.csv").value_counts(["environment", "agent"])
    assert restart_counts["CartPole-v1", "random"] == restart_counts["MountainCar-v0", "random"] == 20
    assert 0 < restart_counts["CartPole-v1", "rules.py:fail_left"] < 20
    assert ("MountainCar-v0", "rules.py:fail_left") not in restart_counts


def test_a_baseline_lists_its_settings_and_is_rejected_by_train(capsys):
    assert run_command(["settings", "dqn"]) == 0
    assert "preset" in capsys.readouterr().out
    assert run_command(["train", "CartPole-v1", "--agent=random"]) == 2
    assert "qforest compare" in capsys.readouterr().err


def test_a_policy_for_another_problem_is_rejected_before_any_restart(capsys):
    qforest.ForestQ("Acrobot-v1").policy().save("swing.qf")
    status, _, stderr = run_compare(capsys, "CartPole-v1", "random", "swing.qf")
    assert (status, "Running" in stderr) == (2, False)
    assert "was trained on 6 features" in stderr
