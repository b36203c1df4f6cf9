"""The rules by which periodic evaluation selects a policy, and its resumable state."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from qforest._core.arrays import Arrays, Floats
from qforest._core.storage import FORMAT_VERSION
from qforest._core.storage.validation import StoredArrays, validate_contents
from qforest.policy import Policy
from qforest.training.history import History
from qforest.training.statistics import MeanEstimate

_BEST_PREFIX = "best."  # of the stored keys of the best policy, unless it is the file's own policy
_MIN_STANDARD_ERRORS = (
    2.5  # for any sample size: Student's test on the few pairs of long episodes would miss a collapse
)
_TRAINING_WINDOW_EPISODES = 20


@dataclasses.dataclass(frozen=True)
class PolicySnapshot:
    """A snapshot of the greedy policy, with its returns on the first validation seeds."""

    policy: Policy
    returns: Floats = dataclasses.field(default_factory=lambda: np.empty(0))
    step_limit: int | None = None  # if it stopped one of those episodes

    @property
    def steps(self) -> int:
        return self.policy.origin.steps

    def compute_leads(self, returns: Floats) -> Floats:
        """Return this policy's returns minus `returns`, on the validation seeds that both have."""
        shared_count = min(len(self.returns), len(returns))
        return self.returns[:shared_count] - returns[:shared_count]

    def is_preferred_to_last(self, fresh_leads: Floats, history: History) -> bool:
        """Return whether to save this policy in place of the last one, given its leads over that one on new seeds.

        Training usually improves a policy, so the lead must be clear. Where there is other evidence of a collapse, a
        tie suffices: a policy that fails in half of its episodes often ties in the few that the allowance covers.
        """
        has_collapsed = has_training_return_fallen(history, self.steps)
        if len(fresh_leads) < 2 and history.evaluations:
            has_collapsed |= _is_clearly_positive(self.compute_leads(history.evaluations[-1].returns))
        return bool(fresh_leads.sum() >= 0) if has_collapsed else _is_clearly_positive(fresh_leads)


@dataclasses.dataclass
class SelectionState:
    """What `EvaluationCallback` keeps on the agent, so that a resumed run equals an uninterrupted one."""

    due_step: int = 0  # 0 until an agent first trains with the callback
    spent_steps: int = 0
    episode_length: int = 0  # the mean in the last evaluation
    best: PolicySnapshot | None = None
    selected_until_step: float = -1  # up to this training step, `best` replaces the agent's latest policy

    def get_selected_policy(self, steps: int) -> Policy | None:
        """Return the policy that replaces the latest one of an agent that has trained for `steps`, if any."""
        return self.best.policy if self.best and steps <= self.selected_until_step else None

    def update_best(self, latest: PolicySnapshot, *, is_forced: bool) -> None:
        """Replace `best` with `latest` if that is clearly better, or has the same returns, or `is_forced`.

        A lead within the noise would also promote the policy at the onset of a collapse, whose loss is still small.
        Until the next evaluation, a checkpoint gets `best` only if it is clearly better than `latest`.
        """
        leads = self.best.compute_leads(latest.returns) if self.best and not is_forced else np.empty(0)
        if not leads.any() or _is_clearly_positive(-leads):
            self.best = latest
        self.selected_until_step = math.inf if _is_clearly_positive(leads) else -1

    def clear_selection(self) -> None:
        """Make the latest policy the agent's own again. Call it when that changes without a training step."""
        self.selected_until_step = -1

    def serialize(self, saved_policy: Policy) -> tuple[dict[str, Any], Arrays]:
        """Return the header's `training.selection` and the arrays, for a file whose policy is `saved_policy`."""
        header = {"due_step": self.due_step, "spent_steps": self.spent_steps, "episode_length": self.episode_length}
        if not (best := self.best):
            return header, {}
        arrays = {} if best.steps == saved_policy.origin.steps else best.policy.serialize()[1]
        best_header = {"steps": best.steps, "returns": best.returns.tolist(), "step_limit": best.step_limit}
        return header | {"best": best_header}, {_BEST_PREFIX + key: array for key, array in arrays.items()}

    @classmethod
    def deserialize(cls, header: Mapping[str, Any], arrays: Arrays, saved_policy: Policy, steps: int) -> Self:
        """Invert `serialize`, for an agent that has trained for `steps`."""
        state = cls(header["due_step"], header["spent_steps"], header["episode_length"])
        if best := header.get("best"):
            policy = saved_policy
            if best["steps"] != saved_policy.origin.steps:
                policy = _read_best_policy(saved_policy, best["steps"], arrays)
            state.best = PolicySnapshot(policy, np.array(best["returns"], np.float64), best["step_limit"])
            state.selected_until_step = steps if saved_policy.origin.steps < steps else -1
        return state


def has_training_return_fallen(history: History, since_step: int) -> bool:
    """Return whether the latest training episodes are clearly worse than the last ones up to `since_step`."""
    returns, index = history.returns, int(history.steps.searchsorted(since_step, "right"))
    count = min(_TRAINING_WINDOW_EPISODES, index, len(returns) - index)
    return _is_clearly_positive(returns[index - count : index] - returns[len(returns) - count :])


def _is_clearly_positive(differences: Floats) -> bool:
    estimate = MeanEstimate(differences)
    return estimate.mean > _MIN_STANDARD_ERRORS * estimate.standard_error


def _read_best_policy(saved_policy: Policy, steps: int, arrays: Arrays) -> Policy:
    """Return the policy under `_BEST_PREFIX`, which has the spaces of `saved_policy`."""
    header = saved_policy.serialize()[0]
    header["origin"]["steps"] = steps
    items = ((key.removeprefix(_BEST_PREFIX), array) for key, array in arrays.items() if key.startswith(_BEST_PREFIX))
    validate_contents({"format": FORMAT_VERSION, **header}, best_arrays := StoredArrays(items))
    return Policy.deserialize(header, best_arrays)
