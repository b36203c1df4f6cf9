"""Exploration under sparse rewards: in an observation that recurs within an episode, take the least tried action.

Without rewards the action values are nearly flat, and a greedy policy cycles. Counting the actions of each observation
(the rotor-router walk of Priezzhev et al., 1996) leaves a cycle at once, and covers a maze sooner than random steps.
"""

from qforest._core.arrays import Flags, Ints, Record
from qforest._core.jit import noinline
from qforest._core.rng import sample_uniform
from qforest.agents.replay_buffer import ReplayBuffer, are_rows_equal, get_newest_id, get_oldest_id, get_row_index

_MAX_LAG = 256


@noinline
def select_least_tried_action(
    buffer: ReplayBuffer, episode_steps: int, greedy: int, mask: Flags, counts: Ints, stream: Record
) -> int:
    """Return the allowed action that this episode has tried least in the newest observation. `counts` is scratch.

    A tie goes to `greedy`, so it is returned in an observation that is new. Other ties are broken at random.
    """
    newest_id, rows = get_newest_id(buffer), buffer.rows
    counts[:], x = 0, rows.x[get_row_index(buffer, newest_id)]
    for row_id in range(max(newest_id - min(episode_steps, _MAX_LAG), get_oldest_id(buffer)), newest_id):
        row = get_row_index(buffer, row_id)
        counts[rows.transitions[row].action] += are_rows_equal(rows.x[row], x)
    selected, min_key = greedy, float(counts[greedy])
    for action in range(len(counts) if min_key else 0):
        key = counts[action] + sample_uniform(stream)
        if mask[action] and key < min_key:
            selected, min_key = action, key
    return selected
