from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces

from qforest import QForestError
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.introspection import check_env_compatibility, describe_actions, describe_spaces

MIXED = spaces.Dict(
    {
        "mode": spaces.Discrete(3, start=-1),
        "pumps": spaces.MultiBinary(2),
        "set_point": spaces.Box(15, 24, (1,)),
        "valves": spaces.Tuple([spaces.Box(0.1, 0.7, ()), spaces.MultiDiscrete([2, 3])]),
    }
)
SPACES = [
    MIXED,
    spaces.Box(np.float32([[-0.1, 3], [0, 1e-9]]), np.float32([[0.7, 3], [1e20, 2e-9]])),
    spaces.Box(-0.3, 0.3, (3,), np.float16),
    spaces.Box(np.array([0, -5, 0]), np.array([31, 27, 0]), dtype=np.int8),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.MultiDiscrete([5] * 20, start=[1] * 20),
    spaces.MultiBinary([3, 4]),
    spaces.Tuple([spaces.Discrete(2)]),
]


def make_env(action_space, **attributes):
    return SimpleNamespace(observation_space=spaces.Discrete(2), action_space=action_space, **attributes)


def describe(action_space, **attributes):
    return describe_actions(make_env(action_space, **attributes))


def read_mask(action_space, mask):
    return describe(action_space).read_mask({"action_mask": mask}).astype(int).tolist()


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_encoding_round_trips_and_decoded_actions_are_in_the_space(space):
    actions, generator = describe(space), np.random.default_rng(0)
    space.seed(0)
    for action in (space.sample() for _ in range(20)):
        decoded = actions.decode_action(actions.encode_action(action))
        np.testing.assert_array_equal(spaces.flatten(space, decoded), spaces.flatten(space, action))
    samples = [actions.sample_action(generator, actions.all_allowed) for _ in range(20)]
    stored_actions = np.array([*samples, actions.lows - 1e-3, actions.highs + 1e-3])
    assert all(space.contains(actions.decode_action(stored)) for stored in stored_actions)
    decoded = actions.decode_actions(stored_actions)
    assert all(map(space.contains, decoded))
    np.testing.assert_array_equal(list(map(actions.encode_action, decoded)), actions.round_actions(stored_actions))


def test_only_small_arrays_of_discrete_components_are_enumerated():
    assert isinstance(describe(spaces.MultiBinary(10)), DiscreteActionSpace)
    assert isinstance(describe(spaces.MultiBinary(11)), FactoredActionSpace)
    assert [component.is_discrete for component in describe(SPACES[3]).components] == [True, False, True]
    components = describe(spaces.MultiDiscrete([2, 3], start=[1, 0]), action_names=["a", "b"]).components
    assert list(map(str, components)) == ["a in 1..2", "b in 0..2"]


def test_actions_are_described_by_component_name_in_the_users_units():
    description = describe(MIXED).describe_action(np.array([-1, 0, 1, 21.30004, 0.25, 1, 2]))
    assert (
        description == "mode=-1, pumps[0]=0, pumps[1]=1, set_point=21.3, valves[0]=0.25, valves[1][0]=1, valves[1][1]=2"
    )
    assert describe(spaces.Box(0, 1, (1,))).names == ["action"]
    assert describe(spaces.Box(0, 1, (2,))).names == ["action[0]", "action[1]"]
    assert describe(spaces.Box(0, 1, (2,)), action_names=["flow", "action rate"]).names == ["flow", "action rate"]


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 1, 0, 1, 1, 1, 1, 1, 0, 1, 1],
        ([1, 0, 1], [0, 1], [1, 1], [1, 1], [0, 1, 1]),
        {"mode": [1, 0, 1], "pumps": np.int8([1, 2]), "set_point": None, "valves": (None, ([1, 1], [0, 1, 1]))},
        {"mode": [True, False, True], "pumps": [[0, 1], [1, 1]], "valves": (None, [1, 1, 0, 1, 1])},
        {"mode": [1, 0, 1], "pumps[0]": [0, 1], "valves[1][1]": [0, 1, 1]},
    ],
)
def test_every_mask_form_gives_the_concatenated_flags(mask):
    assert read_mask(MIXED, mask) == [1, 0, 1, 0, 1, 1, 1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.MultiBinary(11), np.ones(2048), r"2 for action\[0\].*length 22.*joint actions is not supported"),
        (MIXED, {"mod": [1, 0, 1]}, "named 'mod'. Did you mean mode"),
        (MIXED, {"mode": [0, 2, 1]}, "3 for mode"),
        (MIXED, {"set_point": [1]}, "3 for mode"),
        (MIXED, 1, "3 for mode"),
        (spaces.Box(0, 1, (2,)), [1, 1], "there are none"),
    ],
)
def test_invalid_mask_is_refused_with_the_form_to_use(space, mask, message):
    with pytest.raises(QForestError, match=message):
        read_mask(space, mask)


def test_sampling_is_uniform_over_the_allowed_actions_and_names_an_empty_component():
    space = spaces.Tuple([spaces.Discrete(4, start=1), spaces.Box(2, 6, ()), spaces.Box(0, 39, (), np.int64)])
    actions, generator = describe(space), np.random.default_rng(0)
    levels, numbers, integers = np.transpose(
        [actions.sample_action(generator, np.array([True, False, True, True])) for _ in range(1000)]
    )
    assert (set(levels), set(integers)) == ({1, 3, 4}, set(range(40)))
    assert scipy.stats.chisquare(np.unique_counts(levels).counts).pvalue > 0.01
    assert scipy.stats.kstest(numbers, "uniform", (2, 4)).pvalue > 0.01
    with pytest.raises(QForestError, match=r"no level of action\[0\]"):
        actions.sample_action(generator, np.zeros(4, bool))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), r"finite bounds.*action\[0\] in \[0, inf\].*Box\(-10, 10"),
        (spaces.Box(0, np.inf, (1,), np.int64), "finite bounds"),
        (spaces.Box(0, np.finfo(np.float32).max, (1,)), "finite bounds"),
        (spaces.Dict(note=spaces.Text(5)), "Text action space at note.*TransformAction"),
        (spaces.Graph(spaces.Discrete(2), None), "Graph action space"),
        (spaces.Dict(unused=spaces.Tuple([])), "empty Tuple at unused"),
        (spaces.Dict({1: spaces.Discrete(2)}), "must be strings, got 1"),
        (spaces.MultiBinary(257), "257 components, and the limit is 256"),
        (spaces.MultiDiscrete([2, 2000]), r"action\[1\] has 2,000 levels.*Box"),
    ],
)
def test_unsupported_space_is_refused_with_the_remedy(space, message):
    with pytest.raises(QForestError, match=message):
        describe(space)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"mode": 2, "set_point": 20}, r"mode in 0\.\.1, got 2"),
        ({"mode": 0.5, "set_point": 20}, r"mode in 0\.\.1, got 0.5"),
        ({"mode": 0, "set_point": np.nan}, r"set_point in \[15, 24\], got nan"),
        ({"mode": 0}, r"action\['set_point'\] must be an array of shape \(1,\)"),
    ],
)
def test_action_outside_the_space_is_refused_by_component(action, message):
    with pytest.raises(QForestError, match=message):
        describe(spaces.Dict(mode=spaces.Discrete(2), set_point=spaces.Box(15, 24, (1,)))).encode_action(action)


def test_codes_are_refused_with_the_form_to_use():
    with pytest.raises(QForestError, match=r"Use actions\.components"):
        _ = describe(MIXED).codes


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(a=spaces.Box(0, 0.1, (1,), np.float64), b=spaces.Discrete(2)), None),
        (spaces.Dict(a=spaces.Box(0, 0.2, (1,)), b=spaces.Discrete(2)), r"a in \[0, 0.1\].*has a in \[0, 0.2\]"),
        (spaces.Dict(a=spaces.Box(0, 0.1, (1,)), b=spaces.Box(0, 1, ())), "trained on b as an integer"),
        (spaces.Dict(a=spaces.Box(0, 0.1, (1,)), c=spaces.Discrete(2)), r"lacks \['b'\] and adds \['c'\]"),
        (spaces.Discrete(2), "2 action components.*has 2 actions"),
    ],
)
def test_env_with_other_bounds_or_structure_is_refused_by_component(space, message):
    trained = describe_spaces(make_env(spaces.Dict(a=spaces.Box(0, 0.1, (1,)), b=spaces.Discrete(2))))
    if message is None:
        assert check_env_compatibility(*trained, make_env(space)) is None
        return
    with pytest.raises(QForestError, match=message):
        check_env_compatibility(*trained, make_env(space))


def test_an_unknown_key_of_a_nested_mask_is_named():
    actions = describe(spaces.Dict(fuel=spaces.Discrete(2), pumps=spaces.Dict(west=spaces.Discrete(2))))
    with pytest.raises(QForestError, match=r"\['pumps'\] has an unknown key.*named 'wst'. Did you mean west"):
        actions.read_mask({"action_mask": {"pumps": {"wst": [0, 1]}}})
