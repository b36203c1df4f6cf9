import numpy as np
import pytest

import qforest
from tests.policy.export.runners import run_python
from tests.policy.random_policies import POLICY_KINDS, make_random_policy, sample_states


@pytest.mark.parametrize("kind", ["per-item", "enumerated", "mixed", "mixed-grid"])
def test_saved_and_exported_rules_select_the_actions_of_the_rules(kind, tmp_path):
    policy = make_random_policy(*POLICY_KINDS[kind])
    rows, masks = sample_states(policy, 300)
    rules = qforest.explain(policy, table=rows, max_rules=2).rules
    rules.save(tmp_path / "rules.qf")
    actions, _ = run_python(qforest.load(tmp_path / "rules.qf"), tmp_path, rows, masks)
    expected = rules.select_actions(rows, masks) if "mixed" in kind else rules.predict(rows, masks)
    assert np.array_equal(actions, expected)
