"""Policy selection: a candidate replaces a safer one only on clear evidence."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from qforest.offline.candidates import CLONING, CONSTANT, FOREST, LINEAR, Candidate
from qforest.offline.estimators.base import Gain

MIN_Z_SCORE = 1  # of a one-step candidate over each safer one, in paired standard errors
_MIN_PESSIMISTIC_Z_SCORE = 0.5  # in episodes, of the forest, which already avoids the actions that lack evidence
_MIN_UNCONSTRAINED_Z_SCORE = 3  # in episodes, of a candidate with no pessimism, whose estimate may be biased upward
# A one-sided test at 5%. Above this z-score, a learned policy is preferred to a constant that is not clearly better.
_MIN_HETEROGENEITY = 1.645
# A candidate that is further below its threshold had no real chance of being selected. The margin must exceed the lead
# of a chance winner among equal arms, or the interval would narrow just when that claims a gain.
_ONE_STEP_RIVAL_MARGIN, _EPISODIC_RIVAL_MARGIN = 5, 3
# The kinds of candidates, from the safest. In episodes the forest is safer than the simpler models: its pessimism keeps
# it in the logged states, where an estimate is reliable.
_ONE_STEP_TIERS = (CLONING,), (CONSTANT,), (LINEAR, FOREST)
_EPISODIC_TIERS = (CLONING,), (FOREST,), (LINEAR,), (CONSTANT,)


class Selection(NamedTuple):
    selected: Candidate
    gain: Gain  # its interval allows for the selection
    finalists: list[Candidate]  # the best of each kind, from the safest


def select_candidate(
    candidates: list[Candidate], is_one_step: bool, evaluate_fallback: Callable[[], Candidate]
) -> Selection:
    """Select the best candidate of the last tier that beats every earlier tier, among those that have overlap.

    If none has overlap, the result is the behavior clone, or else that of `evaluate_fallback`.
    """

    def get_threshold(candidate: Candidate, safer: Candidate) -> float:
        """Return the z-score by which `candidate` must lead."""
        if not is_one_step:
            return _MIN_UNCONSTRAINED_Z_SCORE if candidate.kind in (LINEAR, CONSTANT) else _MIN_PESSIMISTIC_Z_SCORE
        # The test of heterogeneity uses every row, and has far more power than a difference of two gains.
        return -MIN_Z_SCORE if safer.kind == CONSTANT and candidate.heterogeneity > _MIN_HETEROGENEITY else MIN_Z_SCORE

    tiers = _ONE_STEP_TIERS if is_one_step else _EPISODIC_TIERS
    finalists = _find_best_candidates(candidates, [(kind,) for tier in tiers for kind in tier])
    eligible = [each for each in _find_best_candidates(candidates, tiers) if each.estimate.has_overlap]
    winners = [
        candidate
        for index, candidate in enumerate(eligible)
        if all(
            candidate.estimate.compute_z_score(safer.estimate) > get_threshold(candidate, safer)
            for safer in eligible[:index]
        )
    ]
    if not winners and finalists[0].kind != CLONING:
        finalists.insert(0, evaluate_fallback())
    selected = winners[-1] if winners else finalists[0]
    margin = _ONE_STEP_RIVAL_MARGIN if is_one_step else _EPISODIC_RIVAL_MARGIN
    rivals = [
        other.estimate
        for other in candidates
        if other is not selected and other.estimate.has_overlap
        if other.estimate.compute_z_score(selected.estimate) > get_threshold(other, selected) - margin
    ]
    return Selection(selected, selected.estimate.compute_interval(rivals), finalists)


def _find_best_candidates(candidates: list[Candidate], tiers: Iterable[tuple[str, ...]]) -> list[Candidate]:
    """Return the best candidate of each tier that has any."""
    groups = ([candidate for candidate in candidates if candidate.kind in tier] for tier in tiers)
    return [max(group, key=_rank_candidate) for group in groups if group]


def _rank_candidate(candidate: Candidate) -> tuple[bool, float]:
    """Return a sort key. It subtracts the standard error, so that a rare action does not win by chance."""
    return candidate.estimate.has_overlap, candidate.estimate.gain - candidate.estimate.standard_error
