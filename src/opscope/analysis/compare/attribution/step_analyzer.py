"""Check the operators of one aligned step in execution order, and return the differences that persist."""

from opscope.analysis.compare.alignment.operator_matcher import match_input_values
from opscope.analysis.compare.alignment.step_output_matcher import BoundaryPair
from opscope.analysis.compare.attribution import view_and_subgraph_attribution
from opscope.analysis.compare.attribution.finding_filter import FilteredFindings, split_persistent_and_harmless
from opscope.analysis.compare.attribution.operator_input_comparison import (
    compare_leaf_tensor_to_reference,
    compare_operator_input_to_reference,
)
from opscope.analysis.compare.attribution.output_check import OutputCheck
from opscope.analysis.compare.attribution.reconvergence import BoundaryErrors
from opscope.analysis.compare.attribution.step_context import StepContext
from opscope.analysis.compare.error_model import error_budget
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode
from opscope.store.schema import NAME_ROLES

_END_POSITION = 1 << 62


def _is_used(output: GraphValue) -> bool:
    """Whether `output` has a consumer or a later use, whose result then shows whether its layout is correct."""
    return output.outlives_step or output.root.outlives_step or bool(output.root.consumers)


class StepAnalyzer:
    def __init__(self, context: StepContext, boundary_pairs: list[BoundaryPair]) -> None:
        self._context = context
        self._boundary_pairs = boundary_pairs
        self._boundary_roots = {boundary.value.root for boundary in context.suspect.boundary_values}
        self._boundary_errors: BoundaryErrors = {}
        self._output_errors: list[tuple[DifferenceFinding, float]] = []
        self._findings: list[DifferenceFinding] = context.findings

    def find_step_differences(self, unmatched_gradients: tuple[list[GraphValue], list[GraphValue]]) -> FilteredFindings:
        context = self._context
        context.host_reads.begin_step()
        reads = [boundary for boundary in context.suspect.boundary_values if boundary.role in ("read", "peek")]
        reads.sort(key=lambda boundary: -boundary.after_operator_id)
        latest_node = None
        for node in context.suspect.nodes:
            while reads and reads[-1].after_operator_id < node.id:
                context.host_reads.record_read(reads.pop().value, latest_node)
            context.pair_table.operator_id, latest_node = node.id, node
            context.host_reads.has_model_run |= node.location.module is not None
            self._compare_operator_with_reference(node)
        for boundary in reversed(reads):
            context.host_reads.record_read(boundary.value, latest_node)
        for pair in self._boundary_pairs:
            self._compare_boundary_value_pair(pair)
        self._report_unmatched_gradients(*unmatched_gradients)
        return split_persistent_and_harmless(context, self._boundary_errors, self._output_errors)

    def _compare_operator_with_reference(self, node: OperatorNode) -> None:
        context, counterpart = self._context, node.counterpart
        if node.kind == "load":
            for value in node.outputs:
                if value.counterpart and not value.is_measured:
                    compare_leaf_tensor_to_reference(context, value.counterpart, value)
            return
        reference_inputs = match_input_values(counterpart, node) if counterpart else [None] * len(node.inputs)
        node.differs_structurally = not node.is_exact_match
        input_findings = []
        for slot, (other, value) in enumerate(zip(reference_inputs, node.inputs, strict=True)):
            error, is_measured, finding = compare_operator_input_to_reference(context, other, value, node)
            node.input_errors.append(error)
            node.inputs_measured.append(is_measured)
            if finding:
                input_findings.append((slot, finding))
        output_finding = OutputCheck(context, node, reference_inputs).check_outputs_against_error_budget(
            self._boundary_roots
        )
        permutation_finding = context.find_upstream_permutation(node.inputs)
        if permutation_finding:
            context.permuted_values.update(
                (value, permutation_finding) for value in node.outputs if not value.is_measured
            )
        # Terms that are summed in another order, or broadcast, differ individually but hardly change the output.
        tentative_findings = {
            slot: f
            for slot, f in input_findings
            if f.cause == "wiring" or f.reference_value.size != f.suspect_value.size
        }
        affects_output = not tentative_findings or self._does_output_error_exceed_limit(node, tentative_findings)
        for slot, finding in input_findings:
            finding.is_tentative = slot in tentative_findings and not affects_output
            self._add_finding(finding, node.id, node.outputs)
        if output_finding:
            self._add_finding(
                permutation_finding
                if permutation_finding and output_finding.cause == "kernel" and not output_finding.faulty_side
                else output_finding,
                node.id,
                node.outputs,
            )

    def _does_output_error_exceed_limit(self, node: OperatorNode, findings: dict[int, DifferenceFinding]) -> bool:
        input_errors = [
            findings[i].allowed_error / error_budget.ERROR_MARGIN if i in findings else error
            for i, error in enumerate(node.input_errors)
        ]
        epsilon = max(
            error_budget.get_node_epsilon(node),
            error_budget.get_node_epsilon(node.counterpart) if node.counterpart else 0.0,
        )
        return self._context.tolerance is not None or any(
            value.error
            > self._context.compute_error_limit(
                max(
                    error_budget.predict_output_rounding_error(node, input_errors, value, epsilon), value.baseline_error
                )
            )
            for value in node.outputs[:1]
        )

    def _add_finding(self, finding: DifferenceFinding, operator_id: int, affected_values: list[GraphValue]) -> None:
        faulty_node = finding.node
        finding.position = operator_id - 0.5 if faulty_node is None or finding.in_reference else faulty_node.id
        if finding.in_reference and finding.suspect_value.root.node:
            finding.position = min(finding.position, finding.suspect_value.root.node.id + 0.5)
        for value in affected_values:
            if finding.cause == "write" and not value.is_measured:
                value.error = finding.error
            if value.error and finding.cause != "cast":
                value.cause, value.baseline_error = (
                    value.cause or finding,
                    min(value.baseline_error, finding.allowed_error / error_budget.ERROR_MARGIN),
                )
        if finding not in self._findings[-8:]:
            self._findings.append(finding)

    def _compare_boundary_value_pair(self, boundary: BoundaryPair) -> None:
        context, reference_value, suspect_value = self._context, boundary.reference_value, boundary.suspect_value
        error, _, finding = compare_operator_input_to_reference(context, reference_value, suspect_value, None)
        path_differs = (
            suspect_value.root.counterpart is not reference_value.root
            or not view_and_subgraph_attribution.have_same_views(reference_value, suspect_value)
        )
        permutation_finding = context.find_upstream_permutation([suspect_value])
        if boundary.role in ("output", "result") and finding is None:
            if permutation_finding and reference_value.shape != suspect_value.shape and not _is_used(suspect_value):
                finding, error = permutation_finding, permutation_finding.error
            elif (
                path_differs
                and suspect_value.root.counterpart is reference_value.root
                and not (suspect_value.scan and reference_value.scan)
            ):
                finding = view_and_subgraph_attribution.compare_view_shapes_and_offsets(reference_value, suspect_value)
        self._boundary_errors.setdefault(suspect_value.root, []).append((error, path_differs))
        if boundary.role in ("output", "result") and suspect_value.root.cause:
            self._output_errors.append((suspect_value.root.cause, error))
        if finding:
            finding.is_certain = finding.cause != "cast"
            self._add_finding(
                finding,
                _END_POSITION if boundary.role not in ("output", "read") else boundary.after_operator_id + 1,
                [],
            )
        if (
            path_differs
            and suspect_value is suspect_value.root
            and reference_value is reference_value.root
            and boundary.role in NAME_ROLES
        ):
            # The next step starts from the error measured here.
            view_and_subgraph_attribution.link_counterparts_and_set_error(
                reference_value, suspect_value, error, finding
            )

    def _report_unmatched_gradients(
        self, reference_gradients: list[GraphValue], suspect_gradients: list[GraphValue]
    ) -> None:
        context = self._context
        position = (
            next((node.id for node in context.suspect.nodes if node.location.phase == "optimizer"), _END_POSITION) - 0.5
        )
        for values, step in ((reference_gradients, context.reference), (suspect_gradients, context.suspect)):
            nodes = (
                view_and_subgraph_attribution.find_unmatched_subgraph(values[0], step.step_index)
                if values and not context.host_reads.has_branched
                else []
            )
            if nodes:
                in_reference = step is context.reference
                finding = DifferenceFinding(
                    "dropped" if in_reference else "extra", values[0], values[0], 1.0, 0.0, nodes[0], in_reference
                )
                finding.reference_subgraph, finding.suspect_subgraph = (nodes, []) if in_reference else ([], nodes)
                finding.position, finding.is_certain = position, True
                self._findings.append(finding)
