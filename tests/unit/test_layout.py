"""Rules of the design that import-linter cannot hold."""

import ast
import re
from pathlib import Path

import fuzzcore

ROOT = Path(__file__).parents[2]
CORE = sorted((ROOT / "fuzzcore").rglob("*.py"))
PLUGINS = [
    *sorted((ROOT / "plugins/fuzzcore_plugins").rglob("*.py")),
    *ROOT.glob("plugins/example/f*.py"),
]
#: What plugins call the objects that the core gives them, and the class of each.
GIVEN = {
    "setup": "Setup",
    "space": "Space",
    "ball": "Ball",
    "parents": "Parents",
    "step": "Step",
    "trial": "Trial",
    "samples": "Samples",
    "queue": "Queue",
    "task_plugin": "Task",
}

TASKS = "classification", "regression", "detection", "segmentation", "multilabel", "embedding"


def nodes(files, kind):
    trees = ((file, ast.parse(file.read_text("utf-8"))) for file in files)
    return [
        (file, node) for file, tree in trees for node in ast.walk(tree) if isinstance(node, kind)
    ]


def test_only_the_migration_of_the_core_names_a_task():
    naming = {file.name for file, node in nodes(CORE, ast.Constant) if node.value in TASKS}
    assert naming == {"migrations.py"}


def test_plugins_use_only_attributes_that_the_reference_describes():
    reference, used = (ROOT / "docs/reference.md").read_text("utf-8"), set()
    for file, node in nodes(PLUGINS, ast.Attribute):
        owner = getattr(node.value, "id", getattr(node.value, "attr", "")).lstrip("_")
        if owner == "fuzzcore":
            assert node.attr in fuzzcore.__all__
        elif owner in GIVEN and "loaders" not in file.parts:  # They are given none of these.
            used.add((GIVEN[owner], node.attr))
    assert len(used) > 60
    parts = re.split(r"^#### `fuzzcore\.(\w+)`$", reference, flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    sections["Trial"] += sections["Samples"]
    missing = {(name, m) for name, m in used if not re.search(rf"`(\w+\.)?{m}\b", sections[name])}
    assert not missing
