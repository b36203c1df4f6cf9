"""The options that say how to read a log, which `fit` and `evaluate --data` share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cyclopts import Parameter

from qforest.datasets.layout import DatasetLayout


@Parameter(name="*", group="Log options")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LogOptions(DatasetLayout):
    """The layout of a log, in which a list of names is separated by commas, and the discount factor.

    Parameters
    ----------
    gamma
        The discount factor. By default 0.95, a horizon of 20 steps, or more where episodes terminate.
    """

    gamma: float | None = None

    def to_keywords(self) -> dict[str, Any]:
        return vars(self) | {"features": _split_names(self.features), "exclude": _split_names(self.exclude)}


NO_LOG_OPTIONS = LogOptions()


def _split_names(arguments: Sequence[str] | None) -> list[str] | None:
    return [name.strip() for names in arguments or () for name in names.split(",") if name.strip()] or None
