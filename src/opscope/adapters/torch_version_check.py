"""Reject a PyTorch release that is too old to record, without importing it."""

import ast
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from opscope.adapters import FRAMEWORK_PACKAGES
from opscope.errors import UsageError

MIN_TORCH_VERSION = (2, 10)
_OTHER_FRAMEWORKS = set(FRAMEWORK_PACKAGES) - {"torch"}
_TORCH_REQUIREMENT = re.compile(r"torch(?![\w.-])")


def _read_torch_version() -> str | None:
    """Return the version of the `torch` that is imported, or that `import torch` would find."""
    if (module := sys.modules.get("torch")) is not None:
        return getattr(module, "__version__", None)
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None or not (file := Path(spec.origin).with_name("version.py")).is_file():
        return None
    assignment = re.search(r"""^__version__\b.*= *['"](.+)['"]""", file.read_text(), re.MULTILINE)
    return assignment[1] if assignment else None


def describe_unsupported_torch() -> str | None:
    """Return an error message if PyTorch is installed and older than `MIN_TORCH_VERSION`."""
    version = _read_torch_version()
    release = re.match(r"(\d+)\.(\d+)", version or "")
    if release is None or (int(release[1]), int(release[2])) >= MIN_TORCH_VERSION:
        return None
    minimum = ".".join(map(str, MIN_TORCH_VERSION))
    return f"recording needs PyTorch {minimum} or later, but {version} is installed: pip install 'torch>={minimum}'"


def _iter_imported_packages(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _find_imported_packages(main_path: Path) -> set[str]:
    """Return the top-level names that the script or package `main_path` imports, also through sibling modules."""
    packages, remaining = set[str](), [main_path]
    while remaining:
        path = remaining.pop()
        files = path.rglob("*.py") if path.is_dir() else [path]
        names = {name for file in files for name in _iter_imported_packages(file)} - packages
        packages |= names
        candidates = (main_path.parent / entry for name in names - {"opscope"} for entry in (name, f"{name}.py"))
        remaining += [candidate for candidate in candidates if candidate.exists() and "torch" not in packages]
    return packages


def _has_torch_dependency(packages: set[str]) -> bool:
    """An optional dependency counts, since that is how Transformers declares it."""
    distributions = importlib.metadata.packages_distributions()
    names = (name for package in packages - {"opscope"} for name in distributions.get(package, ()))
    return any(_TORCH_REQUIREMENT.match(entry) for name in names for entry in importlib.metadata.requires(name) or ())


def _is_torch_used(main_path: Path | None) -> bool:
    if main_path is None:
        return "torch" in sys.modules and _OTHER_FRAMEWORKS.isdisjoint(sys.modules)
    packages = _find_imported_packages(main_path)
    return "torch" in packages or (packages.isdisjoint(_OTHER_FRAMEWORKS) and _has_torch_dependency(packages))


def require_supported_torch(main_path: Path | None) -> None:
    """Raise UsageError if the program uses an unsupported PyTorch. `main_path` is its script, or None for a `with`
    block.
    """
    if (message := describe_unsupported_torch()) and _is_torch_used(main_path):
        raise UsageError(message)
