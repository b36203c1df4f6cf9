"""The command line that continues a run of `qforest train` that stopped early."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qforest._core.credentials import redact_arguments
from qforest._core.exceptions import MetricError
from qforest._core.key_values import parse_key_values

if TYPE_CHECKING:
    from qforest.agents.base import Agent


@dataclasses.dataclass(frozen=True)
class ResumeCommand:
    """The arguments of a run of `agent` that its file does not hold."""

    agent: Agent[Any]
    env: str | None
    env_arguments: Sequence[str]
    options: Mapping[str, object]  # by name. None omits the option
    baselines: Sequence[str]
    metrics: Sequence[str]
    warm_start: str | None
    end_step: int | None  # of the step budget

    def list_arguments(self, error: BaseException) -> list[str]:
        """Return the command, without `--resume`, for a run that `error` stopped. It omits a metric that caused it."""
        invalid_keys = error.keys if isinstance(error, MetricError) else ()
        metrics = [key for key in self.metrics if key not in invalid_keys]
        remaining_steps = (self.end_step or 0) - self.agent.steps
        return [
            *filter(None, ["qforest", "train", self.env]),
            *map(_format_env_option, self.env_arguments),
            *(f"--{name}={value}" for name, value in self.options.items() if value is not None),
            *(f"--baseline={source}" for source in self.baselines),
            *(f"--metric={key}" for key in metrics),
            *["--no-metric"] * bool(self.agent.history.metric_keys and not metrics),
            *[f"--steps={remaining_steps}"] * (remaining_steps > 0),
            *[f"--warm-start={self.warm_start}"] * self.agent.is_imitating,
        ]


def _format_env_option(pair: str) -> str:
    """Return the `--env-arg` option as it was typed, or with a placeholder for each credential in it."""
    ((key, value),) = parse_key_values([pair]).items()
    redacted = redact_arguments({key: value})[key]
    return f"--env-arg={pair}" if redacted == value else f"--env-arg={key}={redacted}"
