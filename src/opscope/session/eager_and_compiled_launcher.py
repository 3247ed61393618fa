"""Record a script or a function twice: with torch.compile disabled, and with Inductor."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opscope.errors import TargetError

SIDE_BY_TARGET = {"eager": "reference", "inductor": "suspect"}


def record_script_eager_and_compiled(
    script: Path, args: Sequence[Any], output_directory: Path, reproducer: Path | None, seed: int
) -> str | None:
    """Record `script` on both targets, and return how the compiled run failed, or None. Its stdout goes to stderr."""
    script_argument = f"./{script}" if str(script).startswith("-") else script  # Not to be parsed as an option.
    environment = {"PYTHONHASHSEED": str(seed % 2**32)} | dict(os.environ)
    for target, side in SIDE_BY_TARGET.items():
        arguments = [
            target,
            output_directory.absolute() / side,
            reproducer or "",
            seed,
            script_argument,
            *args,
        ]
        command_line = [sys.executable, "-m", "opscope.session.compile_target_recording", *map(str, arguments)]
        if status := subprocess.run(command_line, stdout=2, env=environment).returncode:
            failure = f"{script} {f'was ended by signal {-status}' if status < 0 else f'exits with status {status}'}"
            if target == "eager":
                raise TargetError(f"{failure} even with torch.compile turned off")
            return f"Compiled, {failure}."
    return None


def record_function_eager_and_compiled(
    function: Callable[..., Any], args: Any, kwargs: Any, output_directory: Path, reproducer: Path | None
) -> None:
    from opscope.adapters.pytorch.compiler.eager_and_inductor_target_hooks import RepeatableFunctionCall
    from opscope.session.compile_target_recording import record_function

    call = RepeatableFunctionCall(
        function, tuple(args) if isinstance(args, list | tuple) else (args,), dict(kwargs or {})
    )
    for target, side in SIDE_BY_TARGET.items():
        record_function(call, target, output_directory / side, reproducer)
