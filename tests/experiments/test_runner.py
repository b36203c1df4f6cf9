import contextlib
import functools
import json
import shutil
import sqlite3

import gymnasium
import pytest

import qforest
from qforest.experiments.specs import AgentSpec
from tests.stored.golden_files import STORED_DIRECTORY

pytestmark = pytest.mark.usefixtures("in_process_worker", "no_plots")

# It holds 4 restarts of `random` and of RULE_SOURCE on CartPole-v1, of 3 episodes each, with eval_episodes 0 and 2.
FORMAT_1_STORE = STORED_DIRECTORY / "format-1/restarts.sqlite"
RULE_SOURCE = "def lean(observation, info):\n    return int(observation[2] > 0)\n"


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def resume_format_1(tmp_path, monkeypatch):
    monkeypatch.setattr(AgentSpec, "get_installed_versions", lambda _: {"qforest": "0.1.0", "gymnasium": "1.4.0"})
    shutil.copy(FORMAT_1_STORE, tmp_path)
    (tmp_path / "rules.py").write_text(RULE_SOURCE)
    agents = "random", f"{tmp_path}/rules.py:lean"
    return functools.partial(qforest.compare, "CartPole-v1", agents, restarts=4, episodes=3, workers=1)


def test_format_1_training_results_are_reused(resume_format_1, tmp_path):
    resumed, rerun = resume_format_1(eval_episodes=0, output=tmp_path), resume_format_1(eval_episodes=0)
    assert resumed.to_json() == rerun.to_json() | {"reused_restarts": 7}  # one restart of the rule verifies the others


def test_format_1_results_that_do_not_reproduce_are_rerun(resume_format_1, tmp_path, caplog):
    statement = "UPDATE restarts SET steps = 1 WHERE key IN (SELECT key FROM series WHERE identity LIKE '%lean%')"
    execute_sql(tmp_path / "restarts.sqlite", statement)
    assert resume_format_1(eval_episodes=0, output=tmp_path).to_json()["reused_restarts"] == 4
    assert "4 restarts from an earlier version" in caplog.text


def test_format_1_scores_are_kept_but_never_mixed_with_paired_scores(resume_format_1, tmp_path, caplog):
    assert resume_format_1(eval_episodes=2, output=tmp_path).to_json() == resume_format_1(eval_episodes=2).to_json()
    assert "8 restarts from an earlier version" in caplog.text
    old_rows, rows = (
        execute_sql(path, "SELECT * FROM restarts") for path in (FORMAT_1_STORE, tmp_path / "restarts.sqlite")
    )
    assert len(old_rows) == 16
    assert set(old_rows) < set(rows)


class CredentialEnv(gymnasium.Env):
    """Action 1 raises an error whose message contains the password."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, db_password=None, url=None):
        self.db_password, self.url = db_password, url

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action:
            raise ConnectionError(f"refused {self.db_password or self.url}")
        return 0, 1.0, True, False, {}


def register_credential_env(password, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("CredentialEnv-v0", CredentialEnv, kwargs={"db_password": password})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return {"envs": spec.id}


@pytest.mark.parametrize(
    "make_kwargs",
    [
        lambda password, _: {"envs": CredentialEnv, "env_kwargs": {"db_password": password}},
        lambda password, _: {"envs": CredentialEnv, "env_kwargs": {"url": f"postgres://ann:{password}@db/stock"}},
        lambda password, _: {"envs": functools.partial(CredentialEnv, db_password=password)},
        lambda password, _: {"envs": CredentialEnv(password)},
        register_credential_env,
    ],
    ids=["argument", "url", "partial", "instance", "registration"],
)
def test_credentials_appear_in_no_output_or_digest(make_kwargs, tmp_path, monkeypatch, request):
    rules = {"safe": lambda observation, info: 0, "failing": lambda observation, info: 1}
    for reused_count, suffix in enumerate(["old", "new"]):
        password = f"Zq{request.node.callspec.id}{suffix}"
        result = qforest.compare(
            agents=rules, restarts=1, steps=1, workers=1, output=tmp_path, **make_kwargs(password, monkeypatch)
        )
        assert result.to_json()["reused_restarts"] == reused_count
        assert "<redacted>" in result.failures[0]
        assert password not in repr([result, result.results]) + json.dumps(result.to_json())
        assert [path for path in tmp_path.iterdir() if password.encode() in path.read_bytes()] == []
