"""Create a recorder with the writer, watchpoints and signal handlers that the options require."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from opscope.recording.options import RecordingOptions
from opscope.recording.recorder import Recorder
from opscope.recording.recording_control_signals import install_signal_handlers
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.tensorboard_writer import TensorBoardWriter
from opscope.recording.watchpoint_injected_dependencies import WatchpointCallbacks
from opscope.recording.watchpoint_monitor import WatchpointMonitor
from opscope.recording.weight_excluding_recorder import ActivationRecorder
from opscope.scan.cpu_scanner import import_cpu_kernel_module
from opscope.store.flight_recorder_writer import FlightRecorderWriter
from opscope.store.stream_creation import StreamClaim
from opscope.store.stream_metadata_schema import RunMetadata
from opscope.store.stream_writer import StreamWriter
from opscope.watchpoints.rule_parser import parse_scope


def _attach_tensorboard_writer(recorder: Recorder, patches: PatchStack) -> None:
    options, rank = recorder.options, recorder.writer.rank
    tensorboard_writer = TensorBoardWriter(
        Path(options.tensorboard or "").expanduser() / (f"rank-{rank}" if rank else "")
    )
    patches.callback(lambda: None if recorder.is_in_forked_child else tensorboard_writer.close())
    recorder.summaries.callbacks.append(tensorboard_writer.add_summaries)
    if recorder.watchpoint_monitor and options.tensorboard_ops is not None:
        recorder.watchpoint_monitor.engine.listeners.append(
            (parse_scope(options.tensorboard_ops), tensorboard_writer.add_tensor)
        )


def create_recorder(
    options: RecordingOptions,
    stream_directory: Path,
    rank: int,
    metadata: RunMetadata,
    patches: PatchStack,
    summary_callbacks: list[Any],
) -> Recorder:
    """Return a recorder for `options`. It writes nothing until `open_stream` is called."""
    if options.flight:
        writer: StreamWriter = FlightRecorderWriter(
            stream_directory, rank, metadata, options.flight, options.size_limit_bytes or 0
        )
    else:
        writer = StreamWriter(stream_directory, rank, metadata, options.tensors)
    recorder = (Recorder if options.weights else ActivationRecorder)(writer, options)
    recorder.summaries.callbacks = summary_callbacks
    if options.watch or options.on_hit or options.light or options.flight or options.tensorboard_ops is not None:
        pause = partial(WatchpointCallbacks.pause_at_hit, recorder)
        recorder.watchpoint_monitor = WatchpointMonitor(recorder, WatchpointCallbacks.find_harmful_nan_hit, pause)
    install_signal_handlers(recorder, patches)
    return recorder


def open_stream(
    recorder: Recorder, claim: StreamClaim, patches: PatchStack, poll: Callable[[], None] | None = None
) -> None:
    """Start writing to the stream of `claim`. `poll` is called after each periodic flush."""
    recorder.call_locked_with_error_handling(recorder.writer.open_stream, claim.lease_descriptor, claim.reserve_bytes)
    recorder.call_locked_with_error_handling(
        import_cpu_kernel_module
    )  # Otherwise the first scan would load it, in the middle of a step.
    if recorder.options.tensorboard:
        recorder.call_locked_with_error_handling(_attach_tensorboard_writer, recorder, patches)
    recorder.start_periodic_flush_thread(poll)
