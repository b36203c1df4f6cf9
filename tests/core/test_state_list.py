"""The list of states that kernels index."""

import numpy as np
import pytest

from qforest._core.state_list import make_state_list


def test_states_with_different_native_types_are_rejected():
    with pytest.raises(TypeError, match="must have the type"):
        make_state_list([(np.zeros(2, np.float32),), (np.zeros(2, np.float64),)])
