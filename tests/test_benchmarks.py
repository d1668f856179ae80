"""The benchmarks use only names that ramet and the tests' helpers still have.

They take too long to run here, and mypy does not cover them, so their source is read instead. This also finds imports
inside functions, and attributes of an imported name, such as a method that a benchmark replaces.
"""

import ast
import pkgutil
from collections.abc import Iterator
from pathlib import Path

import pytest

BENCHMARKS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))
PACKAGES = ("ramet", "tests")


def project_names(source: str) -> Iterator[str]:
    """Yield the dotted path of each name that the source imports from `PACKAGES`, and of its attributes in use."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
    from_project = {name: path for name, path in imported.items() if path.split(".")[0] in PACKAGES}

    yield from from_project.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in from_project:
            yield f"{from_project[node.value.id]}.{node.attr}"


def missing_names(source: str) -> list[str]:
    missing = []
    for path in project_names(source):
        try:
            pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path)
    return missing


@pytest.mark.parametrize("script", BENCHMARKS, ids=lambda script: script.name)
def test_a_benchmark_uses_only_names_that_exist(script):
    assert missing_names(script.read_text(encoding="utf-8")) == []


def test_a_missing_module_name_or_method_is_found():
    source = """
from ramet.gone import Thing
def patch():
    from ramet.records import Gone, Turn
    Turn.extends = Turn.gone = None
"""
    assert missing_names(source) == ["ramet.gone.Thing", "ramet.records.Gone", "ramet.records.Turn.gone"]
