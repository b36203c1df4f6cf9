import numpy as np

from qforest.training import history
from qforest.training.history import History


def test_history_counts_all_episodes_and_stores_the_latest(monkeypatch, tmp_path):
    monkeypatch.setattr(history, "MAX_STORED_EPISODES", 4)
    original, restored = History(), History()
    for values in np.arange(1, 13).reshape(4, 3):
        original.extend(values, values, values)
    restored.load_state(*original.serialize())
    for instance in (original, restored):
        assert (len(instance), instance.dropped_count, instance.returns.tolist()) == (12, 8, [9, 10, 11, 12])
        instance.write_csv(tmp_path / "history.csv")
        assert (tmp_path / "history.csv").read_text().splitlines()[1] == "9,9.0,9,9"
    assert len(original._returns) <= 8
