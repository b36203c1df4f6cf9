"""`qforest.explain`: feature importances, counterfactuals and distillation into rules."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from qforest._core.exceptions import QForestError, validate_count
from qforest._core.files import PathLike
from qforest._core.progress import enable_progress, track_phase
from qforest._core.rng import derive_seed_sequence, resolve_seed
from qforest._core.storage import open_qf
from qforest.envs.loading import Env
from qforest.envs.restoring import open_restored_env
from qforest.envs.spec import is_reconstructible
from qforest.inspection.action_maps import compute_action_map, list_map_points
from qforest.inspection.distillation import (
    DistilledRules,
    PolicyDistiller,
    RuleEvaluator,
    list_rule_counts,
    select_best_by_count,
)
from qforest.inspection.explanation import Explanation
from qforest.inspection.probing import compute_permutation_importances, parse_query_features
from qforest.inspection.states import StateBatch, decode_replay_states
from qforest.inspection.targets import list_targets
from qforest.policy import Policy, load, make_policy_type_error

MAX_RULES = 64
_MIN_TABLE_ROWS = 20
_MAX_STATES = 20_000


def explain(
    policy: Policy | PathLike,
    env: str | Env | None = None,
    *,
    table: Any = None,
    encoding: str | None = None,
    replay: bool = False,
    at: Mapping[str, Any] | None = None,
    max_rules: int = 12,
    pairs: bool = True,
    episodes: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Explanation:
    """Compute a policy's permutation importances, and distill it into if-then rules.

    With none of `env`, `table` and `replay`, the states come from the registered training environment, or else from
    the replay buffer.

    Parameters
    ----------
    policy : Policy or path
        The policy, or a `.qf` file.
    env : str or gymnasium.Env, optional
        Take the states from rollouts in this environment, which also evaluates the rules.
    table : path, data frame or matrix, optional
        Take the states from its rows. Its `allowed_ACTION` columns are obeyed.
    encoding : str, optional
        The encoding of `table`, if it is a text file.
    replay : bool
        Take the states from the replay buffer in an agent's file.
    at : mapping, optional
        Feature values, by name, of one decision to explain. The other features take their median or mode.
    max_rules : int
        The maximum number of rules in a list, from 1 to 64.
    pairs : bool
        Whether a rule may test a weighted sum of two features.
    episodes : int, optional
        Episodes that evaluate each rule list. By default 100, or more if they are short and fewer if very long.
    seed : int
        The seed of the first episode, and of all sampling.
    progress : bool
        Whether to show a progress bar.
    """
    path = policy if isinstance(policy, str | os.PathLike) else None
    policy = policy if path is None else load(path)
    if not isinstance(policy, Policy):
        raise make_policy_type_error(policy, "a policy or the path of one")
    if (env is not None) + (table is not None) + replay > 1:
        raise QForestError("Give one source of states: an environment, a table or the replay buffer.")
    if encoding is not None and table is None:
        raise QForestError("--encoding (encoding=) applies only to a table. Pass --table (table=), or omit it.")
    env_spec = policy.origin.env
    has_registered_env = env_spec is not None and is_reconstructible(env_spec) and env_spec["id"] in gymnasium.registry
    uses_env = env is not None or (table is None and not replay and has_registered_env)
    if episodes is not None and not uses_env:
        raise QForestError("--episodes (episodes=) applies only to an environment. Pass --env (env=), or omit it.")
    if (max_rules := validate_count("max_rules", max_rules, minimum=1)) > MAX_RULES:
        raise QForestError(f"max_rules is {max_rules}, and the limit is {MAX_RULES}.")
    query_features, seed = parse_query_features(policy, at or {}), resolve_seed(seed)
    rng = np.random.default_rng(derive_seed_sequence(seed, "explanation"))
    with enable_progress(progress), track_phase("Collecting states") as phase, contextlib.ExitStack() as stack:
        evaluator = None
        if table is not None:
            states, source = _read_table_states(policy, table, encoding), "the table"
            if policy.origin.uses_masks and states.allowed.all():
                source += ", in which no allowed_ACTION column forbids an action"
        elif not uses_env:
            states, source = _read_replay_states(policy, path), "the replay buffer, exploration included"
        else:
            env_instance = stack.enter_context(open_restored_env(env_spec, env))
            evaluator, states = RuleEvaluator.from_policy(policy, env_instance, episodes, seed)
            source = "the policy's own episodes"
        states = states.sample(_MAX_STATES, rng)
        phase.description = "Measuring feature importances"
        targets = list_targets(policy, states)
        ranking = compute_permutation_importances(policy, targets, states, rng)
        distiller = PolicyDistiller(policy, targets, states, ranking, pairs, rng)
        counts, candidates = list_rule_counts(max_rules), list[DistilledRules]()
        for count in counts:
            phase.description, phase.fraction = f"Fitting lists of up to {count} rules", len(candidates) / len(counts)
            candidates.append(distiller.distill_rules(count, evaluator))
    rule_lists = select_best_by_count(candidates)
    maps = [compute_action_map(points, rng) for points in list_map_points(policy, targets, states, ranking)]
    reference = evaluator.reference if evaluator else None
    file_name = None if path is None else Path(path).name
    return Explanation(policy, targets, file_name, states, source, ranking, maps, rule_lists, reference, query_features)


def _read_table_states(policy: Policy, table: Any, encoding: str | None) -> StateBatch:
    rows, allowed = policy.read_states(table, all_allowed=True, encoding=encoding)
    if len(rows) < _MIN_TABLE_ROWS:
        raise QForestError(f"The table has {len(rows)} rows, and an explanation needs at least {_MIN_TABLE_ROWS}.")
    policy.predict(rows)  # reports an invalid cell by its original row, before sampling
    return StateBatch(rows, allowed)


def _read_replay_states(policy: Policy, path: PathLike | None) -> StateBatch:
    if path is None:
        return decode_replay_states(policy, {})
    with open_qf(path) as (_, arrays):
        return decode_replay_states(policy, arrays)
