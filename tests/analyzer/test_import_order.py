"""Holds the analyzer's layout: imports follow the flow of the data, and form no circle."""

import ast
from graphlib import TopologicalSorter

from tests.processes import ROOT

PACKAGE = "traceml.analyzer"
# Each may import only from those before it, and from itself.
ORDER = (
    *("escaping", "formatting", "progress", "result", "thresholds"),
    *("importers", "storage", "views", "aggregates", "diagnoses", "summary", "analyze"),
    *("diff", "report", "compare", "run", "live"),
)
MODULES = {
    ".".join(["traceml", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "analyzer").rglob("*.py")
}


def imported(path):
    """Every module that a file names, also in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


IMPORTS = {name: set(imported(path)) for name, path in MODULES.items() if name != PACKAGE}


def stage(module):
    return module.split(".")[2]


def test_every_file_has_a_place_in_the_order():
    assert {stage(module) for module in IMPORTS} == set(ORDER)


def test_imports_point_only_to_earlier_stages():
    backwards = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others & IMPORTS.keys()
        if ORDER.index(stage(other)) > ORDER.index(stage(module))
    ]
    assert backwards == []


def test_there_is_no_circle_within_a_stage():
    order = TopologicalSorter({name: others & IMPORTS.keys() for name, others in IMPORTS.items()})
    assert set(order.static_order()) == IMPORTS.keys()


def test_the_analyzer_imports_neither_torch_nor_the_recorder_nor_the_commands():
    banned = ("torch", "traceml.recorder", "traceml.cli", "traceml.launcher")
    assert [x for others in IMPORTS.values() for x in others if x.startswith(banned)] == []
