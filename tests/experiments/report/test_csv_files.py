import csv

from qforest.experiments.report.csv_files import save_episodes
from tests.experiments.helpers import make_result_from_returns


def test_formula_like_label_is_escaped_and_negative_number_is_not(tmp_path):
    save_episodes(tmp_path / "episodes.csv", [make_result_from_returns('=SUM(1,"η")', [[-0.1]])])
    with (tmp_path / "episodes.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (row["agent"], row["return"], row["length"]) == ('\'=SUM(1,"η")', "-0.1", "10")
