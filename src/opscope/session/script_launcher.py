"""Parse the command line of a script, and record the script in a child process."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import IO

from opscope.errors import TargetError, UsageError
from opscope.recording.options import RecordingOptions, serialize_options

_MAX_QUOTED_LINES = 20
_MAX_LINE_LENGTH = 1000
_OUTPUT_DRAIN_TIMEOUT_SECONDS = 2


def parse_script_command(argument: object) -> list[str] | None:
    """Return the script and its arguments, for text such as "train.py --port". Return None if it names no script."""
    if not isinstance(argument, str | os.PathLike):
        return None
    text = os.fspath(argument)
    if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111  The text may be too long for a path.
        words = [text]
    else:
        try:
            words = shlex.split(text)
        except ValueError as error:
            if ".py" not in text:
                return None
            raise UsageError(f"cannot split {text!r} into a script and its arguments: {error}") from error
    if len(words) > 1 and Path(words[0]).name.startswith("python") and not words[0].endswith(".py"):
        raise UsageError(f"leave `{words[0]}` out of {text!r}: opscope runs the script itself")
    if not words or not words[0].endswith(".py") or (script := Path(words[0]).expanduser()).is_dir():
        return None
    if not script.is_file():
        raise UsageError(f"there is no script {words[0]}")
    return [f"./{script}" if str(script).startswith("-") else str(script), *words[1:]]


def _forward_output(stream: IO[str], last_lines: deque[str]) -> None:
    with stream:
        while line := stream.readline(_MAX_LINE_LENGTH):
            last_lines.append(line)
            with contextlib.suppress(OSError, ValueError):  # The script would block if the pipe were not drained.
                print(line, end="", file=sys.stderr, flush=True)


def record_script(command: list[str], options: RecordingOptions, seed: int, side: str) -> None:
    """Record the script `command`, with its output on standard error. Raise TargetError if it fails.

    `side` names the script in the error message.
    """
    arguments = [json.dumps(serialize_options(options)[0]), str(seed), *command]
    process = subprocess.Popen(
        [sys.executable, "-m", "opscope.session.seeded_script_recording", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PYTHONHASHSEED": str(seed), "PYTHONUNBUFFERED": "1"} | dict(os.environ),
        errors="replace",
    )
    last_lines: deque[str] = deque(maxlen=_MAX_QUOTED_LINES)
    # A process that the script started may keep the pipe open after the script has exited.
    reader = threading.Thread(target=_forward_output, args=(process.stdout, last_lines), daemon=True)
    reader.start()
    try:
        status = process.wait()
    except BaseException:
        process.kill()
        process.wait()
        raise
    reader.join(_OUTPUT_DRAIN_TIMEOUT_SECONDS)
    if status:
        failure = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        output = "".join(f"  {line}" for line in last_lines.copy()).rstrip()
        output_clause = f"Its output ends with:\n{output}" if output else "It printed nothing."
        raise TargetError(f"the {side} script `{shlex.join(command)}` {failure}. {output_clause}")
