import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

import qforest
from qforest import QForestError
from qforest._core.files import choose_default_path, is_qforest_output, write_atomically, write_unique_file
from qforest._core.storage import FORMAT_VERSION, open_qf, write_qf
from qforest.reporting.page import Plot, save_page
from qforest.training.history import History
from tests.problems import Corridor


@pytest.fixture
def agent_path(make_agent, tmp_path):
    make_agent(Corridor(), trees=3, replay_capacity=256).learn(900).save(tmp_path / "agent.qf")
    return tmp_path / "agent.qf"


@contextlib.contextmanager
def edit_qf(path):
    """Yield a file's header and arrays to modify, and then write them back with a matching checksum."""
    with open_qf(path) as contents:
        pass
    yield contents
    write_qf(path, *contents)


@pytest.mark.parametrize("open_file", [qforest.load, qforest.resume])
def test_truncated_corrupt_or_foreign_file_is_rejected_with_its_name(agent_path, open_file):
    original = agent_path.read_bytes()
    offsets = range(3, len(original), len(original) // 50)
    flipped = [original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :] for offset in offsets]
    foreign = [b"", b"not a policy", b"\x80\x04K\x01.", safetensors.numpy.save({"weights": np.zeros(3)})]
    for content in [original[:100], original[:-1], *flipped, *foreign]:
        agent_path.write_bytes(content)
        with pytest.raises(QForestError, match=r"agent\.qf"):
            open_file(agent_path)


def test_newer_format_version_is_rejected_with_an_upgrade_hint(agent_path):
    with edit_qf(agent_path) as (header, _):
        header["format"] = FORMAT_VERSION + 1
    with pytest.raises(QForestError, match=r"agent\.qf.*newer qforest"):
        qforest.load(agent_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("trees.nodes.child", 10**6), ("trees.nodes.child", -(10**6)), ("trees.nodes.child", 1), ("trees.nodes.first", 2)],
)
@pytest.mark.parametrize(("prefix", "open_file"), [("policy", qforest.load), ("agent", qforest.resume)])
def test_out_of_range_node_indices_are_rejected_on_load(agent_path, prefix, open_file, name, value):
    with edit_qf(agent_path) as (_, arrays):
        arrays[f"{prefix}.forest.{name}"][1] = value
    with pytest.raises(QForestError, match=r"agent\.qf is damaged"):
        open_file(agent_path)


def test_programming_error_during_resume_is_not_reported_as_corruption(agent_path, monkeypatch):
    monkeypatch.setattr(History, "load_state", lambda *_: len(None))
    with pytest.raises(TypeError, match="has no len"):
        qforest.resume(agent_path, Corridor())


@pytest.mark.parametrize(
    ("section", "key", "value"), [("origin", "steps", "9"), ("training", "settings", []), ("origin", "uses_masks", 2)]
)
def test_header_type_error_names_the_key(agent_path, section, key, value):
    with edit_qf(agent_path) as (header, _):
        header[section][key] = value
    with pytest.raises(QForestError, match=rf"is damaged \(invalid header: .*\.{section}\.{key}`"):
        qforest.resume(agent_path)


def test_loading_does_not_import_the_stored_env_module(agent_path, tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with edit_qf(agent_path) as (header, _):
        header["origin"]["env"] = {"id": "untrusted:CartPole-v1", "kwargs": {}}
    qforest.load(agent_path)
    with pytest.raises(QForestError, match="not registered"):
        qforest.resume(agent_path)
    assert "untrusted" not in sys.modules


def test_policy_file_contains_no_replay_buffer_rows(make_agent, tmp_path):
    agent = make_agent(Corridor()).learn(2_000)
    agent.save(tmp_path / "agent.qf")
    agent.policy().save(tmp_path / "policy.qf")
    buffer = agent._state.buffer
    rows = [row.tobytes() for row in (*buffer.rows.x[:2_000:10, :2], *buffer.calibration_features)]
    for name, expected in (("agent.qf", len(rows)), ("policy.qf", 0)):
        content = (tmp_path / name).read_bytes()
        assert sum(row in content for row in rows) == expected


def test_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(agent_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    original, policy = agent_path.read_bytes(), qforest.load(agent_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(QForestError, match="No space left"):
        policy.save(agent_path)
    assert agent_path.read_bytes() == original
    assert list(agent_path.parent.iterdir()) == [agent_path]


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(OSError(28, "No space left"), QForestError), (KeyboardInterrupt("a.qf"), KeyboardInterrupt)],
)
def test_failed_unique_write_reports_the_preferred_path_and_leaves_no_file(tmp_path, monkeypatch, failure, expected):
    def raise_failure(*_, **__):
        raise failure

    monkeypatch.setattr(Path, "hardlink_to", raise_failure)
    monkeypatch.setattr(Path, "touch", raise_failure)
    with pytest.raises(expected, match=r"a\.qf(:|$)"):
        write_unique_file(tmp_path / "a.qf", b"content")
    assert not list(tmp_path.iterdir())


def test_unique_file_is_created_atomically(tmp_path):
    contents = set()
    sys.setprofile(lambda *_: contents.update(path.read_bytes() for path in tmp_path.glob("*.qf")))
    try:
        write_unique_file(tmp_path / "a.qf", b"content")
    finally:
        sys.setprofile(None)
    assert contents == {b"content"}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_unique_file_gets_the_first_unused_name(tmp_path, monkeypatch, has_hard_links):
    def raise_permission_error(*_, **__):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    assert [write_unique_file(tmp_path / "a.qf", content) for content in (b"1", b"2")] == ["a.qf", "a-2.qf"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.qf": b"1", "a-2.qf": b"2"}


def test_atomic_write_preserves_permissions_and_symlinks(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with write_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_default_path_skips_user_files_and_reuses_a_generated_page(tmp_path):
    page, second, third = (tmp_path / f"tank{suffix}.html" for suffix in ("", "-2", "-3"))
    assert choose_default_path(page) == page
    page.write_text("<p>Made by qforest 0.1.0, says my note.</p>")
    assert choose_default_path(page) == second
    save_page(second, "Tank", [])
    assert choose_default_path(page) == second
    second.write_bytes(second.read_bytes().replace(b"<h1>Tank", b"<h1>Annotated tank"))
    assert choose_default_path(page) == third
    third.symlink_to(tmp_path / "absent")
    assert choose_default_path(page) == tmp_path / "tank-4.html"


def test_exports_and_plots_are_recognized_as_qforest_output(tmp_path):
    policy = qforest.solve("qforest/TwoDoors-v0").policy()
    for suffix in (".py", ".c", *[".onnx"] * bool(importlib.util.find_spec("onnx"))):
        qforest.export(policy, tmp_path / f"doors{suffix}")
    Plot("curve", Figure(figsize=(1, 1)), "").save(tmp_path / "curve.png")
    assert all(map(is_qforest_output, tmp_path.iterdir()))
    Figure(figsize=(1, 1)).savefig(tmp_path / "curve.png")
    assert not is_qforest_output(tmp_path / "curve.png")
