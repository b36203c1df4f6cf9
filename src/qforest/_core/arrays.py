"""Type aliases for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Flags = NDArray[np.bool_]
type Arrays = dict[str, NDArray[Any]]
# Kernels access the fields of structured arrays as attributes, which NumPy's types cannot express.
type Record = Any
type Records = Any
