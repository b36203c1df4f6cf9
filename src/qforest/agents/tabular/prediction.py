"""Model-free prediction: estimate the state values of a given policy from its episodes."""

from typing import Any

from qforest._core.arrays import Floats
from qforest.agents.tabular.base import TabularAgent
from qforest.envs.loading import Env, open_env
from qforest.policy import Policy
from qforest.tabular.learner import Method
from qforest.tabular.mdp import extract_model
from qforest.tabular.outcomes import Labels
from qforest.tabular.policies import read_policy_table, tabulate_policy
from qforest.tabular.settings import ReturnSettings, TDSettings


def monte_carlo_prediction(
    env: str | Env, policy: Any = None, *, episodes: int, gamma: float = 1.0, seed: int | None = None, **settings: Any
) -> Floats:
    """Estimate V for each observation as the mean return that follows it (Sutton and Barto, section 5.1).

    Parameters
    ----------
    env : str or gymnasium.Env
        An environment with discrete observations, or its name.
    policy : array, Policy or callable, optional
        A policy table, or a function of `(observation, info)`. By default, uniformly random actions.
    episodes : int
        The number of episodes to sample.
    gamma : float, default 1
        The discount factor.
    seed : int, optional
        Fixes the result.
    **settings
        `alpha` replaces the sample mean with a constant step size. `first_visit=False` selects every-visit updates.

    Returns
    -------
    numpy.ndarray
        The value of each observation. With several features, the last one varies fastest.
    """
    return _MonteCarloPredictor.estimate_values(env, policy, episodes, seed=seed, gamma=gamma, **settings)


def td_prediction(
    env: str | Env, policy: Any = None, *, episodes: int, gamma: float = 1.0, seed: int | None = None, **settings: Any
) -> Floats:
    """Estimate V for each observation by TD(0) (Sutton and Barto, section 6.1).

    Parameters
    ----------
    env, policy, episodes, gamma, seed
        As for `monte_carlo_prediction`.
    **settings
        `alpha` sets a constant step size.

    Returns
    -------
    numpy.ndarray
        The value of each observation. With several features, the last one varies fastest.
    """
    return _TDPredictor.estimate_values(env, policy, episodes, seed=seed, gamma=gamma, **settings)


class _Predictor[SettingsT: TDSettings](TabularAgent[SettingsT]):
    """A tabular agent that follows a given policy: the learner's `policy_weights`, or else `_policy_function`."""

    name = "prediction"

    _policy_function: Any = None

    @classmethod
    def estimate_values(cls, env: str | Env, policy: Any, episodes: int, **kwargs: Any) -> Floats:
        with open_env(env) as env:
            predictor = cls(env, **kwargs)
            weights = predictor._learner.policy_weights
            if predictor.compiled and (isinstance(policy, Policy) or not callable(policy)):
                weights[:] = tabulate_policy(extract_model(env), policy)[: len(weights)]
            elif callable(policy):  # it may be stochastic or stateful, so it is called at every step
                predictor._policy_function = policy
            elif policy is not None:
                weights[:] = read_policy_table(policy, Labels("state", range(len(weights))), weights.shape[1])
            return predictor.learn(episodes=episodes).q[:, 0]

    def act(self, observation: Any, info: Any = None) -> Any:
        action = super().act(observation, info)  # records the state that the next update applies to
        return action if self._policy_function is None else self._policy_function(observation, info)

    def _has_custom_step(self) -> bool:
        return self._policy_function is not None


class _MonteCarloPredictor(_Predictor[ReturnSettings]):
    method = Method.MONTE_CARLO_PREDICTION
    settings_type = ReturnSettings


class _TDPredictor(_Predictor[TDSettings]):
    method = Method.TD_PREDICTION
    settings_type = TDSettings
