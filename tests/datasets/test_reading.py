import types
from unittest import mock

import gymnasium
import numpy as np
import pandas as pd
import polars as pl
import pytest

import qforest
from qforest import QForestError
from qforest.datasets.dataset import NO_ACTION
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.envs.maintenance import reference_policy
from tests.problems import Corridor

COLUMNS = {"action": "did", "cost": "eur", "episode": "unit", "order": "week"}
INDEPENDENT = {"episode": None, "order": None, "independent": True}
ROW_COUNT = 200


@pytest.fixture
def frame():
    rng, rows = np.random.default_rng(0), np.arange(ROW_COUNT)
    features = {"wear": rng.random(ROW_COUNT), "kind": rng.choice(["pump", "fan"], ROW_COUNT)}
    outcomes = {"did": rng.choice(["run", "fix"], ROW_COUNT), "eur": rng.normal(5, 1, ROW_COUNT).round(2)}
    return pl.DataFrame({"unit": rows // 20 * 250, "week": rows % 20, **features, **outcomes})


def read_frame(frame, **options):
    return read_dataset(frame, DatasetLayout(**COLUMNS | options))


def set_cells(frame, row, **cells):
    is_row = pl.int_range(pl.len()) == row
    return frame.with_columns(
        pl.when(is_row).then(pl.lit(cell, pl.String)).otherwise(pl.col(name).cast(pl.String)).alias(name)
        for name, cell in cells.items()
    )


def test_rows_are_grouped_and_sorted_for_any_order_and_formatting(frame):
    reformatted = frame.with_columns(
        pl.col("unit").map_elements("{:,}".format), pl.format("week {}", "week").alias("week")
    )
    dataset = read_frame(reformatted.sample(fraction=1, shuffle=True, seed=0))
    assert dataset.observations.names == ["wear", "kind"]
    assert np.array_equal(dataset.features, np.column_stack([frame["wear"], frame["kind"] == "pump"]))
    assert dataset.actions.codes[dataset.action_indices].tolist() == frame["did"].to_list()
    assert np.array_equal(dataset.rewards, -frame["eur"])
    assert np.array_equal(dataset.is_first, frame["week"] == 0)
    assert np.array_equal(dataset.is_transition, frame["week"] < 19)


def test_independent_rows_are_terminal_and_order_invariant(frame):
    dataset, reversed_dataset = read_frame(frame, **INDEPENDENT), read_frame(frame.reverse(), **INDEPENDENT)
    assert dataset.is_independent
    assert dataset.episode_count == ROW_COUNT
    assert np.array_equal(dataset.features, reversed_dataset.features)
    assert np.array_equal(dataset.rewards, reversed_dataset.rewards)


def test_last_row_may_hold_only_final_observation_or_terminal_flag(frame):
    frame = set_cells(
        set_cells(frame.with_columns(dead=pl.lit("no")), 19, did=None, eur=None), 39, did=None, dead="Yes"
    )
    dataset = read_frame(set_cells(frame, 59, dead="1"), terminal="dead")
    assert np.flatnonzero(dataset.action_indices == NO_ACTION).tolist() == [19]
    assert np.flatnonzero(dataset.terminated).tolist() == [38, 58]
    assert (len(dataset), dataset.episode_count) == (ROW_COUNT - 1, 10)


def test_terminal_flag_splits_episodes_without_an_episode_column(frame):
    dataset = read_frame(frame.with_columns(dead=pl.col("week") == 19), episode=None, order=None, terminal="dead")
    assert np.array_equal(dataset.is_first, frame["week"] == 0)
    assert read_frame(frame, episode=None, order=None).episode_count == 1


def test_noncontiguous_numeric_actions_stay_numbers(frame):
    codes = set_cells(frame.with_columns(pl.col("did").replace({"run": "100", "fix": "20"})), 0, did="20.0")
    assert read_frame(codes).actions.choices == (20, 100)


@pytest.mark.parametrize("labels", [("5%", "10%"), ("007", "100"), ("$5", "$10"), ("10%", "None")])
def test_action_labels_keep_their_formatting(frame, labels):
    frame = frame.with_columns(pl.col("did").replace(["run", "fix"], labels))
    dataset = read_frame(frame)
    assert dataset.actions.choices == labels
    assert dataset.actions.codes[dataset.action_indices].tolist() == frame["did"].to_list()


def test_zero_cost_state_is_not_target_leakage(frame):
    queue_length = (pl.col("wear") * 3).floor()
    assert read_frame(frame.with_columns(wear=queue_length, eur=queue_length * pl.col("eur"))).observations.names == [
        "wear",
        "kind",
    ]


def test_codes_are_categories_and_identifiers_and_dates_are_ignored(frame):
    row, frame = np.arange(ROW_COUNT), pd.DataFrame(frame.to_dict(as_series=False))
    extras = {"kids": np.take(["0", "1", "2", "3+"], row % 4), "shop": pd.Categorical(row % 3 * 7)}
    dataset = read_frame(frame.assign(**extras, order_id=row * 977 % 10_007, sent=20_240_101 + row % 28))
    assert {feature.name: feature.levels for feature in dataset.observations.features[2:]} == {
        "kids": ("0", "1", "2", "3+"),
        "shop": ("0", "14", "7"),
    }


def test_every_column_gets_a_role(frame):
    extras = {"site": pl.lit("Oslo"), "id": pl.int_range(pl.len()), "note": pl.format("no. {}", "wear")}
    frame = set_cells(frame.with_columns(**extras, day=pl.date(2024, 1, pl.col("week") + 1)), 3, wear=None, kind=" ")
    dataset = read_frame(frame)
    roles = {name: f"{role}: {detail}" for name, role, detail in dataset.column_roles}
    assert list(roles) == frame.columns
    assert roles["kind"] == "category: fan, pump; unknown in 1 row"
    assert [roles[name][:22] for name in ("site", "id", "note", "day")] == [
        "left out: it is consta",
        "left out: it is a row ",
        "left out: 200 distinct",
        "left out: it holds dat",
    ]
    assert np.isnan(dataset.features[3]).all()
    assert all(feature.may_be_blank for feature in dataset.observations.features)


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda f: f, {"action": "di"}, "no column named 'di'. Did you mean did"),
        (lambda f: f, {"reward": "eur"}, "one of either --reward or --cost"),
        (lambda f: f, {"features": ["wear", "week"]}, "week is named for two roles"),
        (lambda f: f, {"episode": None}, "Rows 0 and 20 both have week 0.*--episode"),
        (lambda f: f, {"episode": "wear"}, "Most episodes have one row"),
        (lambda f: f, {"cost": "kind"}, "kind is 'fan', but a reward or a cost must be a number"),
        (lambda f: f.head(50), {}, "at least 100 transitions, got 47"),
        (lambda f: f.vstack(f[7]), {}, "Rows 7 and 200 both have unit 0 and week 7"),
        (lambda f: f.vstack(f[7]), {"order": None}, "Row 200 repeats row 7"),
        (lambda f: f.with_columns(did=pl.lit("run")), {}, "only one action, 'run'"),
        (lambda f: f.with_columns(eur=1), {}, "Every decision has the same eur"),
        (lambda f: f.drop("wear", "kind"), {}, "must contain a feature"),
        (lambda f: set_cells(f, 5, did=""), {}, "row 5, did is blank, and only an episode's last row"),
        (lambda f: set_cells(f, 5, eur="n/a"), {}, "row 5, eur is 'n/a', and only an episode's last row"),
        (lambda f: set_cells(f, 5, unit=None), {}, "row 5, unit is blank"),
        (lambda f: set_cells(f, 5, wear="worn"), {}, "row 5, wear is 'worn', which is not a number"),
        (lambda f: f.with_columns(wear=pl.format("{} mm", "wear")), {}, "a number with a unit"),
        (lambda f: f.with_columns(end=pl.col("week") == 5), {"terminal": "end"}, "row 5, end .* has later rows"),
        (lambda f: f.with_columns(end=pl.col("week") == 19)[5:], {}, "end is set only where an episode stops"),
        (lambda f: f.with_columns(code=pl.col("did") == "fix"), {}, "code only relabels the action"),
        (lambda f: f.with_columns(usd=(-1.1 * pl.col("eur")).round(2)), {}, "usd only restates eur"),
        (
            lambda f: f.with_columns(eur=pl.col("eur").clip(5), late=pl.col("eur") > 5),
            {},
            "late determines exactly when eur",
        ),
        (lambda f: f.with_columns(day=pl.date(2024, 1, 28 - pl.col("week"))), {"order": None}, "order of day.*--order"),
        (lambda f: set_cells(f, 5, did=""), INDEPENDENT, "every decision needs its action"),
    ],
)
def test_invalid_log_raises_specific_error(frame, corrupt, options, message):
    with pytest.raises(QForestError, match=message):
        read_frame(corrupt(frame), **options)


def test_deterministic_behavior_policy_is_not_target_leakage(frame):
    assert read_frame(frame.with_columns(did=pl.col("wear") > 0.5)).actions.choices == (False, True)
    assert read_frame(frame.with_columns(did="kind"), features=["kind"]).observations.names == ["kind"]


@pytest.mark.parametrize(
    ("env", "policy", "name"),
    [(Corridor(), lambda *_: 0, "log.tsv"), ("qforest/Maintenance-v0", reference_policy, "log.parquet")],
)
def test_log_written_by_evaluate_round_trips(env, policy, name, tmp_path):
    result = qforest.evaluate(policy, env, 20, explore=0.8, log=tmp_path / name, baselines=False)
    dataset = read_dataset(
        tmp_path / name, DatasetLayout("action", "reward", episode="episode", order="step", terminal="terminated")
    )
    assert np.allclose(np.add.reduceat(dataset.rewards, np.flatnonzero(dataset.is_first)), result.returns)
    assert np.array_equal(dataset.is_transition, dataset.is_decision)
    assert dataset.features[0, 0] == (gymnasium.make(env) if isinstance(env, str) else env).reset(seed=0)[0][0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_is_read_from_object_id_or_directory(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, episodes = gymnasium.make("qforest/Inventory-v0"), []
    for seed in range(2):  # Minari's own collector needs JAX
        states, steps = [env.reset(seed=seed)[0]], []
        for _ in range(100):
            action = states[-1]["on_hand"] % 8
            observation, *outcome, _ = env.step(action)
            states.append(observation)
            steps.append((action, *outcome))
        observations = {key: np.array([state[key] for state in states]) for key in states[0]}
        columns = map(list, zip(*steps, strict=True))
        episodes.append(minari.data_collector.EpisodeBuffer(seed, seed, None, observations, *columns))
    minari_dataset = minari.create_dataset_from_buffers("shop/stock-v0", episodes, env)
    result = qforest.evaluate(lambda state, _: state["on_hand"] % 8, env, 2, baselines=False)
    for source in (minari_dataset, "shop/stock-v0", tmp_path / "shop/stock-v0"):
        dataset = read_dataset(source, DatasetLayout())
        assert (len(dataset), dataset.decision_count, dataset.rewards.sum()) == (202, 200, result.returns.sum())
        assert np.array_equal(dataset.action_indices[:100], dataset.features[:100, 0] % 8)
        assert np.array_equal(dataset.action_indices[:100], dataset.features[1:101, 2])
    with pytest.raises(QForestError, match="no file or local Minari dataset"):
        read_dataset("shop/other-v0", DatasetLayout())


@pytest.mark.parametrize(("module", "message"), [("pyarrow", "needs the package pyarrow"), ("h5py", "minari extra")])
def test_a_missing_minari_dependency_is_named(module, message):
    class BrokenDataset(Corridor):
        def iterate_episodes(self):
            try:
                raise ModuleNotFoundError(name=module)
            except ImportError:  # as Minari's storage modules do
                raise ImportError(f"{module} is not installed") from None

    with pytest.raises(QForestError, match=message):
        read_dataset(BrokenDataset(), DatasetLayout())


def test_minari_action_masks_are_read():
    masks = np.column_stack([np.ones(151, np.int8), np.arange(151) % 2])
    steps = {"actions": masks[:-1, 1], "rewards": np.ones(150), "terminations": np.zeros(150, bool)}
    episode = mock.MagicMock(observations=np.zeros((151, 1)), infos={"action_mask": masks}, **steps)
    episode.__len__.return_value = 150
    spaces = {"observation_space": gymnasium.spaces.Box(0, 1, (1,)), "action_space": gymnasium.spaces.Discrete(2)}
    dataset = read_dataset(types.SimpleNamespace(iterate_episodes=lambda: [episode], **spaces), DatasetLayout())
    assert np.array_equal(dataset.logged_masks, masks)
