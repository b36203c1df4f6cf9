"""The provenance of a policy."""

import dataclasses
from collections.abc import Mapping
from typing import Any

_RANKING_ONLY_NOTE = "This policy was cloned from a log or another policy, so its values only rank the actions."
_PRIOR_NOTE = (
    "This policy started from a rule, so its values include an imitation prior: a penalty on the actions that the rule "
    "is unlikely to take."
)


@dataclasses.dataclass(frozen=True)
class PolicyOrigin:
    """A policy's provenance: the algorithm, seed, step count and environment that produced it."""

    agent: str
    seed: int | None = None
    steps: int = 0
    env: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)  # from `get_env_spec`
    uses_masks: bool = False  # whether a mask forbade an action in training
    masked_actions: tuple[int, ...] | None = None  # for a policy from a log, the indices of the actions that it forbade
    has_prior: bool = False  # whether the values include the imitation prior of a warm start

    @property
    def value_notes(self) -> list[str]:
        """A sentence that says what the policy's values are, or none if they are expected returns."""
        return [_RANKING_ONLY_NOTE] if self.agent in ("imitation", "rules") else [_PRIOR_NOTE] * self.has_prior
