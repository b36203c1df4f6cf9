"""ForestQ's hyperparameters."""

import dataclasses

from qforest._core.settings import setting
from qforest.forest.linear import LinearForestSettings


@dataclasses.dataclass(frozen=True)
class ForestQSettings(LinearForestSettings):
    gamma: float | None = setting(None, "The discount factor. Unset, it adapts to the episodes and the run.", 0, 1)
    trace_decay: float = setting(0.7, "λ: 0 gives one-step targets, and 1 gives Monte Carlo returns.", 0, 1)
    gap_penalty: float = setting(0.6, "The fraction of the action gap that is subtracted from a target.", 0, 0.99)
    replay_capacity: int | None = setting(
        None, "The rows that are replayed. Unset, 50,000, and up to 200,000 under noise.", 256, 10**8
    )
    replay_ratio: int = setting(24, "The initial number of transitions replayed per environment step.", 1, 256)
    thin_after: int = setting(40_000, "The step from which the replay ratio decays, down to a quarter.", 1, 10**12)
    recent: float = setting(0.2, "The fraction of replayed blocks that come from the last 2,000 rows.", 0, 1)
    train_every: int = setting(12, "The initial number of environment steps between training updates.", 1, 4096)
    warm_up: int = setting(128, "The number of steps with random actions before learning starts.", 1, 10**9)
    epsilon: float = setting(0.03, "The final ε: the probability of starting a repeated random action.", 0, 1)
    epsilon_start: float = setting(0.3, "The initial ε.", 0, 1)
    epsilon_steps: int = setting(2_000, "The number of steps over which ε decays.", 1, 10**12)
    persistence: float = setting(0.8, "Scales the duration of a random action. At 0, it lasts one step.", 0, 100)
    breaks_cycles: bool = setting(True, "While rewards are sparse, try another action where an observation recurs.")
    caution: float = setting(1.0, "How strongly noise in the returns replaces random actions by a softmax.", 0, 100)
    regularization: bool = setting(True, "Regularize as far as new transitions show that the forest overfits.")
    restarts: bool = setting(True, "After an abrupt drop in returns, replay only newer rows. The forest is kept.")
    averaging: float = setting(0.08, "The window of the policy's Polyak average, as a fraction of the run.", 0, 1)
