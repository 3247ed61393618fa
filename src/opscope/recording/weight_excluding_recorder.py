"""The recorder for `weights=False`, which stores the elements of activations and only the statistics of weights.

A tensor's bytes are stored when it is produced, and a weight or a gradient gets its name only later. They are therefore
recognized by the operator that produces them.
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from opscope.recording.operator_call import OperatorCall, OperatorScope
from opscope.recording.options import RecordingOptions
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_scan_and_save import TensorCapture
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue
from opscope.store.schema import AnnotationRow
from opscope.store.stream_writer import StreamWriter
from opscope.text.plurals_and_suggestions import parse_word_set

_MAX_SETUP_BYTES = 64 << 20
_MAX_TRACKED_OPERATORS = 1 << 17
_WEIGHT_LOADING_FUNCTIONS = parse_word_set("__init__ __deepcopy__ _apply load load_state_dict from_pretrained")
_ADDITION_TYPES = ("aten.add", "aten.add_")


class ActivationCapture(TensorCapture):
    stores_elements = True
    """False while the recorder reports an operator that has no activation."""

    def scan_and_store_tensor_value(self, value: TensorValue, tensor_ref: TensorRef, store_data: bool = True) -> None:
        is_activation = self.stores_elements and not tensor_ref.storage.is_weight
        super().scan_and_store_tensor_value(value, tensor_ref, store_data and is_activation)


class _WeightUse(NamedTuple):
    """The weights that one forward operator reads."""

    shape_keys: set[tuple[int, ...]]
    reads_only_weights: bool


def _get_shape_key(tensor_ref: TensorRef) -> tuple[int, ...]:
    """Return the shape of `tensor_ref` in a form that transposing and unsqueezing do not change."""
    return tuple(sorted(size for size in tensor_ref.view.layout.row.shape if size != 1))


def _is_loading_weights(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in _WEIGHT_LOADING_FUNCTIONS:
        frame = frame.f_back
    return frame is not None


class ActivationRecorder(Recorder):
    """Sets `Storage.is_weight` on weights, on tensors computed from weights alone, and on their gradients."""

    capture_class = ActivationCapture
    capture: ActivationCapture

    def __init__(self, writer: StreamWriter, options: RecordingOptions) -> None:
        super().__init__(writer, options)
        self._weight_uses: OrderedDict[int, _WeightUse] = OrderedDict()
        self._pending_inputs: OrderedDict[int, tuple[_WeightUse | None, set[int]]] = OrderedDict()
        """For each running operator, the weights that it reads and the ids of its input storages."""
        self._setup_bytes = 0

    def record_named_tensor(self, tensor_ref: TensorRef, label: AnnotationRow) -> None:
        tensor_ref.storage.is_weight = True
        super().record_named_tensor(tensor_ref, label)

    def record_inputs(self, call: OperatorCall, tensor_refs: Sequence[TensorRef]) -> list[TensorValue]:
        operator_id, scope = self._selected_operator
        read_refs = [ref for ref, is_read in zip(tensor_refs, call.reads_input, strict=False) if is_read]
        weight_refs = [ref for ref in read_refs or tensor_refs if ref.storage.is_weight]
        use = _WeightUse(set(map(_get_shape_key, weight_refs)), len(weight_refs) == len(read_refs or tensor_refs))
        _add_bounded_entry(
            self._pending_inputs, operator_id, (use if weight_refs else None, {ref.storage.id for ref in tensor_refs})
        )
        is_copy_to_weight = call.row.kind == "move" and any(
            tensor_refs[slot].storage.is_weight for slot in call.written_slots
        )
        unscanned_refs = [ref for ref in read_refs if not self.dataflow.has_value_in_current_epoch(ref)]
        self.capture.stores_elements = not is_copy_to_weight and self._may_store_elements(scope, unscanned_refs)
        try:
            return super().record_inputs(call, tensor_refs)
        finally:
            self.capture.stores_elements = True

    def record_operator(
        self,
        operator_id: int,
        call: OperatorCall,
        scope: OperatorScope,
        inputs: Sequence[TensorValue],
        outputs: Sequence[tuple[TensorRef, TensorValue | None]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        use, input_storage_ids = self._pending_inputs.pop(operator_id, (None, set()))
        written_refs = [tensor_ref for tensor_ref, base in outputs if base is None]
        if scope.context.phase == "backward":
            weight_refs = self._select_weight_gradients(call, scope, use, written_refs)
        elif use and use.reads_only_weights:
            # Copying a weight into a part of an activation does not make the whole storage a weight.
            weight_refs = [ref for ref in written_refs if ref.storage.id not in input_storage_ids]
        else:
            weight_refs = []
        for tensor_ref in weight_refs:
            tensor_ref.storage.is_weight = True
        if use and scope.context.phase != "optimizer":
            _add_bounded_entry(self._weight_uses, operator_id, use)
        self.capture.stores_elements = self._may_store_elements(scope, written_refs)
        try:
            super().record_operator(operator_id, call, scope, inputs, outputs, *args, **kwargs)
        finally:
            self.capture.stores_elements = True

    def _select_weight_gradients(
        self, call: OperatorCall, scope: OperatorScope, use: _WeightUse | None, outputs: list[TensorRef]
    ) -> list[TensorRef]:
        """Return those `outputs` of a backward operator that are gradients of weights."""
        forward_use = self._weight_uses.get(scope.forward_operator_id)
        if scope.node.name == "AccumulateGrad":
            return outputs
        # Autograd adds up gradients in the node that produced the last one, so their shape says nothing.
        if call.row.type in _ADDITION_TYPES or scope.forward_operator_id < 0:
            return outputs if use and use.reads_only_weights else []
        if forward_use is None:
            return []
        if forward_use.reads_only_weights:
            return outputs
        if use and len(outputs) == 1:  # The gradient of an activation is computed from the weight.
            return []
        return [tensor_ref for tensor_ref in outputs if _get_shape_key(tensor_ref) in forward_use.shape_keys]

    def _may_store_elements(self, scope: OperatorScope, tensor_refs: Sequence[TensorRef]) -> bool:
        """Return whether `tensor_refs` may be activations, judging by the phase and the call site in `scope`."""
        site, phase = scope.site, scope.context.phase
        if phase == "forward" and site.module is None:
            # A model may be loaded after the setup, or on a library's own threads, whose stack has no user code.
            is_library_thread = site.library_file is not None and site.library_file == site.file
            return not (is_library_thread or _is_loading_weights(sys._getframe()))
        if phase != "setup":
            return phase != "optimizer"
        # The setup creates both the weights and the inputs. Its remaining tensors share a budget, since they may be
        # either.
        if site.library_file or _is_loading_weights(sys._getframe()):
            return False
        byte_count = sum(ref.view.layout.nbytes for ref in tensor_refs if not ref.storage.is_weight)
        if self._setup_bytes + byte_count > _MAX_SETUP_BYTES:
            return False
        self._setup_bytes += byte_count
        return True


def _add_bounded_entry[Entry](entries: OrderedDict[int, Entry], operator_id: int, entry: Entry) -> None:
    entries[operator_id] = entry
    if len(entries) > _MAX_TRACKED_OPERATORS:
        entries.popitem(last=False)
