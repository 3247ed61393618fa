"""Compare the outputs of an operator with those of its counterpart, separating local error from inherited error."""

import math
from collections.abc import Sequence
from typing import Any

from opscope.analysis.compare.attribution import view_and_subgraph_attribution
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model import error_budget
from opscope.analysis.compare.error_model.gross_faults import is_gross_fault
from opscope.analysis.compare.graph.graph_builder import ASSEMBLE_OPERATOR
from opscope.analysis.compare.graph.operator_signature import find_differing_arguments
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, ValueDistance, get_dtype_epsilon
from opscope.analysis.compare.verification.kernel_verifier import RerunCandidate, verify_finding_by_operator_rerun
from opscope.numerics.local_error import LOW_PRECISION_EPSILON

_FLOAT32_LITERAL_TOLERANCE = 2e-7
_BASELINE_DECAY = 0.9
_MAX_BASELINE_EPSILONS = 4
_SQUARING_OPERATORS = ("pow", "square", "var", "addcmul")


class OutputCheck:
    """Checks one operator. `reference_inputs` are the counterpart's inputs, in the order of `node.inputs`."""

    def __init__(self, context: StepContext, node: OperatorNode, reference_inputs: Sequence[GraphValue | None]) -> None:
        self._context, self._node, self._reference_inputs = context, node, reference_inputs
        counterpart = node.counterpart
        self._epsilon = max(
            error_budget.get_node_epsilon(node),
            error_budget.get_node_epsilon(counterpart) if counterpart else context.max_epsilon,
        )
        self._upstream_finding, self._baseline_error = None, 0.0
        for value, error in zip(node.inputs, node.input_errors, strict=True):
            self._upstream_finding = self._upstream_finding or value.root.cause
            self._baseline_error = max(self._baseline_error, value.root.baseline_error if error else 0.0)
        self._differing_arguments: dict[str, tuple[Any, Any]] = {}
        self._read_error = 0.0
        if (
            counterpart
            and counterpart.signature is not node.signature
            and counterpart.canonical_name == node.canonical_name
        ):
            differing_arguments = find_differing_arguments(
                counterpart.signature,
                node.signature,
                len(node.inputs[0].shape) if node.inputs else 1,
                _FLOAT32_LITERAL_TOLERANCE,
            )
            self._differing_arguments = {
                name: pair
                for name, pair in differing_arguments.items()
                if not context.host_reads.can_read_error_explain_arg_change(*pair)
            }
            self._read_error = (
                error_budget.ERROR_MARGIN * context.host_reads.max_read_error
                if len(self._differing_arguments) < len(differing_arguments)
                else 0.0
            )

    def check_outputs_against_error_budget(self, boundary_roots: set[GraphValue]) -> DifferenceFinding | None:
        """Set the error of each output, and return a finding if one exceeds its budget. `boundary_roots` leave the
        graph.
        """
        context, node, counterpart = self._context, self._node, self._node.counterpart
        changed, excessive_change = [], None
        for slot, output in enumerate(node.outputs):
            measured = self._measure_output_error_and_budget(output)
            # An unused secondary output may be a workspace with arbitrary content.
            if (
                measured
                and output.counterpart
                and counterpart
                and (not slot or output.consumers or output in boundary_roots)
            ):
                distance, expected_error, allowed_error = measured
                changed.append(
                    DifferenceFinding(
                        "kernel",
                        output.counterpart,
                        output,
                        distance.error,
                        allowed_error,
                        node,
                        counterpart_node=counterpart,
                    )
                )
                if excessive_change is None and self._is_error_excessive(changed[-1], distance, expected_error):
                    excessive_change = changed[-1]
        if (
            counterpart
            and node.canonical_name == counterpart.canonical_name == ASSEMBLE_OPERATOR
            and not changed
            and view_and_subgraph_attribution.find_mismatched_slice_write(counterpart, node)
        ):
            assembled_value = node.outputs[0]  # Only slices of it are read, and their errors show whether this matters.
            if assembled_value.counterpart and not assembled_value.is_measured:
                return view_and_subgraph_attribution.attribute_finding_to_slice_write(
                    DifferenceFinding(
                        "wiring",
                        assembled_value.counterpart,
                        assembled_value,
                        UNRELATED_ERROR,
                        context.compute_error_limit(assembled_value.error + self._epsilon),
                        node,
                        counterpart_node=counterpart,
                    )
                )
        if not (counterpart and changed):
            return None
        if not context.tolerance and self._has_same_input_slots_and_shapes(counterpart):
            if self._differing_arguments:
                excessive_change = excessive_change or changed[0]
            elif (
                context.tensor_access.has_tensors
                and node.inputs
                and not node.is_setup_only
                and all(map(_has_same_size, changed))
            ):
                candidate = RerunCandidate(node, counterpart, changed, self._epsilon)
                if excessive_change is None:
                    context.rerun_candidates.append(candidate)
                elif not excessive_change.is_overflow:
                    excessive_change = verify_finding_by_operator_rerun(
                        context.tensor_access, candidate, excessive_change, self._upstream_finding is not None
                    )
        return excessive_change and self._classify_difference_cause(excessive_change, counterpart)

    def _measure_output_error_and_budget(self, output: GraphValue) -> tuple[ValueDistance, float, float] | None:
        """Return the distance, expected error and allowed error if `output` differs from its counterpart, and otherwise
        None.
        """
        context, node, other, cause = self._context, self._node, output.counterpart, self._upstream_finding
        distance = context.measure_distance(other, output) if other else None
        inherited_error = max(node.input_errors, default=0.0)
        output.norm = distance.norm if distance else 0.0
        if other and distance and not distance.error:
            output.error, output.expected_error, output.is_measured = 0.0, inherited_error, True
            context.pair_table.record_compared_value_pair(other, output, distance, 0.0)
            return None
        is_float = get_dtype_epsilon(output.dtype) > 0
        expected_error = output.expected_error = (
            error_budget.predict_output_rounding_error(node, node.input_errors, output, self._epsilon)
            + self._read_error
        )
        if is_float:
            can_dilute = error_budget.can_dilute_error(node) and not (
                (cause or context.have_parameters_drifted) and inherited_error > error_budget.SATURATION_ERROR
            )
            expected_error = max(expected_error, self._baseline_error, 0.0 if can_dilute else inherited_error)
        output.error, allowed_error = expected_error, context.compute_error_limit(expected_error, cause is not None)
        if node.is_exact_match:
            allowed_error *= error_budget.compute_large_error_margin_factor(expected_error)
        if other and distance and node.counterpart is None and distance.error > allowed_error:
            # The value match was wrong. The consumers are checked instead.
            other.counterpart = output.counterpart = other = distance = None
        if other and distance:
            context.pair_table.record_compared_value_pair(other, output, distance, allowed_error)
            output.is_measured = not distance.is_lower_bound
            is_index = not is_float and output.dtype != "bool"
            output.error = (
                UNRELATED_ERROR
                if is_index
                else max(distance.error, expected_error)
                if distance.is_lower_bound
                else distance.error
            )
        elif other and other.size != output.size:
            distance, output.error, output.is_measured = ValueDistance(UNRELATED_ERROR, 0.0), UNRELATED_ERROR, True
            if allowed_error == math.inf and not cause:
                context.host_reads.mark_control_flow_divergence(node)
        if cause and self._does_upstream_difference_persist(output, distance, cause):
            output.cause = cause
        elif is_float and not cause:
            output.baseline_error = max(
                self._baseline_error * _BASELINE_DECAY, min(output.error, _MAX_BASELINE_EPSILONS * self._epsilon)
            )
        return distance and (distance, expected_error, allowed_error)

    def _does_upstream_difference_persist(
        self, output: GraphValue, distance: ValueDistance | None, cause: DifferenceFinding
    ) -> bool:
        if not (output.is_measured and output.counterpart and distance) or output.counterpart.size != output.size:
            return True
        if self._context.tolerance:
            return self._context.exceeds_tolerance(output.counterpart, output, distance)
        return output.error > cause.allowed_error or cause.allowed_error == math.inf

    def _is_error_excessive(self, change: DifferenceFinding, distance: ValueDistance, expected_error: float) -> bool:
        context, has_faulty_input = self._context, self._upstream_finding is not None
        if not _has_same_size(change):
            return change.allowed_error < math.inf
        if context.exceeds_error_limit_or_tolerance(
            change.reference_value, change.suspect_value, distance, change.allowed_error, has_faulty_input
        ):
            return True
        if not (has_faulty_input or context.tolerance or distance.is_lower_bound) and is_gross_fault(
            self._node, self._reference_inputs, change, expected_error
        ):
            change.allowed_error = min(change.allowed_error, error_budget.ERROR_MARGIN * expected_error)
            return True
        if change.is_overflow and not (has_faulty_input or context.tolerance) and self._has_no_new_non_finite_input():
            change.allowed_error = min(change.allowed_error, error_budget.ERROR_MARGIN * self._epsilon)
            return True
        is_noise = self._epsilon > LOW_PRECISION_EPSILON and not (
            has_faulty_input or context.tolerance or context.have_parameters_drifted or distance.is_lower_bound
        )
        return (
            is_noise
            and expected_error < error_budget.SATURATION_ERROR
            and self._has_unexplained_norm_change(change.suspect_value, distance, expected_error)
        )

    def _has_no_new_non_finite_input(self) -> bool:
        pairs = (
            (other and other.scan, value.scan)
            for other, value in zip(self._reference_inputs, self._node.inputs, strict=True)
        )
        return all(
            reference_scan and suspect_scan and suspect_scan.non_finite_count <= reference_scan.non_finite_count
            for reference_scan, suspect_scan in pairs
        )

    def _has_unexplained_norm_change(self, output: GraphValue, distance: ValueDistance, expected_error: float) -> bool:
        """Whether the norm changed more than the inputs explain. Rounding noise barely changes the norm of a large
        tensor.
        """
        min_gain, scan = max(2.5 * self._epsilon, 0.5 * distance.error, 0.8 * expected_error), output.scan
        if abs(distance.gain) < min_gain or scan is None or 4 * max(scan.max, -scan.min) > scan.sketch_norm:
            return False
        inherited_error = 0.0
        for other, value, error in zip(self._reference_inputs, self._node.inputs, self._node.input_errors, strict=True):
            input_distance = self._context.measure_distance(other, value) if other else None
            inherited_error += abs(input_distance.gain) if input_distance and get_dtype_epsilon(value.dtype) else error
        return (
            abs(distance.gain) - inherited_error * (2 if self._node.canonical_name in _SQUARING_OPERATORS else 1)
            > min_gain
        )

    def _has_same_input_slots_and_shapes(self, counterpart: OperatorNode) -> bool:
        """Whether the inputs correspond in slot and shape, regardless of their errors."""
        shapes = ([value.shape for value in node.inputs] for node in (counterpart, self._node))
        return list(self._reference_inputs) == counterpart.inputs and next(shapes) == next(shapes)

    def _classify_difference_cause(self, finding: DifferenceFinding, counterpart: OperatorNode) -> DifferenceFinding:
        node, finding.arguments = self._node, self._differing_arguments
        if node.canonical_name == counterpart.canonical_name == ASSEMBLE_OPERATOR:
            return view_and_subgraph_attribution.attribute_finding_to_slice_write(finding)
        if counterpart.canonical_name != node.canonical_name:
            finding.cause = "different"
        elif finding.arguments:
            finding.cause = "constant" if node.kind == "fill" else "argument"
        elif len(counterpart.inputs) != len(node.inputs):
            reference_names, suspect_names = counterpart.signature.data_input_names, node.signature.data_input_names
            finding.cause = "argument"
            finding.arguments |= {name: ("a tensor", None) for name in reference_names if name not in suspect_names}
            finding.arguments |= {name: (None, "a tensor") for name in suspect_names if name not in reference_names}
        elif finding.reference_value.size != finding.suspect_value.size:
            sizes = ([value.size for value in operator.inputs] for operator in (counterpart, node))
            finding.cause, finding.is_certain = (
                "shape",
                next(sizes) == next(sizes) and len(node.inputs) > 1,
            )  # A broadcast.
        elif _is_random(node) and _is_random(counterpart):
            finding.cause = "random"
        elif list(self._reference_inputs) != counterpart.inputs:
            finding.cause = "wiring"
        elif finding.is_overflow:
            underflow = view_and_subgraph_attribution.find_underflow_origin_operator(node)
            finding.cause, finding.node = ("underflow", underflow) if underflow else ("overflow", node)
            finding.counterpart_node = finding.node.counterpart
        else:
            is_main = get_dtype_epsilon(finding.suspect_value.dtype) > 0 or finding.suspect_value is node.outputs[0]
            finding.is_certain = (
                is_main
                and self._has_same_input_slots_and_shapes(counterpart)
                and all(node.inputs_measured)
                and not node.differs_structurally
            )
        return finding


def _has_same_size(change: DifferenceFinding) -> bool:
    return change.reference_value.size == change.suspect_value.size


def _is_random(node: OperatorNode) -> bool:
    """Whether `node` draws random numbers. Attention reads the generator state even if `dropout_p` is 0."""
    draws = "attention" not in node.canonical_name or node.signature.get_numeric_argument("dropout_p", default=0) > 0
    return node.random_state is not None and draws
