"""Hook module calls, optimizers and gradient scalers to determine module paths, phases and step boundaries."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opscope.adapters.pytorch.external.optimizer_write_detection import record_undispatched_optimizer_writes
from opscope.adapters.pytorch.private_api import LossModule, get_current_graph_task_id
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.module_and_weight_names import NameRegistry, has_weights
from opscope.adapters.pytorch.tracing.scope_tracker import ActiveModuleCall, TracerThreadState
from opscope.recording.reversible_monkey_patches import PatchStack, find_live_instances
from opscope.store.schema import AnnotationRow

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def _get_first_output_tensor(result: Any) -> torch.Tensor | None:
    while isinstance(result, Mapping | list | tuple) and result:
        result = next(iter(result.values() if isinstance(result, Mapping) else result))
    return result if isinstance(result, torch.Tensor) else None


class StepTracker:
    def __init__(self, tracer: DispatchTracer, patches: PatchStack) -> None:
        self._tracer = tracer
        self._thread_local = tracer.scope_tracker.thread_local
        self.name_registry = NameRegistry(tracer)
        self.labels_model_outputs = True
        self._is_training = False
        self._has_seen_weights = False
        self._has_optimizer_run = False
        self._first_optimizer_value_id: int | None = None
        self._called_module_ids: set[int] = set()
        tracer.recorder.before_step_end_callbacks.append(self.name_registry.label_model_and_optimizer_tensors)
        self._install_module_call_hook(patches)
        self._install_optimizer_hooks(patches)
        self._install_grad_scaler_hooks(patches)

    @functools.cached_property
    def _preexisting_optimizers(self) -> weakref.WeakSet[Optimizer]:
        """The optimizers created before the recording, for this loop or an earlier one.

        It is computed lazily, because the heap search is too slow to run at every fork.
        """
        optimizers = weakref.WeakSet(find_live_instances(Optimizer))
        # Collect unreachable optimizers, so that step boundaries do not depend on garbage collection timing.
        if optimizers:
            gc.collect()
        return optimizers

    def _install_module_call_hook(self, patches: PatchStack) -> None:
        # Module hooks are the public API, but they disable the transformer fast path.
        original, thread_local, tracer = Module.__call__, self._thread_local, self._tracer
        enter_module, exit_model = self._push_module_call_onto_stack, self._exit_top_level_module

        @hide_wrapper_frame
        @functools.wraps(original)
        def call_module(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if _is_dynamo_compiling():
                return original(module, *args, **kwargs)
            state = thread_local.state
            if state.module_depth and not tracer.recorder.is_tracing_enabled:
                return original(module, *args, **kwargs)
            enter_module(state, module, sys._getframe())
            try:
                result = original(module, *args, **kwargs)
            finally:
                state.module_depth -= 1
                state.module_calls.pop()
            if not state.module_depth:
                exit_model(state, module, result)
            return result

        patches.patch_attribute_until_closed(Module, "__call__", call_module)

    @skip_dynamo_recursively
    def _push_module_call_onto_stack(self, state: TracerThreadState, module: Module, frame: FrameType) -> None:
        if self._tracer.compiled_optimizer.finished_optimizer:
            self._end_compiled_optimizer_step()
        if not state.module_depth and not state.in_dispatch and get_current_graph_task_id() == -1:
            self._tracer.recorder.call_locked_with_error_handling(self._begin_step_and_register_model, state, module)
            self._tracer.attach_or_detach_dispatch_mode()
        path_entry = self.name_registry.get_module_path(module)
        if path_entry:
            state.module_calls.append(ActiveModuleCall(path_entry[0], path_entry[1], frame))
        else:
            outer_call = state.module_calls[-1] if state.module_calls else ActiveModuleCall(None, None, frame)
            state.module_calls.append(ActiveModuleCall(outer_call.model, outer_call.path, frame))
        state.module_depth += 1

    def _begin_step_and_register_model(self, state: TracerThreadState, module: Module) -> None:
        recorder = self._tracer.recorder
        if state.phase == "optimizer":  # The optimizer's step raised, so its post hook never ran.
            state.phase, state.optimizer_depth = "forward", 0
        if not self._is_model(module):
            if recorder.is_recording and not self.name_registry.get_module_path(module):
                self.name_registry.register_module_paths_and_weights(module)
            return
        if not self._is_training and self._preexisting_optimizers:
            self._detect_training_loop(module)
        if recorder.has_step_ended:
            recorder.begin_step()
        self._tracer.scope_tracker.in_setup = False
        if recorder.is_recording or not self.name_registry.get_module_path(module):
            state.contexts.clear()
            self.name_registry.register_module_paths_and_weights(module)

    def _is_model(self, module: Module) -> bool:
        """Return whether `module` is a model, as opposed to a loss or a transform that is called at top level."""
        if isinstance(module, LossModule):
            return False
        if has_weights(module):
            self._has_seen_weights = True
            return True
        return not self._has_seen_weights and (bool(module._modules) or not type(module).__module__.startswith("torch"))

    def _detect_training_loop(self, module: Module) -> None:
        """Decide whether a preexisting optimizer trains `module`. If none does, a second call of `module` ends the
        step.
        """
        optimized_parameter_ids = {
            id(p)
            for optimizer in self._preexisting_optimizers
            for group in optimizer.param_groups
            for p in group["params"]
        }
        if torch.is_grad_enabled() and any(
            id(parameter) in optimized_parameter_ids for parameter in module.parameters()
        ):
            self._is_training = True
        elif id(module) in self._called_module_ids:
            self._preexisting_optimizers.clear()
            self._tracer.recorder.end_step("model")
        self._called_module_ids.add(id(module))

    @skip_dynamo_recursively
    def _exit_top_level_module(self, state: TracerThreadState, module: Module, result: Any) -> None:
        if not state.in_dispatch and get_current_graph_task_id() == -1:
            self._tracer.recorder.call_locked_with_error_handling(
                self._record_model_output_and_end_step, state, module, result
            )
            self._tracer.attach_or_detach_dispatch_mode()
            self._tracer.run_deferred_actions()

    def _record_model_output_and_end_step(self, state: TracerThreadState, module: Module, result: Any) -> None:
        if not self._is_model(module):
            return
        recorder = self._tracer.recorder
        output = _get_first_output_tensor(result)
        if recorder.is_recording and output is not None and self.labels_model_outputs:
            site = self._tracer.scope_tracker.get_source_site(sys._getframe())
            label = AnnotationRow("output", type(module).__name__, site.file, site.line)
            self._tracer.record_tensor_access(output, label)
        if not self._is_training and not self._preexisting_optimizers:
            self._end_step(state, "model")

    def _end_step(self, state: TracerThreadState, ended_by: str) -> None:
        self._tracer.recorder.end_step(ended_by)
        state.forward_links.evict_old_autograd_node_links()
        state.contexts.clear()

    def _install_optimizer_hooks(self, patches: PatchStack) -> None:
        original, compiled_optimizer = Optimizer.__init__, self._tracer.compiled_optimizer
        compiled_optimizer.report_finished_step = self._end_compiled_optimizer_step

        @functools.wraps(original)
        def init_optimizer_and_mark_training(*args: Any, **kwargs: Any) -> None:
            self._is_training = True
            self._tracer.scope_tracker.in_setup = False
            original(*args, **kwargs)

        @hide_wrapper_frame
        def handle_optimizer_step_start(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if not _is_dynamo_compiling():
                return self._enter_optimizer_phase(args, kwargs)
            compiled_optimizer.is_running = True
            return None

        @hide_wrapper_frame
        def handle_step_end(optimizer: Optimizer, *_: Any) -> None:
            if _is_dynamo_compiling():
                compiled_optimizer.is_running, compiled_optimizer.finished_optimizer = False, optimizer
            else:
                self._end_optimizer_step(optimizer, "optimizer")

        patches.patch_attribute_until_closed(Optimizer, "__init__", init_optimizer_and_mark_training)
        patches.enter_context(register_optimizer_step_pre_hook(handle_optimizer_step_start))
        patches.enter_context(register_optimizer_step_post_hook(handle_step_end))

    @skip_dynamo_recursively
    def _enter_optimizer_phase(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self._thread_local.state
        if not state.optimizer_depth:
            self._first_optimizer_value_id = self._tracer.recorder.dataflow.next_value_id
        state.optimizer_depth += 1
        state.phase = "optimizer"
        self._is_training = self._has_optimizer_run = True
        self._tracer.scope_tracker.in_setup = False
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrap_function_to_run_in_phase("forward", kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._wrap_function_to_run_in_phase("forward", args[1])), kwargs
        return None

    @skip_dynamo_recursively
    def _end_optimizer_step(self, optimizer: Optimizer, ended_by: str) -> None:
        state, recorder = self._thread_local.state, self._tracer.recorder
        state.optimizer_depth = max(state.optimizer_depth - 1, 0)
        if state.optimizer_depth:
            return
        first_value_id, self._first_optimizer_value_id = self._first_optimizer_value_id, None
        # PyTorch's own optimizers write only through the dispatcher.
        if recorder.is_recording and first_value_id is not None and not type(optimizer).__module__.startswith("torch."):
            with self._tracer.suspend_tracing():
                recorder.call_locked_with_error_handling(
                    record_undispatched_optimizer_writes, self._tracer, optimizer, first_value_id, sys._getframe()
                )
        state.phase = "forward"
        if recorder.is_tracing_enabled and optimizer not in self.name_registry.stepped_optimizers:
            self.name_registry.stepped_optimizers.append(optimizer)
        if get_current_graph_task_id() == -1:
            recorder.call_locked_with_error_handling(self._end_step, state, ended_by)
            self._tracer.attach_or_detach_dispatch_mode()
            self._tracer.run_deferred_actions()

    def _end_compiled_optimizer_step(self) -> None:
        compiled_optimizer = self._tracer.compiled_optimizer
        optimizer, compiled_optimizer.finished_optimizer = compiled_optimizer.finished_optimizer, None
        self._is_training = True
        self._end_optimizer_step(optimizer, "optimizer")

    def _wrap_function_to_run_in_phase(
        self, phase: str, function: Callable[..., Any], belongs_to_ended_step: bool = False
    ) -> Callable[..., Any]:
        @hide_wrapper_frame
        @functools.wraps(function)
        def run_in_phase(*args: Any, **kwargs: Any) -> Any:
            if _is_dynamo_compiling():
                return function(*args, **kwargs)
            state = self._thread_local.state
            saved_phase = state.phase, state.belongs_to_ended_step
            state.phase, state.belongs_to_ended_step = phase, belongs_to_ended_step
            try:
                return function(*args, **kwargs)
            finally:
                state.phase, state.belongs_to_ended_step = saved_phase

        return run_in_phase

    def _has_optimizer_stepped(self, scaler: Any, optimizer: Optimizer) -> bool:
        """Return whether `scaler` let `optimizer` update the parameters.

        A fused optimizer is always called, and skips the update itself. Reading `found_inf` synchronizes with the
        device.
        """
        recorder = self._tracer.recorder
        if not (self._has_optimizer_run and (recorder.watchpoint_monitor or recorder.is_recording)):
            return self._has_optimizer_run
        with self._tracer.suspend_tracing():
            return not any(map(bool, scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()))

    def _install_grad_scaler_hooks(self, patches: PatchStack) -> None:
        scaler_class = torch.amp.GradScaler
        original = scaler_class.step

        @hide_wrapper_frame
        @functools.wraps(original)
        def run_grad_scaler_step_with_tracking(
            scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
        ) -> Any:
            if _is_dynamo_compiling() or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            self._enter_optimizer_phase((), {})
            self._has_optimizer_run = False
            try:
                return original(scaler, optimizer, *args, **kwargs)
            finally:
                self._end_optimizer_step(
                    optimizer, "scaled" if self._has_optimizer_stepped(scaler, optimizer) else "skipped"
                )

        patches.patch_attribute_until_closed(scaler_class, "step", run_grad_scaler_step_with_tracking)
        patches.patch_attribute_until_closed(
            scaler_class, "unscale_", self._wrap_function_to_run_in_phase("optimizer", scaler_class.unscale_)
        )
        patches.patch_attribute_until_closed(
            scaler_class,
            "update",
            self._wrap_function_to_run_in_phase("optimizer", scaler_class.update, belongs_to_ended_step=True),
        )
