import dataclasses
import functools
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest

import qforest
from qforest.experiments.execution.dependencies import compute_digest
from qforest.experiments.execution.process import call_in_child, stop_children
from qforest.experiments.store import open_store
from tests.experiments.helpers import make_restart, make_series

SCRIPT_SOURCE = """
import contextlib, glob, importlib, importlib.util, json, os, sqlite3, sys
from qforest.experiments.execution.dependencies import TRACER

os.chdir(os.path.dirname(__file__))
sys.path += [os.path.abspath("shared"), os.path.abspath("site-packages")]
importlib.import_module("computed" + "_name")
import own_package, library
spec = importlib.util.spec_from_file_location("unlisted", os.path.join("shared", "by_path" + ".py"))
spec.loader.exec_module(importlib.util.module_from_spec(spec))
open(os.path.join("data", "demand")).close()
glob.glob("data/*")
sqlite3.connect("file:data/prices?mode=ro", uri=True).close()
NATIVE_READER_INPUT = "data/weather.parquet"
open("steps.log", "a").close()
open("steps.log").close()
for name in ("override", "cache"):
    with contextlib.suppress(FileNotFoundError):
        open(name)
open("cache", "w").close()
with open("traced", "w") as file:
    json.dump([path for path, _ in TRACER.get_dependencies([])], file)
"""
ENV_SOURCE = """
import importlib, pathlib, sys
import gymnasium

ROOT = pathlib.Path(__file__).parents[2]

class TollEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        sys.path.append(str(ROOT / "config"))
        return 0, importlib.import_module("tariff").BASE + float((ROOT / "surcharge").read_text()), True, False, {}
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_tracer_records_inputs_but_not_outputs_or_libraries(tmp_path):
    inputs = ["shared/computed_name.py", "shared/by_path.py", "site-packages/own_package.py"]
    inputs += ["data/demand", "data/prices", "data/weather.parquet"]
    non_inputs = [
        "shared/unused.py",
        "site-packages/own-1.dist-info/direct_url.json",
        "steps.log",
    ]
    files = {"script.py": SCRIPT_SOURCE, "site-packages/own-1.dist-info/RECORD": "own_package.py,,"}
    files |= {"site-packages/library.py": "open('shared/font_cache')", "shared/font_cache": ""}
    write_files(tmp_path, dict.fromkeys([*inputs, *non_inputs], "") | files)
    call = functools.partial(exec, f"import runpy; runpy.run_path({str(tmp_path / 'script.py')!r})")
    call_in_child("tracing", pickle.dumps(call))
    stop_children("tracing")
    traced = {Path(path).relative_to(tmp_path).as_posix() for path in json.loads((tmp_path / "traced").read_text())}
    assert traced == {*inputs, "script.py", "data", "override"}


@pytest.mark.usefixtures("no_plots")
def test_restarts_are_reused_until_a_lazy_import_or_a_data_file_changes(tmp_path, caplog):
    def run_comparison():
        caplog.clear()
        env = f"{tmp_path}/models/road/toll.py:TollEnv"
        result = qforest.compare(
            env, "random", restarts=2, steps=1, eval_episodes=1, workers=1, output=tmp_path / "out"
        )
        return result.scores("random").tolist(), result.to_json()["reused_restarts"]

    write_files(tmp_path, {"models/road/toll.py": ENV_SOURCE, "config/tariff.py": "BASE = 7", "surcharge": "0.5"})
    assert run_comparison() == ([7.5, 7.5], 0)
    write_files(tmp_path, {"config/tariff.py": "BASE = 40", "surcharge": "0.25"})
    assert run_comparison() == ([40.25, 40.25], 0)
    assert f"run again: {tmp_path}/config/tariff.py, {tmp_path}/surcharge" in caplog.text
    write_files(tmp_path, {"config/tariff.py": "BASE = 7", "surcharge": "0.5"})
    assert run_comparison() == ([7.5, 7.5], 2)
    assert "Reused 2 of 2 restarts" in caplog.text
    assert "Reused 2 of 2 restarts" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("change", ["working directory", "import path"])
def test_restarts_are_stale_if_paths_would_resolve_to_other_files(tmp_path, monkeypatch, change):
    write_files(tmp_path, {"original/rates.py": "RATE = 1"})
    original, series = tmp_path / "original", make_series("a", 1)
    dependencies = ((str(original / "rates.py"), compute_digest(original / "rates.py")),)
    monkeypatch.chdir(original)
    monkeypatch.syspath_prepend(original)
    with open_store(tmp_path) as store:
        store.add_restarts(series, [dataclasses.replace(make_restart(0), dependencies=dependencies)])
        assert len(store.read_restarts(series)) == 1
    copy = shutil.copytree(original, tmp_path / "copy")
    if change == "working directory":
        monkeypatch.chdir(copy)
    else:
        sys.path[0] = str(copy)
    with open_store(tmp_path) as store:
        assert store.read_restarts(series) == {}


@pytest.mark.parametrize("name", [".env", "db_password.txt"])
def test_credentials_file_digest_depends_only_on_its_modification_time(tmp_path, name):
    digests = []
    for text, modification_time in (("abc", 1), ("wxyz", 1), ("wxyz", 2)):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (modification_time, modification_time))
        digests.append(compute_digest(tmp_path / name))
    assert digests[0] == digests[1] != digests[2]
