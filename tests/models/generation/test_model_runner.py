"""The model runner is generation's only way to the insides of a cache."""

import ast
from pathlib import Path

from models import generation


def reaches_the_manager(node):
    if isinstance(node, ast.ImportFrom):
        return node.module.startswith("layers.cache")
    return isinstance(node, ast.Attribute) and node.attr in ("manager", "_manager")


def test_only_the_runner_uses_the_cache_manager():
    files = Path(generation.__file__).parent.rglob("*.py")
    users = [
        path.name for path in files if any(map(reaches_the_manager, ast.walk(ast.parse(path.read_bytes()))))
    ]
    assert users == ["model_runner.py"]
