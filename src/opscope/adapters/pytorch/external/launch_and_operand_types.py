"""A kernel launch and its operands. A kernel does not declare its outputs, so they are found by comparing hashes."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opscope.adapters.pytorch.tracing.weak_tensor_ref import WeakTensorRef
from opscope.recording.operator_call import OperatorScope
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_scan_and_save import TensorCapture, copy_tensor_elements_to_array, has_non_finite
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue


@dataclass(slots=True, eq=False)
class KernelOperand:
    """A tensor that a kernel can read or write, in the state that it had when the kernel got access to it."""

    launch: "ExternalKernelLaunch"
    tensor_ref: WeakTensorRef
    scope: OperatorScope
    value: TensorValue | None
    """None if the run had no value for the tensor at that time."""
    baseline: TensorValue
    """`value` if that is scanned, or else a scan that is not part of the run."""
    is_uninitialized: bool = False
    initial_elements: np.ndarray | None = None
    """A copy of uninitialized memory that happened to contain NaN or Inf."""
    parameter_key: Hashable = None
    """Identifies the kernel's parameter across launches. The elements of one list share it."""
    is_pending: bool = True
    """Whether the memory still has to be checked for a write."""

    def has_non_finite_only_from_allocation(self, tensor_ref: TensorRef) -> bool:
        """Return whether `tensor_ref` contains NaN or Inf, all of it bit-identical to the uninitialized contents."""
        if self.initial_elements is None or (elements := copy_tensor_elements_to_array(tensor_ref)) is None:
            return False
        is_non_finite = ~np.isfinite(elements)
        current, initial = elements[is_non_finite], self.initial_elements[is_non_finite]
        return bool(current.size) and current.tobytes() == initial.tobytes()


@dataclass(slots=True, eq=False)
class ExternalKernelLaunch:
    """One launch of a kernel outside the dispatcher."""

    recorder: Recorder
    type_name: str
    arguments: dict[str, Any]
    """Encoded as in the run. `{"tensor": i}` stands for `operands[i]`."""
    start_ns: int
    is_running: bool = False
    """True during a call that opscope has wrapped. The call that receives a raw pointer is not observed."""
    autograd_sequence_number: int | None = None
    """The sequence number of the custom autograd Function whose forward makes the launch."""
    operands: list[KernelOperand] = field(default_factory=list)
    repeated_inputs: list[WeakTensorRef] | None = None
    """The inputs of an earlier launch, if this one represents a repetition of it with the same addresses."""


def get_baseline_scan_for_write_check(
    tensor_capture: TensorCapture, value: TensorValue | None, tensor_ref: TensorRef
) -> TensorValue:
    """Return the scanned value against which a later write to `tensor_ref` is detected."""
    if value is not None and (value.scan_owner or value).scan_record is not None:
        return value
    baseline = TensorValue(-1, tensor_ref.view, 0)
    if tensor_ref.content is not None:
        baseline.scan_record = tensor_capture.compute_scan_record(baseline, tensor_ref)
    return baseline


def copy_elements_if_non_finite(baseline: TensorValue, tensor_ref: TensorRef) -> np.ndarray | None:
    return (
        copy_tensor_elements_to_array(tensor_ref)
        if has_non_finite((baseline.scan_owner or baseline).scan_record)
        else None
    )
