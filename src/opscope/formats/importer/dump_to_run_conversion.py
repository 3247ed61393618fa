"""Convert a dump to a run: either a self-contained copy, or a temporary index that reads the tensors in place."""

import os
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from opscope.errors import RunError, UsageError
from opscope.formats.arrays import array_reader
from opscope.formats.dump_reader_options_and_result import ImportOptions, ParsedDump, UnobservedWorkNote
from opscope.formats.importer.directory_listing import DirectoryListing, list_files
from opscope.formats.importer.temporary_directory_cleanup import remove_directory_if_owner
from opscope.formats.mindspore import chunk_reassembly, dump_tree_reader, summary_reader
from opscope.formats.msprobe import dump_reader as msprobe_reader
from opscope.formats.openvino import blob_dump_reader
from opscope.recording.dump_item_types import TensorSource
from opscope.recording.dumped_operator_recorder import OperatorSink
from opscope.recording.options import RecordingOptions
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_storage_and_view_types import TensorValue
from opscope.store import run_layout, tensor_loader
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.directory_creation_and_deletion import create_private_directory, delete_stream
from opscope.store.distributed_job_detection import JobLaunch
from opscope.store.op_and_tensor import Tensor
from opscope.store.run_reader import Run
from opscope.store.stream_creation import create_stream, require_replaceable_run_directory
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.stream_writer import StreamWriter
from opscope.text.warnings_and_progress import show_progress_bar
from opscope.version import __version__

_DUMP_READERS: tuple[Callable[[Path, DirectoryListing, ImportOptions], ParsedDump | None], ...] = (
    dump_tree_reader.read_dump,
    chunk_reassembly.read_dump,
    msprobe_reader.read_dump,
    blob_dump_reader.read_dump,
    summary_reader.read_dump,
    array_reader.read_dump,
)
"""In priority order. A reader returns None if it does not recognize the directory."""

_TensorLoaders = dict[tuple[int, int], Callable[[], np.ndarray]]


def _detect_and_read_dump(path: Path, import_options: ImportOptions) -> ParsedDump:
    """Return the dump from the first reader that recognizes `path`, or raise RunError."""
    listing = list_files(path)
    if run_directories := [directory for directory, names in listing.items() if run_layout.MANIFEST_FILE_NAME in names]:
        raise RunError(
            f"{path} is not an opscope run, but contains {len(run_directories)}, such as {run_directories[0]}. "
            f"Specify one of them."
        )
    for read_dump in _DUMP_READERS:
        if dump := read_dump(path, listing, import_options):
            return dump
    raise RunError(
        f"{path} is not an opscope run, which contains {run_layout.MANIFEST_FILE_NAME}, nor a dump of MindSpore, "
        f"Ascend, OpenVINO or "
        "msprobe, and it has no .npy, .npz or .safetensors file"
    )


def _write_dump_as_run(
    source: Path,
    output_directory: Path,
    import_options: ImportOptions,
    stores_tensors: bool,
    loaders: _TensorLoaders | None,
) -> None:
    """Write the dump `source` as a run. If `loaders` is given, fill it with tensor loaders instead of copying
    tensors.
    """
    try:
        dump, launch_id, completed_count = _detect_and_read_dump(source, import_options), uuid.uuid4().hex, 0
        metadata: RunMetadata = {
            "opscope": __version__,
            "program": source.absolute().name,
            "dump": dump.format,
            "digits": dump.significant_digits,
            "framework": dump.framework,
            "framework_version": dump.version,
        }
        with show_progress_bar(f"Reading the {dump.format}", dump.estimated_tensor_count) as report_progress:
            for rank in dump.ranks:
                claim = create_stream(output_directory, False, JobLaunch(launch_id, rank))
                writer = StreamWriter(claim.stream_directory, rank, metadata, stores_tensors and loaders is None)
                try:
                    writer.open_stream(claim.lease_descriptor)
                    completed_count = _record_dump_steps_of_rank(
                        dump,
                        Recorder(writer, RecordingOptions(tensors=stores_tensors)),
                        import_options,
                        loaders,
                        report_progress,
                        completed_count,
                    )
                finally:
                    writer.release_resources()
    except OSError as error:
        raise RunError(f"cannot convert {source} to a run: {error}") from error


def _record_dump_steps_of_rank(
    dump: ParsedDump,
    recorder: Recorder,
    import_options: ImportOptions,
    loaders: _TensorLoaders | None,
    report_progress: Callable[[int], None],
    completed_count: int,
) -> int:
    """Record all steps of one rank of `dump`, and return `completed_count` plus its tensor count."""
    rank, has_elements = recorder.writer.rank, False

    def register_lazy_tensor_loader(value: TensorValue, tensor_source: TensorSource) -> None:
        nonlocal has_elements
        has_elements = True
        if loaders is not None and tensor_source.load:
            loaders[rank, value.id] = tensor_source.load

    sink = OperatorSink(recorder, import_options.skip_damaged, register_lazy_tensor_loader)
    recorder.capture.references_source_files = loaders is not None
    recorder.dataflow.has_unrecorded_operators = dump.is_partial
    for index, (step_index, items) in enumerate(dump.ranks[rank]):
        if index and step_index > recorder.step + 1:
            sink.discard_tracked_dump_tensors()
        recorder.begin_step_at_index(step_index)
        for item in items:
            sink.record_dumped_operator_or_tensor(item)
            report_progress(completed_count + sink.tensor_count)
        sink.finish_step(is_complete=not dump.is_partial)
        recorder.end_step("model")
        if recorder.is_stopped:
            raise RunError(recorder.writer.metadata["reason"])
    recorder.notes[:0] = (
        Note(str(note), NoteCode.UNOBSERVED_WORK if isinstance(note, UnobservedWorkNote) else NoteCode.GENERAL)
        for note in dump.notes
    )
    for note in dump.notes:
        if isinstance(note, UnobservedWorkNote):
            recorder.add_unobserved_work_note(str(note))
    options = {"tensors": True} if has_elements and recorder.options.tensors else {}
    recorder.close(options=options)
    return completed_count + sink.tensor_count


def _replace_run(source: Path, destination: Path) -> None:
    """Move the run `source` to `destination`, replacing the run there but keeping any other files."""
    for stream_directory in run_layout.list_stream_directories(destination):
        delete_stream(stream_directory)
    for stream_directory in run_layout.list_stream_directories(source):
        target_directory = destination / stream_directory.relative_to(source)
        target_directory.mkdir(parents=True, exist_ok=True)
        for file in list(stream_directory.iterdir()):
            file.replace(target_directory / file.name)
    (source / run_layout.MANIFEST_FILE_NAME).replace(destination / run_layout.MANIFEST_FILE_NAME)


def convert_dump_to_run(
    source: Path, output_directory: Path, import_options: ImportOptions, stores_tensors: bool, overwrite: bool
) -> Run:
    """Convert `source` in a temporary directory, and replace any run in `output_directory` only once it is complete."""
    if not source.exists():
        raise RunError(f"{source} does not exist")
    if (source / run_layout.MANIFEST_FILE_NAME).exists():
        raise UsageError(f"{source} is already a run")
    try:
        if output_directory.exists():
            require_replaceable_run_directory(output_directory, overwrite)
        if source.resolve() in output_directory.resolve().parents:
            raise UsageError(f"{output_directory} is inside the dump. Choose a directory outside it.")
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".opscope-", dir=output_directory if output_directory.exists() else output_directory.parent
        ) as temporary_directory:
            _write_dump_as_run(source, Path(temporary_directory), import_options, stores_tensors, None)
            create_private_directory(output_directory)
            _replace_run(Path(temporary_directory), output_directory)
    except OSError as error:
        raise UsageError(f"cannot import into {output_directory}: {error.strerror}") from error
    return Run(output_directory)


class IndexedDump(Run):
    """A dump opened in place. Its index is in a temporary directory for the object's lifetime; the dump is not
    modified.
    """

    def __init__(self, source: Path, import_options: ImportOptions) -> None:
        index_directory = Path(tempfile.mkdtemp(prefix="opscope-"))
        weakref.finalize(self, remove_directory_if_owner, index_directory, os.getpid())
        self._loaders: _TensorLoaders = {}
        _write_dump_as_run(source, index_directory, import_options, True, self._loaders)
        super().__init__(index_directory)
        self.path = source

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"{self.path} is a dump, which only this process has indexed. Run opscope import on it first.")

    def _load_elements(self, tensor: Tensor, verify: bool) -> np.ndarray:
        load = self._loaders.get((tensor.rank, tensor.scan))
        return tensor_loader.load_elements(self, tensor, verify, load and (lambda: load().reshape(tensor.shape)))
