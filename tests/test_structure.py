"""The rules of docs/architecture.md that the linters cannot see."""

import ast
import graphlib
import re

import pytest

from bagtag.registry import INTEGRATIONS
from tests.support.processes import ROOT

PACKAGE = ROOT / "src" / "bagtag"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def nodes(*, outside=()):
    for name, tree in MODULES.items():
        if not name.startswith(tuple(f"bagtag.{each}" for each in outside)):
            yield from ((name, node) for node in ast.walk(tree))


def test_no_private_name_is_reached_by_a_string_outside_compat_and_the_integrations():
    found = [
        f"{module}: {ast.unparse(node)}"
        for module, node in nodes(outside=["compat", "integrations"])
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("getattr", "hasattr", "setattr")
        and re.match(r"'_(?!_|bagtag)", ast.unparse(node.args[1]))
    ]
    assert found == []


def test_opentelemetrys_private_modules_and_names_are_imported_by_compat_alone():
    found = [
        f"{module}: {ast.unparse(node)}"
        for module, node in nodes(outside=["compat"])
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("opentelemetry")
        and ("._" in node.module or any(alias.name.startswith("_") for alias in node.names))
    ]
    assert found == []


def test_only_settings_reads_the_environment():
    # The commands also write it, for the programs and libraries that they start.
    readers = {
        module
        for module, node in nodes(outside=["settings", "cli"])
        if isinstance(node, ast.Attribute) and ast.unparse(node) in ("os.environ", "os.getenv")
    }
    assert readers == set()


def imported_at_run_time(node):
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in MODULES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_at_run_time(child)


def test_no_imports_go_in_a_circle():
    graph = {name: set(imported_at_run_time(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_the_manual_says_what_each_row_patches(name):
    assert f"| `bagtag_{name}` |" in (ROOT / "docs" / "patches.md").read_text()
