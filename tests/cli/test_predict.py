import dataclasses
import io
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces

import qforest
from qforest.cli import run_command
from qforest.tables import writing
from tests.masked import RandomMaskEnv
from tests.policy.random_policies import VECTOR, make_random_policy, sample_states


@pytest.fixture(scope="module")
def agent():
    return qforest.ForestQ("qforest/Maintenance-v0", seed=0).learn(3_000)


@pytest.fixture
def table(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent.policy().save("policy.qf")
    rows = [agent.env.reset(seed=seed)[0] * [2, 1, 1, 1, 1, 1, 1] for seed in range(30)]
    table = pd.DataFrame(rows, columns=agent.observations.names).iloc[:, ::-1].assign(serial="007", model="2.5")
    return table.assign(machine_type=np.array(["pump", "Press", "fan"])[table.machine_type.astype(int)])


@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}])
def test_the_output_keeps_the_csv_dialect_and_adds_actions_and_values(agent, table, dialect):
    table.to_csv("in.csv", index=False, **dialect)
    assert run_command(["predict", "policy.qf", "in.csv", "-o", "out.csv"]) == 0
    written = pd.read_csv("out.csv", dtype={"serial": str, "model": str}, **dialect)
    values = np.array([agent.policy().q_values(row) for row in table.to_dict("records")])
    pd.testing.assert_frame_equal(written[table.columns], table)
    assert written.recommended_action.tolist() == [agent.actions.names[index] for index in values.argmax(axis=1)]
    np.testing.assert_allclose(written[["value_run", "value_service", "value_replace"]], values, rtol=1e-6)
    assert agent.policy().predict("in.csv").tolist() == values.argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("machine_type", "oven", "row 5, machine_type is 'oven', which the policy has never seen"),
        ("machine_type", "7", "row 5, machine_type is '7', and must be an integer in [0, 2]"),
        ("wear_m", "worn", "row 5, wear_m is 'worn', which is not a number"),
        ("wear_m", "", "row 5, wear_m is blank"),
    ],
)
def test_an_invalid_cell_is_reported_and_nothing_is_written(table, tmp_path, capsys, column, cell, message):
    table = table.astype(str)
    table.loc[3, column] = cell
    table.to_csv("in.csv", index=False)
    assert run_command(["predict", "policy.qf", "in.csv", "-o", "out.csv"]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "policy.qf"]


def test_the_input_file_is_never_overwritten(table, capsys):
    table.to_csv("in.csv", index=False)
    assert run_command(["predict", "policy.qf", "in.csv", "-o", "./in.csv"]) == 2
    assert "would replace" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.parquet", None])
def test_batches_are_concatenated_in_every_output_format(agent, table, output, monkeypatch, capsys):
    monkeypatch.setattr(writing, "_BATCH_CELLS", 90)
    table.to_csv("in.csv", index=False, encoding="utf-8-sig")
    assert run_command(["predict", "policy.qf", "in.csv", *(["-o", output] if output else [])]) == 0
    if output == "out.parquet":
        written = pd.DataFrame(pl.read_parquet(output).to_dict(as_series=False))
    else:
        written = pd.read_csv(output or io.StringIO(capsys.readouterr().out), sep="\t" if output == "out.tsv" else ",")
    assert written.wear_m.astype(float).tolist() == pytest.approx(table.wear_m.tolist())
    assert written.value_run.tolist() == pytest.approx(agent.policy().values(table)[:, 0])


def test_predict_allocates_the_values_of_one_batch_only():
    agent = qforest.ForestQ(observation_space=spaces.Box(0, 1, (1,)), action_space=spaces.Discrete(128), trees=1)
    policy, rows = agent.policy(), np.zeros((50_000, 1))
    policy.predict(rows[:1])
    tracemalloc.start()
    policy.predict(rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(rows) * 128 * 8 / 4


def test_encoding_option_selects_the_code_page(agent, table):
    table.assign(site="Плзень").to_csv("in.csv", index=False, encoding="cp1251")
    assert run_command(["predict", "policy.qf", "in.csv", "--encoding", "cp1251", "-o", "out.csv"]) == 0
    assert set(pd.read_csv("out.csv").site) == {"Плзень"}
    assert np.array_equal(agent.policy().predict("in.csv", encoding="cp1251"), agent.policy().predict(table))


@pytest.fixture(scope="module")
def masked_policy():
    """Return a policy trained with action masks, whose Q-values are ordered Q(2) > Q(1) > Q(0)."""
    return qforest.ForestQ(RandomMaskEnv("method"), seed=0).learn(2_000).policy()


def test_mask_columns_are_matched_by_normalized_name(masked_policy, tmp_path, capsys):
    masked_policy.save(tmp_path / "policy.qf")
    (tmp_path / "in.csv").write_text("Allowed 2,lot,allowed_1,allowed_0\nTRUE,0,1,1\nFALSE,1,1,1\nFALSE,0,0,1\n")
    assert run_command(["predict", str(tmp_path / "policy.qf"), str(tmp_path / "in.csv")]) == 0
    written = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert written.recommended_action.tolist() == masked_policy.predict(tmp_path / "in.csv").tolist() == [2, 1, 0]
    assert written.value_2.isna().tolist() == [False, True, True]


def test_masked_policy_requires_mask_columns_only_for_table_input(masked_policy):
    table = pd.DataFrame({"lot": [0, 1]})
    with pytest.raises(qforest.QForestError, match=r"allowed_0, allowed_1, allowed_2.*--all-allowed"):
        masked_policy.values(table)
    assert masked_policy.predict(table, all_allowed=True).tolist() == [2, 2]
    assert masked_policy.predict(table.to_numpy()).tolist() == [2, 2]
    assert masked_policy.predict(table, [[1, 1, 0], [1, 0, 0]]).tolist() == [1, 0]
    assert masked_policy.predict(table.assign(allowed_2=[0, 1]), all_allowed=True).tolist() == [1, 2]
    assert masked_policy.predict([{"lot": 0, "action_mask": [1, 0, 0]}, {"lot": 0}]).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"allowed_1": [1, 1]}, "missing: allowed_2"),
        ({"allowed_1": [1, None], "allowed_2": 1}, "row 1, allowed_1 is blank"),
        ({"allowed_1": [1, 2], "allowed_2": 1}, "row 1, allowed_1 is 2, and must be 0 or 1"),
        ({"allowed_1": [1, 0], "allowed_2": 0}, "row 1 allows no action"),
    ],
)
def test_an_invalid_mask_column_is_reported(masked_policy, columns, message):
    with pytest.raises(qforest.QForestError, match=message):
        masked_policy.predict(pd.DataFrame({"lot": [0, 1], "allowed_0": 0} | columns))


@pytest.fixture
def factored_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actions = spaces.Dict(mode=spaces.Discrete(3, start=-1), set_point=spaces.Box(15, 24, (1,)))
    policy = make_random_policy(VECTOR, actions, feature_names=["a", "b", "c"])
    policy = dataclasses.replace(policy, origin=dataclasses.replace(policy.origin, uses_masks=True))
    policy.save("policy.qf")
    return policy


def test_factored_policy_writes_a_column_for_each_component_under_the_mask_columns(factored_policy):
    rows, masks = sample_states(factored_policy, 50)
    names = ["a", "b", "c", "allowed_mode_-1", "Allowed Mode 0", "allowed_mode_1"]
    pd.DataFrame(np.hstack([rows, masks]), columns=names).to_csv("in.csv", index=False)
    assert run_command(["predict", "policy.qf", "in.csv", "-o", "out.csv"]) == 0
    written = pd.read_csv("out.csv", dtype={"recommended_set_point": np.float32})
    expected = [factored_policy(row, {"action_mask": {"mode": mask}}) for row, mask in zip(rows, masks, strict=True)]
    assert list(written.columns) == [*names, "recommended_mode", "recommended_set_point"]
    assert written.recommended_mode.astype(str).tolist() == [str(action["mode"]) for action in expected]
    assert written.recommended_set_point.tolist() == [action["set_point"][0] for action in expected]
    assert masks[range(50), written.recommended_mode + 1].all()


@pytest.mark.parametrize(
    ("mask_columns", "message"),
    [
        ({}, "columns are missing: allowed_mode_-1, allowed_mode_0, allowed_mode_1"),
        ({f"allowed_mode_{level}": [1, 0] for level in (-1, 0, 1)}, "row 3 allows no level of mode"),
    ],
)
def test_factored_policy_reports_a_missing_or_empty_mask(factored_policy, mask_columns, message, capsys):
    pd.DataFrame({"a": [0, 1], "b": 0, "c": 0} | mask_columns).to_csv("in.csv", index=False)
    assert run_command(["predict", "policy.qf", "in.csv"]) == 2
    assert message in capsys.readouterr().err


def test_skip_invalid_leaves_invalid_rows_blank_and_gives_each_reason(agent, table, capsys):
    expected = [agent.actions.names[index] for index in agent.policy().predict(table)]
    table = table.astype(str)
    table.loc[[0, 3], "machine_type"], table.loc[29, "wear_m"] = "oven", "worn"
    table.to_csv("in.csv", index=False)
    assert run_command(["predict", "policy.qf", "in.csv", "-o", "out.csv", "--skip-invalid"]) == 0
    assert "Skipped 3 of 30 rows. In row 2, machine_type is 'oven'" in capsys.readouterr().err
    written = pl.read_csv("out.csv")
    assert written["recommended_action"].to_list() == [
        None if row in (0, 3, 29) else expected[row] for row in range(30)
    ]
    assert written["value_run"].is_null().equals(written["skipped_reason"].is_not_null())
    assert written["skipped_reason"][29] == "wear_m is 'worn', which is not a number."


def test_xlsx_output_stores_numbers_as_numbers_and_text_as_text(agent, table):
    table.assign(note="=1+1", link="{=2}").to_csv("in.csv", index=False, sep=";", decimal=",")
    assert run_command(["predict", "policy.qf", "in.csv", "-o", "out.xlsx"]) == 0
    header, first, *rows = openpyxl.load_workbook("out.xlsx").active.iter_rows()
    cells = {name.value: (cell.value, cell.data_type) for name, cell in zip(header, first, strict=True)}
    assert [cells[name] for name in ("serial", "note", "link")] == [("007", "s"), ("=1+1", "s"), ("{=2}", "s")]
    assert cells["wear_m"] == (pytest.approx(table.wear_m[0]), "n")
    assert cells["value_run"][0] == pytest.approx(agent.policy().values(table)[0, 0])
    assert len(rows) == 29
