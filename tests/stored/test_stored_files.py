import json
import pickle
import zlib

import numpy as np
import pytest
import safetensors

import qforest
from qforest._core.storage import FORMAT_VERSION, open_qf
from qforest.agents.registry import AGENTS
from tests.stored.golden_files import STORED_DIRECTORY, STORED_PATHS, compute_outputs, read_expected_outputs

CURRENT_PATHS = sorted(STORED_DIRECTORY.glob(f"format-{FORMAT_VERSION}/*.qf"))


def parametrize_paths(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


def test_current_format_has_a_golden_file_for_every_agent():
    assert {path.stem for path in CURRENT_PATHS} > {f"{name}-agent" for name in AGENTS}


@parametrize_paths(STORED_PATHS)
def test_stored_policy_reproduces_its_actions_and_values(path):
    policy, expected = qforest.load(path), read_expected_outputs(path)
    rows = np.array(expected["rows"])
    assert policy.observations.names == expected["features"]
    outputs = compute_outputs(policy, rows)
    assert outputs.pop("actions", None) == expected.get("actions")
    assert all(np.allclose(numbers, expected[key], rtol=1e-9) for key, numbers in outputs.items())


@parametrize_paths([path for path in STORED_PATHS if path.stem.endswith("-agent")])
def test_stored_agent_restores_its_state_and_resumes_training(path):
    agent, expected = qforest.resume(path), read_expected_outputs(path)
    rows, training = np.array(expected["rows"]), expected["training"]
    assert (agent.steps, agent.episodes) == (training["steps"], training["episodes"])
    assert agent.history.returns.sum() == pytest.approx(training["total"])
    assert vars(agent.settings).items() >= training["settings"].items()
    key = "values" if "values" in expected else "components"
    values = np.array(expected[key])
    if path.parent.name == "format-1" and (gap_penalty := training["settings"].get("gap_penalty")):
        values += gap_penalty * (values.max(axis=1, keepdims=True) - values)  # format 1 stored the widened gaps
    assert np.allclose(compute_outputs(agent.policy(), rows)[key], values, rtol=1e-6)
    assert not np.allclose(compute_outputs(agent.learn(1_000).policy(), rows)[key], values, rtol=1e-6)


@parametrize_paths(CURRENT_PATHS)
def test_saving_a_loaded_file_reproduces_its_stored_keys(path, tmp_path):
    (qforest.resume if path.stem.endswith("-agent") else qforest.load)(path).save(tmp_path / "copy.qf")
    with open_qf(path) as (expected_header, expected_arrays), open_qf(tmp_path / "copy.qf") as (header, arrays):
        assert arrays.keys() == expected_arrays.keys()
        assert (header.keys(), header["origin"].keys()) == (expected_header.keys(), expected_header["origin"].keys())
        assert all(
            header.get(key) == expected_header.get(key) for key in ("observations", "actions", "factored_actions")
        )


@parametrize_paths(sorted(STORED_DIRECTORY.glob("format-*/*.pickle")))
def test_pickled_estimator_reproduces_its_predictions_and_updates(path):
    model, expected = pickle.loads(path.read_bytes()), read_expected_outputs(path)
    rows = np.array(expected["rows"])
    assert model.predict(rows).tolist() == pytest.approx(expected["predictions"])
    model.partial_fit(rows, expected["targets"])
    assert model.predict(rows).tolist() == pytest.approx(expected["predictions_after_training"])


def has_joint_form(path):
    """tests/policy/test_forms.py has the reference reader of the other forms."""
    with safetensors.safe_open(path, "numpy") as file:
        return {"policy.item_columns", "policy.stage_starts"}.isdisjoint(file.keys())


@parametrize_paths(list(filter(has_joint_form, CURRENT_PATHS)))
def test_reference_reader_of_the_documented_format_gives_the_same_values(path):
    with safetensors.safe_open(path, "numpy") as file:
        text, arrays = file.metadata()["qforest"], {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    (stored_checksum,), checksum = arrays.pop("checksum"), zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes(), checksum)
    assert checksum == stored_checksum
    policy = {name.rpartition(".")[2]: array for name, array in arrays.items() if name.startswith("policy.")}
    values = [compute_reference_values(json.loads(text), policy, row) for row in read_expected_outputs(path)["rows"]]
    assert np.allclose(values, read_expected_outputs(path)["values"], rtol=1e-9)


def compute_reference_values(header, policy, row):
    """Return the action values for `row`, computed only as docs/files.md specifies."""
    x, values = [], np.zeros(np.prod(header["actions"]["sizes"]))
    for feature, value in zip(header["observations"]["features"], row, strict=True):
        for _ in feature["levels"] or [None]:
            offset, scale = policy["offset"][len(x)], policy["scale"][len(x)]
            x.append(0 if np.isnan(value) else value == offset if feature["levels"] else (value - offset) * scale)
        x += [np.isnan(value)] * feature["may_be_blank"]
    x = np.float32(x).astype(float)
    if "mixes" in policy:
        x = x.clip(policy["least"][: len(x)], policy["most"][: len(x)])
        x = np.append(x, np.float32(policy["mixes"] @ x)).clip(policy["least"], policy["most"])
    for tree, first_output in enumerate(policy["first_output"]):
        node = 0, tree
        while (child := policy["child"][node]) > 0:
            projection = x[policy["first"][node]] + policy["mix"][node] * x[policy["second"][node]]
            node = child + (projection > policy["threshold"][node]), tree
        predictions = policy["intercepts"][-child, tree] + policy["slopes"][-child, tree] @ x[policy["inputs"][tree]]
        values[first_output : first_output + len(predictions)] += predictions
    values = values.max() - policy["gap_scale"] * (values.max() - values)
    if "mixes" in policy:
        distances = np.maximum(policy["low"] - x, x - policy["high"]).max(axis=1).clip(0)
        values[distances > distances.min()] = -np.inf
    return values
