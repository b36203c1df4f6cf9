"""`qforest evaluate --data`: off-policy evaluation of a saved policy or a rule on a log."""

import json
from pathlib import Path
from typing import Any

import qforest
from qforest._core.exceptions import QForestError
from qforest._core.progress import track_phase
from qforest.cli.log_options import LogOptions
from qforest.cli.parsing import redirect_stdout_for_json


def evaluate_offline(
    name: str, data: Path | None, options: LogOptions, seed: int, as_json: bool, env_options: dict[str, Any]
) -> None:
    """Print the estimate for the policy or rule `name`. `env_options` need an environment, so none may be set."""
    from qforest.training.rules import load_rule

    if data is None:
        raise QForestError("The log options, such as --action, describe the log that --data names. Add --data LOG.")
    if given := [option for option, value in env_options.items() if value]:
        raise QForestError(f"--data evaluates on a log, with no environment, so it cannot be used with --{given[0]}.")
    with redirect_stdout_for_json(as_json), track_phase(f"Evaluating on {data}"):
        estimate = qforest.evaluate_policy_offline(load_rule(name, "row"), data, seed=seed, **options.to_keywords())
    print(json.dumps(estimate.to_json()) if as_json else estimate)
