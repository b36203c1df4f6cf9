import json
import runpy

import numpy as np
import onnx
import pytest
from gymnasium import spaces

import qforest
from tests.policy.export.runners import run_c, run_onnx, run_python
from tests.policy.random_policies import POLICY_KINDS, VECTOR, make_random_policy, sample_states
from tests.problems import SPECIAL_CHARACTER_NAMES

parametrize_formats = pytest.mark.parametrize("runner", [run_python, run_c, run_onnx])


@parametrize_formats
@pytest.mark.parametrize("kind", ["per-item", "enumerated"])
def test_export_matches_the_policys_joint_actions_and_values(kind, runner, tmp_path):
    policy = make_random_policy(*POLICY_KINDS[kind])
    rows, masks = sample_states(policy, 300)
    actions, values = runner(policy, tmp_path, rows, masks)
    np.testing.assert_array_equal(actions, policy.predict(rows, masks))
    np.testing.assert_allclose(values, policy.values(rows), atol=1e-12)


@parametrize_formats
@pytest.mark.parametrize(
    ("kind", "is_masked"),
    [("multi-discrete", False), ("box", False), ("mixed", True), ("box-grid", False), ("mixed-grid", True)],
)
def test_export_matches_the_policys_components_and_rejects_invalid_rows(kind, is_masked, runner, tmp_path):
    policy = make_random_policy(*POLICY_KINDS[kind])
    rows, masks = sample_states(policy, 300)
    masks |= not is_masked
    expected = policy.select_actions(rows := 2 * rows, masks)
    rows[0, 1] = expected[0] = np.nan
    if is_masked:
        masks[1, -4:], expected[1] = False, np.nan
    actions, _ = runner(policy, tmp_path, rows, masks if is_masked else None)
    np.testing.assert_allclose(actions, expected, rtol=1e-14)  # a compiler may fuse a multiply and an add


@parametrize_formats
def test_export_rounds_a_float16_component_as_the_library_does(runner, tmp_path):
    half_box = spaces.Box(np.float16([-1e-4, 15, -6e4]), np.float16([1e-4, 24, 6e4]), dtype=np.float16)
    policy = make_random_policy(VECTOR, spaces.Tuple([half_box, spaces.Box(0, 1, (1,))]))
    rows, _ = sample_states(policy, 300)
    expected = list(map(np.concat, policy.predict(rows)))
    np.testing.assert_array_equal(runner(policy, tmp_path, rows, None)[0], expected)


def test_onnx_export_skips_the_enumeration_of_values_only_on_request(tmp_path):
    policy = make_random_policy(*POLICY_KINDS["enumerated"])
    rows, masks = sample_states(policy, 20)
    for skip_values in (False, True):
        actions, values = run_onnx(policy, tmp_path, rows, masks, skip_values=np.array(skip_values))
        np.testing.assert_array_equal(actions, policy.predict(rows, masks))
        np.testing.assert_allclose(values, np.nan if skip_values else policy.values(rows), atol=1e-12)


@pytest.fixture
def mixed_policy_and_act(tmp_path):
    qforest.export(policy := make_random_policy(*POLICY_KINDS["mixed"]), tmp_path / "policy.py")
    return policy, runpy.run_path(tmp_path / "policy.py")["act"]


@pytest.mark.parametrize(
    "mask",
    [
        None,
        ([1, 0, 0], [0, 1], [1, 1], [1], [0, 0, 1, 0]),
        {"mode": [1, 0, 0], "pumps": np.int8([1, 2]), "set_point": None, "valves": (None, ([1], [0, 0, 1, 0]))},
        {"pumps[1]": [1, 0], "valves[1][1]": np.array([False, True, False, False])},
    ],
)
def test_python_export_takes_each_mask_form_and_returns_the_structure_of_the_space(mixed_policy_and_act, mask):
    policy, act = mixed_policy_and_act
    for row in sample_states(policy, 10)[0]:
        action = act(row, mask)
        np.testing.assert_equal(action, policy(row, {"action_mask": mask}))
        assert list(map(type, action.values())) == [int, int, list, list, tuple]


@pytest.mark.parametrize(
    ("mask", "message"),
    [({"mode": [0, 0, 0]}, "no level of mode"), ([1] * 48, "'mode': 3"), ({"mod": [1] * 3}, "'mode': 3")],
)
def test_python_export_names_the_components_in_a_mask_error(mixed_policy_and_act, mask, message):
    with pytest.raises(ValueError, match=message):
        mixed_policy_and_act[1]([0, 0, 0], mask)


@parametrize_formats
def test_component_names_with_special_characters_stay_text(runner, tmp_path):
    names = list(SPECIAL_CHARACTER_NAMES)
    policy = make_random_policy(VECTOR, spaces.Dict([(name, spaces.Discrete(2)) for name in names]))
    rows, masks = sample_states(policy, 10)
    np.testing.assert_array_equal(runner(policy, tmp_path, rows, masks)[0], policy.select_actions(rows, masks))
    if runner is run_onnx:
        metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "policy.onnx").metadata_props}
        assert [component["name"] for component in metadata["components"]] == names
