"""Public problems with wide binary observations or sparse rewards. Each imports its package when it is constructed."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TimeLimit

MINATAR_MAX_STEPS = 5_000  # some games never end under a good policy


def make_door_key():
    """Return MiniGrid's DoorKey-5x5 (Chevalier-Boisvert et al., 2023), with its partial view as 147 features."""
    from minigrid.wrappers import ImgObsWrapper

    return FlattenObservation(ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0")))


def make_minatar(game):
    """Return a game of MinAtar (Young and Tian, 2019), with its minimal action set and one feature for each cell."""
    from minatar.gym import BaseEnv

    return FlattenObservation(TimeLimit(BaseEnv(game, use_minimal_action_set=True), MINATAR_MAX_STEPS))


def make_icu_sepsis():
    """Return ICU-Sepsis (Choudhary et al., 2024): 716 states and 25 actions. The return is the survival rate."""
    return gymnasium.make("icu_sepsis:Sepsis/ICU-Sepsis-v2")


class DeepSea(gymnasium.Env):
    """The exploration problem of bsuite (Osband et al., 2020). The observation is a one-hot cell of a square grid.

    Each step descends one row and moves left or right, and which action moves right is fixed at random for each cell.
    Moving right costs 0.01 / `size`, and doing so at every step earns 1. Chance does so with probability 2 ** −size.
    """

    def __init__(self, size=20):
        self.size, self.right_actions = size, np.random.default_rng(size).integers(2, size=(size, size))
        self.observation_space, self.action_space = spaces.Box(0, 1, (size * size,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._get_observation(), {}

    def step(self, action):
        moves_right = action == self.right_actions[self.row, self.column]
        reward = moves_right * ((self.column == self.size - 1) - 0.01 / self.size)
        self.row, self.column = self.row + 1, min(max(self.column + 2 * moves_right - 1, 0), self.size - 1)
        return self._get_observation(), float(reward), self.row == self.size, False, {}

    def _get_observation(self):
        return (np.arange(self.size**2) == self.row * self.size + self.column).astype(np.float32)
