"""The entry point of the `qforest` command: garbage collection, signal handlers and the exit status."""

import gc
import signal
import sys
import traceback

from qforest._core import GC_THRESHOLD
from qforest._core.credentials import redact_message
from qforest.training.interrupts import STOP_SIGNALS

INTERRUPTED_STATUS = 130


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    sys.excepthook = _print_redacted_traceback
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # not every terminal can encode ≤
    for stop_signal in STOP_SIGNALS:  # raise KeyboardInterrupt, so that they save a checkpoint as Ctrl-C does
        if signal.getsignal(stop_signal) == signal.SIG_DFL:
            signal.signal(stop_signal, signal.default_int_handler)
    try:
        from qforest.cli import run_command

        status = run_command(sys.argv[1:])
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), sep="\n", file=sys.stderr)
        status = INTERRUPTED_STATUS
    gc.freeze()  # skips the collection at interpreter exit
    sys.exit(status)


def _print_redacted_traceback(_: object, error: BaseException, __: object) -> None:
    sys.stderr.write(redact_message("".join(traceback.format_exception(error))))


if __name__ == "__main__":
    main()
