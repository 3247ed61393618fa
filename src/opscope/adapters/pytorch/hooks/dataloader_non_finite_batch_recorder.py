"""Record each batch of a DataLoader worker in memory, and write it to the run only if it contains NaN or Inf."""

import contextlib
import functools
import multiprocessing.forkserver
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opscope.adapters.pytorch.private_api import DATALOADER_WORKER_LOOP, DATASET_FETCHER_TYPES, tree_leaves
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver
from opscope.recording.options import RecordingOptions
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.tensor_scan_and_save import has_non_finite
from opscope.store import run_layout
from opscope.store.schema import AnnotationRow
from opscope.store.stream_writer import StreamWriter

_MAX_STORED_BATCHES = 16
_IDS_PER_BATCH = 1 << 26

TorchAdapterFactory = Callable[[Recorder, PatchStack, Path | None], Any]


class _DataLoaderWorkerLoop:
    """A worker's main function. A forked worker inherits the hooks; any other unpickles this and installs its own."""

    __name__ = "_worker_loop"  # A recording distinguishes DataLoader workers from other child processes by this name.

    def __init__(self, parent_recorder: Recorder, adapter_factory: TorchAdapterFactory, main_path: Path | None) -> None:
        self._parent_recorder, self._adapter_factory, self._main_path = parent_recorder, adapter_factory, main_path
        self._original_loop = DATALOADER_WORKER_LOOP.resolve()

    def __call__(self, *args: Any) -> None:
        self._original_loop(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        writer, step = self._parent_recorder.writer, self._parent_recorder.step + self._parent_recorder.has_step_ended
        return functools.partial, (
            _attach_and_run_worker_loop,
            self._adapter_factory,
            self._main_path,
            writer.stream_directory,
            writer.rank,
            step,
        )


def _attach_and_run_worker_loop(
    adapter_factory: TorchAdapterFactory, main_path: Path | None, stream: Path, rank: int, step: int, *args: Any
) -> None:
    worker_loop = DATALOADER_WORKER_LOOP.resolve()
    with contextlib.suppress(Exception):  # On failure the batches appear as inputs, and the program continues.
        parent_recorder = Recorder(StreamWriter(stream, rank, {}), RecordingOptions())
        parent_recorder.step = step
        parent_recorder.detach_after_fork()
        adapter_factory(parent_recorder, PatchStack(), main_path)
    worker_loop(*args)


def install_dataloader_hooks(
    tracer: DispatchTracer, patches: PatchStack, adapter_factory: TorchAdapterFactory, main_path: Path | None
) -> None:
    parent_recorder = tracer.recorder
    streams_directory, prefix = (
        parent_recorder.writer.stream_directory.parent,
        f"{parent_recorder.writer.stream_directory.name}-batch-",
    )
    stored_batch_count = 0

    def store_batch_if_non_finite(recorder: Recorder, batch: Any) -> None:
        nonlocal stored_batch_count
        tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
        values = [
            recorder.dataflow.read_value(tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor))
            for tensor in tensors
        ]
        values = [value for value in values if has_non_finite((value.scan_owner or value).scan_record)]
        if not values:
            return
        stored_batch_count = (
            stored_batch_count + 1
            if len(list(streams_directory.glob(f"{prefix}*"))) < _MAX_STORED_BATCHES
            else _MAX_STORED_BATCHES
        )
        if stored_batch_count < _MAX_STORED_BATCHES:
            for value in values:
                recorder.write_value_annotation_row(value, AnnotationRow("batch"))
            recorder.writer.open_stream(run_layout.create_stream_directory_with_lease(recorder.writer.stream_directory))
            recorder.close()

    def wrap_dataloader_fetch_with_recording(fetch: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fetch)
        def fetch_and_record_worker_batch(*args: Any) -> Any:
            if stored_batch_count == _MAX_STORED_BATCHES or torch.utils.data.get_worker_info() is None:
                return fetch(*args)
            batch_id = os.getpid() * _MAX_STORED_BATCHES + stored_batch_count
            writer = StreamWriter(
                streams_directory / f"{prefix}{batch_id}", parent_recorder.writer.rank, {"worker": True}
            )
            recorder = Recorder(writer, RecordingOptions(manual_steps=True), batch_id * _IDS_PER_BATCH)
            recorder.step = recorder.dataflow.step = parent_recorder.step + parent_recorder.has_step_ended
            recorder.capture.scanner = parent_recorder.capture.scanner
            tracer.recorder, tracer.tensor_resolver = recorder, TensorResolver(batch_id * _IDS_PER_BATCH)
            tracer.scope_tracker.in_setup = False
            tracer.attach_or_detach_dispatch_mode()
            try:
                batch = fetch(*args)
            finally:
                tracer.recorder = parent_recorder
                tracer.attach_or_detach_dispatch_mode()
            recorder.call_locked_with_error_handling(store_batch_if_non_finite, recorder, batch)
            return batch

        return fetch_and_record_worker_batch

    # A worker cannot know in which step its batch will be used, so any filter disables worker recording.
    if parent_recorder.selection.is_enabled and not (
        parent_recorder.options.steps or parent_recorder.options.every or parent_recorder.selection.has_operator_filters
    ):
        for fetcher in DATASET_FETCHER_TYPES:
            patches.patch_attribute_until_closed(fetcher, "fetch", wrap_dataloader_fetch_with_recording(fetcher.fetch))
        DATALOADER_WORKER_LOOP.patch_module_attribute(
            patches, _DataLoaderWorkerLoop(parent_recorder, adapter_factory, main_path)
        )
        # Preload the adapter, or each worker of each epoch takes a second to import it. The public API can set this
        # list but not read it.
        server: Any = multiprocessing.forkserver._forkserver
        patches.patch_attribute_until_closed(
            server, "_preload_modules", [*server._preload_modules, adapter_factory.__module__]
        )
