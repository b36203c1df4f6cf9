import numba
import numpy as np
import pytest
from scipy import stats

from qforest._core import rng


def draw_samples(sampler, count=100_000):
    @numba.njit
    def fill_samples(stream, values):
        for index in range(len(values)):
            values[index] = sampler(stream)

    values = np.empty(count)
    fill_samples(rng.make_stream(0, "test"), values)
    return values


def test_bits_match_the_splitmix64_reference_sequence():
    stream = np.array([(1234567,)], rng.STREAM_DTYPE)[0]
    sample_bits = numba.njit(lambda stream: rng.sample_bits(stream))
    assert [sample_bits(stream) for _ in range(3)] == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize(("sampler", "distribution"), [(rng.sample_uniform, "uniform"), (rng.sample_normal, "norm")])
def test_samples_pass_the_kolmogorov_smirnov_test(sampler, distribution):
    assert stats.kstest(draw_samples(sampler), distribution).pvalue > 0.01


def test_poisson_frequencies_match_the_pmf():
    frequencies = np.bincount(draw_samples(rng.sample_poisson).astype(int), minlength=8) / 100_000
    assert frequencies == pytest.approx(stats.poisson.pmf(range(8), 1), abs=0.004)


def test_each_purpose_and_the_env_get_distinct_streams():
    seeds = 0, rng.derive_seed_sequence(0, "agent"), rng.derive_seed_sequence(0, "forest")
    generators = [np.random.default_rng(seed) for seed in seeds]
    assert len({generator.random() for generator in generators}) == 3
