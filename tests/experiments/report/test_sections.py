import re

import numpy as np

from qforest.experiments.comparison import ComparisonResult
from qforest.experiments.report.sections import build_report_sections, build_terminal_sections
from qforest.reporting.page import save_page
from tests.browser import inspect_in_chromium
from tests.experiments.helpers import make_result_from_returns

MARKUP_LABEL = "<img src=x> $\\nope$"


def test_report_renders_in_a_narrow_viewport_without_network_requests(tmp_path):
    rng = np.random.default_rng(0)
    results = [
        make_result_from_returns(MARKUP_LABEL, rng.normal(100, 1, (6, 50))),
        make_result_from_returns("constant", np.full((6, 50), 9.0)),
        make_result_from_returns("single", rng.normal(0, 1, (1, 20))),
    ]
    save_page(tmp_path / "report.html", "Title", build_report_sections(ComparisonResult(results, at=[30])))
    page = inspect_in_chromium(tmp_path / "report.html")
    assert len(page["images"]) == 3
    assert all(page["images"])
    assert (page["fetched"], page["overflow"], set(page["links"])) == (0, 0, {True})
    for expected in (
        f"{MARKUP_LABEL} beats constant",
        "by episode",
        "by step",
        "by second",
        "do not vary",
        "gymnasium 1.",
    ):
        assert expected in page["text"]
    assert f"{results[0].series.get_training_seed(0)} to {results[0].series.get_training_seed(5)}" in page["text"]
    assert not re.search(r"\b(nan|inf|None)\b", page["text"])


def test_many_pairs_are_summarized_with_one_line_per_winner():
    scores = {"best": 200, "good": 100, "a": 0, "b": 0, "c": 0, "d": 0}
    results = [make_result_from_returns(label, np.arange(8)[:, None] + score) for label, score in scores.items()]
    assert build_terminal_sections(ComparisonResult(results))[0].parts[1].splitlines() == [
        "best beats good; a; b; c; d.",
        "good beats a; b; c; d.",
        "No significant difference in 6 of the 15 pairs.",
    ]
