"""The `qforest` command. Each subcommand parses its options, imports and calls the library, and prints."""

import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

import qforest
from qforest._core.credentials import redact_message, register_credentials
from qforest._core.exceptions import QForestError, UserCodeError, format_user_traceback
from qforest._core.progress import enable_progress
from qforest.cli.compare import compare
from qforest.cli.evaluate import evaluate
from qforest.cli.explain import explain
from qforest.cli.export import export
from qforest.cli.fit import fit
from qforest.cli.predict import predict
from qforest.cli.reproduce import reproduce
from qforest.cli.settings import settings
from qforest.cli.solve import solve
from qforest.cli.train import train

USER_ERROR_STATUS = 2

_UNUSED_TOKEN_HINT = " Such a value needs its option before it, as in --env or -o. --help lists them."

app = App(
    name="qforest",
    help=qforest.__doc__,
    version=qforest.__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
for command in (train, evaluate, fit, explain, predict, export, compare, reproduce, solve, settings):
    app.command(command)


def run_command(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    register_credentials(list(arguments))  # before a parsing error can quote one
    for option, key, value in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if option == "--env-arg" and key.isidentifier():  # a space in place of the equals sign
            register_credentials({key: value})
    try:
        with enable_progress():
            app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        error.verbose = False
        hint = _UNUSED_TOKEN_HINT if isinstance(error, UnusedCliTokensError) else ""
        print(f"error: {redact_message(str(error))}{hint}", file=sys.stderr)
        return USER_ERROR_STATUS
    except QForestError as error:
        if isinstance(error, UserCodeError) and (cause := error.__cause__):
            sys.stderr.write(format_user_traceback(cause))
        print(f"error: {redact_message(str(error))}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return USER_ERROR_STATUS
    return 0
