"""Check that an environment's `step` and `reset` sample from the model that is read from it."""

import collections
import contextlib
from typing import Any

import gymnasium
import numpy as np
import scipy

from qforest._core.exceptions import QForestError
from qforest.envs.fingerprint import list_env_layers
from qforest.envs.loading import Env, wrap_env_errors
from qforest.envs.masking import expose_action_mask, find_mask_method
from qforest.spaces.actions import MASK_KEY
from qforest.tabular.outcomes import TransitionModel

_TRUSTED_MODULES = "gymnasium.envs.toy_text.", "qforest.tabular."  # their methods only sample from the model
_MIN_STEPS, _MAX_STEPS = 20_000, 200_000  # of the coverage rollout
_LONG_EPISODE_STEPS = 5_000
_RESET_COUNT = 2_000
_SIGNIFICANCE_LEVEL = 1e-6  # family-wise, over all the frequency tests
_MIN_REWARD_SAMPLES, _MAX_REWARD_Z_SCORE = 30, 7
_REWARD_TOLERANCE = 1e-6  # relative; allows for float32
_RESET_PAIR = -1  # the pair index under which start states are counted

type _TransitionKey = tuple[int, int, bool]  # pair index, next state index, terminated


def verify_model(env: Env, mdp: TransitionModel, check_start: bool) -> None:
    """Raise QForestError if the `step` or `reset` of `env` departs from `mdp`, the model that was read from it."""
    *wrappers, base_env = list_env_layers(env)
    for wrapper in wrappers:
        if names := sorted({"step", "reset"} & vars(wrapper).keys()):
            raise QForestError(f"{names[0]} is replaced on the wrapper {type(wrapper).__name__}. Pass env.unwrapped.")
    custom_methods = [name for name in ("step", "reset") if not _is_trusted(getattr(base_env, name))]
    has_table = hasattr(base_env, "P") and not isinstance(base_env, TransitionModel)
    if custom_methods and not has_table:
        raise QForestError(
            f"{type(base_env).__name__} overrides {custom_methods[0]}, so the model of its base class may not describe "
            "it. Write the changed MDP with FiniteMDP.from_transitions, or train an agent on it."
        )
    can_run = _count_definitions(base_env, "step") and _count_definitions(base_env, "reset")
    if has_table and can_run and (custom_methods or find_mask_method(base_env)):
        render_mode, base_env.render_mode = base_env.render_mode, None
        try:
            # If `step` is a stub, P is the only definition of the MDP.
            with wrap_env_errors("while it was compared with P"), contextlib.suppress(NotImplementedError):
                _ModelChecker(base_env, mdp, check_start).run_checks()
        finally:
            base_env.render_mode = render_mode


def _is_trusted(method: Any) -> bool:
    return str(getattr(method, "__globals__", {}).get("__name__")).startswith(_TRUSTED_MODULES)


def _count_definitions(env: Env, name: str) -> int:
    """Count the definitions of a method on the instance and in the subclasses of `gymnasium.Env`."""
    return sum(name in vars(owner) for owner in (env, *type(env).__mro__) if owner is not gymnasium.Env)


class _ModelChecker:
    """Compares seeded rollouts with the model.

    A `step` that overrides another is presumed to change it: every reachable transition must be observed, with exactly
    a listed reward. Any other `step` passes unless a sample contradicts P, and may add zero-mean noise to the rewards.
    """

    def __init__(self, env: Env, mdp: TransitionModel, check_start: bool) -> None:
        self._env: Any = expose_action_mask(env)
        self._mdp, self._states, self._check_start = mdp, mdp.states, check_start
        self._is_override = _count_definitions(env, "step") > 1 and not _is_trusted(env.step)
        self._action_count = len(mdp.actions)
        pairs, probabilities, next_states, rewards, _, terminated = mdp.outcomes
        states = pairs // self._action_count
        # Entering an absorbing state with no reward is equivalent to termination.
        self._is_absorbing = np.bincount(states, (next_states != states) | (rewards != 0), len(mdp.states)) == 0
        terminated = terminated | self._is_absorbing[next_states]
        self._termination_probabilities = np.bincount(pairs, probabilities * terminated, mdp.allowed.size)
        self._probabilities: dict[_TransitionKey, float] = collections.defaultdict(float)
        self._rewards: dict[_TransitionKey, list[float]] = collections.defaultdict(list)
        transitions = zip(pairs.tolist(), next_states.tolist(), terminated.tolist(), strict=True)
        for transition, probability, reward in zip(transitions, probabilities.tolist(), rewards.tolist(), strict=True):
            self._probabilities[transition] += probability
            self._rewards[transition].append(reward)
        if check_start:
            for state in mdp.start.nonzero()[0].tolist():
                self._probabilities[_RESET_PAIR, state, False] = mdp.start[state]
        self._counts: collections.Counter[_TransitionKey] = collections.Counter()
        self._reward_residuals: dict[int, list[float]] = collections.defaultdict(list)

    def run_checks(self) -> None:
        self._env.reset(seed=0)
        for _ in range(_RESET_COUNT):
            self._reset_env()
        self._run_long_episodes()
        self._run_coverage_rollout()
        self._check_frequencies()
        self._check_mean_rewards()
        if self._is_override and (transition := self._find_unobserved_transition()):
            raise self._make_error(transition[0], f"the overridden step could not be verified in {_MAX_STEPS:,} steps")

    def _run_long_episodes(self) -> None:
        """Take the actions least likely to terminate, to expose a dependence on the episode length."""
        costs = np.where(self._mdp.allowed, self._termination_probabilities.reshape(self._mdp.allowed.shape), np.inf)
        rng, state = np.random.default_rng(0), self._reset_env()
        for _ in range(_LONG_EPISODE_STEPS):
            state = self._step_env(state, int((costs[state] + 1e-9 * rng.random(self._action_count)).argmin()))

    def _run_coverage_rollout(self) -> None:
        """Visit untried pairs, by Q-learning with zero initial costs and unit step costs (Koenig and Simmons, 1993)."""
        costs, state = np.where(self._mdp.allowed, 0, np.inf).tolist(), self._reset_env()
        for _ in range(_MAX_STEPS // _MIN_STEPS):
            for _ in range(_MIN_STEPS):
                action = costs[state].index(min(costs[state]))
                next_state = self._step_env(state, action)
                costs[state][action] = 1 + max(costs[state][action], min(costs[next_state]))
                state = next_state
            if not self._find_unobserved_transition():
                return

    def _reset_env(self) -> int:
        observation, info = self._env.reset()
        state = self._states.number(int(observation))
        transition = _RESET_PAIR, state, False
        if self._mdp.terminal[state] or (self._check_start and transition not in self._probabilities):
            raise self._make_error(_RESET_PAIR, f"it returned {self._states.describe_item(state)}, not a start state")
        self._counts[transition] += 1
        self._check_mask(state, info)
        return state

    def _step_env(self, state: int, action: int) -> int:
        """Check one step and return the next state, which is a start state if the episode has ended."""
        observation, reward, terminated, truncated, info = self._env.step(action)
        pair, next_state = state * self._action_count + action, self._states.number(int(observation))
        transition = pair, next_state, bool(terminated or self._is_absorbing[next_state])
        if transition not in self._probabilities:
            outcome = f"{self._states.describe_item(next_state)} with terminated={bool(terminated)}"
            raise self._make_error(pair, f"step returned {outcome}, which P does not list")
        expected = min(self._rewards[transition], key=lambda listed: abs(listed - reward))
        is_listed = abs(reward - expected) <= _REWARD_TOLERANCE * abs(expected) + 1e-12
        if self._is_override and not is_listed:
            raise self._make_error(pair, f"step returned the reward {reward:g}, and P lists {expected:g}")
        self._counts[transition] += 1
        self._reward_residuals[pair].append(0.0 if is_listed else float(reward) - expected)
        if transition[2] or truncated:
            return self._reset_env()
        self._check_mask(next_state, info)
        return next_state

    def _check_mask(self, state: int, info: Any) -> None:
        mask = info.get(MASK_KEY) if info else None
        if mask is not None and (is_forbidden := self._mdp.allowed[state] & np.logical_not(mask)).any():
            raise QForestError(
                f"The action mask forbids {self._mdp.actions.describe_item(is_forbidden.argmax())} in "
                f"{self._states.describe_item(state)}, but P lists it. Leave forbidden actions out of P, or define "
                "a method action_mask(state)."
            )

    def _find_unobserved_transition(self) -> _TransitionKey | None:
        """Return a transition that was never sampled, from a start state or from a state that was entered."""
        entered = {state for _, state, terminated in self._counts if not terminated}
        entered.update(self._mdp.start.nonzero()[0].tolist())
        reachable = (transition for transition in self._rewards if transition[0] // self._action_count in entered)
        return next((transition for transition in reachable if transition not in self._counts), None)

    def _check_frequencies(self) -> None:
        """Run an exact binomial test on each transition's count, with the Bonferroni correction."""
        pair_counts: collections.Counter[int] = collections.Counter()
        for (pair, _, _), count in self._counts.items():
            pair_counts[pair] += count
        for transition, probability in self._probabilities.items():
            if trials := pair_counts[transition[0]]:
                count, probability = self._counts[transition], min(probability, 1)
                tails = scipy.special.bdtr([count, trials - count], trials, [probability, 1 - probability])
                if 2 * tails.min() * len(self._probabilities) < _SIGNIFICANCE_LEVEL:
                    raise self._make_error(
                        transition[0],
                        f"{self._states.describe_item(transition[1])} followed in {count:,} of {trials:,} samples, "
                        f"but has the probability {probability:.4g}",
                    )

    def _check_mean_rewards(self) -> None:
        """Run a z-test on each pair's residuals. The pooled variance is a floor, in case a rare reward was missed."""
        pooled_variance = np.concatenate(list(self._reward_residuals.values())).var()
        for pair, residuals in self._reward_residuals.items():
            if len(residuals) >= _MIN_REWARD_SAMPLES and any(residuals):
                standard_error = np.sqrt(max(np.var(residuals), pooled_variance) / len(residuals))
                if not abs(bias := np.mean(residuals)) <= _MAX_REWARD_Z_SCORE * standard_error:
                    raise self._make_error(pair, f"the mean reward from step differs from that in P by {bias:+.4g}")

    def _make_error(self, pair: int, detail: str) -> QForestError:
        name = type(self._env.unwrapped).__name__
        if pair == _RESET_PAIR:
            return QForestError(
                f"The start distribution does not describe {name}.reset: {detail}. Correct initial_state_distrib, or "
                "pass start= to FiniteMDP.from_env."
            )
        state, action = divmod(pair, self._action_count)
        return QForestError(
            f"The table P may not describe {name}. For {self._states.describe_item(state)} and "
            f"{self._mdp.actions.describe_item(action)}, {detail}. Put the dynamics in P and let step only "
            "sample from it, or train an agent on the environment."
        )
