"""`qforest predict`: apply a saved policy to each row of a table."""

import contextlib
import dataclasses
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import qforest
from qforest._core.exceptions import QForestError
from qforest._core.progress import track_phase
from qforest.cli.parsing import OutputPath

if TYPE_CHECKING:
    from qforest._core.arrays import Flags, Floats
    from qforest.policy import Policy


def predict(
    file: Path,
    table: Path,
    /,
    *,
    all_allowed: bool = False,
    skip_invalid: bool = False,
    encoding: str | None = None,
    output: OutputPath = None,
) -> None:
    """Write a table with added columns: the policy's action for each row, and each action's Q-value.

    For a Box, a Dict or over 1,024 joint actions, there is a column for each component of the action, and no Q-value.

    Parameters
    ----------
    file
        A .qf file.
    table
        A CSV, TSV, xlsx or Parquet file with a column for each feature. Other columns pass through.
        Columns named allowed_ACTION, of 0 and 1, are an action mask. So are allowed_COMPONENT_LEVEL.
    all_allowed
        Allow each action that has no allowed_ACTION column. A policy trained under masks otherwise needs the columns.
    skip_invalid
        Leave the result blank in a row with an invalid cell, such as a level that the policy has never seen, and give
        the reason in a skipped_reason column. By default such a row is an error.
    encoding
        The encoding of a text file that is not UTF-8, UTF-16 or Windows-1252, such as cp1251.
    output
        A .csv, .tsv, .xlsx or .parquet file to write. By default, standard output.
    """
    from qforest.tables.reading import read_table
    from qforest.tables.writing import check_table_path, write_table

    if output:
        check_table_path(output)
        if output.expanduser().resolve() == table.expanduser().resolve():
            raise QForestError(f"The output would replace {table}. Choose another path.")
    policy = qforest.load(file)
    with track_phase(f"Reading {table}"):
        input_table = read_table(table, policy.observations.names, encoding=encoding)
        input_table = dataclasses.replace(input_table, row_errors={} if skip_invalid else None)
        features, allowed = policy.read_states(input_table, all_allowed=all_allowed)
    compute_columns = functools.partial(_compute_columns, policy, features, allowed)
    notes = [*input_table.notes, *policy.origin.value_notes]
    if (errors := input_table.row_errors) is not None:
        compute_columns = functools.partial(_compute_valid_rows, policy, features, allowed, errors)
    if errors:
        notes.append(
            f"Skipped {len(errors):,} of {len(input_table):,} rows. In row {input_table.row_numbers[min(errors)]}, "
            f"{errors[min(errors)]}"
        )
    with track_phase(f"Writing {output}") if output else contextlib.nullcontext():  # a bar would overwrite printed rows
        write_table(input_table, output, compute_columns)
    for name, row_count in policy.count_outliers(features).items():
        notes.append(
            f"In {row_count:,} of {len(input_table):,} rows, {name} is far outside the log's range. Check its units."
        )
    for line in [*notes, *[f"Saved {len(input_table):,} rows in {output}"] * bool(output)]:
        print(line, file=sys.stderr)


def _compute_valid_rows(
    policy: Policy, features: Floats, allowed: Flags, errors: dict[int, str], rows: slice
) -> dict[str, Any]:
    """Return the columns of `_compute_columns`, blank in the rows that have `errors`, and a column of those errors."""
    import polars as pl

    reasons = pl.Series(list(map(errors.get, range(len(features))[rows])), dtype=pl.String)
    is_valid = reasons.is_null().to_numpy()
    columns = _compute_columns(policy, features[rows][is_valid], allowed[rows][is_valid], slice(None))
    indices = is_valid.cumsum() * is_valid - 1  # −1 selects the null that is appended
    padded = {name: pl.Series(cells, nan_to_null=True).extend_constant(None, 1) for name, cells in columns.items()}
    return {name: cells.gather(indices) for name, cells in padded.items()} | {"skipped_reason": reasons}


def _compute_columns(policy: Policy, features: Floats, allowed: Flags, rows: slice) -> dict[str, Any]:
    """Return the added columns for the slice `rows`, by name."""
    import numpy as np
    import polars as pl

    from qforest.spaces.factored import FactoredActionSpace

    if isinstance(actions := policy.actions, FactoredActionSpace):
        components = actions.split_components(policy.select_actions(features, allowed, rows))
        return {f"recommended_{name}": column for name, column in zip(actions.names, components, strict=True)}
    values, labels = policy.compute_values(features, allowed, rows), actions.mask_labels
    output_values = np.where(np.isfinite(values), values, np.nan).astype(np.float32)  # blank for a forbidden action
    columns = {f"value_{label}": column for label, column in zip(labels, output_values.T, strict=True)}
    return {"recommended_action": pl.Series(labels).gather(values.argmax(axis=1)), **columns}
