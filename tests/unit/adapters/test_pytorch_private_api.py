"""Private PyTorch paths are confined to `private_api`, and each of its lazy names exists."""

import ast
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

import opscope
from opscope.adapters.pytorch import private_api
from opscope.recording.reversible_monkey_patches import PatchStack

PRIVATE_PATH_PATTERN = re.compile(r"torch(\.\w+)*\._[^\W_]")
LAZY_NAMES = {name: value for name, value in vars(private_api).items() if isinstance(value, private_api.LazyName)}


def iter_imports(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    """Yield the imported path, the local name and the path that this name refers to, for each import in `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield alias.name, alias.asname or package, alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}"
                yield path, alias.asname or alias.name, path


def resolve_path(node: ast.AST, paths_by_name: dict[str, str]) -> str:
    """Return the dotted path of an attribute chain. It starts with a package only if its root is an imported name."""
    match node:
        case ast.Name(name):
            return paths_by_name.get(name, "")
        case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *_]):
            return f"{resolve_path(owner, paths_by_name)}.{name}"
    return ""


def find_private_paths(source: str) -> set[str]:
    tree = ast.parse(source)
    imports = list(iter_imports(tree))
    paths_by_name = {name: path for _, name, path in imports}
    paths = {path for path, _, _ in imports} | {resolve_path(node, paths_by_name) for node in ast.walk(tree)}
    return set(filter(PRIVATE_PATH_PATTERN.match, paths))


@pytest.mark.parametrize(
    ("source", "expected_paths"),
    [
        ("import torch._dynamo", {"torch._dynamo"}),
        ("from torch.utils._pytree import tree_map", {"torch.utils._pytree.tree_map"}),
        ("def load():\n    from torch import _inductor", {"torch._inductor"}),
        ("import torch\ncore = torch._C", {"torch._C"}),
        ("import torch.autograd as engine\nengine._run()", {"torch.autograd._run"}),
        ("from torch import nn\nnn.modules.loss._Loss", {"torch.nn.modules.loss._Loss"}),
        ("import torch\ngetattr(torch, '_C', None)", {"torch._C"}),
        ("import torch\ntorch.__version__, op._schema, 'import torch._dynamo'", set()),
    ],
)
def test_private_paths_are_detected(source, expected_paths):
    assert find_private_paths(source) == expected_paths


def test_no_other_module_uses_a_private_path():
    files = set(Path(opscope.__file__).parent.rglob("*.py")) - {Path(private_api.__file__)}
    sources = {str(file): source for file in files if "torch" in (source := file.read_text())}
    assert sources
    assert {file: paths for file, source in sources.items() if (paths := find_private_paths(source))} == {}


@pytest.mark.parametrize("name", LAZY_NAMES)
def test_lazy_name_resolves(name):
    assert LAZY_NAMES[name].resolve() is not None


@pytest.mark.parametrize("name", [name for name in vars(private_api) if name.endswith("_MODULE_NAME")])
def test_module_name_can_be_imported(name):
    __import__(getattr(private_api, name))


def test_lazy_name_follows_patches():
    original, replacement = private_api.RUN_BACKWARD.resolve(), object()
    with PatchStack() as patches:
        private_api.RUN_BACKWARD.patch_module_attribute(patches, replacement)
        assert private_api.RUN_BACKWARD.resolve() is replacement
    assert private_api.RUN_BACKWARD.resolve() is original


def test_import_loads_no_additional_torch_module():
    script = (
        "import sys, torch; loaded = set(sys.modules); import opscope.adapters.pytorch.private_api;"
        "print([name for name in sys.modules.keys() - loaded if name.startswith('torch')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
