import csv
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image

import qforest
from qforest.cli import run_command
from qforest.training.interrupts import STOP_SIGNALS
from tests.policy.random_policies import make_random_env_policy
from tests.small_mdps import SMALL_ENV_IDS, compute_exact_score

ENV_SOURCE = """import os
from shop_helpers import Corridor

class Shop(Corridor):
    def __init__(self, fail_at=None, print_at=None):
        super().__init__()
        self.fail_at, self.print_at = fail_at, print_at

    def step(self, action):
        if self.total_steps == self.fail_at:
            raise KeyError("the user's own bug")
        if self.total_steps == self.print_at:
            print("under way", flush=True)
        return super().step(action)

class NoisyShop(Shop):
    def __init__(self):
        super().__init__()
        os.chdir("simulator")
        print("starting")

class SingletonShop(Shop):
    def __init__(self):
        super().__init__()
        os.mkdir("license")

class CollapsingShop(Shop):
    def step(self, action):
        observation, reward, *flags, _ = super().step(action)
        return observation, reward if self.total_steps < 3000 else -30 * reward, *flags, {"position": reward}

def go_right(observation, info):
    return 1

def fail_late(observation, info, calls=[]):
    calls.append(observation)
    return [1][len(calls) // 10]

def fail(observation, info):
    return observation["position"]
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, request):
    (tmp_path / "shop.py").write_text(ENV_SOURCE)
    (tmp_path / "shop_helpers.py").write_text((request.config.rootpath / "tests" / "problems.py").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # ahead of the directories in which other tests imported a shop.py
    return tmp_path


@pytest.fixture
def run_cli(capsys):
    def run_and_capture(line, status=0):
        assert run_command(line.split()) == status
        return capsys.readouterr()

    return run_and_capture


def test_train_defaults_to_the_agents_budget_and_an_unused_path(run_cli, directory, monkeypatch):
    monkeypatch.setattr(qforest.ForestQ, "default_steps", 900)
    first, second = (run_cli("train CartPole-v1 --eval-episodes 5") for _ in range(2))
    policy = qforest.load(directory / "CartPole-v1.qf")
    assert f"seed {policy.origin.seed}" in first.err
    assert "100%" in first.err
    assert "random actions" in first.out
    assert first.out.splitlines()[-2] == "Saved CartPole-v1.qf"
    assert second.out.splitlines()[-2] == "Saved CartPole-v1-2.qf"
    assert "over the second half of training" in first.out.splitlines()[-1]
    assert policy.origin.steps == 900


@pytest.mark.parametrize("env_id", SMALL_ENV_IDS)
def test_a_small_mdp_defaults_to_a_near_optimal_tabular_agent(run_cli, env_id):
    assert "a tabular agent" in run_cli(f"train {env_id} --steps 500k --seed 3 --eval-episodes 0 -o a.qf").err
    assert compute_exact_score(qforest.load("a.qf"), gymnasium.make(env_id)) >= 0.98


def test_a_custom_environment_trains_and_resumes_in_multiple_processes(run_cli):
    first = json.loads(run_cli("train shop.py:Shop --envs 2 --steps 3000 --seed 0 -o a.qf --json").out)
    assert (first["agent"], first["steps"], qforest.load("a.qf")([0.5, 0.5])) == ("forest-q", 3000, 1)
    assert "3,100 steps" in run_cli("train shop.py:Shop --resume a.qf --envs 2 --steps 100").out


def test_concurrent_runs_save_to_different_paths(run_cli, directory, monkeypatch):
    learn = qforest.ForestQ.learn

    def learn_after_another_run(agent, **arguments):
        if agent.seed == 1:
            run_cli("train CartPole-v1 --steps 10 --seed 2 --eval-episodes 0")
        return learn(agent, **arguments)

    monkeypatch.setattr(qforest.ForestQ, "learn", learn_after_another_run)
    run_cli("train CartPole-v1 --steps 10 --seed 1 --eval-episodes 0")
    assert sorted(qforest.load(path).origin.seed for path in directory.glob("*.qf")) == [1, 2]


@pytest.mark.parametrize(("options", "steps_before_stop"), [("-o a.qf", 7), ("-o a.qf", 0), ("--resume a.qf", 7)])
def test_a_stopped_run_keeps_the_output_of_a_concurrent_run(run_cli, monkeypatch, options, steps_before_stop):
    learn = qforest.ForestQ.learn

    def stop_after_another_run(agent, checkpoint, **_):
        monkeypatch.setattr(qforest.ForestQ, "learn", learn)
        run_cli("train CartPole-v1 --steps 30 --eval-episodes 0 -o a.qf")
        learn(agent, steps_before_stop, checkpoint=checkpoint)
        raise qforest.QForestError("stopped")

    if "--resume" in options:
        qforest.ForestQ("CartPole-v1").save("a.qf")
    monkeypatch.setattr(qforest.ForestQ, "learn", stop_after_another_run)
    message = run_cli(f"train CartPole-v1 {options}", status=2).err
    expected = {"a.qf": 30} | ({"a-2.qf": 7} if steps_before_stop else {})
    assert {path.name: qforest.load(path).origin.steps for path in Path().glob("*.qf")} == expected
    assert ("--resume a-2.qf" in message) == bool(steps_before_stop)


@pytest.mark.usefixtures("small_rollouts", "blank_plots")
def test_explain_keeps_a_user_file_and_overwrites_its_earlier_output(run_cli, directory):
    run_cli("train shop.py:Shop --steps 300 --seed 0 --eval-episodes 0 -o shop.qf")
    (directory / "shop.html").write_text("notes")
    for _ in range(2):
        assert run_cli("explain shop.qf --max-rules 1").out.endswith("Saved shop-2.html\n")
    assert (directory / "shop.html").read_text() == "notes"


@pytest.mark.usefixtures("blank_plots")
def test_explain_reads_a_table_in_the_given_encoding(run_cli, directory):
    run_cli("train shop.py:Shop --steps 10 --seed 0 --eval-episodes 0 -o shop.qf")
    rows = [f"{index / 30},0.5,склад" for index in range(30)]
    (directory / "states.csv").write_text("\n".join(["position,draught,note", *rows]), encoding="cp1251")
    assert "30 states" in run_cli("explain shop.qf --table states.csv --encoding cp1251 --max-rules 1").out
    assert "--encoding" in run_cli("explain shop.qf --encoding cp1251", status=2).err


def test_a_finished_run_overwrites_its_output_and_a_run_with_no_steps_writes_nothing(run_cli, directory):
    for steps in (10, 20):
        run_cli(f"train shop.py:Shop --steps {steps} --eval-episodes 0 -o shop.qf")
    run_cli("train shop.py:Shop --env-arg fail_at=0 -o shop.qf", status=2)
    assert [qforest.load(path).origin.steps for path in directory.glob("*.qf")] == [20]


def test_chdir_and_print_in_a_simulator_do_not_affect_the_outputs(run_cli, directory):
    (directory / "simulator").mkdir()
    assert json.loads(run_cli("train shop.py:NoisyShop --steps 30 --csv r.csv --json").out)["path"] == "NoisyShop.qf"
    assert json.loads(run_cli("evaluate NoisyShop.qf --env shop.py:NoisyShop --json").out)["episodes"] == 100
    assert (directory / "r.csv").exists()
    assert not list((directory / "simulator").iterdir())


def test_resuming_by_the_saved_id_keeps_the_saved_arguments(run_cli):
    run_cli("train CartPole-v1 --steps 10 --env-arg max_episode_steps=3 --eval-episodes 0")
    run_cli("train CartPole-v1 --steps 10 --resume CartPole-v1.qf --eval-episodes 0")
    assert qforest.resume("CartPole-v1.qf").history.lengths.max() == 3


def test_the_csv_the_plot_and_the_json_describe_the_run(run_cli, directory):
    line = "train CartPole-v1 --agent rl-orf --set trees=3 --episodes 12 --seed 4 --csv r.csv --plot r.png --json"
    summary = json.loads(run_cli(line).out)
    agent = qforest.RLORF("CartPole-v1", seed=4, trees=3).learn(episodes=12)
    with (directory / "r.csv").open() as file:
        assert [float(row["return"]) for row in csv.DictReader(file)] == agent.history.returns.tolist()
    assert summary["evaluation"]["mean"] == qforest.evaluate(agent.policy(), "CartPole-v1").mean
    with Image.open(directory / "r.png") as plot:
        assert plot.format == "PNG"


def test_a_resumed_run_equals_an_uninterrupted_run(run_cli, directory):
    run_cli("train shop.py:Shop --episodes 90 --seed 1 -o whole.qf")
    run_cli("train shop.py:Shop --episodes 40 --seed 1 -o parts.qf")
    run_cli("train shop.py:Shop --episodes 50 --resume parts.qf")
    assert (directory / "parts.qf").read_bytes() == (directory / "whole.qf").read_bytes()


def test_train_reports_a_baseline_a_metric_and_the_policy_from_before_a_collapse(run_cli, directory):
    options = "--baseline shop.py:go_right --metric position --eval-episodes 5 --csv r.csv --plot r.png --json"
    stdout, stderr = run_cli(f"train shop.py:CollapsingShop --steps 6k --seed 0 -o a.qf {options}")
    summary = json.loads(stdout)
    assert summary["policy_steps"] == qforest.load("a.qf").origin.steps <= 3_100
    assert f"The saved policy is from step {summary['policy_steps']:,}" in stderr
    assert "evaluation return" in stderr
    assert "shop.py:go_right: the paired difference" in summary["evaluation"]["verdict"].splitlines()[0]
    with (directory / "r.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["evaluation_return"]]
    expected = [(item["steps"], item["mean"], item["metrics"]["position"]) for item in summary["periodic_evaluations"]]
    assert [
        (int(row["steps"]), float(row["evaluation_return"]), float(row["evaluation_position"])) for row in rows
    ] == expected


def test_train_stops_at_the_target_return(run_cli):
    summary = json.loads(run_cli("train shop.py:Shop --seed 0 --target-return 10 --eval-episodes 5 --json").out)
    assert (summary["reached_target"], summary["steps"] < 10_000, summary["evaluation"]["mean"] > 10) == (True,) * 3


def test_a_failing_baseline_is_reported_with_its_traceback_before_training(run_cli, directory):
    message = run_cli("train shop.py:Shop --baseline shop.py:fail", status=2).err
    assert 'return observation["position"]' in message
    assert "The rule fail raised IndexError" in message
    assert not list(directory.glob("*.qf"))


def test_the_resume_command_repeats_a_rule_whose_imitation_was_cut_short(run_cli):
    message = run_cli("train shop.py:Shop --steps 6k --warm-start shop.py:fail_late -o a.qf", status=2).err
    assert "The rule fail_late raised" in message
    assert message.endswith("--steps=5991 --warm-start=shop.py:fail_late --resume a.qf\n")


def test_the_resume_command_omits_a_missing_metric_and_a_resumed_run_keeps_its_metrics(run_cli):
    train = "train shop.py:CollapsingShop --eval-episodes 0 --episodes 2"
    message = run_cli(f"{train} --metric position --metric postion -o a.qf", status=2).err
    assert message.endswith("shop.py:CollapsingShop --metric=position --resume a.qf\n")
    for option in ("--metric position", "", "--no-metric"):
        run_cli(f"{train} --resume a.qf {option}")
    is_recorded = np.isfinite(qforest.resume("a.qf").history.metrics["position"])
    assert is_recorded.tolist() == [False] + [True] * 4 + [False] * 2


def test_an_environment_that_has_one_instance_gets_the_option_that_avoids_a_second(run_cli, directory):
    assert "--eval-fraction 0" in run_cli("train shop.py:SingletonShop --steps 2k", status=2).err
    (directory / "license").rmdir()
    run_cli("train shop.py:SingletonShop --resume SingletonShop.qf --steps 2k --eval-fraction 0 --eval-episodes 0")


def test_evaluate_takes_a_rule_as_the_policy_and_a_saved_policy_as_a_baseline(run_cli):
    run_cli("train shop.py:Shop --steps 10 --eval-episodes 0 -o a.qf")
    result = json.loads(run_cli("evaluate shop.py:go_right --env shop.py:Shop --baseline a.qf --episodes 5 --json").out)
    saved = json.loads(run_cli("evaluate a.qf --env shop.py:Shop --episodes 5 --json").out)
    assert result["differences"]["a.qf"]["mean"] == pytest.approx(result["mean"] - saved["mean"])


def test_evaluate_uses_the_saved_environment_and_renders_a_gif(run_cli, directory, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run_cli("train CartPole-v1 --steps 1k --env-arg max_episode_steps=6 -o short.qf")
    result = json.loads(run_cli("evaluate short.qf --episodes 3 --json --gif play.gif").out)
    assert (result["mean"], result["interval"], result["episodes"]) == (6, [6, 6], 3)
    with Image.open(directory / "play.gif") as gif:
        assert (gif.size, gif.n_frames > 1) == ((600, 400), True)


def test_evaluate_renders_and_logs_a_continuous_policy_with_exploration(run_cli, directory, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    make_random_env_policy(gymnasium.make("MountainCarContinuous-v0")).save("car.qf")
    options = "--episodes 2 --max-steps 4 --explore 0.5 --gif car.gif --log car.csv --json"
    result = json.loads(run_cli(f"evaluate car.qf --env MountainCarContinuous-v0 {options}").out)
    with (directory / "car.csv").open() as file:
        forces = [float(row["action"]) for row in csv.DictReader(file) if row["action"]]
    assert result["mean"] == pytest.approx(-0.1 * sum(force**2 for force in forces) / 2)
    assert result["baselines"][1]["name"] == "always action=0"
    assert (directory / "car.gif").exists()


@pytest.mark.parametrize("form", ["per-item", "joint"])
def test_train_says_whether_one_model_scores_every_row(form, run_cli, monkeypatch):
    monkeypatch.setattr(qforest.ForestQ, "policy", lambda agent: make_random_env_policy(agent.env, form))
    stdout, stderr = run_cli("train qforest/Dispatch-v0 --steps 10 --eval-episodes 0 --json")
    assert json.loads(stdout)["uses_action_features"] == ("One model scores" in stderr) == (form == "per-item")


def test_an_environment_error_prints_its_traceback_and_keeps_the_existing_file(run_cli, directory):
    run_cli("train shop.py:Shop --steps 50 -o shop.qf")
    before = (directory / "shop.qf").read_bytes()
    message = run_cli("train shop.py:Shop --env-arg fail_at=600 -o shop.qf", status=2).err
    assert 'shop.py", line 11, in step' in message
    assert "env_calls.py" not in message
    assert "--resume shop-2.qf" in message
    assert (directory / "shop.qf").read_bytes() == before
    assert qforest.resume("shop-2.qf").steps == 600


@pytest.mark.parametrize("stop_signal", STOP_SIGNALS)
def test_an_interrupted_run_is_saved(stop_signal):
    qforest.ForestQ("CartPole-v1")  # so that the other process finds the kernels compiled
    arguments = ["-m", "qforest", "train", "shop.py:Shop", "--env-arg", "print_at=700", "--time", "1h"]
    arguments += ["--csv", "r.csv"] + ["--plot", "r.png"] * (stop_signal == STOP_SIGNALS[0])
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        process.send_signal(stop_signal)
        message = process.communicate()[1]
    assert (process.returncode, "Traceback" in message) == (130, False)
    assert (agent := qforest.resume("Shop.qf")).steps >= 700
    assert len(Path("r.csv").read_text().splitlines()) == 1 + agent.episodes
    assert Path("r.png").exists() == (stop_signal == STOP_SIGNALS[0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name an environment"),
        ("train CartPol-v1", "Did you mean CartPole-v1"),
        ("train CartPole-v1 --agent forest", "Did you mean forest-q"),
        ("train CartPole-v1 --set gama=0.9", "Did you mean gamma"),
        ("train CartPole-v1 --set seed=1", "no setting named 'seed'"),
        ("train CartPole-v1 --set gamma=2", "in [0, 1]"),
        ("train CartPole-v1 --set gamma", "key=value"),
        ("train CartPole-v1 --steps many", "a count such as"),
        ("train CartPole-v1 --steps 0", "above zero"),
        ("train CartPole-v1 --time 3x", "a time such as"),
        ("train CartPole-v1 --seed x", "--seed"),
        ("train CartPole-v1 --bogus", "--bogus"),
        ("train CartPole-v1 --env-arg gravity=2", "unexpected keyword argument 'gravity'"),
        ("train CartPole-v1 -o missing/a.qf", "Cannot write missing/a.qf"),
        ("train CartPole-v1 -o shop.py", "not overwritten"),
        ("train CartPole-v1 --plot a.svg", "Give it that suffix"),
        ("train CartPole-v1 -o a --csv a", "same path"),
        ("train Pendulum-v1 --agent rl-orf", "--agent forest-q"),
        ("train CartPole-v1 --baseline shop.py:go_rigth", "Did you mean go_right"),
        ("train CartPole-v1 --baseline shop.py:go_right --eval-episodes 0", "Omit one"),
        ("train CartPole-v1 --target-return 5 --eval-fraction 0", "Omit one"),
        ("train CartPole-v1 --target-return nan", "finite number"),
        ("train CartPole-v1 --eval-fraction 2", "in [0, 1]"),
        ("train CartPole-v1 --tensorboard shop.py", "shop.py"),
        ("evaluate shop.py:go_right", "--env"),
        ("train shop.py", "shop.py:MyEnv"),
        ("train shop.py:Shp", "Did you mean Shop"),
        ("train nowhere.py:Shop", "no file"),
        ("train nowhere:Shop", "no module named 'nowhere'"),
        ("train Shop.qf", "use --resume Shop.qf"),
        ("evaluate Shop.qf shop.py:Shop", "as in --env"),
        ("train --resume shop.py", "shop.py is not a qforest file"),
        ("evaluate nothing.qf", "no file at nothing.qf"),
        ("settings forest", "Did you mean forest-q"),
    ],
)
def test_invalid_arguments_print_one_error_and_exit_with_status_2(run_cli, directory, line, message):
    stdout, stderr = run_cli(line, status=2)
    assert (stdout, stderr.count("error:"), "Traceback" in stderr) == ("", 1, False)
    assert message in stderr
    assert not list(directory.glob("*.qf"))


def test_a_continuing_task_shows_its_reward_per_step(run_cli, directory):
    (directory / "mill.py").write_text("import qforest\nmill = qforest.FiniteMDP.from_transitions([(0, 0, 1, 0, 2.5)])")
    for agent in ("model-based", "forest-q"):
        line = f"train mill.py:mill --agent {agent} --steps 1k --eval-episodes 0 --plot rate.png"
        assert "training reward 2.5 per step" in run_cli(line).err


def test_a_python_file_suffix_is_case_insensitive(run_cli, directory):
    (directory / "shop.py").rename(directory / "SHOP.PY")
    assert "Saved Shop.qf" in run_cli("train SHOP.PY:Shop --steps 10 --eval-episodes 0").out


def test_a_custom_environment_must_be_named_to_evaluate(run_cli):
    run_cli("train shop.py:Shop --steps 10 --eval-episodes 0")
    assert "--env" in run_cli("evaluate Shop.qf", status=2).err
    assert "has 4 features" in run_cli("evaluate Shop.qf --env CartPole-v1", status=2).err
    assert "cannot be rendered" in run_cli("evaluate Shop.qf --env shop.py:Shop --gif a.gif", status=2).err
    assert "Mean return over 100 episodes" in run_cli("evaluate Shop.qf --env shop:Shop").out
