import collections
import dataclasses

import numpy as np
import pytest

from qforest._core.storage import encode_header, flatten_state, restore_state
from qforest._core.storage.schema import _ATTRIBUTES


def test_attribute_is_saved_and_restored_under_its_stored_key():
    cursor = np.zeros(1, [("row_count", np.int64)])[0]
    restore_state({"cursor": cursor}, "agent", {"agent.cursor.rows": np.array(7)})
    assert cursor["row_count"] == 7
    assert flatten_state({"cursor": cursor}, "agent") == {"agent.cursor.rows": 7}


@pytest.mark.parametrize(
    "state",
    [
        {"unlisted": np.zeros(1)},
        collections.namedtuple("Cursor", "unlisted")(np.zeros(1)),
        np.zeros(1, [("unlisted", int)]),
    ],
    ids=["dict", "named tuple", "record"],
)
def test_array_that_is_not_in_the_schema_raises_lookup_error(state):
    with pytest.raises(LookupError, match=r"agent\.cursor\.unlisted has no stored key"):
        flatten_state(state, "agent.cursor")


def test_header_field_that_is_not_in_the_schema_raises_lookup_error():
    with pytest.raises(LookupError, match=r"origin\.unlisted has no stored key"):
        encode_header(dataclasses.make_dataclass("Origin", ["unlisted"])(1), "origin")


def test_no_name_maps_to_two_stored_keys():
    for attributes in _ATTRIBUTES.values():
        names = [name for entry in attributes.items() for name in set(entry)]
        assert len(names) == len(set(names))
