"""ForestQ's regression targets, as pure functions: the λ-return, the action-gap penalty and value clipping."""

from qforest._core.jit import inline


@inline
def compute_lambda_return(
    reward: float, gamma: float, trace_decay: float, next_return: float, next_value: float, terminated: bool
) -> float:
    """Return G = r + γ (λ G' + (1 − λ) max Q(s', ·)), the target of Peng's Q(λ) (Peng and Williams, 1996)."""
    return reward + (0.0 if terminated else gamma * (trace_decay * next_return + (1 - trace_decay) * next_value))


@inline
def compute_action_gap(state_value: float, action_value: float, max_gap: float) -> float:
    """Return the action gap V(s) − Q(s, a), limited to `max_gap`."""
    return min(state_value - action_value, max_gap)


@inline
def apply_gap_penalty(target: float, action_gap: float, gap_penalty: float) -> float:
    """Return `target` − α (V(s) − Q(s, a)), the advantage learning operator (Bellemare et al., 2016).

    At its fixed point, the maximum Q-value is unchanged and every action gap is multiplied by 1 / (1 − α).
    """
    return target - gap_penalty * action_gap


@inline
def compute_return_bounds(min_reward: float, max_reward: float, gamma: float, step_count: int) -> tuple[float, float]:
    """Return `(min_return, max_return)`: the extreme rewards times the horizon, which `step_count` limits."""
    horizon = 1 / max(1 - gamma, 1 / step_count)
    return min(min_reward, 0.0) * horizon, max(max_reward, 0.0) * horizon


@inline
def clip_value(value: float, min_return: float, max_return: float) -> float:
    """Return `value` clipped to the feasible returns, as Hindsight Experience Replay does (Andrychowicz et al., 2017).

    Linear leaves extrapolate on outliers, and bootstrapping from such a value could diverge.
    """
    return min(max(value, min_return), max_return)
