"""Install the dispatch mode and all PyTorch hooks for one recording. `PatchStack` removes them afterwards."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opscope.adapters.pytorch.device.scan_scheduler import DeviceScanScheduler
from opscope.adapters.pytorch.distributed.process_group_hook import install_process_group_hook
from opscope.adapters.pytorch.external.data_pointer_hook import install_data_ptr_hook
from opscope.adapters.pytorch.external.extension_hooks import install_extension_hooks
from opscope.adapters.pytorch.external.triton_hooks import install_triton_hooks
from opscope.adapters.pytorch.external.unrecorded_cuda_graph_reporting import install_cuda_graph_hook
from opscope.adapters.pytorch.hooks.compiled_graphs import install_compiled_graph_hooks
from opscope.adapters.pytorch.hooks.dataloader_non_finite_batch_recorder import install_dataloader_hooks
from opscope.adapters.pytorch.hooks.multiprocessing_result_labeling import install_multiprocessing_send_hook
from opscope.adapters.pytorch.hooks.step_tracker import StepTracker
from opscope.adapters.pytorch.hooks.summary_api_backend import install_summary_hook
from opscope.adapters.pytorch.hooks.thread_attachment import install_thread_hooks
from opscope.adapters.pytorch.hooks.undispatched_tensor_access import (
    install_collective_wait_hook,
    install_deepcopy_hook,
    install_frombuffer_hook,
    install_host_read_hooks,
)
from opscope.adapters.pytorch.light_mode.training_monitor import LightModeMonitor
from opscope.adapters.pytorch.openmp_scan_runner import create_openmp_runner
from opscope.adapters.pytorch.private_api import DYNAMO_CLEANUP_HOOK
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import (
    can_modify_dispatch_mode_stack,
    hide_wrapper_frame,
    skip_dynamo_recursively,
)
from opscope.adapters.pytorch.tracing.dispatch_mode_workarounds import (
    install_composite_operator_hooks,
    install_pinv_autocast_hook,
)
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.float64_check_tracer import Float64CheckTracer
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.tensor_storage_and_view_types import Storage
from opscope.scan.cpu_scanner import CpuScanner


def _is_partly_uninitialized(storage: Storage) -> bool:
    return bool(storage.segments) and all(
        value.is_partly_uninitialized or value.unwritten_ranges for value in storage.segments
    )


class PyTorchAdapter:
    """Connects PyTorch to a `Recorder`."""

    def __init__(self, recorder: Recorder, patches: PatchStack, main_path: Path | None) -> None:
        """`main_path` is the script or package under `opscope record`, and None in a `with` block."""
        recorder.capture.scanner = CpuScanner(create_openmp_runner())
        if not recorder.is_in_forked_child:
            recorder.writer.update_metadata(framework="pytorch", framework_version=str(torch.__version__))
        self.tracer = tracer = (Float64CheckTracer if recorder.options.check else DispatchTracer)(
            recorder, ScopeTracker(main_path)
        )
        recorder.capture.device_scanner = DeviceScanScheduler(tracer, patches)
        self._light_mode_monitor = (
            LightModeMonitor(tracer, lambda: self._step_tracker.name_registry, patches)
            if recorder.options.light
            else None
        )
        self._step_tracker: StepTracker = StepTracker(tracer, patches)
        install_summary_hook(tracer, patches)
        install_composite_operator_hooks(tracer, patches)
        install_pinv_autocast_hook(tracer.scope_tracker.thread_local, patches)
        install_host_read_hooks(tracer, patches)
        install_data_ptr_hook(tracer, patches)
        install_extension_hooks(tracer, patches)
        install_triton_hooks(tracer, patches)
        install_cuda_graph_hook(tracer, patches)
        install_frombuffer_hook(tracer, patches)
        install_deepcopy_hook(tracer, patches)
        install_collective_wait_hook(tracer, patches)
        install_dataloader_hooks(tracer, patches, PyTorchAdapter, main_path)
        install_process_group_hook(recorder, patches)
        if recorder.writer.deferred_open:
            install_multiprocessing_send_hook(tracer, patches)
        patches.call_after_import(
            DYNAMO_CLEANUP_HOOK.module_name, lambda: install_compiled_graph_hooks(tracer, patches)
        )
        install_thread_hooks(tracer, patches)
        self._install_inference_mode_hooks(patches)
        self._install_autocast_hooks(patches)
        patches.callback(tracer.trampolines.clear_cache)
        patches.callback(tracer.detach_from_thread)
        self.update_hooks()

    def update_hooks(self) -> None:
        """Attach or detach the dispatch mode to match the recorder's tracing state, then run deferred actions."""
        self.tracer.attach_or_detach_dispatch_mode()
        self.tracer.run_deferred_actions()

    def disable_model_output_labels(self) -> None:
        """Stop labeling the output of each top-level module call, for a caller that labels the results itself."""
        self._step_tracker.labels_model_outputs = False

    def guard_step(self, step_function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `step_function` wrapped by the light-mode step guard, or unchanged outside light mode."""
        from opscope.adapters.pytorch.light_mode.step_rerun_on_trigger import wrap_step_to_rerun_on_trigger

        return (
            wrap_step_to_rerun_on_trigger(step_function, self.tracer, self._light_mode_monitor)
            if self._light_mode_monitor
            else step_function
        )

    def finish_recording(self, results_unread: bool) -> None:
        """Detach the dispatch mode, record pending kernel writes, and label the final parameter values."""
        recorder = self.tracer.recorder
        if self.tracer.compiled_optimizer.finished_optimizer:
            self.tracer.compiled_optimizer.report_finished_step()
        self.tracer.detach_from_thread()
        self.tracer.kernel_tracker.record_all_pending_kernel_writes()
        recorder.enable_final_non_finite_weight_scan()
        self._step_tracker.name_registry.verifies_content = True
        self._step_tracker.name_registry.label_model_and_optimizer_tensors()
        if recorder.is_recording and results_unread:
            storages = self.tracer.tensor_resolver.iter_live_storages()
            recorder.annotate_live_non_finite_values(
                storage for storage in storages if not _is_partly_uninitialized(storage)
            )

    def _install_autocast_hooks(self, patches: PatchStack) -> None:
        """Track the autocast dtype, so that `compare` can distinguish autocast's casts from explicit ones."""
        thread_local = self.tracer.scope_tracker.thread_local

        def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
            @hide_wrapper_frame
            @functools.wraps(method)
            def call_and_update_autocast(*args: Any) -> Any:
                result = method(*args)
                if not torch.compiler.is_dynamo_compiling():
                    thread_local.state.update_autocast_dtype()
                return result

            return call_and_update_autocast

        for name in ("__enter__", "__exit__"):
            patches.patch_attribute_until_closed(torch.autocast, name, wrap_method(getattr(torch.autocast, name)))

    def _install_inference_mode_hooks(self, patches: PatchStack) -> None:
        """Detach the dispatch mode while `torch.inference_mode` is entered or exited.

        `__exit__` restores the dispatch keys saved by `__enter__`, and a step may have attached or detached the mode in
        between.
        """
        tracer = self.tracer

        @skip_dynamo_recursively
        def detach_dispatch_mode_if_safe() -> None:
            if can_modify_dispatch_mode_stack() and not tracer.scope_tracker.thread_local.state.in_dispatch:
                tracer.detach_from_thread()

        def wrap_method(method: Callable[..., None]) -> Callable[..., None]:
            @hide_wrapper_frame
            @functools.wraps(method)
            def call_with_dispatch_mode_detached(*args: Any) -> None:
                if torch.compiler.is_dynamo_compiling():
                    return method(*args)
                detach_dispatch_mode_if_safe()
                method(*args)
                return tracer.attach_or_detach_dispatch_mode()

            return call_with_dispatch_mode_detached

        for name in ("__enter__", "__exit__"):
            patches.patch_attribute_until_closed(
                torch.inference_mode, name, wrap_method(getattr(torch.inference_mode, name))
            )
