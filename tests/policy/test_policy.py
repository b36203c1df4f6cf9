import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import qforest
from qforest import QForestError


@pytest.fixture(scope="module")
def agent():
    return qforest.ForestQ("qforest/Maintenance-v0", seed=0).learn(3_000)


@pytest.fixture(scope="module")
def rows(agent):
    return np.array([agent.env.reset(seed=seed)[0] * [2, 1, 1, 1, 1, 1, 1] for seed in range(100)])


def test_all_input_formats_give_the_same_actions(agent, rows):
    policy = agent.policy()
    frame = pd.DataFrame(rows, columns=policy.observations.names).iloc[:, ::-1].assign(note="extra")
    frame["machine_type"] = [["pump", "press", "fan"][int(code)] for code in rows[:, 1]]
    expected = [policy(row) for row in rows]
    assert len(set(expected)) > 1
    assert [policy.q_values(row).argmax() for row in rows] == expected
    assert [policy(row) for _, row in frame.iterrows()] == [policy(row) for row in frame.to_dict("records")] == expected
    for batch in (rows, np.asfortranarray(rows), rows.tolist(), list(rows), frame):
        assert policy.predict(batch).tolist() == expected


def test_copies_and_files_give_the_same_values(agent, rows, tmp_path):
    policy = agent.policy()
    expected = policy.values(rows)
    agent.save(tmp_path / "agent.qf")
    policy.save(tmp_path / "policy.qf")
    for restored in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy)), *map(qforest.load, tmp_path.iterdir())):
        assert np.array_equal(restored.values(rows), expected)


def test_masks_apply_to_single_observations_and_batches(agent, rows):
    policy = agent.policy()
    masks = policy.predict(rows)[:, None] != np.arange(3)
    second_best = policy.values(rows).argsort(axis=1)[:, 1].tolist()
    assert [policy(row, {"action_mask": mask}) for row, mask in zip(rows, masks, strict=True)] == second_best
    assert policy.predict(rows, masks).tolist() == second_best


def test_an_empty_batch_gives_no_actions(agent):
    assert agent.policy().predict([]).shape == agent.policy().predict(np.empty((0, 7))).shape == (0,)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda policy, rows: policy(rows[0, :5]), "does not fit its space"),
        (lambda policy, rows: policy(rows[0] * np.nan), "wear_m is nan"),
        (lambda policy, rows: policy([0, 1.5, 0, 0, 0, 0, 0]), r"machine_type is 1.5.*in \[0, 2\]"),
        (lambda policy, rows: policy(rows[0], {"action_mask": [1, 1]}), "each of the 3 actions"),
        (lambda policy, rows: policy.predict(rows[0]), r"shape \(7,\)"),
        (lambda policy, rows: policy.predict(np.where(rows == rows[42, 5], np.inf, rows)), "row 42, grid_hz is inf"),
        (lambda policy, rows: policy.predict(pd.DataFrame(rows)), "column named 'wear_m'"),
        (
            lambda policy, rows: policy.predict(
                pd.DataFrame(rows, columns=policy.observations.names).assign(machine_type="oven")
            ),
            "row 0.*'oven'",
        ),
    ],
)
def test_invalid_input_error_names_the_cause(agent, rows, query, message):
    with pytest.raises(QForestError, match=message):
        query(agent.policy(), rows)
