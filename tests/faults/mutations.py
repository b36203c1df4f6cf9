"""Mutation fuzzing: apply one to three random mutations to a stored file, and then load and use it."""

import collections
import contextlib
import copy
import functools
import operator
import random
import traceback
import warnings
from unittest import mock

import numpy as np

import qforest
from qforest import QForestError
from qforest._core.storage import open_qf, write_qf
from qforest.inspection import _read_replay_states
from qforest.policy.export.formats import render_c
from tests.faults.resource_limits import reset_watchdog
from tests.stored.golden_files import STORED_PATHS, read_expected_outputs

INTEGERS = [0, 1, 2, -1, 3, 255, 1024, 2**15 + 5, 10**6, 10**8, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, -1.0, 1e-300, 1e-40, 3e38, -3e38, 1e308, -1e308, np.nan, np.inf]
JSON_VALUES = [
    None,
    True,
    "",
    "x",
    "\ud800",
    "object",
    "V9999999",
    "sarsa",
    "rl-orf",
    "Taxi-v4",
    [],
    {},
    [[]],
    [1] * 99,
    10**400,
]
DTYPES = [np.bool_, np.uint8, np.int16, np.uint32, np.int64, np.uint64, np.float16, np.float32, np.float64]


@functools.cache
def _read_contents(path):
    with open_qf(path) as contents:
        return contents


def _generate_key_paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield *path, key
        yield from _generate_key_paths(child, (*path, key))


def _mutate_header(rng, header, _):
    *path, key = rng.choice(list(_generate_key_paths(header)))
    parent, sample = functools.reduce(operator.getitem, path, header), rng.random()
    if sample < 0.1:
        del parent[key]
    elif sample < 0.2 and isinstance(parent, list):
        parent.append(parent[key])
    else:
        is_number = isinstance(parent[key], int | float | None) and sample < 0.8
        parent[key] = copy.deepcopy(rng.choice(INTEGERS + FLOATS if is_number else JSON_VALUES + INTEGERS[:4]))


def _mutate_values(rng, _, arrays):
    array = arrays[rng.choice([name for name, array in arrays.items() if array.size])]
    value = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else [*INTEGERS, rng.randrange(50)]))
    index = rng.choice([slice(None), rng.randrange(array.size), rng.randrange(min(array.size, 9))])
    if array.dtype == np.bool_:
        array = array.view(np.uint8)
    with np.errstate(over="ignore"):
        array.flat[index] = value.astype(array.dtype)


def _mutate_layout(rng, _, arrays):
    array = np.atleast_1d(arrays.pop(name := rng.choice(list(arrays))))
    variants = [array[:0], array[:-1], array[None], array.ravel(), array.T, np.concatenate([array, array])]
    with np.errstate(all="ignore"):
        variants += [array.astype(rng.choice(DTYPES)), np.empty((2**31, *array.shape[1:-1], 0), array.dtype)]
    if rng.random() < 0.9:
        arrays[name] = rng.choice(variants).copy()


def _mutate_bytes(rng, content):
    """Return `content` with one mutation. Half of them are in the safetensors header of dtypes, shapes and offsets."""
    offset = rng.randrange(rng.choice([8 + int.from_bytes(content[:8], "little"), len(content)]))
    replacement = rng.choice([b"", b"9", b"99999999999", rng.randbytes(1), bytes([content[offset] ^ 1])])
    return content[:offset] + replacement + content[offset + 1 :] * (rng.random() < 0.9)


def mutate_file(seed, target):
    """Write a mutated file to `target`, and return the source's path. 80% of mutants get a valid checksum."""
    rng = random.Random(seed)
    forest_paths = [path for path in STORED_PATHS if path.stem in ("forest-q-agent", "rl-orf-agent")]
    source = rng.choice(STORED_PATHS + forest_paths * 4)
    if rng.random() < 0.2:
        target.write_bytes(_mutate_bytes(rng, source.read_bytes()))
        return source
    header, arrays = copy.deepcopy(_read_contents(source))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        apply_mutation = rng.choice([_mutate_header, _mutate_header, _mutate_values, _mutate_values, _mutate_layout])
        apply_mutation(rng, header, arrays)
    with mock.patch("os.fsync"):
        write_qf(target, header, arrays)
    return source


def exercise_file(path, source, seed):
    """Load the file, and run each operation on it. An operation may raise QForestError even if loading succeeds."""
    policy, rows = qforest.load(path), np.array(read_expected_outputs(source)["rows"])
    operations = [lambda: repr(policy), lambda: policy.predict(rows), lambda: policy(rows[0])]
    operations += [lambda: render_c(policy)] * (seed % 20 == 0)
    if source.stem.endswith("-agent"):
        operations += [lambda: _read_replay_states(policy, path), lambda: qforest.resume(path).learn(140).save(path)]
    for operation in operations:
        with contextlib.suppress(QForestError), mock.patch("os.fsync"):
            operation()


def run_mutations(seeds, directory):
    """Return the counts of opened and rejected files, and a reproducing seed for each unexpected exception."""
    counts, failures, path = collections.Counter(), {}, directory / "mutated.qf"
    warnings.simplefilter("ignore")
    for seed in seeds:
        reset_watchdog()
        (directory / "seed").write_text(str(seed))  # to reproduce a crash of the process
        source = mutate_file(seed, path)
        try:
            exercise_file(path, source, seed)
            counts["opened"] += 1
        except QForestError:
            counts["rejected"] += 1
        except BaseException as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{type(error).__name__} in {frame.name}, line {frame.lineno}"
            failures[location] = seed, source.stem, str(error)[:200]
    return counts, failures
