"""Light mode: evaluate the rules on the loss, gradients and parameters while no operator is recorded."""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opscope.adapters.pytorch.light_mode.saved_tensor_search import find_last_parameter_before_non_finite
from opscope.adapters.pytorch.private_api import (
    CLIP_GRADIENTS_WITH_NORM,
    compute_tensor_norms,
    get_current_graph_task_id,
    tree_leaves,
)
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.module_and_weight_names import NameRegistry
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.tensor_scan_and_save import copy_tensor_elements_to_array, unpack_scan_record_statistics
from opscope.recording.tensor_storage_and_view_types import TensorValue
from opscope.store.hit_and_summary_events import Hit
from opscope.store.op_and_tensor import Statistics
from opscope.store.schema import AnnotationRow
from opscope.watchpoints.rule_keywords_and_types import ParsedRule
from opscope.watchpoints.tensor_measures import OperatorLocation, TensorObservation

_NORM_DERIVED_MEASURES = {"nan", "inf", "l2", "rms", "growth"}


class StepAborted(BaseException):
    """Aborts a guarded step before its optimizer runs. As a `BaseException`, it passes the program's `except
    Exception`.
    """


class LightModeMonitor:
    def __init__(
        self, tracer: DispatchTracer, get_name_registry: Callable[[], NameRegistry], patches: PatchStack
    ) -> None:
        """Create this before the `StepTracker`, so that its optimizer hooks run before the step ends."""
        self._tracer, self._get_name_registry = tracer, get_name_registry
        self.is_guarding = self.has_scaler = self._has_stepped = self._has_new_hit = False
        self.postponed_actions: list[Callable[[], Any]] | None = None
        """During the rerun of a step: the actions of its hit, postponed until the faulty operator has been
        identified.
        """
        self._install_clipping_hooks(patches)
        original = torch.autograd.backward

        @hide_wrapper_frame
        @functools.wraps(original)
        def check_loss_then_run_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_dynamo_compiling():
                self._check_watch_rules_on_loss(tensors)
            original(tensors, *args, **kwargs)

        def create_eager_only_optimizer_hook(method: Callable[[Optimizer], None]) -> Callable[..., None]:
            return hide_wrapper_frame(
                lambda optimizer, *_: None if torch.compiler.is_dynamo_compiling() else method(optimizer)
            )

        patches.patch_attribute_until_closed(torch.autograd, "backward", check_loss_then_run_backward)
        patches.enter_context(
            register_optimizer_step_pre_hook(create_eager_only_optimizer_hook(self._check_gradients_before_update))
        )
        patches.enter_context(
            register_optimizer_step_post_hook(create_eager_only_optimizer_hook(self._check_parameters_after_update))
        )

    def _install_clipping_hooks(self, patches: PatchStack) -> None:
        """Check the gradients before clipping. A NaN norm makes every gradient NaN, which hides the origin."""
        original_clip, original_scale = CLIP_GRADIENTS_WITH_NORM.resolve(), torch.amp.GradScaler.scale

        @hide_wrapper_frame
        def check_then_clip_gradients(
            parameters: Any, max_norm: float, norm: Tensor, *args: Any, **kwargs: Any
        ) -> None:
            if not torch.compiler.is_dynamo_compiling():
                self._check_gradients_if_norm_non_finite(parameters, norm)
            original_clip(parameters, max_norm, norm, *args, **kwargs)

        @hide_wrapper_frame
        @functools.wraps(original_scale)
        def detect_grad_scaler_then_scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            self.has_scaler |= scaler.is_enabled()
            return original_scale(scaler, *args, **kwargs)

        CLIP_GRADIENTS_WITH_NORM.patch_module_attribute(patches, check_then_clip_gradients)
        patches.patch_attribute_until_closed(torch.amp.GradScaler, "scale", detect_grad_scaler_then_scale)

    @skip_dynamo_recursively
    def _check_gradients_if_norm_non_finite(self, parameters: list[Tensor], norm: Tensor) -> None:
        with self._tracer.suspend_tracing():
            is_non_finite = not self.has_scaler and isinstance(parameters, list) and not math.isfinite(norm)
        if is_non_finite:
            self.check_watch_rules_on_gradients(partial(self.get_named_parameters, parameters))

    def get_named_parameters(self, parameters: Iterable[Tensor]) -> list[tuple[str, Tensor]]:
        return [
            (self._get_name_registry().get_parameter_name(parameter) or f"weight {index}", parameter)
            for index, parameter in enumerate(parameters)
        ]

    def find_culprit_and_run_hit_actions(self) -> None:
        """Identify the faulty operator of the rerun step, then run `postponed_actions`."""
        recorder, (actions, self.postponed_actions) = self._tracer.recorder, (self.postponed_actions, None)
        if actions is not None and recorder.watchpoint_monitor:
            recorder.call_locked_with_error_handling(recorder.watchpoint_monitor.check_harmful_nan_rule)
            recorder.deferred_actions[:0] = actions
            self._tracer.run_deferred_actions()

    def _mark_first_non_finite_tensor_read(self, named_tensors: list[tuple[str, Tensor]]) -> None:
        """Label the first non-finite tensor as read. The parameters are still finite, so nothing else shows that it
        matters.
        """
        recorder = self._tracer.recorder
        tensor_refs = (
            self._tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor) for _, tensor in named_tensors
        )
        if tensor_ref := next(filter(recorder.capture.contains_non_finite, tensor_refs), None):
            site = self._tracer.scope_tracker.get_source_site(sys._getframe())
            recorder.record_tensor_read_outside_operator(
                tensor_ref, AnnotationRow("read", "the light mode", site.file, site.line)
            )

    def _build_tensor_observation(self, tensor: Tensor, norm: float | None) -> TensorObservation | None:
        tensor_ref = self._tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor)
        row = tensor_ref.view.layout.row
        if tensor_ref.content is None:
            return None
        if norm is not None and math.isfinite(norm):
            stats = Statistics(None, None, None, None, None, norm, 0, 0, 0, 0, 0, 0, None)
        else:
            stats = unpack_scan_record_statistics(
                self._tracer.recorder.capture.compute_scan_record(TensorValue(-1, tensor_ref.view, 0), tensor_ref)
            )
        return TensorObservation(None, row.dtype, row.shape, stats, partial(copy_tensor_elements_to_array, tensor_ref))

    def _compute_device_norms(self, tensors: list[Tensor]) -> list[Any]:
        """Return the L2 norms of `tensors` from one accelerator call, without copying elements to the host.

        Return a list of None if the tensors are on the CPU or not uniform, or if a rule needs more than the norm.
        """
        engine = self._tracer.recorder.watchpoint_monitor.engine  # type: ignore[union-attr]
        is_norm_sufficient = not engine.listeners and all(
            not callable(rule.condition) and rule.measures <= _NORM_DERIVED_MEASURES for rule in engine.rules
        )
        is_plain = all(
            type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided for tensor in tensors
        )
        if (
            not (is_norm_sufficient and is_plain and len({tensor.device for tensor in tensors}) == 1)
            or tensors[0].is_cpu
        ):
            return [None] * len(tensors)
        with torch.no_grad():
            return torch.stack(compute_tensor_norms(tensors)).tolist()

    def _evaluate_watch_rules_on_tensors(
        self,
        role: str,
        named_tensors: list[tuple[str, Tensor]],
        ended_by: str | None,
        location: OperatorLocation | None = None,
    ) -> None:
        recorder = self._tracer.recorder
        if recorder.watchpoint_monitor is None or not named_tensors:
            return
        if recorder.has_step_ended:
            recorder.begin_step()
        hits: list[tuple[ParsedRule, Hit]] = []
        for (name, tensor), norm in zip(
            named_tensors, self._compute_device_norms([tensor for _, tensor in named_tensors]), strict=True
        ):
            get_observation = partial(self._build_tensor_observation, tensor, norm)
            hits += recorder.watchpoint_monitor.engine.check_watchpoints_on_named_tensor(
                role, name, get_observation, None, recorder.step, ended_by, location, True
            )
        for _, hit in hits:
            is_first_non_finite_loss = (
                role == "loss" and hit.count == 1 and not bool(named_tensors[0][1].isfinite().all())
            )
            if parameter_name := is_first_non_finite_loss and self._get_name_registry().get_parameter_name(
                find_last_parameter_before_non_finite(named_tensors[0][1])
            ):
                hit.module = parameter_name.rpartition(".")[0]
                hit.detail = "The forward pass is finite up to that module, as far as autograd has saved it."
        recorder.watchpoint_monitor.run_watchpoint_hit_actions(hits)
        self._has_new_hit = any(hit.count == 1 for _, hit in hits)

    def _check_watch_rules_or_abort_step(
        self,
        role: str,
        get_named_tensors: Callable[[], list[tuple[str, Tensor]]],
        ended_by: str | None,
        location: Any = None,
    ) -> None:
        """Evaluate the rules in an unrecorded step, and raise `StepAborted` on a new hit in a guarded step."""
        tracer, self._has_new_hit = self._tracer, False
        recorder = tracer.recorder
        is_recorded = recorder.will_record_next_operator
        if self.postponed_actions is not None and role != "parameter":
            with tracer.suspend_tracing():
                recorder.call_locked_with_error_handling(
                    lambda: self._mark_first_non_finite_tensor_read(get_named_tensors())
                )
        elif (
            not is_recorded
            and not tracer.scope_tracker.thread_local.state.in_dispatch
            and get_current_graph_task_id() == -1
        ):
            with tracer.suspend_tracing():
                recorder.call_locked_with_error_handling(
                    lambda: self._evaluate_watch_rules_on_tensors(role, get_named_tensors(), ended_by, location)
                )
            # Inside a GradScaler's step the gradients have been unscaled, and that cannot be undone.
            if self._has_new_hit and self.is_guarding and not tracer.scope_tracker.thread_local.state.optimizer_depth:
                raise StepAborted
            tracer.run_deferred_actions()

    @skip_dynamo_recursively
    def _check_watch_rules_on_loss(self, tensors: Any) -> None:
        losses = [tensor for tensor in tree_leaves(tensors) if isinstance(tensor, Tensor) and tensor.numel() == 1]
        site = self._tracer.scope_tracker.get_source_site(sys._getframe())
        location = OperatorLocation(phase="forward", file=site.file, line=site.line, source=site.source)
        self._check_watch_rules_or_abort_step(
            "loss", lambda: [(f"loss@{site.line}", tensor) for tensor in losses[:1]], "backward", location
        )

    def _get_optimizer_parameters(self, optimizer: Optimizer) -> list[tuple[str, Tensor]]:
        return self.get_named_parameters(parameter for group in optimizer.param_groups for parameter in group["params"])

    def check_watch_rules_on_gradients(self, get_parameters: Callable[[], list[tuple[str, Tensor]]]) -> None:
        """Check the gradients, last module first: a non-finite gradient propagates to all earlier modules."""

        def list_named_gradients() -> list[tuple[str, Tensor]]:
            parameter_indices = self._get_name_registry().get_parameter_indices()
            named_gradients = [
                (name, parameter.grad) for name, parameter in reversed(get_parameters()) if parameter.grad is not None
            ]
            return sorted(named_gradients, key=lambda pair: -parameter_indices.get(pair[0], 0))

        self._check_watch_rules_or_abort_step("gradient", list_named_gradients, "optimizer")

    @skip_dynamo_recursively
    def _check_gradients_before_update(self, optimizer: Optimizer) -> None:
        if not self._has_stepped:
            self._check_watch_rules_or_abort_step("parameter", partial(self._get_optimizer_parameters, optimizer), None)
        # A fused optimizer skips the update itself after a scaler's overflow.
        if getattr(optimizer, "found_inf", None) is None:
            self.check_watch_rules_on_gradients(partial(self._get_optimizer_parameters, optimizer))
        self.find_culprit_and_run_hit_actions()

    @skip_dynamo_recursively
    def _check_parameters_after_update(self, optimizer: Optimizer) -> None:
        self._has_stepped, self.is_guarding = True, False
        self._check_watch_rules_or_abort_step(
            "parameter", partial(self._get_optimizer_parameters, optimizer), "optimizer"
        )
