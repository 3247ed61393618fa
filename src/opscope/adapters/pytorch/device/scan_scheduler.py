"""Start scans on accelerators, and pass their records to the recorder as they complete."""

import time
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from opscope.adapters.pytorch.device.dispatch_suppression import suppress_dispatch_hooks
from opscope.adapters.pytorch.device.scan_launcher import DeviceScanLauncher, format_error_summary, select_scan_method
from opscope.adapters.pytorch.device.transfer_channel import (
    TensorTransfer,
    TransferChannel,
    wait_for_event_with_timeout,
)
from opscope.adapters.pytorch.private_api import get_raw_cuda_stream
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import DeviceTensorContent
from opscope.dtypes import DTYPES
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.scan_future import ScanFuture
from opscope.recording.tensor_storage_and_view_types import TensorLayout, TensorRef
from opscope.scan.cpu_scanner import ScanPlan
from opscope.scan.device import partial_result_layout
from opscope.scan.device.tensor_traversal import plan_strided_tensor_traversal
from opscope.store.stride_arithmetic import compute_row_major_strides

_FLUSH_TIMEOUT_SECONDS = 0.4


@lru_cache(1 << 14)
def _get_scan_plan(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> ScanPlan:
    return ScanPlan(DTYPES[dtype], shape, strides)


@cache
def _import_partial_result_merge_module() -> Any:
    # Imported lazily, so that only programs that use a device load it.
    from opscope.scan.device import partial_result_merge

    return partial_result_merge


def _get_current_stream(device: torch.device) -> Any:
    module = torch.get_device_module(device.type)
    return module.current_stream(device) if hasattr(module, "Stream") else None


class DeviceScanScheduler:
    """Manages one scan launcher per device and stream. Every call requires the recorder's lock."""

    def __init__(self, tracer: DispatchTracer, patches: PatchStack) -> None:
        self._recorder, self._thread_local, self._active_captures = (
            tracer.recorder,
            tracer.scope_tracker.thread_local,
            tracer.tensor_resolver.active_captures,
        )
        self._launchers: dict[tuple[torch.device, Hashable], DeviceScanLauncher] = {}
        self._scan_methods: dict[torch.device, str] = {}
        patches.wrap_function(torch.cuda.CUDAGraph, "capture_begin", self._drain_scans_and_begin_cuda_capture)
        patches.wrap_function(torch.cuda.CUDAGraph, "capture_end", self._end_cuda_graph_capture)
        patches.callback(self._launchers.clear)

    def _drain_scans_and_begin_cuda_capture(
        self, capture_begin: Callable[..., None], graph: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Complete all scans before a CUDA graph capture, which an event query from any thread would invalidate."""
        with self._recorder.lock:
            self._recorder.call_locked_with_error_handling(self.wait_for_scans)
            self._active_captures.add(id(graph))
        try:
            capture_begin(graph, *args, **kwargs)
        except BaseException:
            self._active_captures.discard(id(graph))
            raise

    def _end_cuda_graph_capture(self, capture_end: Callable[..., None], graph: Any) -> None:
        try:
            capture_end(graph)
        finally:
            self._active_captures.discard(id(graph))

    def _switch_device_to_host_scanning(self, device: torch.device, error: Exception) -> None:
        if isinstance(error, OSError):  # The error comes from writing the run, not from the device.
            raise error
        self._scan_methods[device] = "host"
        self._recorder.add_note(
            f"Scanning on {device} failed, so its tensors are copied to the host: {format_error_summary(error)}"
        )

    def start_scan(self, future: ScanFuture, tensor_ref: TensorRef) -> bool:
        if type(tensor_ref.content) is not DeviceTensorContent:
            return False
        tensor = tensor_ref.content.tensor
        device = tensor.device
        method = self._scan_methods.get(device) or self._scan_methods.setdefault(
            device, select_scan_method(device, self._recorder.add_note)
        )
        if method == "host":
            return False
        try:
            # Use the raw CUDA stream, because creating a stream object takes as long as a launch.
            key = (
                device,
                get_raw_cuda_stream(device.index) if tensor.is_cuda else _get_current_stream(device),
            )
            launcher = self._launchers.get(key) or self._launchers.setdefault(
                key, self._create_device_scan_launcher(device, method)
            )
            return self._enqueue_device_scan_and_transfer(future, tensor_ref.view.layout, tensor, launcher)
        except Exception as error:
            self._switch_device_to_host_scanning(device, error)
            return False

    def _create_device_scan_launcher(self, device: torch.device, method: str) -> DeviceScanLauncher:
        suppress_dispatch = partial(suppress_dispatch_hooks, self._thread_local, device)
        with suppress_dispatch():
            return DeviceScanLauncher(
                TransferChannel(device, _get_current_stream(device), self._wait_for_event, suppress_dispatch),
                method,
                self._recorder.add_note,
            )

    def _enqueue_device_scan_and_transfer(
        self, future: ScanFuture, layout: TensorLayout, tensor: Tensor, launcher: DeviceScanLauncher
    ) -> bool:
        dtype, shape, strides, _, note = layout.row
        if future.is_transposed:
            shape, strides = shape[::-1], strides[::-1]
        traversal = plan_strided_tensor_traversal(dtype, shape, strides, *(future.shard_position or ()))
        if traversal is None or (future.shard_position and not launcher.can_scan_on_device(traversal)):
            return False
        is_scanned_on_device = bool(future.shard_position) or (
            launcher.is_device_scan_faster(traversal) and launcher.can_scan_on_device(traversal)
        )
        sends_elements = future.needs_elements or not is_scanned_on_device
        if note or (sends_elements and not layout.is_stored_strided):
            with launcher.channel.suppress_dispatch():
                source = tensor.permute(*reversed(range(len(shape)))) if future.is_transposed else tensor
                tensor = torch.empty(shape, dtype=tensor.dtype, device=tensor.device).copy_(source)
            strides = compute_row_major_strides(shape)
            traversal = (
                plan_strided_tensor_traversal(dtype, shape, strides, *(future.shard_position or ())) or traversal
            )
        plan = None if is_scanned_on_device else _get_scan_plan(dtype, shape, strides)
        transfer = TensorTransfer(
            partial(
                self._resolve_scan_future_from_transfer,
                future,
                partial_result_layout.get_accumulation_float_itemsize(traversal.component_dtype),
                plan,
            )
        )
        if traversal.scalar_count and is_scanned_on_device:
            launcher.launch_scan(tensor, traversal, transfer.row_chunks)
        if traversal.scalar_count and sends_elements:
            launcher.send_raw_elements_to_host(tensor, traversal, transfer.element_chunks)
        launcher.channel.append_transfer_to_open_batch(transfer)
        return True

    def _resolve_scan_future_from_transfer(
        self, future: ScanFuture, float_width: int, plan: ScanPlan | None, rows: memoryview, elements: memoryview
    ) -> None:
        merge_module, scanner = _import_partial_result_merge_module(), self._recorder.capture.scanner
        record = (
            scanner.scan_memory(merge_module.get_buffer_address(elements), plan)
            if plan
            else merge_module.merge_partials_into_scan_record(rows, float_width)
        )
        future.set_result(record, elements)

    def _wait_for_event(self, event: Any) -> None:
        if not wait_for_event_with_timeout(event, _FLUSH_TIMEOUT_SECONDS):
            # The device may hang, and no other thread can flush while this one holds the lock.
            self._recorder.writer.flush()
            event.synchronize()

    def _apply_to_active_channels(self, action: Callable[[TransferChannel], None]) -> None:
        for key, launcher in () if self._active_captures else list(self._launchers.items()):
            if not launcher.channel.is_idle:
                try:
                    with launcher.channel.suppress_dispatch():
                        action(launcher.channel)
                except Exception as error:
                    self._switch_device_to_host_scanning(key[0], error)
                    del self._launchers[key]
                    self._recorder.add_unobserved_work_note(f"The last operators on {key[0]} have no statistics.")

    def collect_finished_device_scans(self) -> None:
        def collect_completed_batches(channel: TransferChannel) -> None:
            # Without a stream the copy blocks, and such a device may not be thread-safe.
            if channel.stream is not None:
                channel.submit_batch()
                channel.collect_batches()

        self._apply_to_active_channels(collect_completed_batches)

    def wait_for_scans(self, timeout_seconds: float | None = None) -> None:
        def submit_and_wait_for_all_batches(channel: TransferChannel) -> None:
            channel.submit_batch()
            channel.collect_batches(0)

        if timeout_seconds is None:
            return self._apply_to_active_channels(submit_and_wait_for_all_batches)
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline and not all(
            launcher.channel.is_idle for launcher in self._launchers.values()
        ):
            self.collect_finished_device_scans()
            time.sleep(0.001)
