"""Defer KeyboardInterrupt during an agent's update, so that an interrupted run saves a consistent state."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class InterruptGuard(contextlib.AbstractContextManager[Any, None]):
    """While `is_deferring`, a signal only sets `is_pending`. Otherwise it raises KeyboardInterrupt at once."""

    is_deferring = True
    is_pending = False

    def handle_signal(self, *_: object) -> None:
        if not self.is_deferring:
            self.is_deferring = True  # so that a second Ctrl-C cannot interrupt the save that follows
            raise KeyboardInterrupt
        self.is_pending = True

    def allow_interrupts(self, is_allowed: bool = True) -> InterruptGuard:
        """Suspend deferral in a `with` block that runs user code. A generator would cost 1 µs more per episode."""
        self.is_deferring = not is_allowed
        return self

    def __exit__(self, *_: object) -> None:
        self.is_deferring = True


@contextlib.contextmanager
def defer_interrupts() -> Iterator[InterruptGuard]:
    """Raise a pending interrupt at the end of the block. A custom signal handler is not replaced."""
    guard = InterruptGuard()
    candidates = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    with contextlib.ExitStack() as stack:
        for number in candidates:
            if signal.getsignal(number) is signal.default_int_handler:
                signal.signal(number, guard.handle_signal)
                stack.callback(signal.signal, number, signal.default_int_handler)
        yield guard
    if guard.is_pending:
        raise KeyboardInterrupt
