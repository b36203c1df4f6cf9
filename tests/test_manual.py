"""Run every code block of the manual, in page order, with reduced budgets."""

import contextlib
import dataclasses
import importlib
import os
import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import qforest
from qforest.agents.base import Agent
from qforest.cli import run_command
from qforest.experiments.reproduce.paper import sections
from qforest.experiments.reproduce.paper.design import RunSize

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MAX_TRAINING_STEPS = 1_200
REDUCED_OPTIONS = {
    "--episodes 200 --gif": "--episodes 2 --max-steps 20 --gif",
    "train Acrobot-v1": "train Acrobot-v1 --env-arg max_episode_steps=50",
    "--episodes 200 --log": "--episodes 20 --log",
    "--episodes 100 --log": "--episodes 10 --log",
    "reproduce lecture": "reproduce lecture --restarts 2",
    "--restarts 500": "--restarts 2",
    "dask worker": "dask worker --nthreads 1 --no-nanny",
    "episodes=100, seed": "episodes=2, seed",
    "n_trials=8": "n_trials=2",
    "step_interval = 5_000": "step_interval = 1_000",
    "range(10_000)": "range(1_000)",
    "(0.1, 0.5, 2.5)": "(2.5,)",
}
REQUIRED_LIBRARIES = {"paper": ["stable_baselines3", "Box2D"], "deploying": ["onnxruntime"]}


def find_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def list_build_commands(dockerfile):
    """Return the RUN commands after the installation."""
    return re.findall(r"^RUN (.*)", dockerfile.partition("WORKDIR")[2], re.MULTILINE)


@pytest.fixture
def small_budgets(monkeypatch):
    learn, compare, run_study = Agent.learn, qforest.compare, sections.run_study

    def learn_with_small_budget(agent, steps=None, **options):
        return learn(agent, min(steps or MAX_TRAINING_STEPS, MAX_TRAINING_STEPS), **options)

    def compare_with_small_budget(*arguments, **options):
        worker_count = None if options.get("scheduler") else 1
        options |= {"restarts": 2, "steps": 500, "eval_episodes": 2, "workers": worker_count}
        return compare(*arguments, **options)

    def run_on_one_worker(study, directory, executor_config, **options):
        return run_study(study, directory, dataclasses.replace(executor_config, worker_count=1), **options)

    monkeypatch.setattr(Agent, "learn", learn_with_small_budget)
    monkeypatch.setattr(qforest, "compare", compare_with_small_budget)
    monkeypatch.setattr(sections, "run_study", run_on_one_worker)
    monkeypatch.setattr(sections, "_get_run_size", lambda *_: RunSize(episode_count=2, restart_count=1))
    monkeypatch.setattr("qforest.training.evaluation.DEFAULT_EPISODE_COUNT", 2)
    monkeypatch.setattr("qforest.inspection.list_rule_counts", lambda _: [1, 3])


def run_shell(text, exit_stack):
    with socket.create_server(("127.0.0.1", 0)) as server:
        text = text.replace("8786", str(server.getsockname()[1]))
    for line in filter(None, text.splitlines()):
        if line.startswith("qforest "):
            assert run_command(shlex.split(line, comments=True)[1:]) == 0, line
        elif line.endswith("&"):
            process = exit_stack.enter_context(subprocess.Popen(shlex.split(line)[:-1]))
            exit_stack.callback(process.terminate)
        elif ".venv/bin/pip" not in line:  # .ci/run runs those two
            subprocess.run(line, shell=True, check=True)


@pytest.mark.usefixtures("small_budgets", "small_rollouts", "blank_plots", "in_process_worker")
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.stem)
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    for library in REQUIRED_LIBRARIES.get(page.stem, []):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "__main__"}
    with contextlib.ExitStack() as exit_stack:
        for language, text in find_code_blocks(page):
            for option, reduced_option in REDUCED_OPTIONS.items():
                text = text.replace(option, reduced_option)
            if file := re.match(r"(?:#|//) (\w+\.\w+)\n", text):
                Path(file[1]).write_text(text, encoding="utf-8")
            elif language == "python":
                importlib.invalidate_caches()
                exec(compile(text, page.name, "exec"), namespace)
            elif language == "sh":
                run_shell(text, exit_stack)
            elif language == "dockerfile":
                run_shell(list_build_commands(text)[0], exit_stack)
            else:
                assert language == "text", "a block must run, or be marked as output"


def test_a_container_starts_without_compiling(is_thorough, tmp_path):
    if not (is_thorough and platform.machine() == "x86_64"):
        pytest.skip("compiles every kernel again, for an x86 CPU: pass --thorough")
    dockerfile = dict(find_code_blocks(ROOT / "docs" / "recipes.md"))["dockerfile"]
    variables = dict(pair.split("=") for pair in shlex.split(re.search(r"^ENV (.*)", dockerfile, re.MULTILINE)[1]))
    variables |= {"NUMBA_CACHE_DIR": str(cache := tmp_path / "kernels")}
    variables |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True}
    build = subprocess.run(" && ".join(list_build_commands(dockerfile)), shell=True, check=True, **options)
    layer = shutil.make_archive(tmp_path / "layer", "tar", cache)
    shutil.rmtree(cache)
    shutil.unpack_archive(layer, cache)
    run = subprocess.run("qforest train qforest/Inventory-v0 --steps 20k", shell=True, check=True, **options)
    assert ("compiling" in build.stderr, "compiling" in run.stderr) == (True, False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_and_anchor_exists(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
