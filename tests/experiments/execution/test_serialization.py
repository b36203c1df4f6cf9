import os
import subprocess
import sys
import threading

import pytest

from qforest import QForestError
from qforest.experiments.execution.serialization import SerializedObject

SCRIPT = """
from qforest.experiments.execution.serialization import SerializedObject

LIMIT = {limit}

class Rule:
    def __call__(self, observation, info):
        return observation in {{"one", "two", "three"}} and get_limit() and isinstance(self, Rule)

def get_limit():
    return LIMIT

print(SerializedObject.from_object(Rule()).digest)
"""


def compute_digest_in_subprocess(script, hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    return subprocess.check_output([sys.executable, "-c", script], env=environment)


def test_main_module_class_digest_is_stable_across_processes_and_tracks_its_globals():
    first = compute_digest_in_subprocess(SCRIPT.format(limit=1), 1)
    assert first == compute_digest_in_subprocess("\n\n" + SCRIPT.format(limit=1), 2)
    assert first != compute_digest_in_subprocess(SCRIPT.format(limit=2), 1)


def test_closure_digest_depends_on_the_captured_values():
    def make_rule(limit):
        return lambda observation, info: observation > limit

    first, same, other = (SerializedObject.from_object(make_rule(limit)).digest for limit in (1, 1, 2))
    assert first == same != other


def test_source_bundle_contains_transitive_imports_from_the_same_directory(tmp_path):
    files = {
        "main.py": "import numpy\nENTRY = 'named:Env'\ndef rule():\n    from parts.first import x",
        "parts/first.py": "import leaf",
        "leaf.py": "import main",
        "named.py": "",
        "unrelated.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    original = SerializedObject.from_name(f"{tmp_path}/main.py:rule")
    assert {name for name, _ in original.sources[0].files} == set(files) - {"unrelated.py"}
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert SerializedObject.from_name(f"{tmp_path}/main.py:rule").digest == original.digest
    (tmp_path / "leaf.py").write_text("x = 1")
    assert SerializedObject.from_name(f"{tmp_path}/main.py:rule").digest != original.digest


def test_unpicklable_object_raises_with_a_remedy():
    lock = threading.Lock()
    with pytest.raises(QForestError, match="Define it in a file"):
        SerializedObject.from_object(lambda observation, info: lock)
