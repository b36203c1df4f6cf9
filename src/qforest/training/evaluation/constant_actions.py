"""Select the best constant action with a bounded number of episodes: by enumeration, or by coordinate search."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qforest.spaces.actions import MAX_ACTIONS, ActionComponent, ActionSpace, DiscreteActionSpace
from qforest.training.evaluation.result import Evaluation
from qforest.training.evaluation.rollout import encode_components

type _Candidate = tuple[float, ...]  # the value of each component, in the user's units
type _ActionEvaluator = Callable[[Any, int], Evaluation]  # takes a stored action and an episode count

_BUDGET_FACTOR = 3  # the selection takes about this many times the episodes of one evaluation
_MAX_ENUMERATED_ACTIONS, _MIN_ENUMERATION_EPISODES = 100, 3
_GRID_FRACTIONS = 0.5, 0.0, 1.0, 0.25, 0.75  # of a component's range
_STEP_FRACTIONS = tuple(2.0**-power for power in range(3, 9))  # from half of the grid's spacing, to 1/256


def evaluate_best_constant(actions: ActionSpace, evaluate_action: _ActionEvaluator, episode_count: int) -> Evaluation:
    """Select the constant action with the highest mean on the first episodes, and evaluate it on `episode_count`."""
    if isinstance(actions, DiscreteActionSpace) and actions.count <= _MAX_ENUMERATED_ACTIONS:
        results = _enumerate_actions(actions, evaluate_action, episode_count)
    else:
        results = _search_components(actions, evaluate_action, episode_count)
    best_action, result = max(results, key=lambda pair: pair[1].mean)
    return result if result.episodes == episode_count else evaluate_action(best_action, episode_count)


def _enumerate_actions(
    actions: DiscreteActionSpace, evaluate_action: _ActionEvaluator, episode_count: int
) -> Iterator[tuple[int, Evaluation]]:
    """Yield each action with its result."""
    selection_count = max(_MIN_ENUMERATION_EPISODES, _BUDGET_FACTOR * episode_count // actions.count)
    for index in range(actions.count):
        yield index, evaluate_action(index, min(selection_count, episode_count))


def _search_components(
    actions: ActionSpace, evaluate_action: _ActionEvaluator, episode_count: int
) -> Iterator[tuple[Any, Evaluation]]:
    """Yield each distinct stored action of a coordinate search with its result, for at most `MAX_ACTIONS` actions."""
    components = actions.components
    grid_count = len(_GRID_FRACTIONS) + sum(len(_get_grid_values(component)) for component in components)
    refinement_count = min(2 * len(_STEP_FRACTIONS) * len(components), episode_count)
    candidate_count = min(grid_count + refinement_count, MAX_ACTIONS)
    selection_count = min(math.ceil(_BUDGET_FACTOR * episode_count / candidate_count), episode_count)
    means: dict[_Candidate, float] = {}
    for candidate in _generate_candidates(components, means):
        if candidate not in means and len(means) < candidate_count:
            action = encode_components(actions, np.array(candidate))
            result = evaluate_action(action, selection_count)
            means[candidate] = result.mean
            yield action, result


def _generate_candidates(
    components: Sequence[ActionComponent], means: Mapping[_Candidate, float]
) -> Iterator[_Candidate]:
    """Yield the points of a coordinate search. The caller adds the mean return of each to `means` before the next.

    The first points move all components together, which finds the optima that a shared cost hides from a change of one
    component. Then each component in turn takes its grid values, and then ever smaller steps from its best value.
    """
    for fraction in _GRID_FRACTIONS:
        yield tuple(_shift_value(component, component.low, fraction) for component in components)
    for step in (None, *_STEP_FRACTIONS):
        for index, component in enumerate(components):
            best = max(means, key=means.__getitem__)
            values = _get_grid_values(component) if step is None else _get_neighbors(component, best[index], step)
            yield from ((*best[:index], value, *best[index + 1 :]) for value in values)


def _get_grid_values(component: ActionComponent) -> Sequence[float]:
    """Return every level of a discrete component, since levels may be unordered, or else evenly spaced values."""
    if component.is_discrete:
        return range(int(component.low), int(component.high) + 1)
    return [_shift_value(component, component.low, fraction) for fraction in _GRID_FRACTIONS]


def _get_neighbors(component: ActionComponent, value: float, step: float) -> Sequence[float]:
    """Return the adjacent levels of a discrete component, or else the values at the fraction `step` of its range."""
    if component.is_discrete:
        return max(value - 1, component.low), min(value + 1, component.high)
    return _shift_value(component, value, -step), _shift_value(component, value, step)


def _shift_value(component: ActionComponent, value: float, fraction: float) -> float:
    """Return the valid value that is nearest to `value` plus `fraction` of the component's range."""
    shifted = min(max(value + fraction * (component.high - component.low), component.low), component.high)
    return round(shifted) if component.is_integer else shifted
