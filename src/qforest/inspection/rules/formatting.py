"""Format rules and values with the user's feature names, levels and units."""

import math
from collections.abc import Sequence

import numpy as np

from qforest._core.formatting import compute_decimal_count
from qforest.inspection.rules.candidates import Projection
from qforest.inspection.rules.fitting import DecisionRule
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.observations import Feature


def format_condition(rule: DecisionRule, features: Sequence[Feature], is_standalone: bool = False) -> str:
    """Return text such as "machine_type is pump and 0.0002 < wear_m ≤ 0.0005", or "" for a list's last rule.

    With `is_standalone`, it includes the conditions that the earlier rules imply.
    """
    stated_path = rule.path if is_standalone else rule.stated_path
    stated_features = {test.projection.feature for test, _ in stated_path}
    bounds: dict[Projection, tuple[float, float]] = {}
    levels: dict[int, set[float]] = {}
    missing_clauses = []
    for (projection, threshold), passed in rule.path:
        if projection.is_blank:
            is_stated = ((projection, threshold), passed) in stated_path
            missing_clauses += [f"{escape_name(features[projection.feature].name)} is {'un' * passed}known"] * is_stated
        elif projection.level is None and ((projection, threshold), passed) in stated_path:
            low, high = bounds.get(projection, (-math.inf, math.inf))
            bounds[projection] = (max(low, threshold), high) if passed else (low, min(high, threshold))
        elif projection.level is not None and projection.feature in stated_features:
            remaining = levels.setdefault(projection.feature, _get_level_codes(features[projection.feature]))
            remaining &= {projection.level} if passed else remaining - {projection.level}
    clauses = missing_clauses + [_format_level_clause(features[index], codes) for index, codes in levels.items()]
    clauses += [_format_range_clause(projection, features, *limits) for projection, limits in bounds.items()]
    return " and ".join(clauses)


def get_code_range(feature: Feature) -> range:
    return range(feature.codes[0], feature.codes[1] + 1) if feature.codes else range(0)


def format_score(terms: Sequence[tuple[int, float]], attribute_names: Sequence[str]) -> str:
    """Return text such as "lowest backlog − 2 × speed" for `(attribute, weight)` terms whose first weight is ±1."""
    if not terms:
        return "the first action"
    (first, sign), *others = terms
    text = "".join(_format_term(sign * weight, attribute_names[attribute]) for attribute, weight in others)
    return f"{'highest' if sign > 0 else 'lowest'} {attribute_names[first]}{text}"


def _format_term(weight: float, name: str) -> str:
    return f" {'+' if weight > 0 else '−'} " + f"{abs(weight):g} × " * (abs(weight) != 1) + name


def format_value(feature: Feature, value: float, digits: int = 10) -> str:
    if not math.isfinite(value):
        return "unknown"
    if feature.levels:
        return escape_name(feature.levels[int(value) - get_code_range(feature).start])
    return str(int(value)) if feature.codes else f"{value:.{digits}g}"


def format_column(values: Sequence[float], digits: int) -> list[str]:
    """Return `values` with a common number of decimals, which gives the largest `digits` significant digits."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0)
    decimals = compute_decimal_count(largest, digits)
    return [f"{value:,.{decimals}f}" if math.isfinite(value) else "" for value in values]


def format_action_names(actions: DiscreteActionSpace) -> list[str]:
    return [escape_name(actions.describe_action(index)) for index in range(actions.count)]


def escape_name(name: str) -> str:
    """Return `name`, quoted if it holds a line break or a terminal's control code."""
    return name if name.isprintable() else repr(name)


def _get_level_codes(feature: Feature) -> set[float]:
    """Return a category's codes. Infinity represents a missing value, since NaN equals nothing in a set."""
    return {*get_code_range(feature), *[math.inf] * feature.may_be_blank}


def _format_level_clause(feature: Feature, codes: set[float]) -> str:
    other_codes = _get_level_codes(feature) - codes
    verb, listed = ("is not", other_codes) if len(other_codes) < len(codes) - 1 else ("is", codes)
    return f"{escape_name(feature.name)} {verb} {' or '.join(format_value(feature, code) for code in sorted(listed))}"


def _format_range_clause(projection: Projection, features: Sequence[Feature], low: float, high: float) -> str:
    name, lower_operator = escape_name(features[projection.feature].name), "<"
    if projection.mix:
        name += _format_term(projection.mix, escape_name(features[projection.second].name))
    if features[projection.feature].codes and (not projection.mix or features[projection.second].codes):
        low, high, lower_operator = np.floor(low) + 1, np.floor(high), "≤"
    if low == high:
        return f"{name} = {low:.15g}"
    if math.isinf(high):
        return f"{name} {'>' if lower_operator == '<' else '≥'} {low:.15g}"
    if math.isfinite(low):
        return f"{low:.15g} {lower_operator} {name} ≤ {high:.15g}"
    return f"{name} ≤ {high:.15g}" + " (or unknown)" * features[projection.feature].may_be_blank
