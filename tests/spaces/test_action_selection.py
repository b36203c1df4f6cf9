import numpy as np
from scipy import special, stats

from qforest._core.jit import kernel
from qforest._core.rng import make_stream
from qforest.spaces.action_selection import sample_softmax_action


@kernel
def count_softmax_actions(stream, values, allowed, temperature, sample_count):
    counts = np.zeros(len(values), np.int64)
    for _ in range(sample_count):
        counts[sample_softmax_action(stream, values, allowed, temperature)] += 1
    return counts


def test_softmax_actions_have_the_softmax_probabilities_of_the_allowed_ones():
    values, allowed = np.float32([1001, 1009, 1000, 1004, 1002]), np.array([True, False, True, True, True])
    counts = count_softmax_actions(make_stream(0, "agent"), values, allowed, 2.0, 20_000)
    expected = 20_000 * special.softmax(values[allowed].astype(float) / 2)
    assert counts[~allowed] == 0
    assert stats.chisquare(counts[allowed], expected).pvalue > 0.01
