"""Find the compiled extension modules that can receive a tensor."""

import ctypes
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opscope.recording.reversible_monkey_patches import find_live_instances

_TORCH_DIRECTORY = Path(torch.__file__).resolve().parent
_MEMORY_MAP_PATH = Path("/proc/self/maps")


def _get_library_path(module: Any) -> Path | None:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return Path(file).resolve() if isinstance(file, str) and file.endswith(".so") else None


def _is_linked_to_libtorch_python(library: Path | None) -> bool:
    """An extension that takes tensors links to libtorch_python, and `dlsym` also searches a library's dependencies."""
    if library is None or library.is_relative_to(_TORCH_DIRECTORY):
        return False
    try:
        return hasattr(ctypes.CDLL(str(library), os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:  # It is not loaded as a library.
        return False


def is_torch_extension(module: Any) -> bool:
    return _is_linked_to_libtorch_python(_get_library_path(module))


def _has_unlisted_extension(known_modules: list[ModuleType]) -> bool:
    """Return whether the process may have loaded a PyTorch extension that is not among `known_modules`."""
    if not _MEMORY_MAP_PATH.exists():
        return True
    mapped_libraries = {
        line[line.index("/") :] for line in _MEMORY_MAP_PATH.read_text().splitlines() if line.endswith(".so")
    }
    return any(
        map(
            _is_linked_to_libtorch_python, set(map(Path, mapped_libraries)) - set(map(_get_library_path, known_modules))
        )
    )


def find_loaded_extensions() -> list[ModuleType]:
    """Return the loaded PyTorch extension modules.

    `cpp_extension.load` omits its module from `sys.modules`. The heap is searched only if such a module exists.
    """
    extensions = list(filter(is_torch_extension, list(sys.modules.values())))
    if _has_unlisted_extension(extensions):
        extensions += filter(is_torch_extension, find_live_instances(ModuleType))
    return list({id(module): module for module in extensions}.values())
