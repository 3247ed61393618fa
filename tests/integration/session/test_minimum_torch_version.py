"""Tests that a PyTorch release below the minimum version is rejected before the program starts."""

import os
import subprocess
import sys

import pytest
from support.run_helpers import list_coverage_gaps, run_cli, write_script

VERSION_ERROR_MESSAGE = "recording needs PyTorch 2.10 or later, but 2.9.1+cpu is installed"


@pytest.fixture
def environment(tmp_path):
    """An installation with the `version.py` of an old PyTorch, and a library that depends on it optionally."""
    files = {
        "torch/__init__.py": "from torch.version import __version__\nprint('torch was imported')\n",
        "torch/version.py": "from typing import Optional\n\n__version__ = '2.9.1+cpu'\ndebug = False\n",
        "zoo.py": "import torch\n",
        "zoo-1.dist-info/METADATA": "Name: zoo\nVersion: 1\nRequires-Dist: torch>=2; extra == 'torch'\n",
        "zoo-1.dist-info/top_level.txt": "zoo\n",
    }
    for name, text in files.items():
        (file := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}


@pytest.mark.parametrize(
    ("command", "imported"), [("record", "torch.nn"), ("record", "model"), ("record", "zoo"), ("debug", "torch")]
)
def test_a_script_that_imports_torch_does_not_start(out, tmp_path, environment, command, imported):
    write_script(tmp_path, "from torch import nn", "model.py")
    program = write_script(tmp_path, f"print('started')\nimport {imported}")
    result = run_cli(command, "-o", out, program, env=environment, input="")
    assert (result.returncode, result.stdout, out.exists()) == (2, "", False)
    assert VERSION_ERROR_MESSAGE in " ".join(result.stderr.split())


def test_a_with_block_raises(out, tmp_path, environment):
    program = write_script(tmp_path, f"import opscope, torch\nwith opscope.record({str(out)!r}):\n    print('started')")
    result = subprocess.run([sys.executable, program], capture_output=True, text=True, env=os.environ | environment)
    assert (result.stdout, out.exists()) == ("torch was imported\n", False)
    assert f"UsageError: {VERSION_ERROR_MESSAGE}" in result.stderr


def test_a_script_that_does_not_import_torch_runs(out, tmp_path, environment):
    result = run_cli("record", "-o", out, write_script(tmp_path, "import json\nprint('started')"), env=environment)
    assert (result.returncode, result.stdout) == (0, "started\n")
    assert VERSION_ERROR_MESSAGE not in " ".join(result.stderr.split())


def test_a_dynamic_import_of_torch_is_unobserved_work(out, tmp_path, environment):
    result = run_cli(
        "record", "-o", out, write_script(tmp_path, "__import__('torch')\nprint('finished')"), env=environment
    )
    assert (result.returncode, result.stdout) == (0, "torch was imported\nfinished\n")
    assert VERSION_ERROR_MESSAGE in list_coverage_gaps(out)[0]
