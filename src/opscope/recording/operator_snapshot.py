"""Copy an operator's tensors when a watchpoint rule needs them, in a run that otherwise stores only statistics."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from opscope.operators.canonical_names import BACKWARD_SEED_TYPE
from opscope.recording.operator_call import OperatorCall
from opscope.recording.tensor_scan_and_save import copy_tensor_elements_to_array, unpack_scan_record_statistics
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue
from opscope.watchpoints.tensor_measures import TensorObservation

_MAX_SNAPSHOT_BYTES = 512 << 20


class SavedTensor(NamedTuple):
    value_id: int
    elements: np.ndarray


class _OperatorSnapshot(NamedTuple):
    operator_id: int
    tensors: list[SavedTensor]

    @property
    def size_bytes(self) -> int:
        return sum(tensor.elements.nbytes for tensor in self.tensors)


def build_tensor_observation(value: TensorValue, tensor_ref: TensorRef) -> TensorObservation | None:
    """Return `value` as a `TensorObservation` for the rule engine, or None if it has no scan record."""
    record, row = (value.scan_owner or value).scan_record, value.view.layout.row
    return (
        TensorObservation(
            value.id,
            row.dtype,
            row.shape,
            unpack_scan_record_statistics(record),
            partial(copy_tensor_elements_to_array, tensor_ref),
        )
        if record
        else None
    )


@dataclass
class OperatorExecution:
    """An operator's tensors from just before it runs until just after, while their memory is still valid."""

    call: OperatorCall
    input_refs: Sequence[TensorRef]
    overwritten_inputs: dict[int, np.ndarray | None] = field(default_factory=dict)
    """Copies of the inputs that the operator overwrites, by slot, if a rule may need them."""
    random_state: list[SavedTensor] = field(default_factory=list)
    forward_tensors: list[SavedTensor] = field(default_factory=list)
    """For a backward pass that is recorded as one operator, the tensors of its forward operator."""
    input_values: Sequence[TensorValue] = ()
    outputs: Sequence[tuple[TensorValue, TensorRef]] = ()

    def observe_inputs(self) -> Iterator[TensorObservation | None]:
        for slot, (value, tensor_ref) in enumerate(zip(self.input_values, self.input_refs, strict=False)):
            observation = (
                build_tensor_observation(value, tensor_ref)
                if self.call.reads_input[slot] or self.call.row.type == BACKWARD_SEED_TYPE
                else None
            )
            is_overwritten = observation and slot in self.call.written_slots
            yield (
                observation._replace(load_elements=partial(self.overwritten_inputs.get, slot))
                if observation and is_overwritten
                else observation
            )

    def copy_tensors(self) -> list[SavedTensor]:
        """Return the id and a copy of the elements of each readable input and output, the random state and the forward
        tensors.
        """
        observations = (*self.observe_inputs(), *(build_tensor_observation(*item) for item in self.outputs))
        loaded = ((item.id, item.load_elements()) for item in observations if item)
        return (
            [
                SavedTensor(value_id, elements)
                for value_id, elements in loaded
                if value_id is not None and elements is not None
            ]
            + self.random_state
            + self.forward_tensors
        )


class OperatorSnapshotCache:
    """Tensor copies of operators that may be needed later, since whether a NaN is harmful is known only after its
    origin has run.
    """

    def __init__(self) -> None:
        self._snapshots: dict[Hashable, _OperatorSnapshot] = {}
        self._total_bytes = 0

    def _evict_snapshot(self, key: Hashable) -> None:
        if snapshot := self._snapshots.pop(key, None):
            self._total_bytes -= snapshot.size_bytes

    def cache_operator_tensor_copies(self, location: Hashable, operator_id: int, execution: OperatorExecution) -> None:
        """Copy the tensors of `execution`. Keep the first and the latest snapshot per `location`, and evict the oldest
        beyond `_MAX_SNAPSHOT_BYTES`.
        """
        key = location, (location, False) in self._snapshots
        self._evict_snapshot(key)
        snapshot = self._snapshots[key] = _OperatorSnapshot(operator_id, execution.copy_tensors())
        self._total_bytes += snapshot.size_bytes
        while self._total_bytes > _MAX_SNAPSHOT_BYTES and len(self._snapshots) > 1:
            self._evict_snapshot(next(iter(self._snapshots)))

    def get_cached_operator_tensors(self, operator_id: int | None) -> list[SavedTensor] | None:
        return next(
            (snapshot.tensors for snapshot in self._snapshots.values() if snapshot.operator_id == operator_id), None
        )
