"""Propagate a recording to every Python process that this process starts through `subprocess` or `multiprocessing`."""

import os
import runpy
import sys
import threading
from collections.abc import Callable
from typing import Any

from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.session.inherited_state import (
    STARTUP_DIRECTORY,
    InheritedState,
    add_recording_env_variables,
    build_child_environment,
    remove_recording_env_variables,
)
from opscope.session.sitecustomize_bypass_detector import StartupBypassDetector, may_bypass_sitecustomize
from opscope.session.unrecorded_processes import mark_failed_process
from opscope.store.process_identity import read_parent_pid

_ENV_ARGUMENT_INDEX = 10  # The position of `env` in `subprocess.Popen`. A positional `env` is passed unchanged.


class _ProcessStartContext(threading.local):
    is_excluded = False
    """Whether the process that this thread is starting records nothing of its own: a DataLoader worker, whose batches
    the PyTorch adapter records, or a fork that is about to call exec."""


start_context = _ProcessStartContext()


class _StartupCall:
    """Runs the startup file where it is unpickled. That needs only the standard library."""

    def __init__(self, inheritance_json: str) -> None:
        self._inheritance_json = inheritance_json

    def __reduce__(self) -> tuple[Any, ...]:
        variables = {"INHERITANCE_JSON": self._inheritance_json, "PARENT_PREFIX": sys.prefix}
        return runpy.run_path, (str(STARTUP_DIRECTORY / "sitecustomize.py"), variables)


def _call_with_child_exclusion_flag(is_excluded: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    was_excluded, start_context.is_excluded = start_context.is_excluded, is_excluded
    try:
        return function(*args, **kwargs)
    finally:
        start_context.is_excluded = was_excluded


class RecordingPropagator:
    """Hooks process creation until `patches` is closed."""

    def __init__(self, inheritance: InheritedState, patches: PatchStack) -> None:
        self._patches, self._is_closed = patches, False
        self.export_inherited_state_to_environ(inheritance)
        self._bypass_detector = StartupBypassDetector(inheritance)
        patches.callback(self._stop_child_recording_propagation)
        patches.wrap_function(os, "system", self._run_monitored_shell_command)
        patches.call_after_import("subprocess", self._install_subprocess_hooks)
        patches.call_after_import("multiprocessing.process", self._patch_multiprocessing_start)
        patches.call_after_import("multiprocessing.spawn", self._patch_spawn_preparation_data)

    def export_inherited_state_to_environ(self, inheritance: InheritedState) -> None:
        self.inheritance = inheritance
        # For `os.system`, `os.exec*` and libraries that call exec themselves.
        add_recording_env_variables(os.environ, inheritance)

    def _stop_child_recording_propagation(self) -> None:
        self._is_closed = True
        remove_recording_env_variables(os.environ)

    def _run_monitored_shell_command(self, run_command: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        has_returned = threading.Event()
        self._bypass_detector.monitor_command_for_startup_bypass(lambda: not has_returned.is_set())
        try:
            return run_command(*args, **kwargs)
        finally:
            has_returned.set()

    def _install_subprocess_hooks(self) -> None:
        def start_process(initialize: Callable[..., None], process: Any, *args: Any, **kwargs: Any) -> None:
            if self._is_closed or len(args) > _ENV_ARGUMENT_INDEX:
                return initialize(process, *args, **kwargs)
            environment = os.environ if kwargs.get("env") is None else kwargs["env"]
            child_environment = build_child_environment(environment, self.inheritance)
            if child_environment != environment:
                kwargs["env"] = child_environment
            _call_with_child_exclusion_flag(True, initialize, process, *args, **kwargs)
            if may_bypass_sitecustomize(process.args):
                pid = process.pid
                self._bypass_detector.monitor_command_for_startup_bypass(lambda: read_parent_pid(pid) == os.getpid())
            return None

        def mark_child_failed_on_nonzero_exit(
            store: Callable[..., None], process: Any, *args: Any, **kwargs: Any
        ) -> None:
            store(process, *args, **kwargs)
            if process.returncode > 0 and not self._is_closed and not sys.is_finalizing():
                mark_failed_process(process.pid, self.inheritance)

        popen = sys.modules["subprocess"].Popen
        self._patches.wrap_function(popen, "__init__", start_process)
        # An exit handler in the child cannot see the status that `sys.exit` was given.
        self._patches.wrap_function(popen, "_handle_exitstatus", mark_child_failed_on_nonzero_exit)

    def _patch_multiprocessing_start(self) -> None:
        def start_process(start: Callable[..., None], process: Any) -> None:
            is_loader_worker = getattr(getattr(process, "_target", None), "__name__", None) == "_worker_loop"
            is_loader_worker = is_loader_worker and process._target.__module__.startswith(("torch", "opscope"))
            _call_with_child_exclusion_flag(is_loader_worker, start, process)

        self._patches.wrap_function(sys.modules["multiprocessing.process"].BaseProcess, "start", start_process)

    def _patch_spawn_preparation_data(self) -> None:
        """A fork server keeps the environment that it started with, so its children get the recording as data."""

        def add_startup_call_to_spawn_data(get_data: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
            inheritance_json = "" if start_context.is_excluded else self.inheritance.to_json()
            return get_data(*args) | ({} if self._is_closed else {"opscope": _StartupCall(inheritance_json)})

        self._patches.wrap_function(
            sys.modules["multiprocessing.spawn"], "get_preparation_data", add_startup_call_to_spawn_data
        )
