"""Logs of factored actions: how `evaluate` writes them, and how offline RL rejects them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces

import qforest
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.pretraining import read_transitions
from qforest.datasets.reading import read_dataset
from qforest.envs import hvac
from qforest.spaces.introspection import describe_spaces
from tests.masked import CONVENTIONS, MixedActionEnv
from tests.problems import ActionRewardEnv

LOG_OPTIONS = {"reward": "reward", "episode": "episode", "order": "step"}


def write_random_log(env, path, episodes):
    qforest.evaluate(lambda *_: None, env, episodes, explore=1.0, baselines=False, log=path)
    return path


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_log_has_a_column_for_each_component_and_each_level(convention, tmp_path):
    log = pd.read_csv(write_random_log(MixedActionEnv(convention), tmp_path / "log.csv", 20))
    mode_masks = [f"allowed_mode_{mode}" for mode in (1, 2, 3)]
    valve_masks = [f"allowed_valves[{valve}]_{level}" for valve in (0, 1) for level in (0, 1)]
    components = ["action.mode", "action.power", "action.valves[0]", "action.valves[1]"]
    assert list(log) == ["episode", "step", "power", *mode_masks, *valve_masks, *components, "reward", "terminated"]
    assert log[log.step == 3][components].isna().all(axis=None)
    log = log[log.step < 3]
    mode, power, first, second = log[components].to_numpy().T
    assert log.reward.to_numpy() == pytest.approx((mode == 2) - abs(power - 21.3) + first - second, abs=1e-5)
    assert set(log[mode_masks].sum(axis=1)) == {2}
    assert log[mode_masks].to_numpy()[np.arange(len(log)), mode.astype(int) - 1].all()
    assert log["allowed_valves[0]_1"].tolist() == first.tolist()


def test_a_float32_action_is_written_in_its_shortest_form(tmp_path):
    qforest.evaluate(hvac.reference_policy, "qforest/HVAC-v0", 1, baselines=False, log=tmp_path / "log.csv")
    cells = pl.read_csv(tmp_path / "log.csv", infer_schema=False)["action.setpoint_c"]
    assert set(cells) == {"15.0", "20.1", "22.0", None}


@pytest.mark.parametrize(
    ("space", "names"),
    [
        (spaces.Box(0, 1, (1,), np.float64), ["action"]),
        (spaces.Box(-(2**40), 2**40, (1, 2), np.int64), ["action[0][0]", "action[0][1]"]),
        (spaces.MultiBinary(11), [f"action[{index}]" for index in range(11)]),
    ],
)
def test_the_log_holds_each_action_exactly(space, names, tmp_path):
    log = pl.read_parquet(write_random_log(env := ActionRewardEnv(space), tmp_path / "log.parquet", 5))
    assert log.columns[3:-2] == names
    assert log[names].to_numpy().tolist() == [action.ravel().tolist() for action in env.actions]


def test_an_action_outside_its_bounds_is_not_logged(tmp_path):
    with pytest.raises(qforest.QForestError, match=r"setpoint_c in \[15, 24\], got 30"):
        qforest.evaluate(lambda *_: [30], "qforest/HVAC-v0", 1, baselines=False, log=tmp_path / "log.csv")


def test_fit_answers_a_bin_center_for_a_continuous_action_in_episodes(tmp_path):
    path = write_random_log("qforest/HVAC-v0", tmp_path / "log.csv", 8)
    actions = qforest.fit(path, action="action.setpoint_c", **LOG_OPTIONS).predict(path)
    assert 15 < actions.min() <= actions.max() < 24


def test_fit_rejects_one_of_several_components_unless_the_others_are_excluded(tmp_path):
    path = write_random_log(MixedActionEnv(convention=None), tmp_path / "log.csv", 60)
    others = ["action.power", "action.valves[0]", "action.valves[1]"]
    with pytest.raises(qforest.QForestError, match=r"several components: action\.mode, action\.power"):
        qforest.fit(path, action="action.mode", **LOG_OPTIONS)
    with pytest.raises(qforest.QForestError, match=r"a column for each component: action\.mode.*ForestQ"):
        qforest.fit(path, action="action", **LOG_OPTIONS)
    with pytest.raises(qforest.QForestError, match="action must name one column"):
        qforest.fit(path, action=others, **LOG_OPTIONS)
    dataset = read_dataset(path, DatasetLayout(action="action.mode", exclude=others, **LOG_OPTIONS))
    assert dataset.actions.choices == (1, 2, 3)


def test_fit_rejects_a_minari_dataset_of_continuous_actions():
    spaces_by_name = {"observation_space": spaces.Discrete(2), "action_space": spaces.Box(-1, 1, (2,))}
    with pytest.raises(qforest.QForestError, match=r"Offline RL requires a Discrete.*ForestQ"):
        qforest.fit(SimpleNamespace(iterate_episodes=list, **spaces_by_name))


def test_pretraining_rejects_a_factored_action_space():
    with pytest.raises(qforest.QForestError, match="learn_from requires a Discrete"):
        read_transitions("log.csv", {}, *describe_spaces(MixedActionEnv()))
