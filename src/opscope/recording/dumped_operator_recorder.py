"""Report the items of a dump to a recorder, and link each input to the output that produced it."""

import itertools
import json
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opscope.dtypes import get_array_dtype
from opscope.errors import DumpError
from opscope.operators.canonical_names import get_graph_node_kind
from opscope.operators.operator_spec import OperatorKind
from opscope.recording.dump_item_types import DumpedOperator, DumpItem, TensorSource, TensorStatistics
from opscope.recording.operator_call import OperatorCall, OperatorScope
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_scan_and_save import unpack_scan_record_statistics
from opscope.recording.tensor_storage_and_view_types import Storage, StorageView, TensorLayout, TensorRef, TensorValue
from opscope.scan.cpu_scanner import ScanPlan
from opscope.scan.record_format import COUNT_FIELDS, SCAN_RECORD_DTYPE, STATISTIC_FIELDS
from opscope.store.hit_and_summary_events import Summary
from opscope.store.schema import WEIGHT_ROLES, AnnotationRow, CallRow, ExecutionContextRow
from opscope.store.stride_arithmetic import compute_row_major_strides
from opscope.store.tensor_note_codes import TensorNoteCode, format_unreadable_tensor_note

_storage_ids = itertools.count(1 << 41)  # Disjoint from the storage ids of a framework that records in the same run.
_MAX_TRACKED_NAN_VALUES = 64
_HASH_OFFSET = SCAN_RECORD_DTYPE.fields["hash"][1] if SCAN_RECORD_DTYPE.fields else 0


@lru_cache(1 << 12)
def _get_contiguous_view(dtype: str, shape: tuple[int, ...], note: str | None) -> StorageView:
    return StorageView(TensorLayout(dtype, shape, compute_row_major_strides(shape), "cpu", note))


@lru_cache(1 << 12)
def _get_cached_operator_call(
    type_name: str, kind: OperatorKind | None, attributes_json: str, input_count: int
) -> OperatorCall:
    arguments = json.loads(attributes_json) | {"inputs": [{"tensor": slot} for slot in range(input_count)]}
    return OperatorCall(
        CallRow(type_name, None, kind or get_graph_node_kind(type_name), json.dumps(arguments), ()),
        [True] * input_count,
    )


def _encode_statistics_as_scan_record(statistics: TensorStatistics) -> bytes:
    """Encode `statistics` as a scan record. NaN and -1 are stored as null; a missing non-finite count is taken as 0."""
    record = np.zeros((), SCAN_RECORD_DTYPE)
    for name in (*STATISTIC_FIELDS, *COUNT_FIELDS):
        default_value = math.nan if name in STATISTIC_FIELDS else -1 if name in ("zeros", "negatives") else 0
        record[name] = statistics.measures.get(name, default_value)
    return record.tobytes()


@dataclass(eq=False, slots=True)
class TrackedTensor:
    """A dumped tensor with the storage and view that represent it in the recorder's dataflow."""

    source: TensorSource
    storage: Storage
    view: StorageView
    elements: np.ndarray | None = None
    """Set only while its operator is being reported."""
    content_key: Hashable = None
    is_output: bool = False

    @property
    def tensor_ref(self) -> TensorRef:
        content = self.elements.ctypes.data if self.elements is not None else None
        return TensorRef(self.storage, self.view, content or self.source.load)


class PendingOperator(NamedTuple):
    """An operator whose inputs have been recorded, but not yet its outputs."""

    operator_id: int
    operator: DumpedOperator
    call: OperatorCall
    scope: OperatorScope
    inputs: list[TrackedTensor]
    input_values: list[TensorValue]
    input_elements: list[np.ndarray | None]
    """Keeps the input arrays alive, because rules read them by address after the operator has run."""


class OperatorSink:
    """Reports dumped operators and tensors to a recorder.

    Callers must hold the recorder's lock, and must end each step themselves after `finish_step`.
    """

    def __init__(
        self,
        recorder: Recorder,
        skips_damaged: bool = False,
        on_tensor_scanned: Callable[[TensorValue, TensorSource], None] | None = None,
    ) -> None:
        """`on_tensor_scanned` is called for each tensor whose elements have been read."""
        self._recorder, self._skips_damaged, self._on_tensor_scanned = recorder, skips_damaged, on_tensor_scanned
        self._tensors_by_key: dict[Hashable, TrackedTensor] = {}
        self._tensors_by_content: dict[Hashable, TrackedTensor] = {}
        self._weights: dict[str, TrackedTensor] = {}
        self._unconsumed_outputs: dict[Storage, TrackedTensor] = {}
        self._recent_outputs_by_shape: defaultdict[tuple[int, ...] | None, deque[TensorValue]] = defaultdict(
            lambda: deque(maxlen=4)
        )
        self._first_nan_values: list[TensorValue] = []
        self._contexts = {phase: ExecutionContextRow(phase) for phase in ("setup", "forward", "backward", "optimizer")}
        self._has_linked_input = self._has_guessed_producer = False
        self.tensor_count = 0
        """The number of tensors with elements or statistics so far."""

    def record_dumped_operator_or_tensor(self, item: DumpItem) -> None:
        """Record an operator, a summary or a named tensor."""
        if isinstance(item, DumpedOperator):
            if pending := self.begin_operator(item):
                self.finish_operator(pending, item.outputs, item.time_ns)
        elif isinstance(item, Summary):
            for values in item.values:
                self._recorder.writer.events.write_summary(item, values)
        else:
            self._record_named_tensor(item)

    def finish_step(self, is_complete: bool = True) -> None:
        """Label the outputs that no operator consumed, and reset the state of the step.

        If the dump shows every read, they are results of the graph. Otherwise a NaN in them may have propagated
        unobserved, so they are labeled "unfollowed".
        """
        is_complete = is_complete and self._has_linked_input and not self._has_guessed_producer
        for tracked in self._unconsumed_outputs.values():
            value = self._recorder.dataflow.resolve_tensor_value_without_scan(tracked.tensor_ref)
            if is_complete:
                self._recorder.write_value_annotation_row(value, AnnotationRow("output", "The graph"))
            elif value.scan_record and (
                unpack_scan_record_statistics(value.scan_record).nan
                or value in list(self._recent_outputs_by_shape[None])[-1:]
            ):
                self._recorder.write_value_annotation_row(value, AnnotationRow("unfollowed"))
        self._has_linked_input = self._has_guessed_producer = False
        weights = self._weights.values()
        self._tensors_by_key = {tracked.source.key: tracked for tracked in weights if tracked.source.key is not None}
        self._tensors_by_content = {tracked.content_key: tracked for tracked in weights if tracked.content_key}
        self._unconsumed_outputs, self._first_nan_values = {}, []
        self._recent_outputs_by_shape.clear()

    def discard_tracked_dump_tensors(self) -> None:
        """Discard all known tensors after skipped steps, in which the weights may have changed."""
        self._tensors_by_key, self._tensors_by_content, self._weights = {}, {}, {}
        self._recorder.invalidate_dataflow()

    def _load_source_as_tracked_tensor(self, tensor_source: TensorSource) -> TrackedTensor:
        """Load the elements of `tensor_source`, if it has any, and assign it a new storage."""
        note, storage = tensor_source.note, Storage(next(_storage_ids))
        storage.is_weight = tensor_source.role in (*WEIGHT_ROLES, "gradient")
        self.tensor_count += bool(tensor_source.load or tensor_source.statistics)
        if tensor_source.load:
            try:
                elements = np.require(tensor_source.load(), requirements=["C", "A"])
                return TrackedTensor(
                    tensor_source,
                    storage,
                    _get_contiguous_view(get_array_dtype(elements).name, elements.shape, note),
                    elements,
                )
            except DumpError as error:
                if not self._skips_damaged:
                    raise DumpError(f"{error}. `opscope import --skip-damaged` continues without it.") from error
                self._recorder.add_unobserved_work_note(f"Left unrecorded: {error}")
                tensor_source, note = (
                    TensorSource(key=tensor_source.key),
                    format_unreadable_tensor_note("its file is damaged"),
                )
        if tensor_source.statistics:
            return TrackedTensor(
                tensor_source,
                storage,
                _get_contiguous_view(tensor_source.statistics.dtype, tensor_source.statistics.shape, note),
            )
        return TrackedTensor(
            tensor_source,
            storage,
            _get_contiguous_view("unknown", tensor_source.shape or (), note or TensorNoteCode.NOT_DUMPED.value),
        )

    def _compute_content_key(self, tracked: TrackedTensor, record: bytes | None = None) -> Hashable:
        """Return a key that is equal for tensors with equal elements, regardless of their shapes."""
        layout = tracked.view.layout
        if tracked.elements is None:
            return tracked.source.statistics and (
                layout.row.dtype,
                layout.nbytes,
                _encode_statistics_as_scan_record(tracked.source.statistics),
            )
        scan_plan: ScanPlan = layout.scan_plan  # type: ignore[assignment]
        record = record or self._recorder.capture.scanner.scan_memory(tracked.elements.ctypes.data, scan_plan)
        return layout.row.dtype, layout.nbytes, record[_HASH_OFFSET : _HASH_OFFSET + 8]

    def _find_producer_tensor(self, tracked: TrackedTensor) -> TrackedTensor | None:
        """Return the earlier tensor that the input `tracked` refers to, matched by key or by content."""
        producer = self._tensors_by_key.get(tracked.source.key)
        if (
            tracked.source.role == "value"
            and is_tensor_identifiable_by_content(tracked)
            and (producer is None or producer.content_key != tracked.content_key)
        ):
            return self._tensors_by_content.get(tracked.content_key, producer)
        return producer

    def _load_and_link_input_to_producer(self, tensor_source: TensorSource) -> TrackedTensor:
        """Load an input and link it in the dataflow to the tensor that it came from."""
        tracked = self._load_source_as_tracked_tensor(tensor_source)
        tracked.content_key = self._compute_content_key(tracked)
        if (producer := self._find_producer_tensor(tracked)) is None:
            if tracked.content_key is None and tensor_source.role == "value":
                self._has_guessed_producer = True
                self._recorder.dataflow.mark_tensor_as_unrecorded_result(
                    tracked.tensor_ref, self._list_candidate_producers(tensor_source.shape)
                )
            return tracked
        self._has_linked_input |= producer.is_output
        self._unconsumed_outputs.pop(producer.storage, None)
        if tracked.content_key is None or (
            tracked.content_key == producer.content_key and tracked.view is producer.view
        ):
            producer.elements = producer.elements if tracked.elements is None else tracked.elements
            return producer
        if tracked.content_key == producer.content_key:  # A reshape.
            tracked.storage, tracked.is_output = producer.storage, producer.is_output
        elif producer.content_key is not None:
            self._recorder.dataflow.record_external_write(
                tracked.tensor_ref, self._recorder.dataflow.resolve_tensor_value_without_scan(producer.tensor_ref)
            )
        return tracked

    def _list_candidate_producers(self, shape: tuple[int, ...] | None) -> list[TensorValue]:
        """Return the most recent outputs with `shape`, and the first that contain a NaN so that the NaN can be
        traced.
        """
        recent_values = list(self._recent_outputs_by_shape[shape])[-1 if shape is None else 0 :]
        nan_values = (value for value in self._first_nan_values if shape in (None, value.view.layout.row.shape))
        return list(dict.fromkeys([*itertools.islice(nan_values, 2), *recent_values]))

    def _index_and_label_tracked_tensor(self, tracked: TrackedTensor, value: TensorValue) -> None:
        """Index `tracked` by key and by content, label its `value`, and release its elements."""
        recorder, tensor_source = self._recorder, tracked.source
        if tensor_source.statistics and not tensor_source.load and (value.scan_owner or value).scan_record is None:
            recorder.capture.add_scan_record(value, _encode_statistics_as_scan_record(tensor_source.statistics))
        if self._on_tensor_scanned and tracked.elements is not None and value.scan_owner is None:
            self._on_tensor_scanned(value, tensor_source)
        tracked.content_key = tracked.content_key or self._compute_content_key(
            tracked, None if value.scan_record is None else bytes(value.scan_record)
        )
        if tensor_source.key is not None:
            self._tensors_by_key[tensor_source.key] = tracked
        if tracked.content_key and (tracked.is_output or tracked.content_key not in self._tensors_by_content):
            self._tensors_by_content[tracked.content_key] = tracked
        if tensor_source.name and (value.label is None or tensor_source.role == "output"):
            self._annotate_value_with_name_and_role(tracked, value, tensor_source)
        tracked.elements = None

    def _annotate_value_with_name_and_role(
        self, tracked: TrackedTensor, value: TensorValue, tensor_source: TensorSource
    ) -> None:
        recorder = self._recorder
        label = value.label = _make_tensor_annotation_row(tensor_source)
        recorder.write_value_annotation_row(value, label)
        if tensor_source.role != "value":
            self._unconsumed_outputs.pop(tracked.storage, None)
        if tensor_source.role in WEIGHT_ROLES:
            self._weights[str(tensor_source.name)] = tracked
        if recorder.watchpoint_monitor and tensor_source.role in (*WEIGHT_ROLES, "gradient"):
            recorder.watchpoint_monitor.check_watchpoints_on_named_tensor(
                label, value, tracked.tensor_ref, "optimizer" if tracked.is_output else None
            )

    def begin_operator(self, operator: DumpedOperator) -> PendingOperator | None:
        """Record the inputs of `operator`. Return None if the filters exclude it."""
        recorder = self._recorder
        input_sources = operator.inputs if operator.has_known_inputs else [TensorSource()]
        call = _get_cached_operator_call(
            operator.type, operator.kind, json.dumps(operator.attributes, allow_nan=False), len(input_sources)
        )
        scope = OperatorScope(
            operator.site, operator.node, self._contexts[operator.phase], operator.forward_operator_id
        )
        operator_id = recorder.assign_operator_id_if_selected(call, scope)
        if operator_id < 0:
            for tensor_source in operator.outputs:
                self._tensors_by_key.pop(tensor_source.key, None)
            return None
        inputs = list(map(self._load_and_link_input_to_producer, input_sources))
        values, elements = (
            recorder.record_inputs(call, [tracked.tensor_ref for tracked in inputs]),
            [tracked.elements for tracked in inputs],
        )
        for tracked, value in zip(inputs, values, strict=True):
            self._index_and_label_tracked_tensor(tracked, value)
        return PendingOperator(operator_id, operator, call, scope, inputs, values, elements)

    def finish_operator(
        self, pending: PendingOperator, output_sources: Sequence[TensorSource], end_ns: int, error: str | None = None
    ) -> None:
        """Record the outputs of the `pending` operator."""
        recorder, operator, outputs = (
            self._recorder,
            pending.operator,
            list(map(self._load_source_as_tracked_tensor, output_sources)),
        )
        results = [(tracked.tensor_ref, None) for tracked in outputs]
        recorder.record_operator(
            pending.operator_id,
            pending.call,
            pending.scope,
            pending.input_values,
            results,
            operator.time_ns,
            end_ns,
            error=error,
        )
        for slot, tracked in enumerate(outputs):
            tracked.is_output = True
            if not slot and operator.phase != "optimizer" and (tracked.source.load or tracked.source.statistics):
                self._unconsumed_outputs[tracked.storage] = tracked
            self._index_and_label_tracked_tensor(
                tracked, value := recorder.dataflow.resolve_tensor_value_without_scan(tracked.tensor_ref)
            )
            if value.scan_record:
                for shape in (value.view.layout.row.shape, *[None] * (not slot)):
                    self._recent_outputs_by_shape[shape].append(value)
                if (
                    len(self._first_nan_values) < _MAX_TRACKED_NAN_VALUES
                    and unpack_scan_record_statistics(value.scan_record).nan
                ):
                    self._first_nan_values.append(value)

    def _record_named_tensor(self, tensor_source: TensorSource) -> None:
        """Record a standalone named tensor, reusing an existing value with the same content if there is one."""
        recorder, tracked = self._recorder, self._load_source_as_tracked_tensor(tensor_source)
        if not recorder.is_recording:
            return
        tracked.content_key = self._compute_content_key(tracked)
        previous = self._tensors_by_key.get(tensor_source.key) or self._weights.get(str(tensor_source.name))
        matching = (
            previous
            if previous and previous.content_key == tracked.content_key
            else self._tensors_by_content.get(tracked.content_key)
        )
        value = (
            recorder.dataflow.resolve_tensor_value_without_scan(matching.tensor_ref)
            if matching and matching.view is tracked.view
            else None
        )
        # A model output also has the name of its operator.
        can_relabel = value and (value.label is None or tensor_source.role == "output")
        if (
            matching
            and value
            and (can_relabel or value.label == _make_tensor_annotation_row(tensor_source))
            and (matching is previous or is_tensor_identifiable_by_content(tracked))
        ):
            if can_relabel:
                matching.source = tensor_source
                self._annotate_value_with_name_and_role(matching, value, tensor_source)
                self._index_and_label_tracked_tensor(matching, value)
        else:
            self._index_and_label_tracked_tensor(tracked, recorder.dataflow.read_value(tracked.tensor_ref))


def _make_tensor_annotation_row(tensor_source: TensorSource) -> AnnotationRow:
    return AnnotationRow("value" if tensor_source.role == "constant" else tensor_source.role, tensor_source.name)


def is_tensor_identifiable_by_content(tracked: TrackedTensor) -> bool:
    """Return whether equal content can identify `tracked`. A scalar flag or axis often equals another by chance."""
    layout = tracked.view.layout
    return tracked.content_key is not None and (layout.nbytes > layout.itemsize or "float" in layout.row.dtype)
