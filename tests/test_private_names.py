"""Only `torch_state.py` uses PyTorch's private names, so a new release of PyTorch breaks one file at most."""

import ast
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[1]
OWNERS = (torch.Tensor, torch.nn.Module(), torch.nn.modules.module, TorchDispatchMode)
# The names that are reached through an object, where the source does not spell out `torch`.
MEMBERS = {name for owner in OWNERS for name in dir(owner)}
MEMBERS |= {"_is_param", "_schema", "_stable_hash_for_caching"}
# `nn.Module._apply` is the only way to follow `.to()`, and must be overridden in the module itself.
MEMBERS -= {"_apply"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    found, nodes = set(), list(ast.walk(ast.parse(source)))
    # A class of ours may give an attribute of its own the same name.
    assigned = {
        ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)
    }
    own = {path for path in assigned if path.startswith("self.")}
    for node in nodes:
        paths, member = [], None
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node) not in own:
            paths, member = [ast.unparse(node)], node.attr
        elif isinstance(node, ast.FunctionDef) and node.col_offset:
            member = node.name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            member = node.value
        if member in MEMBERS and is_private(member):
            found.add(member)
        for path in paths:
            is_torch = path.startswith("torch.") and not path.startswith("torch.ops.")
            if is_torch and any(map(is_private, path.split("(")[0].split("."))):
                found.add(path)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._is_tracing()",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "module._forward_hooks",
        "self._buffers",
        "getattr(operator, '_schema')",
        "Tensor._make_subclass(cls, x)",
    ],
)
def test_a_private_name_is_found(source):
    assert private_names(source)


def test_private_names_live_in_one_file():
    paths = [*ROOT.glob("layers/**/*.py"), *ROOT.glob("models/**/*.py")]
    found = {str(path.relative_to(ROOT)): private_names(path.read_text()) for path in paths}
    assert found.pop("layers/_support/torch_state.py")
    assert not {path: names for path, names in found.items() if names}
