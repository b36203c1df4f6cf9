"""Model-free tabular control agents. Their update rules are in `qforest.tabular.rules`."""

from typing import Any

import gymnasium
import numpy as np

from qforest._core.exceptions import QForestError
from qforest._core.rng import derive_seed_sequence
from qforest.agents.tabular.base import TabularAgent
from qforest.envs.loading import Env
from qforest.tabular.learner import Method
from qforest.tabular.settings import ControlSettings, MonteCarloSettings, ReturnSettings


class QLearning(TabularAgent[ControlSettings]):
    """Tabular off-policy TD control: it learns the greedy policy's values while it explores.

    Parameters
    ----------
    env, seed, observation_space, action_space
        As for `Agent`. Observations must be discrete.
    **settings
        Hyperparameters. `qforest settings q-learning` lists them.
    """

    name = "q-learning"
    method = Method.Q_LEARNING
    settings_type = ControlSettings


class Sarsa(TabularAgent[ControlSettings]):
    """Tabular on-policy TD control: it learns the values of the ε-greedy policy that it follows.

    Parameters
    ----------
    env, seed, observation_space, action_space
        As for `Agent`. Observations must be discrete.
    **settings
        Hyperparameters. `qforest settings sarsa` lists them.
    """

    name = "sarsa"
    method = Method.SARSA
    settings_type = ControlSettings


class DoubleQLearning(TabularAgent[ControlSettings]):
    """Tabular double Q-learning: one table selects and the other evaluates, to avoid maximization bias.

    Parameters
    ----------
    env, seed, observation_space, action_space
        As for `Agent`. Observations must be discrete.
    **settings
        Hyperparameters. `qforest settings double-q` lists them.
    """

    name = "double-q"
    method = Method.DOUBLE_Q_LEARNING
    settings_type = ControlSettings


class MonteCarloControl(TabularAgent[MonteCarloSettings]):
    """Tabular GLIE Monte Carlo control: it averages complete returns while ε decays.

    Parameters
    ----------
    env, seed, observation_space, action_space
        As for `Agent`. Observations must be discrete.
    **settings
        Hyperparameters. `qforest settings monte-carlo` lists them.
    """

    name = "monte-carlo"
    method = Method.MONTE_CARLO_CONTROL
    settings_type = MonteCarloSettings


class MonteCarloES(TabularAgent[ReturnSettings]):
    """Tabular Monte Carlo with exploring starts: greedy, but from a random state and a random first action.

    Parameters
    ----------
    env, seed, observation_space, action_space
        As for `Agent`. Observations must be discrete.
    **settings
        Hyperparameters. `qforest settings monte-carlo-es` lists them.
    """

    name = "monte-carlo-es"
    method = Method.EXPLORING_STARTS
    settings_type = ReturnSettings

    def _initialize_state(self) -> None:
        super()._initialize_state()
        if self.env_collector and not self.compiled:
            self.env_collector.env = ExploringStartsWrapper(self.env_collector.env)


class ExploringStartsWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Starts each episode from a state that is sampled uniformly from the environment's `start_states`."""

    def __init__(self, env: Env) -> None:
        if not env.has_wrapper_attr("start_states"):
            raise QForestError(
                "Exploring starts needs an environment whose state can be set: a FiniteMDP, or one that lists its "
                'start_states and obeys reset(options={"state": state}). The monte-carlo agent needs neither.'
            )
        super().__init__(env)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        states = self.env.get_wrapper_attr("start_states")
        state = states[np.random.default_rng(derive_seed_sequence(seed, "start")).integers(len(states))]
        return self.env.reset(seed=seed, options={"state": state})
