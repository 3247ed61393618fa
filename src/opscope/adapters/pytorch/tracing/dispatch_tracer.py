"""The dispatch mode: attaches to threads, and intercepts and runs each operator so that it can be recorded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from sys import _getframe
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from opscope.adapters.pytorch.distributed.dtensor_shards import (
    DISTRIBUTED_WRAPPER_TYPES,
    is_dtensor,
    record_shard_position,
)
from opscope.adapters.pytorch.private_api import (
    FAKE_MODE_KEY,
    TorchDispatchMode,
    get_dispatch_mode_by_key,
    is_profiler_enabled,
)
from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.call_parser import CallParser, flatten_tensors
from opscope.adapters.pytorch.tracing.call_site_trampolines import TrampolineCache
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_mode_workarounds import run_with_restored_dispatch_keys
from opscope.adapters.pytorch.tracing.operator_tracer import OperatorTracer, PendingTorchOperator
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker, TracerThreadState, get_caller_frame
from opscope.recording.recorder import Recorder

_SYMBOLIC_TENSOR_TYPES = ("FakeTensor", "FunctionalTensor")


class CompiledOptimizerState:
    """Flags that a compiled optimizer step sets. A callback would cause a graph break, whereas Dynamo replays
    assignments.
    """

    is_running = False
    finished_optimizer: Any = None
    report_finished_step: Callable[[], None]


class DispatchTracer(OperatorTracer, TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, scope_tracker: ScopeTracker) -> None:
        TorchDispatchMode.__init__(self)
        OperatorTracer.__init__(self, recorder, scope_tracker)
        self.compiled_optimizer = CompiledOptimizerState()
        self.trampolines = TrampolineCache()
        self.attached_thread_ids: set[int] = set()
        self.on_tracing_change: Callable[[], None] | None = None
        self._was_tracing_enabled = False
        self._call_parser = CallParser()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would silently run eagerly.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `skip_dynamo_recursively` has the same effect with less overhead.

    @skip_dynamo_recursively
    def attach_or_detach_dispatch_mode(self) -> None:
        """Attach the mode to this thread exactly while tracing is enabled, so that unselected steps have no
        overhead.
        """
        state = self._thread_local.state
        if (
            state.is_attached != self.recorder.is_tracing_enabled
            and not state.in_dispatch
            and dispatch_mode_stack.can_modify_dispatch_mode_stack()
        ):
            if state.is_attached:
                self.detach_from_thread()
            else:
                dispatch_mode_stack.insert_dispatch_mode_at_bottom(self)
                state.is_attached = True
                self.attached_thread_ids.add(get_ident())
                state.forward_links.skip_unlinked_autograd_nodes()
        if self._was_tracing_enabled != self.recorder.is_tracing_enabled and self.on_tracing_change:
            self._was_tracing_enabled = self.recorder.is_tracing_enabled
            self.on_tracing_change()

    def detach_from_thread(self) -> None:
        if dispatch_mode_stack.remove_dispatch_mode_from_stack(self):
            self._thread_local.state.is_attached = False
            self.attached_thread_ids.discard(get_ident())

    @skip_dynamo_recursively
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self.recorder
        state = self._thread_local.state
        if types and (type_names := {tensor_type.__name__ for tensor_type in types}) - {"Tensor", "Parameter"}:
            if not type_names.isdisjoint(_SYMBOLIC_TENSOR_TYPES):
                return op(*args, **kwargs)
            if not type_names.isdisjoint(DISTRIBUTED_WRAPPER_TYPES):
                return self._redispatch_to_subclass(state, op, args, kwargs)
            self._report_unreadable_tensor_subclasses(types)
        # A DTensor is inferring the shape of its result.
        if state.redispatched_operators and get_dispatch_mode_by_key(FAKE_MODE_KEY):
            return op(*args, **kwargs)
        pending_operator = call = None
        frame, trampolines = _getframe().f_back, self.trampolines
        trampoline = frame and trampolines.by_instruction.get((id(frame.f_code), frame.f_lasti))
        trampoline = trampoline or trampolines.get_trampoline(frame)
        state.in_dispatch = True
        try:
            if self.compiled_optimizer.finished_optimizer:
                self.compiled_optimizer.report_finished_step()
            call, tensors = self._call_parser.parse_dispatched_operator_call(op, args, kwargs)
            if recorder.is_tracing_enabled and not call.is_ignored:
                pending_operator = self.begin_operator(state, call, tensors, frame, args, kwargs)
        except Exception as error:
            recorder.handle_error(error)
        try:
            run_operator = op if call is None else call.run_unprofiled if is_profiler_enabled() else call.run_operator
            if (
                call is not None
                and call.may_call_operators
                and not (call.conjugates_only_complex_input and not tensors[0].is_complex())
            ):
                propagates_autocast = call.propagates_autocast or state.is_autocast_inherited
                result = run_with_restored_dispatch_keys(trampoline, run_operator, args, kwargs, propagates_autocast)
            else:
                result = trampoline(run_operator, args, kwargs)
        except Exception as error:
            if pending_operator:
                recorder.call_locked_with_error_handling(self._record_operator_error, pending_operator, error)
                state.in_dispatch = False
                self.run_deferred_actions()
            raise
        finally:
            state.in_dispatch = False
        if pending_operator:
            self.finish_operator(state, pending_operator, result)
        if recorder.deferred_actions:
            self.run_deferred_actions()
        return result

    def _report_unreadable_tensor_subclasses(self, types: Sequence[type]) -> None:
        """A subclass with its own `__torch_dispatch__` exposes its elements only through `__tensor_flatten__`."""
        for tensor_type in types if self.recorder.will_record_next_operator else ():
            if tensor_type not in (Tensor, Parameter) and not hasattr(tensor_type, "__tensor_flatten__"):
                message = f"Tensors of the type {tensor_type.__name__} have no statistics: it lacks __tensor_flatten__."
                self.recorder.add_unobserved_work_note(message)

    def _redispatch_to_subclass(self, state: TracerThreadState, op: Any, args: Any, kwargs: Any) -> Any:
        """Call `op` again with the mode attached and return `NotImplemented` there, so that its inner operators are
        traced.
        """
        if state.redispatched_operators and state.redispatched_operators[-1] is op:
            state.redispatched_operators[-1] = None
            return NotImplemented
        state.redispatched_operators.append(op)
        dispatch_mode_stack.insert_dispatch_mode_at_bottom(self)
        try:
            result = op(*args, **kwargs)
        finally:
            dispatch_mode_stack.remove_dispatch_mode_from_stack(self)
            state.redispatched_operators.pop()
        if self.recorder.is_recording and not getattr(op, "is_view", True):
            for tensor in filter(is_dtensor, flatten_tensors([result])):
                self.record_dtensor_shard_position(tensor)
        return result

    def record_dtensor_shard_position(self, tensor: torch.Tensor) -> None:
        with self.suspend_tracing():
            self.recorder.call_locked_with_error_handling(
                record_shard_position, self.recorder, self.tensor_resolver, tensor
            )

    @contextmanager
    def suspend_tracing(self) -> Iterator[None]:
        """Exclude the operators that this thread runs inside the block from the recording."""
        state = self._thread_local.state
        saved_flags, was_attached = (
            (state.in_dispatch, state.is_tracing_suspended),
            dispatch_mode_stack.remove_dispatch_mode_from_stack(self),
        )
        state.in_dispatch = state.is_tracing_suspended = True
        try:
            yield
        finally:
            state.in_dispatch, state.is_tracing_suspended = saved_flags
            if was_attached:
                dispatch_mode_stack.insert_dispatch_mode_at_bottom(self)

    @skip_dynamo_recursively
    def run_deferred_actions(self) -> None:
        if self.recorder.deferred_actions and not self._thread_local.state.in_dispatch:
            with self.suspend_tracing():
                self.recorder.run_deferred_actions()

    def _wrap_mode_sensitive_backward(self, state: TracerThreadState) -> None:
        # An output has a `grad_fn` only after the mode has returned it.
        output, state.mode_sensitive_output = state.mode_sensitive_output, None
        if output is not None and output.grad_fn is not None:
            self.hook_autograd_node_as_operator(output.grad_fn, f"autograd.{output.grad_fn.name()}")

    def hook_autograd_node_as_operator(self, node: Any, type_name: str) -> None:
        """Run the autograd `node` with the mode detached, and record it as one operator."""
        active_calls: list[tuple[bool, PendingTorchOperator | None]] = []

        @skip_dynamo_recursively
        def begin_recording_autograd_node(gradients: tuple[torch.Tensor | None, ...]) -> None:
            active_calls.append(
                (
                    dispatch_mode_stack.remove_dispatch_mode_from_stack(self),
                    self.begin_recording_region_as_operator(type_name, gradients, get_caller_frame()),
                )
            )

        @skip_dynamo_recursively
        def finish_recording_autograd_node(gradients: tuple[torch.Tensor | None, ...], _: Any) -> None:
            was_attached, pending_operator = active_calls.pop()
            if pending_operator:
                self.finish_operator(self._thread_local.state, pending_operator, gradients)
            if was_attached:
                dispatch_mode_stack.insert_dispatch_mode_at_bottom(self)

        node.register_prehook(begin_recording_autograd_node)
        node.register_hook(finish_recording_autograd_node)
