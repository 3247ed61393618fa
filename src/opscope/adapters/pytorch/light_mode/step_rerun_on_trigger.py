"""Rerun a step with full recording if a light-mode rule triggers before its optimizer has run."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from opscope.adapters.pytorch import state_snapshot
from opscope.adapters.pytorch.compiler import isolated_call_runner
from opscope.adapters.pytorch.light_mode.training_monitor import LightModeMonitor, StepAborted
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer


class _StepSnapshot:
    """The state that a step modifies before its optimizer runs. `stateful_objects` are its modules and generators."""

    def __init__(
        self, arguments: Any, stateful_objects: list[Any], parameters: list[Tensor], is_accumulating: bool
    ) -> None:
        buffers = [item._buffers for item in stateful_objects if isinstance(item, Module) and item._buffers]
        objects = state_snapshot.find_reachable_objects(
            arguments, *buffers, *stateful_objects, leaf_types=(Module, torch.optim.Optimizer)
        )
        self._restore_callbacks = [
            state_snapshot.create_state_restore_callback(item)
            for item in objects
            if not getattr(item, "requires_grad", False)
        ]
        # A gradient that remains from an optimizer step is either zero or about to be cleared.
        self._gradients = [
            (item, item.grad is not None and (not is_accumulating or item.grad.clone())) for item in parameters
        ]
        self._rng_states = isolated_call_runner.get_rng_states(), random.getstate(), np.random.get_state()

    def restore_state(self) -> None:
        for restore_callback in filter(None, self._restore_callbacks):
            restore_callback()
        for parameter, gradient in self._gradients:
            if gradient is not True:
                parameter.grad = gradient if isinstance(gradient, Tensor) else None
            elif parameter.grad is not None:
                parameter.grad.zero_()
        isolated_call_runner.set_rng_states(self._rng_states[0])
        random.setstate(self._rng_states[1])
        np.random.set_state(self._rng_states[2])


def wrap_step_to_rerun_on_trigger(
    step_function: Callable[..., Any], tracer: DispatchTracer, monitor: LightModeMonitor
) -> Callable[..., Any]:
    """Return a wrapper of `step_function` that, on `StepAborted`, restores the initial state and reruns it with
    recording.
    """
    recorder = tracer.recorder
    stateful_objects: list[Any] = []
    parameters: list[Tensor] = []
    is_accumulating = True

    @functools.wraps(step_function)
    def run_step_and_rerun_on_trigger(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_accumulating
        if recorder.is_stopped or recorder.will_record_next_operator:
            is_accumulating = True
            return step_function(*args, **kwargs)
        with tracer.suspend_tracing():
            if not stateful_objects:
                objects = state_snapshot.find_reachable_objects(step_function, args, kwargs)
                stateful_objects.extend(
                    item for item in objects if isinstance(item, (Module, *state_snapshot.RNG_TYPES))
                )
                parameters.extend(item for item in objects if isinstance(item, torch.nn.Parameter))
            snapshot, summary_count = (
                _StepSnapshot((args, kwargs), stateful_objects, parameters, is_accumulating),
                recorder.summaries.total_count,
            )
        monitor.is_guarding = True
        try:
            result = step_function(*args, **kwargs)
            is_accumulating = monitor.is_guarding
            # No optimizer has run, so the gradients have not been checked yet.
            if is_accumulating and not monitor.has_scaler:
                monitor.check_watch_rules_on_gradients(functools.partial(monitor.get_named_parameters, parameters))
            return result
        except StepAborted:
            monitor.postponed_actions, recorder.deferred_actions = recorder.deferred_actions, []
        finally:
            monitor.is_guarding = False
        with tracer.suspend_tracing():
            snapshot.restore_state()
            recorder.call_locked_with_error_handling(recorder.enable_recording_for_current_step)
        recorder.summaries.skip_count = recorder.summaries.total_count - summary_count
        tracer.attach_or_detach_dispatch_mode()
        try:
            result = step_function(*args, **kwargs)
            if monitor.postponed_actions is not None:
                monitor.check_watch_rules_on_gradients(functools.partial(monitor.get_named_parameters, parameters))
            return result
        finally:
            recorder.summaries.skip_count = 0
            monitor.find_culprit_and_run_hit_actions()

    return run_step_and_rerun_on_trigger
