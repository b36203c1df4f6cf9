"""Measure elapsed time without the time in which Numba compiles kernels or loads them from its cache."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from numba.core import event


@dataclasses.dataclass
class Stopwatch:
    seconds: float = 0.0


@contextlib.contextmanager
def measure_without_compilation() -> Iterator[Stopwatch]:
    """Yield a stopwatch whose `seconds` is set at the end of the block."""
    stopwatch, start_time = Stopwatch(), time.perf_counter()
    with event.install_listener("numba:compiler_lock", event.TimingListener()) as listener:
        yield stopwatch
    stopwatch.seconds = time.perf_counter() - start_time - (listener.duration if listener.done else 0.0)
