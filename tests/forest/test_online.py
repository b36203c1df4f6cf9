import pytest

from qforest._core.storage import CorruptFileError
from qforest.forest.online import OnlineForestSettings, check_online_forest, make_online_forest


@pytest.mark.parametrize(("field", "message"), [("mix", "axis-aligned"), ("first", "window must start at 0")])
def test_stored_nodes_that_online_learning_cannot_produce_are_rejected(field, message):
    forest = make_online_forest(OnlineForestSettings(memory_mb=1), 1, 4, 4, 1, seed=0)
    check_online_forest(forest, 1)
    forest.trees.nodes[field][0] = 1
    with pytest.raises(CorruptFileError, match=message):
        check_online_forest(forest, 1)
