"""Static checks on the syntax trees of the whole package."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import qforest

PACKAGE_DIRECTORY = Path(qforest.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_bytes()
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}
LAZY_NAMES = {
    alias.name: f"qforest.{node.module}"
    for node in ast.parse((PACKAGE_DIRECTORY / "__init__.pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}


@pytest.fixture(scope="module")
def nodes_by_module():
    return {module: list(ast.walk(ast.parse(source))) for module, source in SOURCES.items()}


def generate_dependencies(nodes):
    """Yield the modules that `nodes` import: at module level, in functions, for typing, or by lazy exports."""
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=parent, names=aliases):
                yield from (resolve_module(parent, alias.name) for alias in aliases)
            case ast.Attribute(value=ast.Name(id="qforest"), attr=name):
                yield resolve_module("qforest", name)
            case ast.Call(func=ast.Name(id="getattr"), args=[ast.Name(id="qforest"), *_]):
                yield from LAZY_NAMES.values()


def resolve_module(parent, name):
    if parent == "qforest" and name in LAZY_NAMES:
        return LAZY_NAMES[name]
    return f"{parent}.{name}" if f"{parent}.{name}" in SOURCES else parent


def test_import_graph_is_acyclic_including_lazy_imports(nodes_by_module):
    graph = {module: SOURCES.keys() & generate_dependencies(nodes) for module, nodes in nodes_by_module.items()}
    assert "qforest.cli" in graph["qforest.__main__"]  # an import inside a function
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


def test_class_names_are_unique(nodes_by_module):
    modules_by_name = collections.defaultdict(list)
    for module, nodes in nodes_by_module.items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                modules_by_name[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}


def test_every_public_name_resolves():
    assert qforest.__all__ == sorted(LAZY_NAMES)
    assert [getattr(qforest, name).__name__ for name in qforest.__all__] == qforest.__all__


def test_cache_digest_covers_every_module_with_a_kernel(nodes_by_module):
    for module, nodes in nodes_by_module.items():
        decorators = {ast.unparse(item) for node in nodes for item in getattr(node, "decorator_list", ())}
        is_registering = any(re.search(r"\.register\(\w+\)$", decorator) for decorator in decorators)
        if is_registering or any(name.rpartition(".")[2] in ("kernel", "inline", "noinline") for name in decorators):
            assert b"qforest._core.jit" in SOURCES[module], module
