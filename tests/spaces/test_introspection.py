from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from qforest import QForestError
from qforest.spaces.introspection import check_env_compatibility, describe_spaces

SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
LEAF_SPACES = st.one_of(
    SHAPES.map(lambda shape: spaces.Box(-5, 5, shape)),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.lists(st.integers(1, 4), min_size=1, max_size=3).map(spaces.MultiDiscrete),
    st.integers(1, 3).map(spaces.MultiBinary),
)
SPACES = st.recursive(
    LEAF_SPACES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=6,
)


def build_spaces(observation_space=None, action_space=None, **names):
    env_spaces = {
        "observation_space": observation_space or spaces.Discrete(2),
        "action_space": spaces.Discrete(2) if action_space is None else action_space,
    }
    return describe_spaces(SimpleNamespace(**env_spaces, **names))


def flatten_values(value):
    if isinstance(value, dict | tuple):
        return [
            number for part in (value.values() if isinstance(value, dict) else value) for number in flatten_values(part)
        ]
    return np.ravel(value).tolist()


@given(SPACES)
def test_an_observation_flattens_in_order_to_uniquely_named_features(space):
    space.seed(0)
    observation, (observations, _) = space.sample(), build_spaces(space)
    row = observations.read_features(observation)
    assert row.tolist() == flatten_values(observation)
    assert observations.get_validation_error(row) is None
    assert len(set(observations.names)) == len(row)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiDiscrete([2, 3], start=[4, 0]), (np.int8([0, 1]), np.int8([1, 0, 1]))),
        (spaces.MultiDiscrete([2, 2]), (np.int8([1, 1]), np.int8([0, 1]))),
        (spaces.MultiBinary(3), np.int8([2, 0, 1])),
        (spaces.Discrete(4, start=2), np.int8([1, 0, 0, 1])),
    ],
)
def test_a_mask_allows_the_actions_that_gymnasium_samples_under_it(space, mask):
    space.seed(0)
    actions = build_spaces(action_space=space)[1]
    allowed = actions.read_mask({"action_mask": mask})
    assert set(np.flatnonzero(allowed)) == {actions.encode_action(space.sample(mask)) for _ in range(100)}
    assert np.array_equal(actions.read_mask({"action_mask": allowed.astype(int).tolist()}), allowed)


@pytest.mark.parametrize("mask", [[0, 0, -np.inf], [0, 1, 2], [0.5, 1, 1], [[1, 1, 1]], "111"])
def test_a_non_binary_mask_is_rejected(mask):
    with pytest.raises(QForestError, match="a 0 or 1 for each of the 3 actions"):
        build_spaces(action_space=spaces.Discrete(3))[1].read_mask({"action_mask": mask})


def test_feature_names_are_aligned_with_the_sorted_keys_of_a_dict():
    space = spaces.Dict({"stock": spaces.Discrete(99), "price": spaces.Discrete(99)})
    observations, _ = build_spaces(space, feature_names=("stock", "price"))
    assert dict(zip(observations.names, observations.read_features({"stock": 9, "price": 1}), strict=True)) == {
        "stock": 9,
        "price": 1,
    }
    with pytest.raises(QForestError, match="order of its space"):
        build_spaces(space, feature_names=("stock", "cost"))


@pytest.mark.parametrize("sizes", [[2, 1], ["2", "1"], [2.0, 1.0]])
def test_numeric_levels_are_matched_by_name(sizes):
    observations, _ = build_spaces(spaces.Discrete(3), feature_names=["size"], category_levels={"size": (1, 2, 3)})
    assert observations.read_batch(pd.DataFrame({"size": sizes})).tolist() == [[1], [0]]


@pytest.mark.parametrize("reordered", [{"action_names": ("b", "a")}, {"category_levels": {"obs": ("y", "x")}}])
def test_reordered_action_or_level_names_are_rejected(reordered):
    names = {"action_names": ("a", "b"), "category_levels": {"obs": ("x", "y")}}
    env = SimpleNamespace(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2), **names | reordered)
    with pytest.raises(QForestError, match="orders them as"):
        check_env_compatibility(*build_spaces(**names), env)


def test_names_pass_through_wrappers_unless_they_change_the_observation():
    env = gymnasium.make("qforest/Maintenance-v0")
    observations, actions = describe_spaces(gymnasium.wrappers.RecordEpisodeStatistics(env))
    assert observations.features[1].levels == ("pump", "press", "fan")
    assert actions.labels == ["run", "service", "replace"]
    observations, actions = describe_spaces(
        gymnasium.wrappers.TransformObservation(env, np.flip, env.observation_space)
    )
    assert (observations.names[0], actions.labels[0]) == ("obs[0]", "run")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"feature_names": ["a", "b"]}, "feature_names must hold 1 distinct names"),
        ({"action_names": ["go", "go"]}, "action_names must hold 2 distinct names"),
        ({"feature_names": ["kind"], "category_levels": {"kin": ["a", "b"]}}, "Did you mean kind"),
        ({"category_levels": ["a", "b"]}, "must map features to their levels"),
        ({"action_names": {0: "a", 1: "b"}}, "list or a tuple"),
        ({"feature_names": {"a"}}, "list or a tuple"),
        ({"category_levels": {"obs": ["a", "b", "c"]}}, "must hold 2 distinct names"),
    ],
)
def test_invalid_declared_names_are_rejected(names, message):
    with pytest.raises(QForestError, match=message):
        build_spaces(**names)


def test_feature_names_are_aligned_with_the_keys_of_a_dict_of_arrays():
    space = spaces.Dict({"temperature": spaces.Box(0, 99, (1,)), "pressure": spaces.Box(0, 99, (1,))})
    observations, _ = build_spaces(space, feature_names=("temperature", "pressure"))
    row = observations.read_features({"temperature": [70], "pressure": [2]})
    assert dict(zip(observations.names, row, strict=True)) == {"temperature": 70, "pressure": 2}
    with pytest.raises(QForestError, match="order of its space"):
        build_spaces(space, feature_names=("Temperature (K)", "pressure_bar"))


def test_a_dict_observation_accepts_level_names_and_feature_name_keys():
    space = spaces.Dict(charge=spaces.Box(0, 9, (1,)), tariff=spaces.Discrete(2))
    observations, _ = build_spaces(
        space, feature_names=("joules", "tariff"), category_levels={"tariff": ("low", "peak")}
    )
    for observation in ({"charge": [3], "tariff": "peak"}, {"joules": 3, "tariff": "peak"}):
        assert observations.read_features(observation).tolist() == [3, 1]
    with pytest.raises(QForestError, match="it is a list, and must be a dict"):
        observations.read_features([3, 1])


def test_joint_actions_can_be_named_by_their_components():
    _, actions = build_spaces(action_space=spaces.MultiDiscrete([3, 2], start=[1, 0]), action_names=("heat", "vent"))
    assert actions.labels[actions.encode_action([3, 0])] == "heat=3, vent=0"


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(1024, start=-3), spaces.MultiDiscrete([[2], [3]], start=[[4], [0]]), spaces.MultiBinary(3)],
)
def test_an_action_round_trips_through_its_stored_dtype(space):
    space.seed(0)
    actions = build_spaces(action_space=space)[1]
    for action in (space.sample() for _ in range(20)):
        stored_action = np.array(actions.encode_action(action))
        assert np.array_equal(actions.decode_action(stored_action.item()), action)


@pytest.mark.parametrize(("names", "expected"), [(None, "action 6"), (("hold", "sell"), "sell")])
def test_an_action_is_described_by_its_name_or_else_its_code(names, expected):
    assert build_spaces(action_space=spaces.Discrete(2, start=5), action_names=names)[1].describe_action(1) == expected


def get_allowed_codes(space, info_mask=None, observation_mask=None, method_mask=None):
    actions = build_spaces(action_space=space)[1]
    allowed = actions.read_mask({"action_mask": info_mask}, {"action_mask": observation_mask}, method_mask)
    return actions.codes[allowed].tolist()


@pytest.mark.parametrize(
    ("space", "masks", "expected"),
    [
        (spaces.MultiDiscrete([2, 2]), {"info_mask": [0, 1, 1, 0]}, [[0, 1], [1, 0]]),
        (spaces.MultiDiscrete([2, 2]), {"method_mask": [0, 1, 1, 0]}, [[1, 0]]),
        (spaces.MultiDiscrete([2, 2]), {"observation_mask": [0.0, 1.0, 1.0, 0.0]}, [[1, 0]]),
        (spaces.MultiDiscrete([2, 2]), {"method_mask": [0, 1, 1, 0], "info_mask": [0, 1, 1, 0]}, [[1, 0]]),
        (spaces.MultiDiscrete([3, 2]), {"info_mask": [0, 0, 1, 1, 1]}, [[2, 0], [2, 1]]),
        (spaces.MultiDiscrete([3, 2]), {"method_mask": [0, 0, 1, 0, 0, 1]}, [[1, 0], [2, 1]]),
        (spaces.MultiDiscrete([[2], [3]]), {"info_mask": (([0, 1],), ([1, 0, 0],))}, [[[1], [0]]]),
        (spaces.MultiBinary(3), {"method_mask": [True, False, True, True, False, True]}, [[0, 0, 1], [0, 1, 1]]),
        (spaces.MultiBinary(2), {"method_mask": np.array([[1, 0], [0, 1]])}, [[0, 1]]),
        (spaces.Discrete(3), {"method_mask": np.array([[1, 1, 0]]), "info_mask": [0, 1, 1]}, [1]),
    ],
)
def test_the_mask_form_is_resolved_by_its_source(space, masks, expected):
    assert get_allowed_codes(space, **masks) == expected


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiDiscrete([3, 2]), ([1, 1], [1, 1, 1])),
        (spaces.MultiDiscrete([3, 2]), [0, 2, 1, 1, 1]),
        (spaces.MultiBinary(3), [True, False, True]),
        (spaces.MultiBinary(3), "111"),
    ],
)
def test_a_mask_in_an_unknown_form_is_rejected(space, mask):
    with pytest.raises(QForestError, match=r"action_masks\(\) must hold a 0 or 1"):
        get_allowed_codes(space, method_mask=mask)


@pytest.mark.parametrize(
    ("names", "expected"), [(None, ["x"]), (["size"], ["size"]), (["can_a", "can_b", "x"], ["can_a", "can_b", "x"])]
)
def test_the_observations_mask_is_a_feature_only_if_it_is_named(names, expected):
    space = spaces.Dict(action_mask=spaces.MultiBinary(2), x=spaces.Discrete(9))
    assert build_spaces(space, feature_names=names)[0].names == expected


def make_named_env(
    features=("size", "stock"), levels=("S", "M", "L"), actions=("hold", "sell", "buy"), level_count=None
):
    return SimpleNamespace(
        observation_space=spaces.MultiDiscrete([level_count or len(levels), 9]),
        action_space=spaces.Discrete(3),
        feature_names=features,
        category_levels={features[0] if features else "obs[0]": levels} if levels else None,
        action_names=actions,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": ("S", "L")}, r"size levels .* lacks \['M'\]"),
        ({"levels": ("XS", "S", "M", "L")}, r"adds \['XS'\]"),
        ({"levels": ("S", "M", "XL")}, r"lacks \['L'\] and adds \['XL'\]"),
        ({"levels": None, "level_count": 2}, r"size with codes in \[0, 2\], but this environment has \[0, 1\]"),
        ({"features": ("size", "price")}, r"features .* lacks \['stock'\] and adds \['price'\]"),
        ({"actions": ("sell", "hold", "order")}, r"actions .* lacks \['buy'\] and adds \['order'\]"),
    ],
)
def test_a_changed_feature_level_or_action_is_rejected_and_named(changes, message):
    with pytest.raises(QForestError, match=message):
        check_env_compatibility(*describe_spaces(make_named_env()), make_named_env(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"levels": ("S", "M")},
        {"features": ("Size", "Stock"), "actions": ("Hold", "Sell", "Buy")},
        {"features": None, "levels": None, "level_count": 3, "actions": None},
    ],
)
def test_a_change_that_keeps_the_meaning_of_every_code_is_accepted(changes):
    assert check_env_compatibility(*describe_spaces(make_named_env()), make_named_env(**changes)) is None


def test_levels_are_compared_by_key_when_a_dict_changes_its_order():
    def make_env(keys, levels):
        space = spaces.Dict([(key, spaces.Discrete(2)) for key in keys])
        return SimpleNamespace(observation_space=space, action_space=spaces.Discrete(2), category_levels={"a": levels})

    trained = describe_spaces(make_env("ab", ("on", "off")))
    check_env_compatibility(*trained, make_env("ba", ("on", "off")))
    with pytest.raises(QForestError, match="orders them as"):
        check_env_compatibility(*trained, make_env("ba", ("off", "on")))
