"""Decide whether labels that differ only in letter case are one level ("Pump", "pump") or several ("AA", "Aa")."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from qforest.tables.normalization import is_short_code, normalize_label

_MIN_FREQUENT_FRACTION = 0.1  # of a label's rows, for its other casings to be more than typing errors
_MIN_WORD_ROWS = 3
_MIN_CODE_ROWS = 10
_MIXED_CASE_PATTERN = re.compile(r"[a-z]\S*[A-Z]")

type Casings = Counter[str]  # the row count of each casing of one label


def find_case_collisions(keys: list[str], spellings: Iterable[str], row_counts: Iterable[int]) -> dict[str, Casings]:
    """Return the casings of each label key that has several. The arguments have one entry per distinct spelling."""
    spelling_counts = Counter(keys)
    groups: defaultdict[str, Casings] = defaultdict(Counter)
    for key, spelling, row_count in zip(keys, spellings, row_counts, strict=True):
        if spelling_counts[key] > 1:
            groups[key][normalize_label(spelling)] += row_count
    return {key: casings for key, casings in groups.items() if len(casings) > 1}


def select_case_sensitive_keys(collisions: Mapping[str, Casings]) -> set[str]:
    """Return the label keys whose casings are separate levels."""
    codes = set(filter(is_short_code, collisions))
    frequent = {key for key, casings in collisions.items() if has_frequent_variants(casings)}
    words = {key for key in frequent - codes if _count_variant_rows(collisions[key]) >= _MIN_WORD_ROWS}
    if sum(not has_mixed_case(collisions[key]) for key in words) > 1:  # the whole column was typed inconsistently
        return set()
    has_distinct_codes = any(key in frequent or _count_variant_rows(collisions[key]) >= _MIN_CODE_ROWS for key in codes)
    return words | codes if words or has_distinct_codes else set()


def has_frequent_variants(casings: Casings) -> bool:
    return _count_variant_rows(casings) >= _MIN_FREQUENT_FRACTION * casings.total()


def has_mixed_case(casings: Casings) -> bool:
    """Return whether a casing is none of lower, upper and title case, as in a generated identifier such as "xK9"."""
    return any(map(_MIXED_CASE_PATTERN.search, casings))


def _count_variant_rows(casings: Casings) -> int:
    """Return the count of rows that do not use the most frequent casing."""
    return casings.total() - max(casings.values())
