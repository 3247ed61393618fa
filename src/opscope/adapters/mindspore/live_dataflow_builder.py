"""Build one dataflow graph from eager operators and dumped graphs.

MindSpore copies views and rewrites tensors without running an observable operator, so an address does not identify a
value. Each tensor is scanned at every use, and is linked to an earlier result only if their bits are equal.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from opscope.recording.dump_item_types import DumpedOperator, TensorSource
from opscope.recording.dumped_operator_recorder import (
    OperatorSink,
    PendingOperator,
    TrackedTensor,
    is_tensor_identifiable_by_content,
)
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue
from opscope.store.schema import WEIGHT_ROLES, AnnotationRow

_MAX_TRACKED_TENSORS = 1 << 17


class LiveOperatorSink(OperatorSink):
    """An operator sink for a running MindSpore program."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, skips_damaged=True)
        self.operator_count = 0
        self._previous_step_tensors: dict[Hashable, TrackedTensor] = {}
        self._update_origins: dict[Hashable, set[Hashable]] = {}
        recorder.after_step_end_callbacks.append(self._rotate_tracked_tensors)

    def _rotate_tracked_tensors(self) -> None:
        """Start a new generation of tracked tensors. The previous one is retained, because the next step can still read
        its results.
        """
        self._previous_step_tensors = self._tensors_by_content
        self._unconsumed_outputs.clear()
        self._update_origins.clear()
        self.finish_step()

    def _find_producer_tensor(self, tracked: TrackedTensor) -> TrackedTensor | None:
        source = self._tensors_by_key.get(tracked.source.key)
        if tracked.content_key is None or (source and source.content_key == tracked.content_key):
            return source
        if (
            tracked.source.role != "value"
            or not is_tensor_identifiable_by_content(tracked)
            or _is_integer_scalar(tracked)
        ):
            return None
        source = self._tensors_by_content.get(tracked.content_key) or self._previous_step_tensors.get(
            tracked.content_key
        )
        # A weight of all ones or all zeros has the same bits as many other tensors.
        return None if source and source.source.role in WEIGHT_ROLES else source

    def _load_and_link_input_to_producer(self, tensor_source: TensorSource) -> TrackedTensor:
        return (
            tensor_source.key
            if isinstance(tensor_source.key, TrackedTensor)
            else super()._load_and_link_input_to_producer(tensor_source)
        )

    def _annotate_value_with_name_and_role(
        self, tracked: TrackedTensor, value: TensorValue, tensor_source: TensorSource
    ) -> None:
        """Label `value`. Weights are not passed to the rules here: `label_tensor` does that once per step."""
        if tensor_source.role in WEIGHT_ROLES:
            value.label = label = AnnotationRow(tensor_source.role, tensor_source.name)
            self._recorder.write_value_annotation_row(value, label)
            self._weights[str(tensor_source.name)] = tracked
        # The role `value` has a graph's name for its argument, which may later be identified as a gradient.
        elif tensor_source.role != "value":
            super()._annotate_value_with_name_and_role(tracked, value, tensor_source)

    def begin_operator(self, operator: DumpedOperator) -> PendingOperator | None:
        if len(self._tensors_by_key) + len(self._tensors_by_content) > _MAX_TRACKED_TENSORS:
            self._rotate_tracked_tensors()
        return super().begin_operator(operator)

    def finish_operator(
        self, pending: PendingOperator, output_sources: Sequence[TensorSource], end_ns: int, error: str | None = None
    ) -> None:
        super().finish_operator(pending, output_sources, end_ns, error)
        self.operator_count += 1
        for tensor_source in (*pending.operator.inputs, *output_sources):
            # `load` would keep the tensor alive, or refer to a file that is about to be deleted.
            tensor_source.load = None

    def is_tracked(self, tensor_source: TensorSource) -> bool:
        """Return whether a tensor with the key and the bits of `tensor_source` has already been recorded."""
        tracked_tensor = self._load_source_as_tracked_tensor(tensor_source)
        tracked_tensor.content_key = self._compute_content_key(tracked_tensor)
        source = self._tensors_by_key.get(tensor_source.key)
        return source is not None and source.content_key == tracked_tensor.content_key

    def label_tensor(self, tensor_source: TensorSource, label: AnnotationRow) -> None:
        self._link_tensor_and_invoke_callback(tensor_source, label, self._recorder.record_named_tensor)

    def label_optimizer_gradient_input(self, update: PendingOperator) -> None:
        """Label the gradient that the optimizer kernel `update` consumes.

        Inside a graph, a gradient can be identified only as the input that has the shape of the weight. If the
        optimizer has scaled it or added weight decay, the label goes to the value from before those operators.
        """
        input_shapes = [
            (tensor_source, tracked_tensor.view.layout.row.shape)
            for tensor_source, tracked_tensor in zip(update.operator.inputs, update.inputs, strict=False)
        ]
        origins = [
            (self._get_pre_optimizer_source_keys(tensor_source), shape)
            for tensor_source, shape in input_shapes
            if tensor_source.role == "value"
        ]
        for output in update.operator.outputs:
            self._update_origins[output.key] = {key for keys, shape in origins if math.prod(shape) > 1 for key in keys}
        if input_shapes and input_shapes[0][0].role == "parameter" and update.call.row.kind != "move":
            weight, shape = input_shapes[0]
            for keys in [keys for keys, input_shape in origins if input_shape == shape][-1:]:
                if len(keys) == 1:
                    self.label_tensor(TensorSource(key=next(iter(keys))), AnnotationRow("gradient", weight.name))

    def _get_pre_optimizer_source_keys(self, tensor_source: TensorSource) -> set[Hashable]:
        """Return the keys of the results from outside the optimizer from which `tensor_source` was computed."""
        return self._update_origins.get(tensor_source.key, {tensor_source.key} & self._tensors_by_key.keys())

    def record_tensor_read_by_program(self, tensor_source: TensorSource, label: AnnotationRow) -> None:
        self._link_tensor_and_invoke_callback(tensor_source, label, self._recorder.record_tensor_read_outside_operator)

    def check_loss_against_watchpoints(self, tensor_source: TensorSource, label: AnnotationRow) -> None:
        dataflow, watcher = self._recorder.dataflow, self._recorder.watchpoint_monitor
        if watcher:
            self._link_tensor_and_invoke_callback(
                tensor_source,
                label,
                lambda tensor_ref, _: watcher.check_watchpoints_on_named_tensor(
                    label, dataflow.read_value(tensor_ref), tensor_ref, "backward"
                ),
            )

    def _link_tensor_and_invoke_callback(
        self, tensor_source: TensorSource, label: AnnotationRow, callback: Callable[[TensorRef, AnnotationRow], None]
    ) -> None:
        dataflow, tracked_tensor = (
            self._recorder.dataflow,
            self._load_and_link_input_to_producer(replace(tensor_source)),
        )
        callback(tracked_tensor.tensor_ref, label)
        if dataflow.has_value_in_current_epoch(tracked_tensor.tensor_ref):
            self._index_and_label_tracked_tensor(
                tracked_tensor, dataflow.resolve_tensor_value_without_scan(tracked_tensor.tensor_ref)
            )
            self._weights.update(
                {str(tensor_source.name): tracked_tensor} if tensor_source.role in WEIGHT_ROLES else {}
            )
        tracked_tensor.elements = tracked_tensor.source.load = None


def _is_integer_scalar(tracked_tensor: TrackedTensor) -> bool:
    """Return whether the tensor is one integer value. A numeric literal becomes such a tensor, and may equal an earlier
    result by chance.
    """
    values = tracked_tensor.elements
    return values is not None and values.size == 1 and float(abs(values.reshape(())[()])).is_integer()


def get_already_loaded_input_sources(pending_operator: PendingOperator) -> list[TensorSource]:
    """Return the inputs of `pending_operator` as sources that a later operator can use without loading them again."""
    return [
        TensorSource(key=TrackedTensor(TensorSource(), tracked_tensor.storage, tracked_tensor.view))
        for tracked_tensor in pending_operator.inputs
    ]
