"""The state that a recording passes to its child processes, and the environment variables that carry it."""

import json
import os
import sys
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from opscope.store.process_identity import read_process_start_time

STARTUP_DIRECTORY = Path(__file__).parent / "startup"
_STATE_VARIABLE = "_OPSCOPE_INHERITANCE"
_PREFIX_VARIABLE = f"{_STATE_VARIABLE}_PREFIX"
# Servers that only start or track other processes, and the compiler's own workers.
_HELPER_COMMANDS = ("multiprocessing.forkserver import", "multiprocessing.resource_tracker import", "torch/_inductor/")


class InheritedState(NamedTuple):
    """The field names are JSON keys, which `startup/sitecustomize.py` also reads."""

    root_stream: str
    """The stream of the process that began the recording."""
    root_id: str
    program: str
    main: str | None
    """The script or package under `opscope record`, and None for a `with` block, at whose end the children stop."""
    script: str | None
    """The file of the root's `__main__`."""
    options: dict[str, Any]
    notes: list[tuple[str, str]]
    """The text and the code of each note on an option that cannot be passed to a child."""
    reserve_bytes: int
    attempt: int
    rank_variables: str
    """The hash of the launcher's variables in the nearest ancestor that runs a framework."""
    lineage: list[list[int]]

    @property
    def run_directory(self) -> Path:
        return Path(self.root_stream).parents[1]

    def append_current_process_to_lineage(self) -> Self:
        identity = [read_process_start_time(os.getpid()), os.getpid()]
        return self if self.lineage[-1] == identity else self._replace(lineage=[*self.lineage, identity])

    def read_root_stream_state(self) -> str | None:
        """Return the state of the root's stream, or None if the run has been replaced or deleted."""
        try:
            metadata = json.loads(Path(self.root_stream, "stream.json").read_bytes())
            return str(metadata["state"]) if metadata["process"]["root"] == self.root_id else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def is_recording_active(self) -> bool:
        """Return whether child processes should still record: the run exists and, for a `with` block, is still open."""
        state = self.read_root_stream_state()
        return state == "open" if self.main is None else state is not None

    def to_json(self) -> str:
        return json.dumps(self._asdict())


def is_helper_process_command(arguments: list[str]) -> bool:
    """Whether a process with these `arguments` inherits no recording."""
    return any(marker in argument for argument in arguments for marker in _HELPER_COMMANDS)


def remove_recording_env_variables(environment: MutableMapping[str, str]) -> None:
    environment.pop(_STATE_VARIABLE, None)
    environment.pop(_PREFIX_VARIABLE, None)
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    if entries == [str(STARTUP_DIRECTORY)]:
        del environment["PYTHONPATH"]
    elif str(STARTUP_DIRECTORY) in entries:
        environment["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != str(STARTUP_DIRECTORY))


def add_recording_env_variables(environment: MutableMapping[str, str], inheritance: InheritedState) -> None:
    remove_recording_env_variables(environment)
    environment[_STATE_VARIABLE], environment[_PREFIX_VARIABLE] = inheritance.to_json(), sys.prefix
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP_DIRECTORY), environment.get("PYTHONPATH")]))


def build_child_environment(environment: Mapping[Any, Any], inheritance: InheritedState) -> dict[str, str]:
    child_environment = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    add_recording_env_variables(child_environment, inheritance)
    return child_environment
