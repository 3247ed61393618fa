"""Record one inference of a graph runtime, and verify that tracing did not change its outputs."""

import json
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from opscope.adapters.onnx import output_verification
from opscope.adapters.onnx.node_serialization import SerializedNodes
from opscope.adapters.onnx.reference_runtime import rerun_operator
from opscope.adapters.onnx.runtime_protocols import ModelObserver
from opscope.adapters.onnx.trace_types import GraphKernel, LazyConstantValue, RuntimeValue
from opscope.backend.runtime_target import NamedValues
from opscope.dtypes import DTYPES
from opscope.numerics.local_error import CHECKED_KINDS, generate_local_error_rows
from opscope.operators.canonical_names import UNOBSERVED_OUTPUT_TYPE, get_canonical_name, get_graph_node_kind
from opscope.recording.operator_call import OperatorCall, OperatorScope
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_storage_and_view_types import TensorRef
from opscope.store.schema import (
    UNDEFINED_OBSERVATION_ERROR,
    AnnotationRow,
    CallRow,
    CallSite,
    ExecutionContextRow,
    GraphNodeRow,
)


def _load_array(tensor_ref: TensorRef) -> np.ndarray:
    assert callable(tensor_ref.content)
    return tensor_ref.content()


def _append_tensor_references(runtime_value: RuntimeValue | None, tensor_refs: list[TensorRef]) -> Any:
    """Append the tensors of `runtime_value` to `tensor_refs`, and return their `{"tensor": index}` references: a list
    for a sequence.
    """
    if runtime_value is None:
        return None
    references = [{"tensor": len(tensor_refs) + index} for index in range(len(runtime_value.tensor_refs))]
    tensor_refs += runtime_value.tensor_refs
    return (
        references[0]
        if len(references) == 1
        and not isinstance(runtime_value.logical_array if not runtime_value.is_constant else None, list)
        else references
    )


def _encode_nodes_with_tensor_slots(
    nodes: SerializedNodes | None,
    references_by_name: dict[str, Any],
    tensor_refs: list[TensorRef],
    scope: Mapping[str, RuntimeValue],
    outputs: list[str],
) -> dict[str, Any] | None:
    """Return `nodes` in the format that a run stores, or None unless each of their inputs and outputs is one ordinary
    recorded tensor.
    """
    if (
        nodes is None
        or not set(nodes.outputs) <= set(outputs)
        or any(len(scope[output_name].tensor_refs) != 1 for output_name in outputs)
    ):
        return None
    input_references = [references_by_name.get(name) for name in nodes.inputs]
    if not all(
        isinstance(reference, dict) and not tensor_refs[reference["tensor"]].view.layout.row.note
        for reference in input_references
    ):
        return None
    input_slots = [references_by_name[name]["tensor"] for name in nodes.inputs]
    return nodes._asdict() | {"inputs": input_slots, "outputs": list(map(outputs.index, nodes.outputs))}


def _get_channel_block_sizes_by_slot(key: str, values: Mapping[int, RuntimeValue]) -> dict[str, Any]:
    """Return `{key: {slot: [channel count, block size]}}` for the blocked `values`, or an empty dict if there are
    none.
    """
    layouts = {
        slot: [runtime_value.logical_array.shape[1], runtime_value.block_size]
        for slot, runtime_value in values.items()
        if runtime_value.block_size
    }
    return {key: layouts} if layouts else {}


class InferenceRecorder:
    """Passes the kernels that a `ModelObserver` traces to the recorder."""

    def __init__(self, recorder: Recorder, observer: ModelObserver, model_name: str) -> None:
        self._recorder, self._observer, self._model_name = recorder, observer, model_name
        self._context = ExecutionContextRow("forward", None, json.dumps(observer.settings))
        self._calls: dict[CallRow, OperatorCall] = {}
        self._epsilon = DTYPES[observer.settings["precision"]].epsilon if "precision" in observer.settings else 0.0

    def record_inference(
        self, feeds: NamedValues, unobserved_outputs: NamedValues, site: CallSite | None = None, state: Any = None
    ) -> None:
        """Trace and record one inference. `unobserved_outputs` comes from an untraced run on `feeds` and `state`, and
        is recorded as the model's outputs.
        """
        recorder, site = self._recorder, site or CallSite()
        if recorder.has_step_ended:
            recorder.call_locked_with_error_handling(recorder.begin_step)
        if not recorder.is_recording:
            return
        self._observer.state = state
        inputs = {name: RuntimeValue(value) for name, value in feeds.items()}
        real_outputs = {name: RuntimeValue(value) for name, value in unobserved_outputs.items()}
        observed_outputs: dict[str, RuntimeValue] = {}
        start_ns, is_verified = time.time_ns(), not real_outputs
        for kernel, scope in self._observer.trace_kernels(inputs, observed_outputs):
            # Once it is recorded, a NaN triggers rules and is attributed to the program, so verify the copy first.
            if not is_verified and output_verification.has_non_finite(
                scope[name] for name in kernel.outputs if name in scope
            ):
                if not self._rerun_copy_to_confirm_non_finite(inputs, real_outputs):
                    recorder.call_locked_with_error_handling(
                        self._record_only_real_model_outputs, kernel, inputs, real_outputs, site
                    )
                    return
                is_verified = True
            recorder.call_locked_with_error_handling(self._record_kernel_as_operator, kernel, scope, site, start_ns)
            recorder.run_deferred_actions()
        recorder.call_locked_with_error_handling(
            self._verify_and_record_model_outputs, real_outputs or observed_outputs, observed_outputs, site
        )

    def _rerun_copy_to_confirm_non_finite(
        self, inputs: dict[str, RuntimeValue], real_outputs: dict[str, RuntimeValue]
    ) -> bool:
        """Run the copy to its end without recording it."""
        observed_outputs: dict[str, RuntimeValue] = {}
        for _ in self._observer.trace_kernels(inputs, observed_outputs):
            pass
        return output_verification.is_non_finite_confirmed_by_outputs(real_outputs, observed_outputs, self._epsilon)

    def _record_only_real_model_outputs(
        self,
        kernel: GraphKernel,
        inputs: dict[str, RuntimeValue],
        real_outputs: dict[str, RuntimeValue],
        site: CallSite,
    ) -> None:
        self._recorder.add_unobserved_work_note(
            f"{self._model_name} was left unrecorded from the node {kernel.name} on: its observed copy does not "
            f"reproduce "
            "the outputs that the model returned."
        )
        for name, value in real_outputs.items():
            for tensor_ref in value.tensor_refs:
                self._record_opaque_producer_of_output(tensor_ref, inputs.values(), site)
                self._recorder.record_tensor_read_outside_operator(
                    tensor_ref, AnnotationRow("output", name, site.file, site.line)
                )

    def _build_call(
        self, kernel: GraphKernel, scope: Mapping[str, RuntimeValue], tensor_refs: list[TensorRef], outputs: list[str]
    ) -> tuple[OperatorCall, dict[str, Any]]:
        references = {
            key: [_append_tensor_references(scope.get(name), tensor_refs) for name in getattr(kernel, key)]
            for key in ("inputs", "sources")
        }
        arguments: dict[str, Any] = references if kernel.sources else {"inputs": references["inputs"]}
        references_by_name = dict(
            zip(kernel.inputs + kernel.sources, references["inputs"] + references["sources"], strict=True)
        )
        if original := _encode_nodes_with_tensor_slots(
            kernel.original_nodes, references_by_name, tensor_refs, scope, outputs
        ):
            arguments["_original"] = original | {"guessed": kernel.is_mapping_guessed}
        if executed := _encode_nodes_with_tensor_slots(
            kernel.executed_node, references_by_name, tensor_refs, scope, outputs
        ):
            input_values = {references_by_name[name]["tensor"]: scope[name] for name in kernel.inputs if name}
            output_values = dict(enumerate(scope[name] for name in outputs))
            arguments["_executed"] = (
                executed
                | _get_channel_block_sizes_by_slot("input_blocks", input_values)
                | _get_channel_block_sizes_by_slot("output_blocks", output_values)
            )
        arguments = kernel.attributes | arguments
        kind = get_graph_node_kind(kernel.type) if not kernel.fused else "compute"
        metadata_only_inputs = (
            (0,)
            if kind == "fill" and tensor_refs and kernel.type.endswith(("Shape", "Size")) and "Of" not in kernel.type
            else ()
        )
        row = CallRow(kernel.type, None, kind, json.dumps(arguments), metadata_only_inputs)
        return self._calls.setdefault(
            row, OperatorCall(row, [slot not in metadata_only_inputs for slot in range(len(tensor_refs))])
        ), arguments

    def _record_kernel_as_operator(
        self, kernel: GraphKernel, scope: Mapping[str, RuntimeValue], site: CallSite, start_ns: int
    ) -> None:
        recorder, tensor_refs = self._recorder, []  # type: ignore[var-annotated]
        output_names = [name for name in kernel.outputs if name in scope]
        for name in (*kernel.inputs, *kernel.sources):
            if isinstance(runtime_value := scope.get(name), LazyConstantValue):
                runtime_value.reset_refs_if_recorder_changed(recorder)
        call, arguments = self._build_call(kernel, scope, tensor_refs, output_names)
        kernel_site = kernel.site if kernel.site.file else site._replace(module=kernel.site.module)
        node = GraphNodeRow(kernel.name, kernel.fused, kernel.implementation, kernel.graph, kernel.iteration)
        operator_scope = OperatorScope(kernel_site._replace(model=self._model_name), node, self._context)
        if kernel.runtime_node:
            runtime_nodes = recorder.writer.metadata.setdefault("runtime_nodes", {}).setdefault(self._model_name, {})
            runtime_nodes[kernel.name] = kernel.runtime_node
        operator_id = recorder.assign_operator_id_if_selected(call, operator_scope)
        if operator_id < 0:
            return
        if kernel.unobserved_work:
            recorder.add_unobserved_work_note(kernel.unobserved_work)
        for name in () if recorder.options.weights else (*kernel.inputs, *kernel.sources):
            for tensor_ref in scope[name].tensor_refs if name in scope and scope[name].is_constant else ():
                tensor_ref.storage.is_weight = True
        input_values = recorder.record_inputs(call, tensor_refs)
        outputs = [tensor_ref for name in output_names for tensor_ref in scope[name].tensor_refs]
        recorder.record_operator(
            operator_id,
            call,
            operator_scope,
            input_values,
            [(tensor_ref, None) for tensor_ref in outputs],
            start_ns,
            start_ns,
        )
        for name in (*kernel.inputs, *kernel.sources, *output_names):
            for tensor_ref in scope[name].tensor_refs if name in scope else ():
                value = recorder.dataflow.resolve_tensor_value_without_scan(tensor_ref)
                if value.label is None:
                    value.label = AnnotationRow(
                        "parameter" if scope[name].is_constant else "value",
                        kernel.original_output_names.get(name, name),
                    )
                    recorder.write_value_annotation_row(value, value.label)
                    if recorder.watchpoint_monitor and scope[name].is_constant:
                        recorder.watchpoint_monitor.check_watchpoints_on_named_tensor(
                            value.label, value, tensor_ref, None
                        )
        if recorder.options.check and call.row.kind in CHECKED_KINDS and {"_original", "_executed"} & set(arguments):
            inputs, results = list(map(_load_array, tensor_refs)), list(map(_load_array, outputs))
            rerun_function = partial(rerun_operator, kernel.type, None)
            recorder.record_local_error_rows(
                operator_id,
                generate_local_error_rows(
                    get_canonical_name(kernel.type), rerun_function, arguments, inputs, results, self._epsilon
                ),
            )

    def _verify_and_record_model_outputs(
        self, real_outputs: dict[str, RuntimeValue], observed_outputs: dict[str, RuntimeValue], site: CallSite
    ) -> None:
        recorder = self._recorder
        errors = {
            name: output_verification.measure_output_error(runtime_value, observed_outputs.get(name))
            for name, runtime_value in real_outputs.items()
        }
        for name in output_verification.find_differing_outputs(real_outputs, errors, self._epsilon)[:1]:
            recorder.add_unobserved_work_note(
                f"The observed copy of {self._model_name} differs from the model by more than rounding, in the output "
                f"{name}. The recorded operators are the copy's."
            )
        for name, runtime_value in real_outputs.items():
            for tensor_ref in (observed_outputs[name] if not errors[name] else runtime_value).tensor_refs:
                if errors[name]:
                    self._record_opaque_producer_of_output(tensor_ref, [observed_outputs.get(name)], site)
                recorder.record_tensor_read_outside_operator(
                    tensor_ref, AnnotationRow("output", name, site.file, site.line)
                )
        max_error = max([*errors.values(), recorder.writer.metadata.get("observation_error", 0.0)])
        recorder.writer.update_metadata(observation_error=min(max_error, UNDEFINED_OBSERVATION_ERROR))

    def _record_opaque_producer_of_output(
        self, tensor_ref: TensorRef, sources: Iterable[RuntimeValue | None], site: CallSite
    ) -> None:
        """Record an opaque operator that produces the model's real output `tensor_ref` from `sources`, so that the
        dataflow stays connected.
        """
        recorder, tensor_refs = self._recorder, []  # type: ignore[var-annotated]
        arguments = json.dumps({"inputs": [_append_tensor_references(source, tensor_refs) for source in sources]})
        call = OperatorCall(CallRow(UNOBSERVED_OUTPUT_TYPE, None, "opaque", arguments, ()), [True] * len(tensor_refs))
        operator_scope = OperatorScope(site._replace(model=self._model_name), GraphNodeRow(), self._context)
        if (operator_id := recorder.assign_operator_id_if_selected(call, operator_scope)) >= 0:
            now_ns = time.time_ns()
            recorder.record_operator(
                operator_id,
                call,
                operator_scope,
                recorder.record_inputs(call, tensor_refs),
                [(tensor_ref, None)],
                now_ns,
                now_ns,
            )
