"""Imports run one way: each part of the package uses only those before it."""

import ast
from pathlib import Path

import bpfsee

LAYERS = [
    "__version__",
    "errors",
    "linux",
    "quoting",
    "sources",
    "results",
    "targets",
    "binaries",
    "reporters",
    "comparing",
    "kernel",
    "heap",
    "tracing",
    "collectors",
    "faults",
    "runs",
    "doctor",
    "api",
    "commands",
    "cli",
    "__main__",
    "__init__",
]


def test_imports_run_one_way():
    package = Path(bpfsee.__file__).parent
    upward = []
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "bpfsee":
                used = f"{node.module}.{node.names[0].name}".split(".")[1]
                if LAYERS.index(used) > LAYERS.index(own):
                    upward.append(f"{path.relative_to(package)} imports {used}")
    assert upward == []
