import numpy as np

import qforest
from qforest.agents.replay_buffer import NO_TRANSITION, TERMINATED, check_replay_buffer, get_used_rows, load_transitions
from tests.problems import Corridor


def test_a_loaded_dataset_equals_the_same_transitions_stored_online():
    online, loaded = (qforest.ForestQ(Corridor(horizon=10), seed=0).learn(steps)._state.buffer for steps in (300, 0))
    x, masks, transitions = (array[:-1] for array in get_used_rows(online))
    outcomes = transitions["outcome"]
    assert len(set(outcomes)) == 3
    terminated, has_action = outcomes == TERMINATED, outcomes != NO_TRANSITION
    load_transitions(loaded, x[:, :2], masks, transitions["action"], transitions["reward"], terminated, has_action)
    check_replay_buffer(loaded)
    assert loaded.cursor["row_count"] == online.cursor["row_count"]
    for actual, expected in zip(get_used_rows(loaded), (x, masks, transitions), strict=True):
        assert np.array_equal(actual[:-1], expected)
