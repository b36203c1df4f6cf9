from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from qforest import QForestError
from qforest.spaces.introspection import describe_items, describe_spaces

TABLE = spaces.Box(0, 1, (3, 2))
TWO_TABLES = spaces.Dict(a=spaces.Box(0, 1, (1,)), b=TABLE, c=spaces.Box(0, 1, (3, 1)))


def find_table(observation_space, action_space=None, **attributes):
    action_space = action_space or spaces.Discrete(3)
    env = SimpleNamespace(observation_space=observation_space, action_space=action_space, **attributes)
    return describe_items(env, *describe_spaces(env))


@pytest.mark.parametrize(
    ("space", "declaration", "name", "item_columns", "shared_columns"),
    [
        (TABLE, None, "obs", [[0, 1], [2, 3], [4, 5]], []),
        (spaces.Box(0, 255, (3, 1), np.uint8), True, "obs", [[0], [1], [2]], []),
        (spaces.Tuple([spaces.Discrete(2), TABLE]), 1, "obs[1]", [[1, 2], [3, 4], [5, 6]], [0]),
        (TWO_TABLES, None, "b and c", [[1, 2, 7], [3, 4, 8], [5, 6, 9]], [0]),
        (TWO_TABLES, "c", "c", [[7], [8], [9]], [0, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_table_is_detected_or_declared(space, declaration, name, item_columns, shared_columns):
    table = find_table(space, action_features=declaration)
    assert (table.name, table.is_declared) == (name, declaration is not None)
    assert [columns.tolist() for columns in table.layout] == [item_columns, shared_columns]


def test_layout_counts_one_hot_columns():
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiDiscrete([[2]] * 3))
    levels = dict.fromkeys(["a", "b[0][0]", "b[1][0]", "b[2][0]"], ("off", "on"))
    assert find_table(space, category_levels=levels).layout.item_columns.tolist() == [[2, 3], [4, 5], [6, 7]]
    assert find_table(space, category_levels={"b[0][0]": ("off", "on")}) is None


def test_no_table_without_a_row_for_each_action_or_when_turned_off():
    assert find_table(TABLE, spaces.Discrete(2)) is None
    assert find_table(TABLE, spaces.Box(0, 1, (3,))) is None
    env = gymnasium.Env()
    env.observation_space, env.action_space, env.action_features = TABLE, spaces.Discrete(3), False
    wrapped = gymnasium.wrappers.TransformObservation(env, np.square, TABLE)
    assert describe_items(wrapped, *describe_spaces(wrapped)) is None


@pytest.mark.parametrize(
    ("action_space", "declaration", "message"),
    [
        (spaces.Discrete(3), "a", r"is 'a'.*shape \(3, attributes\).*b of shape \(3, 2\)"),
        (spaces.Discrete(3), ["b"], r"is \['b'\], and must be False, True, or the key"),
        (spaces.Discrete(4), True, r"shape \(4, attributes\)"),
        (spaces.MultiBinary(3), "b", "requires a Discrete action space"),
    ],
)
def test_wrong_declaration_is_refused(action_space, declaration, message):
    with pytest.raises(QForestError, match=message):
        find_table(TWO_TABLES, action_space, action_features=declaration)


def test_oversized_table_is_refused_for_its_feature_count_and_not_as_an_image():
    with pytest.raises(QForestError, match="1,600 features"):
        find_table(spaces.Box(0, 1, (200, 8)), spaces.Discrete(200))
