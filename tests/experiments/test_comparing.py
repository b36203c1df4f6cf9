import contextlib
import os
import socket
import sqlite3
import sys

import gymnasium
import numpy as np
import pytest
from scipy import stats

import qforest
from qforest import QForestError
from qforest.envs import hvac
from qforest.experiments.report.sections import _format_settings
from qforest.experiments.store import open_store
from tests.masked import MixedActionEnv
from tests.problems import MatchingEnv


def test_every_environment_and_rule_type_is_serialized_to_the_workers(monkeypatch):
    class StatefulRule:
        call_count = 0

        def __call__(self, observation, info):
            self.call_count += 1
            return observation if self.call_count <= 3 else 1 - observation

    spec = gymnasium.envs.registration.EnvSpec("Matching-v0", MatchingEnv)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    envs = {"class": MatchingEnv, "instance": MatchingEnv(2), "function": lambda: MatchingEnv(3), "id": spec.id}
    agents = {"optimal": lambda observation, info: observation, "stateful": StatefulRule()}
    result = qforest.compare(envs, agents, restarts=3, episodes=6, eval_episodes=0, workers=1)
    for env, reward in zip(envs, (1, 2, 3, 1), strict=True):
        assert result.scores("optimal", env).tolist() == [reward] * 3
        assert result.scores("stateful", env).tolist() == [reward / 2] * 3


@pytest.mark.usefixtures("in_process_worker")
def test_restarts_are_independent_and_agents_share_only_their_evaluation_seeds():
    # The rules are deterministic, so equal scores show that the episodes are shared.
    identical_rules = dict.fromkeys("ab", lambda observation, info: 0)
    result = qforest.compare(MatchingEnv, identical_rules, restarts=400, episodes=1, at=1, eval_episodes=8, workers=1)
    first, second = result.scores("a"), result.scores("b")
    assert (first.mean(), first.var()) == pytest.approx((0.5, 0.25 / 8), rel=0.2)
    assert first.tolist() == second.tolist()
    assert stats.pearsonr(*(result.scores(label, episode=1) for label in identical_rules)).pvalue > 0.001
    assert stats.pearsonr(first[1:], first[:-1]).pvalue > 0.001


def test_crashing_restart_is_reported_and_the_others_continue(monkeypatch):
    monkeypatch.setattr("qforest.experiments.dispatch._MAX_CRASHES", 1)
    agents = {
        "crash": lambda observation, info: os._exit(7),
        "exit": lambda observation, info: sys.exit("aborted"),
        "valid": "random",
    }
    result = qforest.compare(MatchingEnv, agents, restarts=1, episodes=1, workers=1)
    assert [len(series.restarts) for series in result.results] == [0, 0, 1]
    assert "exit status 7" in result.failures[0]
    assert "SystemExit: aborted" in result.failures[1]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"restarts": 0}, "restarts must be"),
        ({"restarts": 10**12}, "at most 1,000,000 restarts"),
        ({"episodes": 10, "at": 11}, "never reaches episode 11"),
        ({"steps": 0}, "steps must be"),
        ({"workers": 0}, "workers must be"),
        ({"workers": 10**6}, "at most 1,024"),
        ({"workers": 2, "scheduler": "127.0.0.1:1"}, "either workers or a scheduler"),
        ({"envs": "CartPole-v1", "agents": "q-learning"}, "forest-q|ForestQ"),
        ({"envs": MatchingEnv(), "env_kwargs": {"reward": 2}}, "takes no arguments"),
        ({"envs": np.zeros(2)}, "Expected a gymnasium.Env"),
    ],
)
def test_invalid_argument_raises_before_any_restart(kwargs, message):
    with pytest.raises(QForestError, match=message):
        qforest.compare(**{"envs": MatchingEnv, "agents": "random"} | kwargs)


@pytest.mark.parametrize(
    ("name", "message"), [("report.html", "not overwritten"), ("restarts.sqlite", "not a database")]
)
def test_foreign_output_file_is_not_overwritten(tmp_path, name, message):
    (tmp_path / name).write_text("user content")
    with pytest.raises(QForestError, match=message):
        qforest.compare(MatchingEnv, "random", output=tmp_path)
    assert (tmp_path / name).read_text() == "user content"


@pytest.mark.parametrize("name", ["report.html", "scores.csv", "episodes.csv"])
def test_user_file_next_to_a_store_is_not_overwritten(tmp_path, name):
    with open_store(tmp_path):
        (tmp_path / name).write_text("environment,agent,my notes")
    with pytest.raises(QForestError, match=f"{name} was edited or is not from a comparison"):
        qforest.compare(MatchingEnv, "random", output=tmp_path)
    assert (tmp_path / name).read_text() == "environment,agent,my notes"


def test_foreign_database_is_not_modified(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "restarts.sqlite")) as database:
        database.execute("CREATE TABLE reboots (host TEXT)")
    before = (tmp_path / "restarts.sqlite").read_bytes()
    with pytest.raises(QForestError, match="not modified"):
        qforest.compare(MatchingEnv, "random", output=tmp_path)
    assert (tmp_path / "restarts.sqlite").read_bytes() == before


def test_scheduler_requires_the_cluster_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(QForestError, match=r'pip install "qforest\[cluster\]"'):
        qforest.compare(MatchingEnv, "random", scheduler="tcp://127.0.0.1:8786")


def test_unreachable_scheduler_is_named_in_the_error(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("qforest.experiments.execution.executors._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(QForestError, match=r"Cannot reach a scheduler at 127\.0\.0\.1"):
            qforest.compare(MatchingEnv, "random", scheduler=f"127.0.0.1:{unused_socket.getsockname()[1]}")


@pytest.mark.usefixtures("in_process_worker")
def test_saved_policy_requires_its_training_arguments(caplog):
    policy = qforest.QLearning(gymnasium.make("FrozenLake-v1", is_slippery=False), seed=0).learn(100).policy()
    options = {"restarts": 2, "steps": 5, "eval_episodes": 1, "workers": 1}
    with pytest.raises(qforest.QForestError, match="trained on FrozenLake-v1 with is_slippery=False"):
        qforest.compare("FrozenLake-v1", {"saved": policy}, **options)
    result = qforest.compare("FrozenLake-v1", {"saved": policy}, env_kwargs={"is_slippery": True}, **options)
    assert _format_settings(result.results[0].series.agent_spec).startswith("a saved policy from q-learning after 100")
    assert "not the training environment" in caplog.text


@pytest.mark.usefixtures("in_process_worker")
def test_a_rule_and_random_actions_are_compared_on_a_continuous_action():
    agents = {"setback": hvac.reference_policy, "random": "random"}
    result = qforest.compare("qforest/HVAC-v0", agents, restarts=2, episodes=1, eval_episodes=2, workers=1)
    assert (result.scores("setback") > result.scores("random")).all()


@pytest.mark.parametrize("agent", ["rl-orf", "q-learning", "dqn", "ppo"])
def test_an_agent_that_cannot_act_in_the_space_is_rejected_before_any_restart(agent, monkeypatch):
    monkeypatch.setattr("qforest.experiments.baselines.deep.DeepBaseline.get_versions", dict)
    monkeypatch.delattr("qforest.experiments.runner.dispatch_restarts")
    with pytest.raises(QForestError, match=r"requires.*Train ForestQ"):
        qforest.compare(MixedActionEnv, ["random", agent], restarts=2, episodes=1, workers=1)


def test_a_message_that_every_restart_logs_is_printed_once(caplog, capfd):
    qforest.ForestQ("qforest/Dispatch-v0").learn(600)  # compiles here, where later tests reuse the helpers
    caplog.clear()
    qforest.compare("qforest/Dispatch-v0", "forest-q", restarts=3, steps=600, eval_episodes=0, workers=1)
    assert caplog.text.count("one model scores each action") == 1
    assert "one model" not in capfd.readouterr().err


@pytest.mark.usefixtures("in_process_worker")
@pytest.mark.parametrize(("options", "steps"), [({}, 0), ({"at": 2}, 100)])
def test_a_fixed_policy_spends_the_training_budget_only_if_training_episodes_are_scored(options, steps):
    agents = {"random": "random", "rule": lambda *_: 0}
    result = qforest.compare("CartPole-v1", agents, restarts=1, steps=100, eval_episodes=2, workers=1, **options)
    assert [series.restarts[0].steps for series in result.results] == [steps, steps]
