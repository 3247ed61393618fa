"""The dispatch mode for `--check`: it also reruns each operator in float64 while its inputs are still available."""

import json
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.replay.high_precision_rerun import rerun_operator
from opscope.adapters.pytorch.tracing.call_parser import TorchCall, flatten_tensors
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.operator_tracer import PendingTorchOperator
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker, TracerThreadState
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import copy_to_host
from opscope.numerics.local_error import CHECKED_KINDS, generate_local_error_rows, get_reduced_precision_epsilon
from opscope.operators.canonical_names import get_canonical_name
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_storage_and_view_types import TensorRef


def _copy_plain_tensor_to_host(tensor: torch.Tensor, tensor_ref: TensorRef) -> np.ndarray | None:
    """Return a host copy of `tensor`, or None unless it is a readable, plain, strided tensor."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor_ref.view.layout.row.note
    return copy_to_host(tensor) if is_plain and tensor_ref.content is not None else None


class Float64CheckTracer(DispatchTracer):
    def __init__(self, recorder: Recorder, scope_tracker: ScopeTracker) -> None:
        super().__init__(recorder, scope_tracker)
        self._input_copies: dict[TracerThreadState, tuple[int, list[Any]]] = {}

    def begin_operator(
        self,
        state: TracerThreadState,
        call: TorchCall,
        tensors: list[torch.Tensor],
        frame: FrameType | None,
        args: Any,
        kwargs: Any,
    ) -> PendingTorchOperator | None:
        pending_operator = super().begin_operator(state, call, tensors, frame, args, kwargs)
        if pending_operator and call.row.kind in CHECKED_KINDS:
            # The operator may overwrite its inputs.
            input_copies = list(map(_copy_plain_tensor_to_host, tensors, pending_operator.input_refs))
            self._input_copies[state] = pending_operator.operator_id, input_copies
        return pending_operator

    def finish_operator(
        self,
        state: TracerThreadState,
        pending_operator: PendingTorchOperator,
        result: Any,
        written_slots: Sequence[int] = (),
    ) -> None:
        super().finish_operator(state, pending_operator, result, written_slots)
        operator_id, inputs = self._input_copies.pop(state, (-1, []))
        if operator_id == pending_operator.operator_id and not any(array is None for array in inputs):
            state.in_dispatch = True
            try:
                self.recorder.call_locked_with_error_handling(
                    self._check_operator_against_float64, pending_operator, inputs, result
                )
            finally:
                state.in_dispatch = False

    def _check_operator_against_float64(
        self, pending_operator: PendingTorchOperator, inputs: list[np.ndarray], result: Any
    ) -> None:
        """Compare `result` with a higher-precision rerun on `inputs`, and record the local error."""
        call, tensors, tensor_refs = pending_operator.call, pending_operator.input_tensors, pending_operator.input_refs
        row = call.row
        outputs = [
            _copy_plain_tensor_to_host(tensor, self.tensor_resolver.resolve_tensor_to_storage_ref(tensor))
            for tensor in call.list_results_and_mutated_inputs(tensors, flatten_tensors([result]))
        ]
        rerun_function = partial(rerun_operator, row.type, row.overload)
        first_input_layout = tensor_refs[0].view.layout.row if tensor_refs else None
        epsilon = (
            get_reduced_precision_epsilon(
                row.type,
                first_input_layout.dtype,
                first_input_layout.device,
                kernel_settings.get_current_torch_settings(),
            )
            if first_input_layout
            else 0.0
        )
        rows = generate_local_error_rows(
            get_canonical_name(row.type), rerun_function, json.loads(row.arguments), inputs, outputs, epsilon
        )
        self.recorder.record_local_error_rows(pending_operator.operator_id, rows)
