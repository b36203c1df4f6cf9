"""Send SIGKILL at random times. Half of them follow the creation of a file, when more writes are in progress."""

import contextlib
import csv
import os
import random
import sqlite3
import time

import pytest

import qforest
from qforest.cli import run_command
from qforest.training import callbacks
from tests.faults.resource_limits import PROCESS_CONTEXT
from tests.offline.logs import make_offer_log

TRAIN_COMMAND = "train CartPole-v1 --steps 5k --seed 0 --eval-episodes 2 -o agent.qf --csv returns.csv"
FIT_COMMAND = "fit ../log.csv --action offer --reward profit --independent"
COMPARE_COMMAND = "compare CartPole-v1 forest-q random --restarts 6 --steps 3k --eval-episodes 2 --workers 1 -o ."


def run_in_directory(directory, command):
    os.chdir(directory)
    callbacks.CHECKPOINT_INTERVAL_SECONDS = 0.01  # so that much of the run is spent on saving
    raise SystemExit(run_command(command.split()))


def start_command(directory, command):
    directory.mkdir()
    (process := PROCESS_CONTEXT.Process(target=run_in_directory, args=(directory, command))).start()
    return process


def generate_killed_runs(parent, command, count):
    """Yield the directory of each of `count` killed runs. A reference run in `complete` first measures the duration."""
    start_command(parent / "warm-up", command).join()
    start_time, rng = time.perf_counter(), random.Random(0)
    (process := start_command(parent / "complete", command)).join()
    seconds, attempt = time.perf_counter() - start_time, 0
    assert process.exitcode == 0
    while count:
        process = start_command(directory := parent / str(attempt := attempt + 1), command)
        if waits_for_file := count % 2:  # by `count`, so that a kill after the exit is retried
            target_file_count = rng.randint(1, len(list((parent / "complete").iterdir())))
            while process.is_alive() and len(list(directory.iterdir())) < target_file_count:
                time.sleep(0.001)
        time.sleep(rng.random() * (0.01 if waits_for_file else seconds))
        process.kill()
        process.join()
        if process.exitcode:
            count -= 1
            for path in directory.iterdir():
                assert_file_is_valid(path)
            yield directory


def assert_file_is_valid(path):
    if ".qf" in path.name:
        qforest.load(path)
    elif ".html" in path.name:
        assert path.read_text(encoding="utf-8").rstrip().endswith("</html>")
    elif ".csv" in path.name:
        lines = path.read_text().splitlines(keepends=True)
        assert (len(set(map(len, csv.reader(lines)))), lines[-1][-1]) == (1, "\n")
    elif path.suffix != ".sqlite-journal":  # SQLite rolls back and deletes its journal
        with contextlib.closing(sqlite3.connect(path)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_killed_train_leaves_valid_files_and_resumes(tmp_path, is_thorough):
    saved_steps = []
    for directory in generate_killed_runs(tmp_path, TRAIN_COMMAND, 40 if is_thorough else 4):
        if (path := directory / "agent.qf").exists():
            saved_steps.append(qforest.load(path).origin.steps)
            assert run_command(["train", f"--resume={path}", "--steps=100", "--eval-episodes=0"]) == 0
            assert qforest.load(path).origin.steps == saved_steps[-1] + 100
    assert saved_steps


def test_killed_fit_leaves_valid_files(tmp_path, is_thorough):
    make_offer_log(row_count=600).write_csv(tmp_path / "log.csv")
    directories = generate_killed_runs(tmp_path, FIT_COMMAND, 35 if is_thorough else 2)
    paths = [path for directory in directories for path in directory.glob("*.qf*")]
    assert {path.read_bytes() for path in paths} == {(tmp_path / "complete" / "log.qf").read_bytes()}


def test_killed_compare_leaves_valid_files_and_resumes(tmp_path, is_thorough):
    if not is_thorough:
        pytest.skip("needs --thorough; tests/experiments covers one killed run")
    for directory in generate_killed_runs(tmp_path, COMPARE_COMMAND, 25):
        with contextlib.chdir(directory):
            assert run_command(COMPARE_COMMAND.split()) == 0
        assert (directory / "scores.csv").read_text() == (tmp_path / "complete" / "scores.csv").read_text()
