"""Record eagerly executed operators, tensor indexing and host reads."""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mindspore
import numpy as np
from mindspore._c_expression import _DispatchGuardStack
from mindspore.graph.api import _pynative_executor
from mindspore.ops import Primitive

from opscope.adapters.mindspore.backward_tracer import MindSporeBackwardTracer
from opscope.adapters.mindspore.call_site_and_phase_state import ForwardOperatorRef, MindSporeProgramState
from opscope.adapters.mindspore.live_dataflow_builder import get_already_loaded_input_sources
from opscope.adapters.mindspore.tensor_conversion import (
    collect_tensors,
    extract_non_tensor_args_as_json,
    to_numpy,
    to_tensor_source,
)
from opscope.formats.mindspore.parameter_roles import get_overwritten_input_slots
from opscope.recording.dump_item_types import DumpedOperator
from opscope.recording.dumped_operator_recorder import PendingOperator
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.schema import AnnotationRow, GraphNodeRow
from opscope.text.plurals_and_suggestions import parse_word_set

_METADATA_PRIMITIVES = parse_word_set("typeof DType Shape Rank Size IsConstant IsShapeUnKnown IsDimUnKnown")
"""Primitives that return a tensor's metadata without reading its elements."""
_HOST_READ_METHODS = {
    "asnumpy": "asnumpy", "numpy": "numpy", "__array__": "numpy", "tolist": "tolist", "item": "item",
    "__float__": "item", "__int__": "item", "__repr__": "print", "__str__": "print",
}  # fmt: skip


class MindSporeDispatchMode(mindspore.MsDispatchMode):
    def __init__(
        self, program_state: MindSporeProgramState, backward_tracer: MindSporeBackwardTracer, patches: PatchStack
    ) -> None:
        self._program_state, self._backward_tracer = program_state, backward_tracer
        self._initial_stack_depth, self._is_attached = _DispatchGuardStack.depth(), False
        # Most of the work of these two methods bypasses the dispatcher.
        patches.wrap_function(mindspore.Tensor, "__getitem__", partial(self._run_and_record_tensor_indexing, "getitem"))
        patches.wrap_function(mindspore.Tensor, "__setitem__", partial(self._run_and_record_tensor_indexing, "setitem"))
        for method, read_kind in _HOST_READ_METHODS.items():
            patches.wrap_function(mindspore.Tensor, method, partial(self._record_host_read, read_kind))
        patches.callback(self._push_or_pop_dispatch_mode, False)

    def update_hooks(self) -> None:
        """Keep this mode on the dispatch stack only while tracing is enabled, so that other steps have no overhead."""
        if not self._program_state.is_suspended:
            self._push_or_pop_dispatch_mode(self._program_state.recorder.is_tracing_enabled)

    def _push_or_pop_dispatch_mode(self, should_attach: bool) -> None:
        # Only the top of the stack can be changed, and the program may have pushed its own mode.
        can_change_stack = (
            self._program_state.is_recorded_thread
            and _DispatchGuardStack.depth() == self._initial_stack_depth + self._is_attached
        )
        if should_attach != self._is_attached and can_change_stack:
            _DispatchGuardStack.push(self) if should_attach else _DispatchGuardStack.pop()
            self._is_attached = should_attach

    def __ms_dispatch__(self, func: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        run_operator = partial(func, *args, **kwargs or {})
        if func.name in _METADATA_PRIMITIVES:
            return run_operator()
        # The legacy calling convention: the primitive, its name and its arguments.
        if args and isinstance(args[0], Primitive):
            return self._run_and_record_operator(run_operator, func.name, args[2], args[0])
        return self._run_and_record_operator(run_operator, func.name, args)

    def _run_and_record_tensor_indexing(self, name: str, original: Callable[..., Any], *args: Any) -> Any:
        return self._run_and_record_operator(partial(original, *args), name, args)

    def _run_and_record_operator(
        self, run_operator: Callable[[], Any], name: str, args: Sequence[Any], primitive: Any = None
    ) -> Any:
        program_state = self._program_state
        if not (program_state.recorder.is_tracing_enabled and program_state.is_tracing):
            return run_operator()
        pending_operator = program_state.call_untraced_and_catch_errors(self._begin_operator, name, args, primitive)
        if pending_operator is None:
            with program_state.suspend_tracing():
                return run_operator()
        input_snapshots = program_state.call_untraced_and_catch_errors(_snapshot_writable_inputs, name, args) or []
        try:
            with program_state.suspend_tracing():
                result = run_operator()
                _pynative_executor.sync()  # Synchronize, so that an asynchronous error is attributed to this operator.
        except Exception as error:
            program_state.call_untraced_and_catch_errors(self._record_operator_error, pending_operator, error)
            program_state.run_deferred_actions()
            raise
        program_state.call_untraced_and_catch_errors(
            self._finish_operator,
            pending_operator,
            args[0] if name == "setitem" else result,
            input_snapshots,
            time.time_ns(),
        )
        program_state.run_deferred_actions()
        return result

    def _begin_operator(self, name: str, args: Sequence[Any], primitive: Any) -> PendingOperator | None:
        program_state, tensors = self._program_state, collect_tensors(args)
        requires_grad = _pynative_executor.requires_grad()
        if requires_grad:
            program_state.end_setup_phase()
        site, attributes = program_state.get_current_site(), extract_non_tensor_args_as_json(name, args, primitive)
        node, forward_operator = program_state.backward_node or (GraphNodeRow(), ForwardOperatorRef(site))
        operator = DumpedOperator(
            f"mindspore.{name}", list(map(to_tensor_source, tensors)), (), node, site, program_state.phase, attributes
        )
        operator.time_ns, operator.forward_operator_id = time.time_ns(), forward_operator.id
        operator.kind = "allocate" if "Empty" in name else None if tensors else "fill"
        pending_operator = program_state.sink.begin_operator(operator)
        if requires_grad and program_state.recorder.is_recording:
            self._backward_tracer.register_forward_op_for_backward(
                name,
                tensors,
                ForwardOperatorRef(
                    site, pending_operator.operator_id, tuple(get_already_loaded_input_sources(pending_operator))
                )
                if pending_operator
                else ForwardOperatorRef(site),
            )
        return pending_operator

    def _finish_operator(
        self, pending_operator: PendingOperator, result: Any, input_snapshots: list[tuple[Any, bytes]], end_ns: int
    ) -> None:
        outputs = list(map(to_tensor_source, collect_tensors(result)))
        output_keys = {tensor_source.key for tensor_source in outputs}
        modified_inputs = (
            to_tensor_source(tensor)
            for tensor, original_bytes in input_snapshots
            if to_numpy(tensor).tobytes() != original_bytes
        )
        self._program_state.sink.finish_operator(
            pending_operator,
            [*outputs, *(tensor_source for tensor_source in modified_inputs if tensor_source.key not in output_keys)],
            end_ns,
        )

    def _record_operator_error(self, pending_operator: PendingOperator, error: Exception) -> None:
        message, site = str(error).strip().partition("\n")[0][:280], pending_operator.operator.site
        self._program_state.sink.finish_operator(pending_operator, (), time.time_ns(), message)
        for value in pending_operator.input_values:
            self._program_state.recorder.write_value_annotation_row(
                value, AnnotationRow("raised", f"{pending_operator.operator.type}: {message}", site.file, site.line)
            )

    def _record_host_read(
        self, read_kind: str, original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        program_state = self._program_state
        if not (program_state.recorder.is_recording and program_state.is_tracing):
            result = original(tensor, *args, **kwargs)
            if not program_state.is_recorded_thread and _is_non_finite(result):
                program_state.report_work_on_unrecorded_thread(
                    "The program read a NaN or Inf on a thread that was left unrecorded."
                )
            return result
        with program_state.suspend_tracing():
            result = original(tensor, *args, **kwargs)
        if program_state.phase != "optimizer" and not tensor.has_init:
            program_state.call_untraced_and_catch_errors(
                program_state.record_tensor_read_by_program, tensor, "read", read_kind
            )
        return result


def _is_non_finite(result: Any) -> bool:
    """Return whether `result`, which a method in `_HOST_READ_METHODS` returned, contains NaN or Inf."""
    if isinstance(result, str):
        return bool(re.search(r"\b(nan|inf)\b", result))
    array = np.asarray(result)
    return ("float" in array.dtype.name or array.dtype.kind == "c") and not np.isfinite(array).all()


def _snapshot_writable_inputs(name: str, args: Sequence[Any]) -> list[tuple[Any, bytes]]:
    """Return the inputs that the operator `name` may modify in place, each with its current bytes."""
    tensors = collect_tensors([args[slot] for slot in get_overwritten_input_slots(name) if slot < len(args)])
    return [(tensor, to_numpy(tensor).tobytes()) for tensor in tensors]
