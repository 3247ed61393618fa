"""Create the stream of a recording, its process metadata and the state that its child processes inherit."""

import os
import sys
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.recording.options import RecordingOptions, serialize_options
from opscope.session.inherited_state import InheritedState
from opscope.session.unrecorded_processes import make_unique_child_stream_path
from opscope.store import run_layout
from opscope.store.distributed_job_detection import JobLaunch, hash_rank_environment_variables
from opscope.store.stream_creation import StreamClaim, create_stream
from opscope.store.stream_metadata_schema import ProcessMetadata

if TYPE_CHECKING:
    pass


def build_process_metadata(inheritance: InheritedState, launch_info: JobLaunch) -> ProcessMetadata:
    """Return the value of the key `process` in a stream's metadata, from which a reader assigns the stream's rank."""
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    is_descendant = len(inheritance.lineage) > 1
    return {
        "root": inheritance.root_id,
        "lineage": inheritance.lineage,
        "start_ns": time.time_ns(),
        "attempt": inheritance.attempt,
        "restart_count": int(restart_count) if restart_count.isdecimal() and is_descendant else 0,
        "rank": launch_info.rank if launch_info.rank_source else None,
        "world_size": launch_info.world_size,
    }


def get_script_path() -> str | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.realpath(file) if isinstance(file, str) else None


def create_stream_and_inherited_state(
    run_directory: Path,
    options: RecordingOptions,
    main_path: Path | None,
    launch_info: JobLaunch,
    ancestor: InheritedState | None,
) -> tuple[StreamClaim, InheritedState]:
    """Return the new stream and the state that child processes inherit. With `ancestor`, the stream joins its run."""
    if ancestor:
        stream = make_unique_child_stream_path(ancestor)
        claim = StreamClaim(
            stream, launch_info.rank, run_layout.create_stream_directory_with_lease(stream), 0, ancestor.reserve_bytes
        )
        return claim, ancestor._replace(rank_variables=hash_rank_environment_variables())
    claim = create_stream(run_directory, options.overwrite, launch_info)
    serialized_options, notes = serialize_options(options)
    return claim, InheritedState(
        root_stream=str(claim.stream_directory),
        root_id=uuid.uuid4().hex[:12],
        program=Path(sys.argv[0]).name if main_path is None else main_path.name,
        main=str(main_path) if main_path else None,
        script=get_script_path(),
        options=serialized_options,
        notes=[(note.text, note.code) for note in notes],
        reserve_bytes=claim.reserve_bytes,
        attempt=claim.attempt,
        rank_variables=hash_rank_environment_variables(),
        lineage=[[claim.rank, 0]],
    )
