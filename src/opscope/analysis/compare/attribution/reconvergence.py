"""Propagate a difference forward. If the values reconverge on every path, the two programs are equivalent there."""

import heapq

from opscope.analysis.compare.error_model.error_budget import (
    ERROR_MARGIN,
    SATURATION_ERROR,
    get_node_epsilon,
    predict_output_rounding_error,
)
from opscope.analysis.compare.graph.step_graph import STRUCTURAL_CAUSES, DifferenceFinding, GraphValue, OperatorNode

_MIN_ERROR_DROP_FACTOR = 3.0
_MAX_VISITED_NODES = 4096

BoundaryErrors = dict[GraphValue, list[tuple[float, bool]]]
"""For the root of each boundary value: its errors, each with whether the paths to it differ between the runs."""


class ReconvergenceAnalysis:
    """`is_persistent` is true if the difference remains, or is only hidden by rounding noise."""

    def __init__(
        self, finding: DifferenceFinding, boundary_errors: BoundaryErrors, error_floor: float | None = None
    ) -> None:
        """With `error_floor`, only an error below it counts as reconverged, regardless of the predicted rounding
        error.
        """
        self._boundary_errors, self._finding, self._error_floor = boundary_errors, finding, error_floor
        # For each value that carries the difference, the error that it would have without it.
        self.affected_values: dict[GraphValue, float] = {}
        self._pending: list[tuple[int, OperatorNode]] = []
        self._visited: set[OperatorNode] = set()
        self.has_reconverged = self.has_structural_difference = False
        self.is_persistent = self._trace_whether_difference_persists()

    def _trace_whether_difference_persists(self) -> bool:
        finding = self._finding
        baseline = (self._error_floor or finding.allowed_error) / ERROR_MARGIN
        if finding.consumer is not None:
            consumer = finding.consumer
            baselines = [
                baseline if value is finding.suspect_value else error
                for value, error in zip(consumer.inputs, consumer.input_errors, strict=True)
            ]
            if self._propagate_difference_to_outputs(consumer, baselines):
                return True
        elif self._mark_affected_and_queue_consumers(finding.suspect_value.root, baseline):
            return True
        while self._pending:
            _, node = heapq.heappop(self._pending)
            baselines = self._compute_input_baseline_errors(node)
            if len(self._visited) > _MAX_VISITED_NODES or (
                baselines and self._propagate_difference_to_outputs(node, baselines)
            ):
                return True
        return False

    def _mark_affected_and_queue_consumers(self, value: GraphValue, baseline: float) -> bool:
        """Mark `value` as affected and queue its consumers. Return True if that alone makes the difference
        persistent.
        """
        self.affected_values[value] = baseline
        if value.is_live_out and value.is_measured and not value.role and self._finding.cause not in STRUCTURAL_CAUSES:
            return True  # This step may read only a part of it, as of a data set, or none.
        for error, path_differs in (
            self._boundary_errors.get(value, ()) if not value.is_leaf or not value.is_weight else ()
        ):
            if error > ERROR_MARGIN * baseline or not (path_differs or error * _MIN_ERROR_DROP_FACTOR <= value.error):
                return True
            self.has_reconverged = self.has_structural_difference = True
        for consumer in value.consumers:
            if consumer not in self._visited and not consumer.is_setup_only:
                self._visited.add(consumer)
                heapq.heappush(self._pending, (consumer.index, consumer))
        if (
            not value.is_measured
            or value.consumers
            or value in self._boundary_errors
            or value.is_overwritten
            or value.is_leaf
        ):
            return False
        assert value.node
        is_result = value.node.outputs[:1] == [value] and not any(output.consumers for output in value.node.outputs)
        return value.is_live_out or is_result

    def _compute_input_baseline_errors(self, node: OperatorNode) -> list[float]:
        """Return the error that each input would have without the difference, or [] if the difference does not reach
        `node`.
        """
        self.has_structural_difference |= node.differs_structurally
        is_propagated, baselines = False, []
        for value, error, is_measured in zip(node.inputs, node.input_errors, node.inputs_measured, strict=True):
            baseline = self.affected_values.get(value.root)
            if baseline is None:
                baseline = error
            elif (
                is_measured
                and error <= ERROR_MARGIN * baseline
                and (node.differs_structurally or error * _MIN_ERROR_DROP_FACTOR <= value.root.error)
            ):
                self.has_reconverged = True
            else:
                is_propagated = True
            baselines.append(baseline)
        return baselines if is_propagated else []

    def _propagate_difference_to_outputs(self, node: OperatorNode, baselines: list[float]) -> bool:
        """Propagate the difference to the outputs of `node`. Return True if it is persistent."""
        is_start = node is self._finding.consumer
        baselines = [baseline if baseline < SATURATION_ERROR else 0.0 for baseline in baselines]
        if node.kind == "choose" and self._finding.cause not in ("extra", "dropped"):
            return True  # Equal selections from different numbers are a coincidence, not reconvergence.
        if self._finding.cause == "argument" and any(
            v.dtype == "bool" and v.is_measured and v.error for v in node.outputs
        ):
            return True  # A changed threshold is a fault, however few elements it flips.
        for output in node.outputs:
            baseline = max(
                *baselines,
                min(
                    predict_output_rounding_error(node, baselines, output, get_node_epsilon(node)),
                    SATURATION_ERROR / ERROR_MARGIN,
                ),
            )
            if self._error_floor:
                baseline = self._error_floor / ERROR_MARGIN
            if not output.is_measured or output.error > ERROR_MARGIN * baseline:
                if self._mark_affected_and_queue_consumers(output, baseline):
                    return True
            elif (
                output.error * _MIN_ERROR_DROP_FACTOR <= output.expected_error
                or (node.differs_structurally and not is_start)
                or not output.error
            ):
                self.has_reconverged = True
            elif output is node.outputs[0]:
                return True  # The error was diluted, not cancelled.
        return False
