"""The `opscope demo` command."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from opscope.errors import OpscopeError, UsageError

_DEMO_SCRIPT_DIRECTORY = Path(__file__).parents[1] / "demo"


def _run_demo_subprocess_and_check_status(working_directory: str, *arguments: str, expected_status: int) -> None:
    print(f"\n$ opscope {' '.join(arguments)}", flush=True)
    env = os.environ | {"OPSCOPE_EXPORT": "none"}  # Ignore the user's dump settings, which are not meant for the demo.
    if (
        subprocess.run([sys.executable, "-m", "opscope", *arguments], cwd=working_directory, env=env).returncode
        != expected_status
    ):
        raise OpscopeError(f"the demo's `opscope {arguments[0]}` did not exit with status {expected_status}")


def run_demo_command() -> None:
    """Find the origin of a NaN in a small model, and the reason why the port of another model diverges."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError("the demo needs PyTorch. Install it with: pip install torch")
    with tempfile.TemporaryDirectory() as working_directory:
        for script in _DEMO_SCRIPT_DIRECTORY.glob("*.py"):
            Path(working_directory, script.name).write_bytes(script.read_bytes())
        _run_demo_subprocess_and_check_status(working_directory, "record", "-o", "run", "train.py", expected_status=0)
        _run_demo_subprocess_and_check_status(working_directory, "nan", "run", expected_status=1)
        _run_demo_subprocess_and_check_status(
            working_directory, "record", "-o", "original", "attend.py", expected_status=0
        )
        _run_demo_subprocess_and_check_status(
            working_directory, "record", "-o", "port", "attend.py", "--port", expected_status=0
        )
        _run_demo_subprocess_and_check_status(working_directory, "compare", "original", "port", expected_status=1)
