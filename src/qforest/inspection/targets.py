"""The targets of an explanation: the whole action, or each component of an autoregressive policy's action.

A target has its own rule list. Its value in one state is a *choice*: an action's index, or a component in its units.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from qforest._core.arrays import Flags, Floats
from qforest.inspection.rules.formatting import escape_name, format_action_names
from qforest.inspection.stage_scores import list_grid_values
from qforest.inspection.states import StateBatch, is_autoregressive, list_discrete_components
from qforest.policy import Policy
from qforest.spaces.actions import ActionComponent, DiscreteActionSpace
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.observations import Feature

_TOLERANCE_FRACTION = 0.05  # of the range of a component's choices
_MIN_TOLERANCE_FRACTION = 1e-6  # of the range between its bounds
_RANGE_QUANTILES = 0.005, 0.995


@dataclasses.dataclass(frozen=True)
class DiscreteTarget:
    name: str  # empty for the whole action
    labels: Sequence[str]
    first_choice: int = 0

    tolerance = 0.0

    def format_choice(self, choice: float) -> str:
        return self.labels[int(choice) - self.first_choice]

    def format_level(self, level: int) -> str:
        return self.labels[level]


@dataclasses.dataclass(frozen=True)
class ContinuousTarget:
    component: ActionComponent
    dtype: np.dtype[np.generic]  # in the environment's action
    tolerance: float  # two choices agree if they differ by at most this
    grid_values: Sequence[float]  # of each level that the policy scores. Empty if it predicts the component directly

    @property
    def name(self) -> str:
        return self.component.name

    def round_choice(self, choice: float) -> float:
        """Round to a power of ten that is at most half the tolerance, or to a bound if that is as near."""
        decimals = -math.floor(math.log10(self.tolerance / 2)) if self.tolerance else 0
        low, high = self.component.low, self.component.high
        rounded = round(choice, min(decimals, 0) if self.component.is_integer else decimals) + 0.0
        return min(low, high, min(max(rounded, low), high), key=lambda option: abs(option - choice))

    def format_choice(self, choice: float) -> str:
        """Return the shortest text that identifies `round_choice(choice)` in the action's dtype.

        A grid value is what the policy selects, so it is shown to a thousandth of the range instead.
        """
        if (rounded := self.round_choice(choice)) != choice and choice in self.grid_values:
            return self.component.format_value(choice).replace(",", "")
        return str(round(rounded)) if self.component.is_integer else str(self.dtype.type(rounded)).removesuffix(".0")

    def format_level(self, level: int) -> str:
        return self.format_choice(self.grid_values[level])


type Target = DiscreteTarget | ContinuousTarget


def list_targets(policy: Policy, states: StateBatch) -> list[Target]:
    """Return a target for each column of `StateBatch.select_choices`. Tolerances depend on the choices in `states`."""
    actions = policy.actions
    if isinstance(actions, DiscreteActionSpace) and not is_autoregressive(policy):
        return [DiscreteTarget("", format_action_names(actions))]
    parts = actions.parts if isinstance(actions, FactoredActionSpace) else ()
    dtypes = [np.dtype(part.dtype) for part in parts for _ in range(part.size)]
    choices, targets = states.select_choices(policy), list[Target]()
    for index, component in enumerate(actions.components):
        if component.is_discrete:
            levels = range(int(component.low), int(component.high) + 1)
            targets.append(DiscreteTarget(component.name, list(map(str, levels)), levels.start))
        else:
            tolerance = _compute_tolerance(component, choices[:, index])
            targets.append(ContinuousTarget(component, dtypes[index], tolerance, list_grid_values(policy, index)))
    return targets


def _compute_tolerance(component: ActionComponent, choices: Floats) -> float:
    """Return a twentieth of the range of `choices`, to one significant digit. The bounds may be much wider."""
    spread = float(np.ptp(np.quantile(choices, _RANGE_QUANTILES)) or np.ptp(choices))
    tolerance = max(_TOLERANCE_FRACTION * spread, _MIN_TOLERANCE_FRACTION * (component.high - component.low))
    tolerance = float(f"{tolerance:.1g}")
    return float(math.floor(tolerance)) if component.is_integer else tolerance


def find_differences(targets: Sequence[Target], choices: Floats, reference_choices: Floats) -> Flags:
    """Return as [..., target] whether the choices differ by more than the tolerance."""
    return np.abs(choices - reference_choices) > [target.tolerance for target in targets]


def compute_constant_agreement(targets: Sequence[Target], choices: Floats) -> float:
    """Return the fraction of the rows of `choices` that agree with the most frequent row in every target."""
    rows, counts = np.unique(choices, axis=0, return_counts=True)
    return float(np.mean(~find_differences(targets, choices, rows[counts.argmax()]).any(axis=1)))


def format_assignment(target: Target, choice: float) -> str:
    """Return an action's name, or text such as "set_point = 21.3" for a component."""
    return f"{escape_name(target.name)} = " * bool(target.name) + target.format_choice(choice)


def describe_tolerance(targets: Sequence[Target]) -> str:
    """Return the tolerance of a single target, a phrase for those of several, or "" if choices must be equal."""
    if not any(target.tolerance for target in targets):
        return ""
    return f"{targets[0].tolerance:g}" if len(targets) == 1 else "a component's tolerance"


def list_rule_features(policy: Policy) -> list[Feature]:
    """Return what a rule can test: the observation's features, then an autoregressive policy's discrete components."""
    components = [policy.actions.components[index] for index in list_discrete_components(policy)]
    chosen_features = [Feature(f"chosen {item.name}", (int(item.low), int(item.high))) for item in components]
    return [*policy.observations.features, *chosen_features]


def make_rule_inputs(policy: Policy, rows: Floats, choices: Floats) -> Floats:
    """Return the values of `list_rule_features`, given the feature `rows` and the `choices` in them."""
    return np.hstack([rows, choices[:, list_discrete_components(policy)]])
