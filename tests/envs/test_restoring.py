"""A saved policy gets its training environment, or an error or a warning that names the difference."""

import dataclasses
import json
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

import qforest
from qforest import QForestError, cli
from qforest._core import credentials
from qforest._core.storage import open_qf, write_qf
from qforest.envs.fingerprint import summarize_value
from qforest.envs.loading import load_object
from qforest.envs.spec import get_env_spec

PASSWORD = "n0t-a-real-one"
ENV_SOURCE = """
import tempfile, time, uuid
import gymnasium, numpy as np

class Toll(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    construction_count, fee = 0, 0

    def __init__(self, rate=1, lanes=(), password=None, url=None, fail_at=None):
        Toll.construction_count += 1
        self.rate, self.lanes, self.login, self.fail_at = rate, lanes, password or url, fail_at
        self.session, self.started, self.command = uuid.uuid4().hex, time.time(), ["run", tempfile.mktemp()]
        self.visits, self.grid = [], np.zeros(2)
        self.reset()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(1, np.float32)
        return self.position, {"session": self.session, "started": self.started, "command": self.command}

    def step(self, action):
        assert isinstance(self.lanes, tuple)
        if len(self.visits) == self.fail_at:
            raise ConnectionError(f"rejected {self.login!r}")
        self.visits.append(action)
        self.grid[action] += 1
        return self.position.copy(), self.compute_reward(), True, False, {}

    def compute_reward(self):
        return float(self.rate + sum(self.lanes) + self.fee)

class RandomToll(Toll):
    def __init__(self):
        super().__init__(lanes=tuple(np.random.default_rng().random(3)))
"""
SHORT_RUN_OPTIONS = "--steps 20 --seed 0 --eval-episodes 2"


@pytest.fixture(autouse=True)
def use_temporary_project(tmp_path, monkeypatch):
    (tmp_path / "toll.py").write_text(ENV_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(credentials, "_registered_values", set())
    yield
    gymnasium.registry.pop("Toll-v0", None)


@pytest.fixture
def run_command(capsys):
    def run_and_capture(command, status=0):
        assert cli.run_command(shlex.split(command)) == status
        return capsys.readouterr()

    return run_and_capture


@pytest.fixture
def get_mean_return(run_command):
    def parse_mean_return(command):
        output = json.loads(run_command(f"{command} --json").out)
        return output.get("evaluation", output)["mean"]

    return parse_mean_return


def save_agent(env):
    qforest.ForestQ(env, seed=0).learn(20).save("a.qf")


@pytest.mark.parametrize("name", ["toll.py:Toll", "./toll.py:Toll", "toll:Toll"])
def test_the_same_name_inherits_the_training_arguments(run_command, get_mean_return, caplog, name):
    run_command(f"train toll.py:Toll --env-arg rate=3 --env-arg lanes=(2,4) {SHORT_RUN_OPTIONS} -o a.qf")
    assert get_mean_return(f"evaluate a.qf --env {name} --episodes 2") == 9
    assert get_mean_return(f"train {name} --resume a.qf --steps 5 --eval-episodes 2") == 9
    assert qforest.resume("a.qf", name).learn(5).history.returns.tolist() == [9] * 30
    assert qforest.evaluate(qforest.load("a.qf"), name, 2).mean == 9
    assert "rate=3, lanes=(2, 4)" in caplog.text
    assert "not the training environment" not in caplog.text


def test_an_explicit_argument_overrides_one_recorded_argument_and_is_reported(run_command, get_mean_return, caplog):
    run_command(f"train toll.py:Toll --env-arg rate=3 --env-arg lanes=(2,) {SHORT_RUN_OPTIONS} -o a.qf")
    assert get_mean_return("evaluate a.qf --env toll.py:Toll --env-arg rate=5 --episodes 2") == 7
    assert "rate was 3 and is now 5" in caplog.text


def test_arguments_are_not_passed_to_another_environment(run_command, get_mean_return, caplog):
    Path("other.py").write_text(ENV_SOURCE.replace("Toll", "Bridge"))
    run_command(f"train toll.py:Toll --env-arg rate=3 {SHORT_RUN_OPTIONS} -o a.qf")
    assert get_mean_return("evaluate a.qf --env other.py:Bridge --episodes 2") == 1
    assert "was toll.py:Toll and is now other.py:Bridge" in caplog.text


def test_the_arguments_of_an_instance_are_requested_by_name(run_command, get_mean_return):
    save_agent(load_object("toll.py:Toll")(rate=2.5))
    assert "--env-arg rate=2.5" in run_command("evaluate a.qf --env toll.py:Toll", status=2).err
    assert "--env-arg rate=2.5" in run_command("train toll.py:Toll --resume a.qf", status=2).err
    assert get_mean_return("evaluate a.qf --env toll.py:Toll --env-arg rate=2.5 --episodes 2") == 2.5


def test_an_edited_simulator_resumes_with_a_warning(run_command, get_mean_return, caplog):
    run_command(f"train toll.py:Toll {SHORT_RUN_OPTIONS} -o a.qf")
    load_object("toll.py:Toll").fee = 4
    assert get_mean_return("train toll.py:Toll --resume a.qf --steps 5 --eval-episodes 2") == 5
    assert "fee was 0 and is now 4" in caplog.text


def test_a_random_construction_is_resumed_only_into_another_file(run_command):
    run_command(f"train toll.py:RandomToll {SHORT_RUN_OPTIONS} -o a.qf")
    content = Path("a.qf").read_bytes()
    assert "lanes differs" in run_command("train toll.py:RandomToll --resume a.qf --steps 5", status=2).err
    run_command("train toll.py:RandomToll --resume a.qf --steps 5 --eval-episodes 0 -o b.qf")
    assert Path("a.qf").read_bytes() == content


def test_a_used_environment_is_restored_with_one_construction():
    gymnasium.register("Toll-v0", toll := load_object("toll.py:Toll"))
    env = RecordEpisodeStatistics(gymnasium.make("Toll-v0", rate=np.int64(2), lanes=(1,)))
    qforest.evaluate(lambda *_: 1, env, 3, baselines=False)
    save_agent(env)
    assert qforest.resume("a.qf").learn(2).history.returns[-1] == 3
    assert toll.construction_count == 2


@pytest.mark.parametrize(("inner", "outer"), [(9, 40), (40, 9)])
def test_the_smallest_time_limit_is_recorded(inner, outer):
    save_agent(TimeLimit(gymnasium.make("Acrobot-v1", max_episode_steps=inner), outer))
    assert qforest.resume("a.qf").learn(40).history.lengths.max() == 9


def test_an_attribute_that_was_assigned_after_make_is_named(run_command):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = 1.62
    save_agent(env)
    for command in ("evaluate a.qf", "train --resume a.qf", "train CartPole-v1 --resume a.qf"):
        assert "gravity was 1.62 and is now 9.8" in run_command(command, status=2).err
    assert qforest.resume("a.qf", env).steps == 20


def test_an_attribute_that_was_assigned_during_training_is_named():
    agent = qforest.ForestQ("qforest/Inventory-v0", seed=0).learn(10)
    agent.env.unwrapped.mean_demand = 5.5
    agent.learn(10).save("a.qf")
    with pytest.raises(QForestError, match=r"--env-arg mean_demand=5\.5"):
        qforest.resume("a.qf")


def test_a_missing_wrapper_prevents_resuming_and_is_reported_in_evaluation(run_command, caplog):
    save_agent(TransformReward(gymnasium.make("CartPole-v1"), abs))
    assert qforest.resume("a.qf").env is None
    for command in ("evaluate a.qf", "train CartPole-v1 --resume a.qf"):
        assert "TransformReward" in run_command(command, status=2).err
    run_command("evaluate a.qf --env CartPole-v1 --episodes 2")
    assert "TransformReward" in caplog.text


@pytest.mark.parametrize("change", [{"kwargs": {"lanes": (5,)}}, {"max_episode_steps": 3}, {"class": "RandomToll"}])
def test_a_reregistered_id_is_rejected(change):
    gymnasium.register("Toll-v0", load_object("toll.py:Toll"))
    save_agent("Toll-v0")
    del gymnasium.registry["Toll-v0"]
    gymnasium.register("Toll-v0", load_object(f"toll.py:{change.pop('class', 'Toll')}"), **change)
    with pytest.raises(QForestError, match="does not reproduce"):
        qforest.resume("a.qf")


def write_legacy_spec(env_spec):
    with open_qf("a.qf") as (header, arrays):
        header["origin"]["env"] = env_spec
    write_qf("a.qf", header, arrays)


def test_a_random_map_is_rejected_in_a_spec_without_a_fingerprint():
    qforest.QLearning("FrozenLake8x8-v1").save("a.qf")
    write_legacy_spec({"id": "FrozenLake-v1", "kwargs": {"map_name": None}})
    with pytest.raises(QForestError, match="P differs"):
        qforest.resume("a.qf")


@pytest.mark.parametrize("template", ["password={}", "url=pg://ada:{}@db.invalid/toll", "url={{'pwd':'{}'}}"])
def test_a_credential_is_never_stored_or_printed_and_is_requested_by_name(run_command, caplog, template):
    option, other_option = (shlex.quote(f"--env-arg={template.format(value)}") for value in (PASSWORD, "changed1"))
    name = template.partition("=")[0]
    output = run_command(f"train toll.py:Toll {option} --env-arg fail_at=9 {SHORT_RUN_OPTIONS} -o a.qf", status=2).err
    run_command(f"train toll.py:Toll {other_option} --env-arg fail_at=9 {SHORT_RUN_OPTIONS} -o b.qf", status=2)
    assert "ConnectionError: rejected" in output
    assert Path("a.qf").read_bytes() == Path("b.qf").read_bytes()
    for command in (output.partition("To resume: qforest ")[2], "evaluate a.qf --env toll.py:Toll"):
        assert f"--env-arg {name}=" in run_command(command, status=2).err
    run_command(f"train toll.py:Toll --resume a.qf {other_option} --steps 3 --eval-episodes 0")
    output += run_command(f"train toll.py:Toll {shlex.quote(template.format(PASSWORD))}", status=2).err
    assert PASSWORD not in output + caplog.text
    assert "not the training environment" not in caplog.text


@pytest.mark.parametrize("template", ["--env-arg password:{}", "--env-arg password {}", "--password={}"])
def test_a_mistyped_credential_option_is_not_echoed(run_command, template):
    assert PASSWORD not in run_command(f"train toll.py:Toll {template.format(PASSWORD)}", status=2).err


def test_a_credential_in_a_legacy_spec_is_used_and_not_copied(caplog):
    gymnasium.register("Toll-v0", load_object("toll.py:Toll"))
    save_agent("Toll-v0")
    write_legacy_spec({"id": "Toll-v0", "kwargs": {"password": PASSWORD}})
    agent = qforest.resume("a.qf", "Toll-v0")
    agent.save("b.qf")
    qforest.load("a.qf").save("c.qf")
    assert agent.env.unwrapped.login == PASSWORD
    assert PASSWORD not in caplog.text + Path("b.qf").read_text("latin-1") + Path("c.qf").read_text("latin-1")


def test_the_spec_of_an_instance_does_not_depend_on_its_credential():
    toll = load_object("toll.py:Toll")
    assert get_env_spec(toll(password="one")) == get_env_spec(toll(password="two"))


def test_a_dataclass_digest_depends_on_its_field_values_and_not_on_names_or_cached_attributes():
    old_type, new_type = (dataclasses.make_dataclass("Config", [name]) for name in ("rate", "arrival_rate"))
    renamed = new_type(0.7)
    renamed.cached_total = 3
    assert summarize_value("config", renamed) == summarize_value("config", old_type(0.7))
    assert summarize_value("config", renamed) != summarize_value("config", new_type(0.6))
