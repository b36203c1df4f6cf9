import functools
import json
import runpy

import numpy as np
import onnx
import pytest
from gymnasium import spaces

import qforest
from qforest import QForestError
from qforest.cli import run_command
from qforest.inspection.states import collect_rollouts
from qforest.policy.export import formats
from tests.offline.logs import fit_inventory_policy, fit_offer_policy, make_offer_log
from tests.policy.export.runners import NO_ACTION, run_c, run_onnx, run_python
from tests.problems import SPECIAL_CHARACTER_NAMES, ContextualBanditEnv, EdgeCaseEnv

parametrize_formats = pytest.mark.parametrize("runner", [run_python, run_c, run_onnx])


@functools.cache
def train_policy(kind):
    if kind == "rules":
        rows = collect_policy_states("forest").rows[:2_000]
        return qforest.explain(train_policy("forest"), table=rows, max_rules=6).rules
    if kind == "table":
        return qforest.QLearning(EdgeCaseEnv(continuous=False), seed=0).learn(10_000).policy()
    if kind == "rl-orf":
        agent = qforest.RLORF(EdgeCaseEnv(), seed=0, trees=7, eta=32, min_gain=0.001, expand_at=10**6)
        return agent.learn(1_000).policy()
    return qforest.ForestQ(EdgeCaseEnv(), seed=0).learn(4_000).policy()


@functools.cache
def collect_policy_states(kind):
    return collect_rollouts(train_policy(kind), EdgeCaseEnv(continuous=kind != "table"), 0, 12_000, 10).states


def move_to_thresholds(policy, rows):
    """Return `rows`, each moved to within one float32 ulp of a split threshold on its path through a random tree."""
    rng, columns, rows = np.random.default_rng(0), policy.columns, rows.copy()
    for row in rows:
        deviations = row[columns["feature"]] - columns["offset"]
        x = np.where(columns["is_level"], deviations == 0, deviations * columns["scale"])
        tree, index, path_nodes = policy.forest.trees.nodes[:, rng.integers(len(policy.forest.trees.sizes))], 0, []
        while (node := tree[index])["child"] > 0:
            path_nodes += [node] * (not columns["is_discrete"][node["first"]])
            index = node["child"] + (x[node["first"]] + node["mix"] * x[node["second"]] > node["threshold"])
        if path_nodes:
            node = path_nodes[rng.integers(len(path_nodes))]
            column, boundary = columns[node["first"]], np.float32(node["threshold"] - node["mix"] * x[node["second"]])
            perturbed = float(boundary) + float(np.spacing(boundary)) * rng.choice([-1, -0.4, 0, 0.4, 1])
            row[column["feature"]] = column["offset"] + perturbed / column["scale"]
    return rows


@parametrize_formats
@pytest.mark.parametrize("kind", ["forest", "rl-orf", "table", "rules"])
def test_export_matches_the_policys_actions_and_values(kind, runner, tmp_path, is_thorough):
    policy, (rows, masks) = train_policy(kind), collect_policy_states(kind)
    assert len(rows) >= 10_000
    if runner is run_python and not is_thorough:  # the interpreter takes a second for 5,000 rows
        rows, masks = rows[::10], masks[::10]
    rows, masks = np.vstack([rows, move_to_thresholds(policy, rows[:1_000])]), np.vstack([masks, masks[:1_000]])
    actions, values = runner(policy, tmp_path, rows, masks)
    assert set(actions) == {-2, -1, 0}
    assert np.array_equal(actions, policy.predict(rows, masks))
    assert np.allclose(values, policy.values(rows), rtol=1e-9, atol=1e-9)


@parametrize_formats
@pytest.mark.parametrize(
    "labels", [("wait", *SPECIAL_CHARACTER_NAMES[:2]), (-5, 10, 70)], ids=["strings", "codes with gaps"]
)
def test_export_preserves_support_bounds_missing_values_and_labels(labels, runner, tmp_path):
    policy, rng = fit_offer_policy(labels), np.random.default_rng(0)
    rows = policy.observations.read_batch(make_offer_log(labels)[:600]) * [3, 1, 1] - [1, 0, 0]
    masks = rng.permuted(np.tile([True, True, False], (len(rows), 1)), axis=1)
    assert np.isnan(rows).any(axis=0).tolist() == [False, True, True]
    assert np.isinf(policy.values(rows)).any()
    returns_indices = runner is not run_python and isinstance(labels[0], str)
    for given_masks in (masks, None):
        actions, values = runner(policy, tmp_path, rows, given_masks)
        expected = policy.values(rows, given_masks).argmax(axis=1)
        assert np.array_equal(actions, expected if returns_indices else policy.actions.codes[expected])
    assert np.allclose(values, policy.values(rows), rtol=1e-9, atol=1e-9)


@parametrize_formats
def test_export_preserves_projections(runner, tmp_path):
    policy, rows = fit_inventory_policy(), np.random.default_rng(0).integers(25, size=(2_000, 3)) // [1.0, 3, 3]
    assert policy.support_bounds.projections.shape == (1, 3)
    actions, values = runner(policy, tmp_path, rows, None)
    assert np.array_equal(actions, policy.predict(rows))
    assert np.allclose(values, policy.values(rows), rtol=1e-9, atol=1e-9)


@parametrize_formats
def test_export_rejects_invalid_features_and_empty_masks_but_accepts_outliers(runner, tmp_path):
    policy, rows = train_policy("forest"), collect_policy_states("forest").rows[:10].copy()
    rows[range(9), [2, 3, 2, 0, 0, 1, 1, 2, 3]] = np.nan, np.inf, -np.inf, 2, 0.5, 9, np.nan, 1e308, -1e308
    masks = np.arange(10)[:, None].repeat(3, axis=1) < 9
    actions, _ = runner(policy, tmp_path, rows, masks)
    assert actions.tolist() == [NO_ACTION] * 7 + policy.predict(rows[7:9]).tolist() + [NO_ACTION]


@parametrize_formats
@pytest.mark.parametrize("steps", [0, 1_500], ids=["single leaves", "grown"])
def test_export_returns_multidiscrete_actions_without_a_mask(runner, steps, tmp_path):
    env = ContextualBanditEnv(
        spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([2, 2], start=[-1, 5]), lambda x: (x > 0.5) + [-1, 5]
    )
    agent, rows = qforest.ForestQ(env, seed=0), np.random.default_rng(0).random((100, 2))
    policy = (agent.learn(steps) if steps else agent).policy()
    actions, _ = runner(policy, tmp_path, rows, None)
    assert np.array_equal(actions, policy.predict(rows))
    assert len(np.unique(actions, axis=0)) == (4 if steps else 1)


def test_names_with_special_characters_round_trip(tmp_path):
    policy, row = train_policy("forest"), collect_policy_states("forest").rows[0]
    for name in ("policy.py", "policy.onnx"):
        qforest.export(policy, tmp_path / name)
    module = runpy.run_path(tmp_path / "policy.py")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "policy.onnx").metadata_props}
    names = list(EdgeCaseEnv.feature_names)
    assert list(module["FEATURES"]) == [feature["name"] for feature in metadata["features"]] == names
    assert module["ACTION_NAMES"] == metadata["actions"] == list(EdgeCaseEnv.action_names)
    features_by_name = dict(zip(names, [SPECIAL_CHARACTER_NAMES[int(row[0]) + 2], *row[1:]], strict=True))
    assert module["values"](features_by_name) == pytest.approx(policy.values(row[None])[0])
    with pytest.raises(ValueError, match="'oven', and must be"):
        module["act"](features_by_name | {SPECIAL_CHARACTER_NAMES[0]: "oven"})
    with pytest.raises(ValueError, match="needs a 0 or 1 for each of the 3"):
        module["act"](row, [0, 1, 2])


def test_command_omits_the_replay_buffer_and_does_not_overwrite_user_files(tmp_path, capsys):
    agent = qforest.ForestQ(EdgeCaseEnv(), seed=0).learn(1_000)
    agent.save(tmp_path / "model.qf")
    (tmp_path / "model.py").write_text("the simulator")
    assert run_command(["export", str(tmp_path / "model.qf"), "--to", "python"]) == 0
    assert (tmp_path / "model_policy.py").read_bytes() == formats.render_python(agent.policy())
    for arguments in ([], *(["-o", str(tmp_path / name), "--to", "c"] for name in ("model.py", "model.qf"))):
        assert run_command(["export", str(tmp_path / "model.qf"), *arguments]) == 2
    assert "Name a format" in capsys.readouterr().err
    assert (tmp_path / "model.py").read_text() == "the simulator"


def test_policy_over_a_format_limit_is_rejected_and_no_file_is_written(tmp_path, monkeypatch):
    agent = qforest.ForestQ(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2, start=2**31))
    with pytest.raises(QForestError, match="32-bit"):
        qforest.export(agent.policy(), tmp_path / "policy.c")
    monkeypatch.setattr(formats, "MAX_SOURCE_PARAMETERS", 100)
    with pytest.raises(QForestError, match="limit is 100"):
        qforest.export(train_policy("forest"), tmp_path / "policy.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.py", "model.c"])
def test_export_overwrites_an_earlier_export_but_not_user_source(tmp_path, name):
    for _ in range(2):
        qforest.export(train_policy("forest"), tmp_path / name)
    (tmp_path / name).write_text("the simulator")
    with pytest.raises(QForestError, match="not an earlier export"):
        qforest.export(train_policy("forest"), tmp_path / name)
    assert (tmp_path / name).read_text() == "the simulator"
