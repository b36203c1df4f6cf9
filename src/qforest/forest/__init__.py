"""Decision trees in flat arrays, and their leaf models. This package is independent of environments and rewards."""
