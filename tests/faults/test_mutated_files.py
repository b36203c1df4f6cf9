import numpy as np
import pytest

import qforest
from qforest import QForestError
from qforest._core.storage import open_qf, write_qf
from tests.faults.mutations import run_mutations
from tests.faults.resource_limits import MEMORY_LIMITS, call_with_limits
from tests.stored.golden_files import STORED_DIRECTORY


def test_mutated_file_loads_or_is_rejected_without_crash_hang_or_oom(tmp_path, is_thorough):
    count = 10_000 if is_thorough else 500
    counts, failures = call_with_limits(MEMORY_LIMITS, run_mutations, range(count), tmp_path)
    print(counts)
    assert not failures
    assert min(counts["opened"], counts["rejected"]) > count / 10


@pytest.mark.parametrize("key", ["agent.cursor.rows", "agent.forest.members.ages", "history.forgotten"])
def test_counter_that_would_overflow_is_rejected(key, tmp_path):
    with open_qf(STORED_DIRECTORY / "format-2" / "rl-orf-agent.qf") as (header, arrays):
        write_qf(tmp_path / "agent.qf", header, arrays | {key: np.full_like(arrays[key], 2**63 - 1)})
    with pytest.raises(QForestError, match="is damaged"):
        qforest.resume(tmp_path / "agent.qf")
