"""RL-ORF's hyperparameters, with the paper's symbol for each."""

import dataclasses

from qforest._core.exceptions import QForestError
from qforest._core.settings import Ranges, setting
from qforest.forest.online import OnlineForestSettings

MIN_GAIN_FRACTION = 0.005  # of the mean absolute reward: the default `min_gain`


@dataclasses.dataclass(frozen=True)
class RLORFSettings(OnlineForestSettings):
    trees: int = setting(100, "|M_init|: the initial number of trees per action.", 1, 10_000)
    max_trees: int | None = setting(None, "|M_max|: trees per action after expansion. Unset, twice `trees`.", 1, 20_000)
    expand_at: int = setting(100, "δ: the episode after which the ensembles expand.", 1, 10**12)
    gamma: float = setting(1.0, "γ: the discount factor.", 0, 1)
    epsilon_start: float = setting(0.5, "ε: the initial probability of a random action.", 0, 1)
    epsilon_decay: float = setting(0.99, "ε is multiplied by this after each episode.", 0, 1)
    epsilon: float = setting(0.01, "The minimum ε.", 0, 1)
    replay_capacity: int = setting(10_000, "N_mem: the size of the replay buffer, in rows.", 2, 10**8)
    batch_size: int = setting(32, "N_min: the number of transitions replayed at each step.", 1, 1024)
    ranges: Ranges | None = setting(None, "The range of each feature's thresholds. Unset, its observed range.")
    initial_value: float = setting(0.0, "The prediction of a leaf with no samples.", -1e24, 1e24)
    min_gain: float | None = setting(  # type: ignore[assignment]
        None, f"A split's minimum decrease in standard deviation. Unset, {MIN_GAIN_FRACTION} of the mean |reward|.", 0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expanded_size < self.trees:
            raise QForestError(f"The setting max_trees must be at least trees ({self.trees}), got {self.max_trees}.")

    @property
    def expanded_size(self) -> int:
        """The number of trees per action after expansion."""
        return self.max_trees or 2 * self.trees
