"""Results as HTML in a notebook."""

import numpy as np
import pytest

import qforest
from tests.browser import inspect_in_chromium
from tests.policy.random_policies import make_random_env_policy
from tests.problems import Corridor

MARKUP = "<img src=x><b>rule</b>"


@pytest.mark.usefixtures("in_process_worker")
def test_each_result_renders_with_its_plots_and_keeps_the_users_text_as_text(tmp_path):
    evaluation = qforest.evaluate(lambda *_: 1, Corridor(), 5, baselines={MARKUP: lambda *_: 0})
    comparison = qforest.compare(
        "CartPole-v1", {MARKUP: "random"}, restarts=2, steps=200, at=3, eval_episodes=2, workers=1
    )
    rows = np.random.default_rng(0).random((40, 2))
    explanation = qforest.explain(make_random_env_policy(Corridor()), table=rows, max_rules=1)
    results = evaluation, comparison, explanation, explanation.why(rows[0])
    (page := tmp_path / "notebook.html").write_text(
        f"<body>{''.join(result._repr_html_() for result in results)}</body>"
    )
    rendered = inspect_in_chromium(page)
    assert (rendered["fetched"], len(rendered["images"]) >= 3, all(rendered["images"])) == (0, True, True)
    for text in (f"The policy beats {MARKUP}", f"{evaluation.mean:.2f}", f"{MARKUP}\t2", "Permutation importance"):
        assert text in rendered["text"]
