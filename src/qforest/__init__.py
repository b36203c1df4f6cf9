"""Reinforcement learning with online random forests."""

import lazy_loader

from qforest.envs.registration import register_with_gymnasium

__version__ = "0.2.0"

# Each name in __init__.pyi is imported on first use, so that `import qforest` and `qforest --help` start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_with_gymnasium()
