"""Export a policy, run the export on feature rows, and return its actions and values.

Invalid rows give NO_ACTION. In a factored space, an action is a row of components, NaN if invalid, with no values.
"""

import ctypes
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import qforest
from qforest.spaces.factored import FactoredActionSpace

NO_ACTION = -(2**31)
PYTHON_DRIVER = """
import importlib.util, json, runpy, sys
assert not importlib.util.find_spec("qforest") and not importlib.util.find_spec("numpy")
policy = runpy.run_path(sys.argv[1])
def run_query(row, mask):
    try:
        return policy["act"](row, mask), policy["values"](row) if "values" in policy else None
    except ValueError:
        return -2**31, [0] * len(policy.get("ACTIONS", ()))
json.dump([run_query(*query) for query in json.load(sys.stdin)], sys.stdout)
"""
C_FLAGS = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wmissing-prototypes", "-Wshadow"]


def flatten_action(action):
    """Return the numbers in nested dicts and lists, without rounding them to a dtype."""
    parts = action.values() if isinstance(action, dict) else action
    return (
        [number for part in parts for number in flatten_action(part)] if isinstance(action, dict | list) else [action]
    )


def run_python(policy, directory, rows, masks):
    qforest.export(policy, directory / "policy.py")
    masks = [None] * len(rows) if masks is None else masks.tolist()
    queries = json.dumps(list(zip(rows.tolist(), masks, strict=True)))
    command = [sys.executable, "-I", "-S", "-W", "error", "-c", PYTHON_DRIVER, directory / "policy.py"]
    results = json.loads(subprocess.run(command, input=queries, stdout=subprocess.PIPE, text=True, check=True).stdout)
    if isinstance(policy.actions, FactoredActionSpace):
        invalid = np.full(len(policy.actions.components), np.nan)
        actions = [invalid if action == NO_ACTION else flatten_action(action) for action, _ in results]
        return np.array(actions), None
    return map(np.array, zip(*results, strict=True))


def run_c(policy, directory, rows, masks):
    qforest.export(policy, directory / "policy.c")
    compiler, library_path = shutil.which("gcc") or pytest.skip("needs gcc"), directory / "policy.so"
    subprocess.run([compiler, *C_FLAGS, "-shared", "-fPIC", directory / "policy.c", "-o", library_path], check=True)
    library = ctypes.CDLL(str(library_path))
    if isinstance(policy.actions, FactoredActionSpace):
        vectors = np.full((len(rows), len(policy.actions.components)), np.nan)
        for index, (row, vector) in enumerate(zip(rows, vectors, strict=True)):
            error = library.qforest_act_vector(
                row.ctypes, None if masks is None else masks[index].ctypes, vector.ctypes
            )
            assert bool(error) == np.isnan(vector).all()
        return vectors, None
    actions, values = [], np.zeros((len(rows), policy.actions.count))
    for index, row in enumerate(rows):
        actions.append(library.qforest_act(row.ctypes, None if masks is None else masks[index].ctypes))
        library.qforest_values(row.ctypes, values[index].ctypes)
    if policy.actions.shape is None:
        return np.array(actions), values
    table = (ctypes.c_int * len(policy.actions.sizes) * policy.actions.count).in_dll(library, "qforest_components")
    return np.array(table)[actions], values


def run_onnx(policy, directory, rows, masks, **inputs):
    qforest.export(policy, directory / "policy.onnx")
    onnx.checker.check_model(directory / "policy.onnx", full_check=True)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "policy.onnx", options, ["CPUExecutionProvider"])
    inputs |= {"features": rows} | ({"mask": masks} if masks is not None and masks.size else {})
    if isinstance(policy.actions, FactoredActionSpace):
        (actions,) = session.run(None, inputs)
        return actions, None
    return session.run(["action", "values"], inputs)
