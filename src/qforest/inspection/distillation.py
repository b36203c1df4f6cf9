"""Distill a policy into rule lists, on fixed states or iteratively on the rules' own rollouts (VIPER)."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from qforest._core.arrays import Floats
from qforest.envs.loading import Env
from qforest.inspection.items import get_attribute_columns
from qforest.inspection.probing import FeatureImportance, sort_by_target
from qforest.inspection.rules.fitting import RuleTree, count_rules, fit_tree
from qforest.inspection.rules.freezing import freeze_rules
from qforest.inspection.rules.losses import AbsoluteError, ActionCosts, GridCosts, RuleLoss
from qforest.inspection.rules.scores import ItemRegrets, ScoreCosts, fit_candidate_scores
from qforest.inspection.states import (
    Rollouts,
    StateBatch,
    collect_rollouts,
    is_autoregressive,
    list_discrete_components,
)
from qforest.inspection.targets import ContinuousTarget, Target, find_differences, list_rule_features, make_rule_inputs
from qforest.policy import Policy
from qforest.training.evaluation import DEFAULT_EPISODE_COUNT, MAX_EPISODE_STEPS, evaluate
from qforest.training.evaluation.result import Evaluation
from qforest.training.evaluation.rollout import MIN_STEP_LIMIT

_MIN_EVALUATION_STEPS = 3_000  # a short episode has a noisy return, so more of them are run
_SEED_OFFSET = 10**6  # between the seeds for evaluation, for the policy's rollouts and for validation
_ROLLOUT_STEPS = 10_000
_VALIDATION_STEPS = 4_000
_VIPER_ITERATIONS, _MAX_TRAINING_ROWS = 5, 6_000
_REDUCED_VIPER_ITERATIONS, _REDUCED_TRAINING_ROWS = 2, 4_000  # for a per-item policy, or for many targets
_MAX_FULL_BUDGET_TARGETS = 6
_HELD_OUT_FRACTION = 0.25
_MAX_FEATURES = 16
_MAX_SCORE_ATTRIBUTES = 8
_MAX_SCORE_FEATURES = 3  # the shared features over whose ranges candidate scores are fitted
_SCORE_TOLERANCE = 0.01  # in agreement, or as a fraction of the best return's gain over the better baseline


@dataclasses.dataclass(frozen=True)
class DistilledRules:
    trees: Sequence[RuleTree]  # one for each target
    rules: Policy
    agreement: float  # the fraction of held-out states in which every target agrees with the policy
    component_agreement: float  # the mean over the targets, which still ranks lists if there are many
    evaluation: Evaluation | None = None

    @property
    def count(self) -> int:
        """The length of the longest list."""
        return max(map(count_rules, self.trees))

    @property
    def score(self) -> float:
        return self.evaluation.mean if self.evaluation else self.component_agreement

    def to_json(self) -> dict[str, Any]:
        evaluation = self.evaluation.to_json() if self.evaluation else None
        agreements = {"agreement": self.agreement, "component_agreement": self.component_agreement}
        return {"count": self.count, **agreements, "evaluation": evaluation}


@dataclasses.dataclass(frozen=True)
class RuleEvaluator:
    """Runs every rule list on common seeds: one set for validation during VIPER, and another for evaluation."""

    env: Env
    validation_seed: int
    max_steps: int  # an episode may never terminate under a suboptimal rule list
    reference: Evaluation  # of the policy

    @classmethod
    def from_policy(cls, policy: Policy, env: Env, episodes: int | None, seed: int) -> tuple[Self, StateBatch]:
        """Return an evaluator with `policy` as its reference, and the states that the policy visits."""
        reference = evaluate(policy, env, episodes, seed)
        time_limit = (env.spec.max_episode_steps if env.spec else None) or reference.max_steps
        rollouts = collect_rollouts(policy, env, seed + _SEED_OFFSET, _ROLLOUT_STEPS, time_limit or MAX_EPISODE_STEPS)
        episode_count = int(_MIN_EVALUATION_STEPS / np.mean(rollouts.lengths))
        if episodes is None and episode_count > DEFAULT_EPISODE_COUNT:
            reference = evaluate(policy, env, episode_count, seed)
        max_steps = time_limit or max(MIN_STEP_LIMIT, 2 * max(rollouts.lengths))
        return cls(env, seed + 2 * _SEED_OFFSET, max_steps, reference), rollouts.states

    def validate_rules(self, rules: Policy) -> Rollouts:
        step_limit = min(self.max_steps, _VALIDATION_STEPS)
        return collect_rollouts(rules, self.env, self.validation_seed, _VALIDATION_STEPS, step_limit)

    def evaluate_rules(self, rules: Policy) -> Evaluation:
        episodes, seed = self.reference.episodes, self.reference.seed
        return evaluate(rules, self.env, episodes, seed, max_steps=self.max_steps, baselines=False)


class PolicyDistiller:
    """Fits a rule list for each target on `states`, which must be shuffled. The first quarter is held out."""

    def __init__(
        self,
        policy: Policy,
        targets: Sequence[Target],
        states: StateBatch,
        ranking: Sequence[FeatureImportance],
        pairs: bool,
        rng: np.random.Generator,
    ) -> None:
        self.policy, self.targets, self.rng = policy, targets, rng
        self.pairable = range(len(policy.observations.features) if pairs else 0)  # a chosen component is tested alone
        is_expensive = policy.item_layout is not None or len(targets) > _MAX_FULL_BUDGET_TARGETS
        self.iteration_count = _REDUCED_VIPER_ITERATIONS if is_expensive else _VIPER_ITERATIONS
        self.max_rows = _REDUCED_TRAINING_ROWS if is_expensive else _MAX_TRAINING_ROWS
        self.features = list_rule_features(policy)
        self.usable_features = [self._list_usable_features(ranking, index) for index in range(len(targets))]
        held_out_count = int(_HELD_OUT_FRACTION * len(states.rows))
        self.held_out = states.take(slice(held_out_count))
        self.held_out_choices = self.held_out.select_choices(policy)
        training_states = states.take(slice(held_out_count, None))
        if policy.item_layout is not None:
            self.attributes = _list_usable_attributes(policy, ranking)
            items = ItemRegrets.from_states(policy, training_states, self.attributes)
            shared_values = training_states.rows[:, self.usable_features[0][:_MAX_SCORE_FEATURES]]
            self.scores = fit_candidate_scores(items, shared_values)
        self.training_set = self._label_states(training_states)

    def distill_rules(self, max_rules: int, evaluator: RuleEvaluator | None) -> DistilledRules:
        """Return the rule lists. With `evaluator`, they are the best iterate of VIPER (Bastani et al., 2018)."""
        training_set, iterates = self.training_set, []
        if evaluator is None:
            return self._fit_rules(max_rules, training_set)
        for _ in range(self.iteration_count if max_rules > 1 else 1):
            candidate = self._fit_rules(max_rules, training_set)
            rollouts = evaluator.validate_rules(candidate.rules)
            iterates.append((rollouts.mean_return, candidate))
            new_set = self._label_states(rollouts.states.sample(_VALIDATION_STEPS, self.rng))
            training_set = list(map(np.concat, zip(training_set, new_set, strict=True)))
        _, best = max(reversed(iterates), key=lambda pair: pair[0])  # a tie goes to the latest
        return dataclasses.replace(best, evaluation=evaluator.evaluate_rules(best.rules))

    def _list_usable_features(self, ranking: Sequence[FeatureImportance], target_index: int) -> list[int]:
        """Return the features that affect a target, most important first, then the components that precede it."""
        groups = [item.group for item in sort_by_target(ranking, target_index) if item.change_rates[target_index]]
        observed = [group.features[0] for group in groups if not group.is_attribute]
        is_continuous = isinstance(self.targets[target_index], ContinuousTarget)
        earlier_count = sum(is_continuous or index < target_index for index in list_discrete_components(self.policy))
        start = len(self.policy.observations.features)
        return [*observed[:_MAX_FEATURES], *range(start, start + min(earlier_count, _MAX_FEATURES))]

    def _label_states(self, states: StateBatch) -> list[Floats]:
        """Return the inputs of the rules, followed by the labels of each target: costs, or a regression output."""
        if self.policy.item_layout is not None:
            items = ItemRegrets.from_states(self.policy, states, self.attributes)
            return [states.rows, np.column_stack(list(map(items.compute_costs, self.scores)))]
        if not is_autoregressive(self.policy):
            return [states.rows, states.compute_regrets(self.policy)]
        choices, regrets = states.select_choices(self.policy), states.compute_level_regrets(self.policy)
        labels = [regrets.get(index, column) for index, column in enumerate(choices.T)]
        return [make_rule_inputs(self.policy, states.rows, choices), *labels]

    def _make_loss(self, target: Target, labels: Floats) -> RuleLoss[Any]:
        if isinstance(target, ContinuousTarget) and target.grid_values:
            return GridCosts(labels, target.grid_values, target.round_choice)
        if isinstance(target, ContinuousTarget):
            return AbsoluteError(labels, target.round_choice)
        return ActionCosts(labels) if self.policy.item_layout is None else ScoreCosts(labels, self.scores)

    def _fit_rules(self, max_rules: int, training_set: Sequence[Floats]) -> DistilledRules:
        indices = self.rng.permutation(len(training_set[0]))[: self.max_rows]
        rows, *labels = (array[indices] for array in training_set)
        trees = [
            fit_tree(self.features, rows, self._make_loss(target, target_labels), max_rules, usable, self.pairable)
            for target, target_labels, usable in zip(self.targets, labels, self.usable_features, strict=True)
        ]
        rules = freeze_rules(trees, self.policy, rows)
        is_different = find_differences(self.targets, self.held_out.select_choices(rules), self.held_out_choices)
        return DistilledRules(trees, rules, float(np.mean(~is_different.any(axis=1))), float(np.mean(~is_different)))


def _list_usable_attributes(policy: Policy, ranking: Sequence[FeatureImportance]) -> list[int]:
    """Return the indices into `get_attribute_columns` of the most important attributes that are never missing."""
    columns = get_attribute_columns(policy)[:, 0]
    features = [item.group.features[0] for item in ranking if item.group.is_attribute and item.change_rate]
    matches = (
        ~columns["may_be_blank"] & (columns["feature"] == feature) for feature in features[:_MAX_SCORE_ATTRIBUTES]
    )
    return [int(index) for is_match in matches for index in np.flatnonzero(is_match)]


def list_rule_counts(max_rules: int) -> list[int]:
    """Return 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., up to `max_rules`."""
    rule_counts = {base << power for base in (1, 3) for power in range(max_rules.bit_length())}
    return sorted({count for count in rule_counts if count < max_rules} | {max_rules})


def select_best_by_count(candidates: Iterable[DistilledRules]) -> list[DistilledRules]:
    """Return the best candidate for each number of rules, shortest first."""
    ordered = sorted(candidates, key=lambda candidate: (candidate.count, candidate.score))
    return list({candidate.count: candidate for candidate in ordered}.values())


def select_shortest_rules(candidates: Sequence[DistilledRules], reference: Evaluation | None) -> DistilledRules:
    """Return the shortest rule list whose score is within `_SCORE_TOLERANCE` of the best."""
    best_score = max(candidate.score for candidate in candidates)
    scale = abs(best_score - max(baseline.mean for baseline in reference.baselines)) if reference else 1
    return next(candidate for candidate in candidates if candidate.score >= best_score - _SCORE_TOLERANCE * scale)
