"""The state of a process whose ancestor is recording. The rest of opscope is not loaded until a framework is
imported.
"""

import atexit
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opscope.adapters import FRAMEWORK_PACKAGES
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.session.active_recordings import active_recordings
from opscope.session.child_process_hooks import RecordingPropagator, start_context
from opscope.session.inherited_state import InheritedState, is_helper_process_command, remove_recording_env_variables
from opscope.session.os_exit_hook import install_exit_hook
from opscope.session.unrecorded_processes import report_unrecorded_process

if TYPE_CHECKING:
    from opscope.recording.options import RecordingOptions
    from opscope.session.descendant_recording import DescendantRecording

_child_sessions: list["ChildSession"] = []


class ChildSession:
    """Starts an inherited recording when this process imports a framework.

    `options` is the parent's object after a fork. Otherwise it is None, and the options come from `inheritance`.
    """

    def __init__(self, inheritance: InheritedState, options: "RecordingOptions | None", is_forked: bool) -> None:
        self.options, self.is_forked = options, is_forked
        self.recording: DescendantRecording | None = None
        self.has_failed = False
        self.patches = patches = PatchStack()
        self.propagator = RecordingPropagator(inheritance.append_current_process_to_lineage(), patches)
        install_exit_hook(patches, self._close_before_exit)
        patches.call_after_import("multiprocessing.process", self._install_process_exit_status_hook)
        self._inherited_error = getattr(sys, "last_value", None)

    def install_import_hooks(self) -> None:
        for framework in FRAMEWORK_PACKAGES:
            self.patches.call_after_import(framework, self._start_recording)

    def _start_recording(self) -> None:
        if (
            self.recording is not None
            or self not in _child_sessions
            or not self.propagator.inheritance.is_recording_active()
        ):
            return
        try:
            from opscope.session.descendant_recording import DescendantRecording

            install_fork_handler()
            self.recording = DescendantRecording(self.propagator, self.options, self.is_forked)
            self.recording.attach_frameworks()
        except Exception as error:  # The child must run as it would without opscope.
            report_unrecorded_process(self.propagator.inheritance, f"its recording could not start ({error!r})")

    def _install_process_exit_status_hook(self) -> None:
        def run_bootstrap_and_store_failure(bootstrap: Callable[..., int], *args: Any, **kwargs: Any) -> int:
            exit_status = bootstrap(*args, **kwargs)
            # This is a different session if the process has recorded a `with` block of its own.
            for session in _child_sessions:
                session.has_failed = exit_status != 0
            return exit_status

        self.patches.wrap_function(
            sys.modules["multiprocessing.process"].BaseProcess, "_bootstrap", run_bootstrap_and_store_failure
        )

    def _close_before_exit(self, failed: bool) -> None:
        if self in _child_sessions and self.recording:
            self.recording.close_before_exit(failed)

    def close(self, failed: bool) -> None:
        has_raised = getattr(sys, "last_value", None) is not self._inherited_error
        try:
            if self.recording:
                self.recording.close(failed or self.has_failed or has_raised)
        finally:
            self.patches.close()


def start_child_session(
    inheritance: InheritedState, options: "RecordingOptions | None" = None, is_forked: bool = False
) -> None:
    """Record this process into its ancestor's run, starting at its first operator."""
    _child_sessions.append(session := ChildSession(inheritance, options, is_forked))
    session.install_import_hooks()


def start_child_session_from_json(inheritance_json: str) -> None:
    """The entry point of the startup file. An empty `inheritance_json` cancels the session that the environment
    started.
    """
    # A fork server's children have its command line.
    is_helper = not sys.modules.get("multiprocessing.spawn") and is_helper_process_command(sys.orig_argv)
    if not inheritance_json or is_helper:
        close_child_session()
        remove_recording_env_variables(os.environ)
        return
    inheritance = InheritedState(**json.loads(inheritance_json))
    if not (_child_sessions and _child_sessions[0].propagator.inheritance.root_id == inheritance.root_id):
        close_child_session()
        start_child_session(inheritance)


def get_child_session() -> ChildSession | None:
    return _child_sessions[0] if _child_sessions else None


def close_child_session(failed: bool = False) -> ChildSession | None:
    """End the recording that this process has inherited, and return its session."""
    session = detach_child_session()
    if session:
        session.close(failed)
    return session


def detach_child_session() -> ChildSession | None:
    """Unregister and return the session. Its hooks stay installed and forward every call."""
    return _child_sessions.pop() if _child_sessions else None


def _reset_after_fork() -> None:
    """In a forked child, detach from the parent's recording and start a child session unless the process is
    excluded.
    """
    session = get_child_session()
    recording = active_recordings[0] if active_recordings else session.recording if session else None
    if recording is None and not start_context.is_excluded:
        return
    detach_child_session()
    if recording is None:
        return
    recording.detach_after_fork()
    if recording.propagator and not start_context.is_excluded:
        recording.patches.close()
        if session:
            session.patches.close()
        start_child_session(recording.propagator.inheritance, recording.options, is_forked=True)


@functools.cache
def install_fork_handler() -> None:
    """Register the fork handler once. Call this after importing a recording class: handlers run in the order of
    registration, and this one depends on those of `distributed_job_detection` and `sigterm_handler`.
    """
    os.register_at_fork(after_in_child=_reset_after_fork)


atexit.register(close_child_session)
