"""Random number generation for kernels, with SplitMix64 (Steele, Lea and Flood, 2014).

A stream is a record that holds one generator's state, so it is saved with its agent and there is no global state.
"""

import math
import secrets

import numpy as np

from qforest._core.arrays import Ints, Record, Records
from qforest._core.exceptions import validate_count
from qforest._core.jit import inline

STREAM_DTYPE = np.dtype([("state", np.uint64)])

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def resolve_seed(seed: int | None) -> int:
    """Return `seed` after validating it or, for None, a random seed of at most nine digits."""
    return secrets.randbelow(10**9) if seed is None else validate_count("seed", seed)


def derive_seed_sequence(seed: int, purpose: str) -> np.random.SeedSequence:
    """Return a seed sequence that is independent of those for any other `purpose`, and of `env.reset(seed=seed)`."""
    return np.random.SeedSequence(seed, spawn_key=tuple(purpose.encode()))


def make_streams(seed: int, purpose: str, count: int) -> Records:
    """Return an array of `count` independent streams."""
    return derive_seed_sequence(seed, purpose).generate_state(count, np.uint64).view(STREAM_DTYPE)


def make_stream(seed: int, purpose: str) -> Record:
    return make_streams(seed, purpose, 1)[0]


@inline
def sample_bits(stream: Record) -> np.uint64:
    """Advance `stream` and return 64 random bits."""
    stream.state += _INCREMENT
    mixed = stream.state
    mixed = (mixed ^ (mixed >> np.uint64(30))) * _MULTIPLIERS[0]
    mixed = (mixed ^ (mixed >> np.uint64(27))) * _MULTIPLIERS[1]
    return mixed ^ (mixed >> np.uint64(31))


@inline
def sample_uniform(stream: Record) -> float:
    """Return a uniform sample from [0, 1)."""
    return float(np.int64(sample_bits(stream) >> np.uint64(11))) * 2.0**-53


@inline
def sample_integer(stream: Record, limit: int) -> int:
    """Return a uniform integer from [0, `limit`)."""
    return int(sample_uniform(stream) * limit)


@inline
def sample_normal(stream: Record) -> float:
    """Return a standard normal sample, by the Box-Muller transform."""
    return math.sqrt(-2 * math.log(1 - sample_uniform(stream))) * math.cos(2 * math.pi * sample_uniform(stream))


@inline
def sample_gumbel(stream: Record) -> float:
    """Return a standard Gumbel sample, by inverting the CDF at a point of the open interval (0, 1)."""
    return -math.log(-math.log(max(sample_uniform(stream), 2.0**-54)))


def _compute_poisson_quantiles(size: int) -> Ints:
    """Return the inverse CDF of Poisson(1) at the midpoints of `size` equal intervals."""
    cumulative = np.cumsum([1 / (math.e * math.factorial(count)) for count in range(10)])
    return np.searchsorted(cumulative, (np.arange(size) + 0.5) / size).astype(np.uint8)


_POISSON_BITS = 12
_POISSON_QUANTILES = _compute_poisson_quantiles(2**_POISSON_BITS)


@inline
def sample_poisson(stream: Record) -> int:
    """Return a Poisson(1) sample by table lookup. Each count's probability is within 1/4096 of the exact one."""
    return _POISSON_QUANTILES[sample_bits(stream) >> np.uint64(64 - _POISSON_BITS)]


@inline
def shuffle_in_place(stream: Record, items: Ints) -> None:
    """Permute `items` uniformly, by the Fisher-Yates shuffle."""
    for index in range(len(items) - 1, 0, -1):
        swap_index = sample_integer(stream, index + 1)
        items[index], items[swap_index] = items[swap_index], items[index]
