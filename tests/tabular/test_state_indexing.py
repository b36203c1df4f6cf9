"""Conversion of a value table to the lookup tree of a Policy."""

import itertools
from types import SimpleNamespace

import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from qforest.policy import Policy, PolicyOrigin
from qforest.tabular.state_indexing import describe_discrete_spaces, freeze_table

FEATURES = st.lists(st.tuples(st.integers(-5, 10**9), st.integers(1, 6), st.booleans()), min_size=1, max_size=4)


@given(FEATURES)
def test_frozen_table_returns_every_row_after_serialization(features):
    lows, sizes, _ = zip(*features, strict=True)
    env = SimpleNamespace(
        observation_space=spaces.MultiDiscrete(sizes, start=lows),
        action_space=spaces.Discrete(2),
        category_levels={
            f"obs[{i}]": list("abcdef"[:size]) for i, (_, size, is_named) in enumerate(features) if is_named
        },
    )
    observations, actions = describe_discrete_spaces(env)
    rows = np.array(list(itertools.product(*(range(low, low + size) for low, size, _ in features))))
    table = np.random.default_rng(0).normal(size=(len(rows), 2))
    policy = Policy(observations, actions, *freeze_table(observations, table, table > np.inf), PolicyOrigin("test"))
    assert np.array_equal(Policy.deserialize(*policy.serialize()).values(rows), table)
