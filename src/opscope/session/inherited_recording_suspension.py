"""Suspend the recording that a child process has inherited while the process makes a recording of its own."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.session import child_process_session
from opscope.session.inherited_state import InheritedState
from opscope.session.stream_setup import get_script_path
from opscope.session.unrecorded_processes import report_unrecorded_process
from opscope.store.distributed_job_detection import JobLaunch

if TYPE_CHECKING:
    pass


class SuspendedSession:
    """An inherited session that was closed for an explicit recording into `run_directory`.

    `main_path` is the script of the explicit recording, or None for a `with` block.
    """

    def __init__(
        self, session: child_process_session.ChildSession, run_directory: Path, main_path: Path | None
    ) -> None:
        self._session, self._run_directory, self._main_path = session, run_directory, main_path

    def delete_streams_if_root_script_rerun(self) -> None:
        """Delete what the session recorded before the `with` block, if this process repeats the root's script."""
        if self._session.recording and self._is_rerun_of_root_script():
            self._session.recording.delete_streams()

    def find_inherited_state_if_same_run(self, launch_info: JobLaunch) -> InheritedState | None:
        """Return the inherited state if the explicit recording joins the ancestor's run, or None."""
        inheritance = self._session.propagator.inheritance.append_current_process_to_lineage()
        is_same_run = (
            inheritance.run_directory.resolve() == self._run_directory.resolve()
            and inheritance.read_root_stream_state() is not None
        )
        # `opscope record` without a launcher always creates its own run.
        return inheritance if is_same_run and (self._main_path is None or launch_info.rank_source) else None

    def resume_session(self, has_separate_operators: bool) -> None:
        """Restart the session. `has_separate_operators` is True if operators were recorded outside its run."""
        session, inheritance = self._session, self._session.propagator.inheritance
        if has_separate_operators:
            report_unrecorded_process(inheritance, f"it made a recording of its own, into {self._run_directory}")
        if not self._is_rerun_of_root_script():
            child_process_session.start_child_session(inheritance, session.options, session.is_forked)

    def _is_rerun_of_root_script(self) -> bool:
        """Lightning runs the script again for each rank. Each then records its `with` block only, as rank 0 does."""
        inheritance = self._session.propagator.inheritance
        process_module = sys.modules.get("multiprocessing.process")
        is_worker = self._session.is_forked or bool(process_module and process_module.parent_process())
        is_block = inheritance.main is None and self._main_path is None
        return is_block and not is_worker and inheritance.script is not None and inheritance.script == get_script_path()
