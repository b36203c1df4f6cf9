"""Next states, end flags, propensities and masks are recognized from the data, and similar features are kept."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from qforest import QForestError
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset

EPISODE_COUNT, LENGTH, ROW_COUNT = 60, 20, 3_000
EPISODIC = {"action": "move", "reward": "gain", "episode": "run", "order": "tick"}
STREAM = {"action": "move", "reward": "gain"}
INDEPENDENT = STREAM | {"independent": True}


def read_frame(frame, layout, **options):
    return read_dataset(frame, DatasetLayout(**layout | options))


def format_roles(dataset):
    return {name: f"{role}: {detail}" for name, role, detail in dataset.column_roles}


def build_walks(action_effect=0.0):
    """Return episodes of a random walk `level`, and for each row the previous and the next level."""
    rng = np.random.default_rng(3)
    actions = rng.integers(2, size=(EPISODE_COUNT, LENGTH + 2))
    levels = 50 + (rng.normal(size=actions.shape) + action_effect * np.roll(2 * actions - 1, 1, axis=1)).cumsum(axis=1)
    episode_ids, timesteps = np.divmod(np.arange(EPISODE_COUNT * LENGTH), LENGTH)
    frame = pd.DataFrame(
        {"run": episode_ids, "tick": timesteps, "level": levels[:, 1:-1].ravel(), "move": actions[:, 1:-1].ravel()}
    )
    return frame.assign(gain=rng.normal(size=len(frame))), levels[:, :-2].ravel(), levels[:, 2:].ravel()


@pytest.mark.parametrize("action_effect", [0, 1])
@pytest.mark.parametrize(
    "transform",
    [
        lambda values, _: values,
        lambda values, _: values.round(1),
        lambda values, _: values.astype(np.float32),
        lambda values, is_last: np.where(is_last, np.nan, values),
        lambda values, is_last: np.where(is_last, -1, values),
        lambda values, is_last: np.where(is_last, "END", values.astype(str)),
    ],
    ids=["exact", "rounded", "float32", "blank at ends", "sentinel at ends", "text at ends"],
)
def test_a_numeric_next_state_is_ignored(transform, action_effect):
    frame, _, next_level = build_walks(action_effect)
    frame.insert(0, "gauge", transform(next_level, frame.tick == LENGTH - 1))
    dataset = read_frame(frame.sample(frac=1, random_state=0), EPISODIC)
    assert dataset.observations.names == ["level"]
    assert format_roles(dataset)["gauge"] == "left out: it is a next state: the next value of level"
    assert [covariate.name for covariate in dataset.covariates] == ["run", "tick"]


def test_categorical_and_static_next_states_and_the_next_action_are_ignored():
    frame, _, next_level = build_walks()
    zones, plant = np.array(["cold", "mild", "hot"]), np.take(["east", "west"], frame.run % 2)
    frame = frame.assign(zone=zones[np.digitize(frame.level, [48, 52])], z2=zones[np.digitize(next_level, [48, 52])])
    frame = frame.assign(plant=plant, p2=plant, m2=frame.groupby("run").move.shift(-1))
    assert read_frame(frame, EPISODIC).observations.names == ["level", "zone", "plant"]


def test_next_states_do_not_count_toward_the_feature_limit():
    frame = build_walks()[0].drop(columns="level").head(10 * LENGTH)
    states = pd.DataFrame(np.random.default_rng(0).normal(size=(len(frame) + 1, 520)))
    frame = frame.join(states.add_prefix("a")).join(states.shift(-1).add_prefix("b"))
    assert read_frame(frame, EPISODIC).observations.names == [f"a{index}" for index in range(520)]


def test_columns_that_share_values_or_match_rows_by_chance_are_features():
    rng = np.random.default_rng(0)
    columns = np.hstack([rng.integers(600, size=(600, 20)), rng.integers(2, size=(600, 21))])
    frame = pd.DataFrame(columns[:, :-1]).add_prefix("x").assign(move=columns[:, -1], gain=rng.normal(size=600))
    assert len(read_frame(frame, INDEPENDENT).observations.names) == 40


def test_a_next_state_is_found_among_independent_rows():
    frame, _, next_level = build_walks()
    frame = frame.drop(columns=["run", "tick"]).assign(gauge=next_level)
    assert read_frame(frame, INDEPENDENT).observations.names == ["level"]
    shuffled = frame.sample(frac=1, random_state=0)
    assert read_frame(shuffled.rename(columns={"gauge": "nextLevel"}), INDEPENDENT).observations.names == ["level"]
    with pytest.raises(QForestError, match=r"level and gauge hold the same values in different rows.*--exclude"):
        read_frame(shuffled, INDEPENDENT)


@pytest.mark.parametrize(
    ("name", "action_effect", "first_value"),
    [("gauge", 0, np.nan), ("gauge", 0, 0), ("gauge", 0, "level"), ("gauge", 1, None), ("previous_level", 0, None)],
    ids=["blank first row", "zero first row", "backfilled", "moved by the previous action", "named"],
)
def test_a_lagged_feature_is_kept(name, action_effect, first_value):
    frame, previous, _ = build_walks(action_effect)
    if first_value is not None:
        previous = np.where(frame.tick == 0, frame.get(first_value, first_value), previous)
    assert read_frame(frame.assign(**{name: previous}), EPISODIC).observations.names == ["level", name]


def test_features_that_resemble_next_states_or_end_flags_are_kept():
    (frame, _, next_level), rng = build_walks(), np.random.default_rng(0)
    actions_by_episode = frame.groupby("run").move
    extras = {
        "age": frame.tick,
        "remaining": LENGTH - frame.tick,
        "size": frame.run % 7,
        "slow": frame.run + frame.tick // 15,
        "forecast": next_level + rng.normal(0, 0.3, len(frame)),
        "coarse": frame.level.round(),
        "due_later": actions_by_episode.shift(1, fill_value=0),
        "due_now": actions_by_episode.shift(2, fill_value=0),
        "alarm": rng.random(len(frame)) < 0.01,
    }
    assert read_frame(frame.assign(**extras), EPISODIC).observations.names == ["level", *extras]
    two_steps = frame.assign(run=frame.index // 2, tick=frame.index % 2, stage=frame.index % 2)
    assert read_frame(two_steps, EPISODIC).observations.names == ["level", "stage"]


def build_corridor():
    """Return episodes that terminate at position 3 or time out after 12 steps, and their count."""
    rng, rows = np.random.default_rng(5), []
    for run in range(150):
        position = rng.normal(0, 0.1)
        for tick in range(12):
            move = int(rng.integers(2))
            next_position = position + 2 * move - 1 + rng.normal(0, 0.1)
            is_done = next_position > 3
            rows.append((run, tick, position, move, next_position - position, is_done, not is_done and tick == 11))
            if (position := next_position) > 3:
                break
    return pd.DataFrame(rows, columns=["run", "tick", "position", "move", "gain", "won", "cut"]), 150


@pytest.mark.parametrize("encoding", [(False, True), (1.0, 0.0), (None, "x"), ("running", "time limit")], ids=str)
def test_timeout_flag_is_recognized_in_any_encoding(encoding):
    frame, episode_count = build_corridor()
    frame["cut"] = np.take(np.array(encoding), frame.cut)
    for dataset in (
        read_frame(frame, EPISODIC, terminal="won"),
        read_frame(frame.drop(columns=["run", "tick"]), STREAM, terminal="won"),
    ):
        assert dataset.observations.names == ["position"]
        assert (dataset.episode_count, dataset.terminated.sum()) == (episode_count, frame.won.sum())


def test_a_flag_that_may_be_terminal_must_be_named():
    frame, episode_count = build_corridor()
    stream = frame.drop(columns=["run", "tick"])
    for table, layout in ((frame, EPISODIC), (stream, STREAM), (stream, STREAM | {"truncated": "cut"})):
        with pytest.raises(QForestError, match=r"column won .*--terminal.*--truncated"):
            read_frame(table, layout)
    dataset = read_frame(stream.assign(cut=frame.cut | frame.won), STREAM, terminal="won", truncated="cut")
    assert (dataset.episode_count, dataset.terminated.sum()) == (episode_count, frame.won.sum())
    assert np.array_equal(dataset.is_transition, ~frame.cut)


def test_a_time_limit_with_no_terminal_column_is_ignored_and_reported():
    frame, *_ = build_walks()
    dataset = read_frame(frame.assign(stop=frame.tick == LENGTH - 1), EPISODIC)
    assert dataset.observations.names == ["level"]
    assert "where stop is set, say so with --terminal" in dataset.warning


def test_rare_and_periodic_flags_of_one_stream_are_features():
    rng, wear, rows = np.random.default_rng(1), 0.0, []
    for day in range(1_500):
        service = wear > 8 or rng.random() < 0.03
        rows.append((wear, wear > 8, day % 7 == 6, day % 30 == 29, rng.random() < 0.02, service, rng.normal()))
        wear = 0.0 if service else wear + rng.random()
    frame = pd.DataFrame(rows, columns=["wear", "is_worn", "is_sunday", "is_payday", "alarm", "move", "gain"])
    assert read_frame(frame, STREAM).observations.names == list(frame.columns[:5])


def build_bandit(behavior, action_count):
    """Return independent rows, and the behavior policy's probabilities as [row, action]."""
    rng = np.random.default_rng(action_count)
    x, hidden = rng.normal(size=(2, ROW_COUNT, action_count))
    probabilities = {
        "softmax": softmax(x, axis=1),
        "greedy": 0.3 / action_count + 0.7 * np.eye(action_count)[x.argmax(axis=1)],
        "hidden greedy": 0.3 / action_count + 0.7 * np.eye(action_count)[hidden.argmax(axis=1)],
        "fixed": np.tile(softmax(np.arange(action_count) / 2), (ROW_COUNT, 1)),
    }[behavior]
    actions = (probabilities.cumsum(axis=1) < rng.random((ROW_COUNT, 1))).sum(axis=1)
    return pd.DataFrame(x).add_prefix("x").assign(move=actions, gain=rng.normal(size=ROW_COUNT)), probabilities


@pytest.mark.parametrize("action_count", [2, 4])
@pytest.mark.parametrize("behavior", ["softmax", "greedy", "hidden greedy", "fixed"])
def test_the_probability_of_the_logged_action_is_ignored_in_any_encoding(behavior, action_count):
    frame, probabilities = build_bandit(behavior, action_count)
    logged = probabilities[frame.index, frame.move]
    encodings = {"a": logged.round(2), "b": np.log(logged), "c": 1 / logged, "d": 100 * logged}
    dataset = read_frame(frame.assign(**encodings), INDEPENDENT)
    assert dataset.observations.names == list(frame.columns[:action_count])
    assert format_roles(dataset)["b"] == "left out: it is a propensity: the probability of the logged action"


@pytest.mark.parametrize("is_sorted", [True, False], ids=["rising over time", "from a hidden variable"])
def test_a_propensity_that_no_feature_explains_is_ignored(is_sorted):
    rng = np.random.default_rng(2)
    probabilities = np.linspace(0.1, 0.9, ROW_COUNT)[slice(None) if is_sorted else rng.permutation(ROW_COUNT)]
    actions = rng.random(ROW_COUNT) < probabilities
    frame = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "q": np.where(actions, probabilities, 1 - probabilities)})
    frame = frame.assign(move=actions, gain=rng.normal(5 * is_sorted * probabilities))
    assert read_frame(frame, INDEPENDENT).observations.names == ["x"]


@pytest.mark.parametrize(("behavior", "action_count"), [("softmax", 2), ("softmax", 4), ("hidden greedy", 3)])
def test_a_probability_column_for_each_action_is_ignored(behavior, action_count):
    frame, probabilities = build_bandit(behavior, action_count)
    dataset = read_frame(frame.join(pd.DataFrame(probabilities.round(3)).add_prefix("c")), INDEPENDENT)
    assert dataset.observations.names == list(frame.columns[:action_count])


@pytest.mark.parametrize("action_count", [2, 3, 6])
@pytest.mark.parametrize("rule", ["random", "proportional", "threshold"])
def test_scores_and_counts_in_the_range_of_a_propensity_are_features(rule, action_count):
    rng = np.random.default_rng(7)
    risk = expit(rng.normal(0.3, 0.8, ROW_COUNT))
    features = {"risk": risk, "uniform": rng.random(ROW_COUNT), "fraction": rng.uniform(0.2, 0.9, ROW_COUNT)}
    features |= {"stars": rng.integers(1, 6, ROW_COUNT), "age": rng.integers(18, 80, ROW_COUNT)}
    features |= {"wait": rng.exponential(size=ROW_COUNT), "is_member": rng.random(ROW_COUNT) < 0.5}
    actions = {
        "random": rng.integers(action_count, size=ROW_COUNT),
        "proportional": rng.binomial(action_count - 1, risk),
        "threshold": (action_count * (risk + rng.normal(0, 0.05, ROW_COUNT))).clip(0, action_count - 1).astype(int),
    }
    frame = pd.DataFrame(features).assign(move=actions[rule], gain=rng.normal(risk))
    assert read_frame(frame, INDEPENDENT).observations.names == list(features)


def test_sparse_count_is_not_target_leakage():
    frame, _ = build_bandit("softmax", 2)
    frame = frame.assign(gain=(frame.index % 25 == 0) * 1, refunds=0)
    frame.loc[[3, 40, 77, 901], "refunds"] = [1, 3, 1, 2]
    assert read_frame(frame, INDEPENDENT).observations.names == ["x0", "x1", "refunds"]


def test_an_excluded_column_is_not_read():
    frame, _ = build_bandit("softmax", 2)
    dataset = read_frame(frame.assign(total=2 * frame.gain, ratio="#DIV/0!"), INDEPENDENT, exclude=["total", "Ratio"])
    assert (dataset.observations.names, dataset.covariates) == (["x0", "x1"], ())
    assert format_roles(dataset)["total"] == "left out: it is excluded"
    for exclude, message in ((["gain"], "two roles"), (["x7"], "no column named 'x7'"), ("x0", "list of names")):
        with pytest.raises(QForestError, match=message):
            read_frame(frame, INDEPENDENT, exclude=exclude)


def test_mask_columns_are_not_features_and_must_allow_the_logged_action():
    frame, _ = build_bandit("softmax", 2)
    frame = frame.assign(allowed_0=1, allowed_1=(frame.move == 1) | (frame.x0 > 0), allowed_9=frame.x1 > 0)
    dataset = read_frame(frame, INDEPENDENT)
    assert dataset.observations.names == ["x0", "x1"]
    assert np.array_equal(dataset.logged_masks[:, 1], (dataset.action_indices == 1) | (dataset.features[:, 0] > 0))
    assert read_frame(frame.assign(allowed_1=1), INDEPENDENT).logged_masks is None
    assert (
        read_frame(
            frame.drop(columns=["allowed_0", "allowed_9"]).assign(allowed_1=frame.x0**2), INDEPENDENT
        ).logged_masks
        is None
    )
    with pytest.raises(QForestError, match="move is 1, which allowed_1 forbids"):
        read_frame(frame.assign(allowed_1=frame.x0 > 0), INDEPENDENT)


@pytest.mark.parametrize("has_dates", [True, False], ids=["dates", "numbers"])
@pytest.mark.parametrize("order", ["by time", "shuffled", "reversed"])
def test_a_next_state_is_found_in_any_row_order(order, has_dates):
    frame, _, next_level = build_walks()
    frame = frame.assign(level=frame.level.round(1), gauge=next_level.round(1))
    frame = {
        "by time": frame.sort_values(["tick", "run"]),
        "shuffled": frame.sample(frac=1, random_state=4),
        "reversed": frame[::-1],
    }[order].assign(noise=np.random.default_rng(4).normal(size=len(frame)))
    if has_dates:
        dates = pd.Timestamp("2023-03-20") + pd.to_timedelta(frame.tick, unit="D")
        frame = frame.assign(tick=dates.dt.strftime("%d.%m.%Y"), run=frame.run.map("R{}".format))
    names = read_frame(frame, INDEPENDENT).observations.names
    assert "gauge" not in names
    assert ("level" in names) == (has_dates or order != "reversed")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_floating_point_error_does_not_hide_a_propensity(dtype):
    rng = np.random.default_rng(9)
    p_second = rng.choice(np.array([0.2, 0.8], dtype), ROW_COUNT)
    actions = rng.random(ROW_COUNT) < p_second
    frame = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "q": np.where(actions, p_second, 1 - p_second)})
    assert frame.q.nunique() > 2
    assert read_frame(frame.assign(move=actions, gain=rng.normal(5 * frame.q)), INDEPENDENT).observations.names == ["x"]


def test_a_score_that_determines_one_of_three_actions_is_not_a_negative_log_propensity():
    rng = np.random.default_rng(0)
    loyalty, channel = rng.random(ROW_COUNT), rng.integers(3, size=ROW_COUNT)
    frame = pd.DataFrame({"loyalty": loyalty, "channel": channel, "gain": rng.normal(size=ROW_COUNT)})
    frame["move"] = np.digitize(0.25 * channel - loyalty, [-0.25, 0.1])
    assert read_frame(frame, INDEPENDENT).observations.names == ["loyalty", "channel"]
