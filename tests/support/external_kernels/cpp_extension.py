"""Compile and load fused.cpp."""

import fcntl
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import torch

TORCH_DIRECTORY = Path(torch.__file__).parent


def build_extension(directory):
    """Compile fused.cpp into `directory` once, even if several test processes share it. Return the library's path."""
    library = directory / "fused.so"
    with (directory / "fused.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            includes = [f"-I{TORCH_DIRECTORY / 'include'}", f"-I{sysconfig.get_path('include')}"]
            libraries = [f"-L{TORCH_DIRECTORY / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
            source = Path(__file__).with_name("fused.cpp")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", *includes, source, *libraries, "-o", library]
            subprocess.run(command, check=True)
    return library


def load_extension(library):
    """Import `library` as `torch.utils.cpp_extension.load` does."""
    spec = importlib.util.spec_from_file_location("fused", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
