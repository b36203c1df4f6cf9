"""Imported by the fork server, so that its children start with Numba imported and ForestQ's kernels loaded."""

import gc

import qforest
from qforest._core import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)
qforest.ForestQ("CartPole-v1").policy()([0, 0, 0, 0])
gc.freeze()  # a collection in a child would copy every page that it scans
