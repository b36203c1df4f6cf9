import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import qforest
from qforest._core import jit

CACHE_DIRECTORY_SCRIPT = "from qforest._core import jit; print(jit.CACHE_DIRECTORY)"
MINIMAL_KERNEL_SCRIPT = """
import numpy as np
from qforest._core import jit
from qforest.spaces.items import compute_item_inputs, make_item_layout
compute_item_inputs(make_item_layout(np.array([[0]]), 1), np.zeros((1, 1)), np.array([0]))
print(jit.CACHE_DIRECTORY)
"""


def run_python(code, **environment):
    code = f"import gc; gc.disable()\n{code}\ngc.freeze()"  # collections take a fifth of a short script's time
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_second_process_hits_the_cache_for_a_different_env_and_imports_no_numba_registry():
    code = "from qforest import ForestQ, RLORF, evaluate\n"
    code += "for Agent in ForestQ, RLORF: evaluate(Agent({0!r}).learn(9).policy(), {0!r}, 2)"
    exec(code.format("CartPole-v1"), {})
    result = run_python(code.format("Taxi-v4") + "\nimport sys; print('numba.np.arraymath' in sys.modules)")
    assert ("compiling" in result.stderr, result.stdout) == (False, "False\n")


def test_first_run_warns_and_any_kernel_edit_invalidates_the_cache(tmp_path):
    shutil.copytree(Path(qforest.__file__).parent, tmp_path / "qforest")
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first_run = run_python(MINIMAL_KERNEL_SCRIPT, **environment)
    assert "qforest is compiling" in first_run.stderr
    assert Path(first_run.stdout.strip()).name == Path(jit.CACHE_DIRECTORY).name
    with (tmp_path / "qforest" / "_core" / "rng.py").open("a") as source:
        source.write("# changed\n")
    assert run_python(CACHE_DIRECTORY_SCRIPT, **environment).stdout != first_run.stdout


def add_one(value):
    return value + 1


def flip_one_bit(content):
    """Return `content` with one bit flipped. In a data file it is in the object code, so unpickling succeeds."""
    return content[:100] + bytes([content[100] ^ 1]) + content[101:]


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_corrupt_cache_file_is_recompiled_and_repaired(tmp_path, monkeypatch, suffix):
    def count_cache_hits():
        compiled = jit.kernel(add_one)
        assert compiled(41) == 42
        return compiled.stats.cache_hits.total()

    monkeypatch.setattr(jit, "CACHE_DIRECTORY", str(tmp_path))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = path.read_bytes()
    for corrupt_content in (b"", content[:30], content[:-1], content[::-1], flip_one_bit(content)):
        path.write_bytes(corrupt_content)
        assert [count_cache_hits(), count_cache_hits()] == [0, 1]


class Square(NamedTuple):
    size: float


class Triangle(NamedTuple):
    size: float


class UncompilableShape(NamedTuple):
    size: float


@jit.singledispatch
def compute_perimeter(shape): ...


compute_perimeter.register(Square)(lambda shape: 4 * shape.size)
compute_perimeter.register(Triangle)(lambda shape: 3 * shape.size)
compute_perimeter.register(UncompilableShape)(lambda shape: shape.missing_field)


def call_compute_perimeter(shape):
    return compute_perimeter(shape)


def test_singledispatch_compiles_and_caches_only_the_implementation_for_each_class(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHE_DIRECTORY", str(tmp_path))
    for expected_hit_count in (0, 2):
        compiled = jit.kernel(call_compute_perimeter)
        assert (compiled(Square(2.0)), compiled(Triangle(2.0))) == (8, 6)
        assert compiled.stats.cache_hits.total() == expected_hit_count
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_each_target_cpu_has_its_own_cache_directory():
    directory = run_python(CACHE_DIRECTORY_SCRIPT, NUMBA_CPU_NAME="generic").stdout.strip()
    assert Path(directory).parent == Path(jit.CACHE_DIRECTORY).parent
    assert directory != jit.CACHE_DIRECTORY


def test_kernels_run_when_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    result = run_python(MINIMAL_KERNEL_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert (result.stdout, "set NUMBA_CACHE_DIR" in result.stderr) == ("None\n", True)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_neither_numba_nor_gymnasium(arguments):
    code = f"import sys, qforest.cli; qforest.cli.run_command({arguments})\n"
    code += "print({'numba', 'gymnasium'} & set(sys.modules))"
    assert run_python(code).stdout.endswith("set()\n")


@pytest.mark.parametrize("imports", ["qforest, gymnasium", "gymnasium, qforest"])
def test_builtin_envs_are_registered_in_either_import_order(imports):
    assert "Inventory" in run_python(f"import {imports}; print(gymnasium.make('qforest/Inventory-v0'))").stdout
