"""The state that the checks of one step share, with the rules for measuring distances and applying thresholds."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from opscope.analysis.compare.alignment.compared_value_pair_table import PairTable
from opscope.analysis.compare.attribution import cast_check
from opscope.analysis.compare.error_model.error_budget import SATURATION_ERROR, compute_allowed_error
from opscope.analysis.compare.error_model.host_read_tracker import HostReadTracker
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, StepGraph
from opscope.analysis.compare.graph.value_distance import (
    SKETCH_RESOLUTION,
    ValueDistance,
    estimate_value_distance,
    get_dtype_epsilon,
)
from opscope.analysis.compare.verification.kernel_verifier import RerunCandidate
from opscope.analysis.compare.verification.tensor_access import TensorAccess
from opscope.numerics.tensor_difference import Tolerance

_MAX_ERROR_AFTER_DRIFT = 0.06
"""After the weights have drifted apart in training, larger errors are amplified unpredictably."""


@dataclass
class StepContext:
    reference: StepGraph
    suspect: StepGraph
    tensor_access: TensorAccess
    pair_table: PairTable
    host_reads: HostReadTracker
    tolerance: Tolerance | None
    loss_scale: float
    findings: list[DifferenceFinding] = field(default_factory=list)
    rerun_candidates: list[RerunCandidate] = field(default_factory=list)
    """Operators within their error budget that a rerun may still show to be faulty."""
    permuted_values: dict[GraphValue, DifferenceFinding] = field(default_factory=dict)
    """Values that agree only up to element order, each with the finding at which the order changed."""

    @cached_property
    def has_same_dtypes(self) -> bool:
        return cast_check.have_same_dtypes(self.reference, self.suspect)

    @cached_property
    def altered_modules(self) -> set[str | None]:
        return cast_check.find_modules_with_unmatched_ops(self.reference, self.suspect)

    @cached_property
    def max_epsilon(self) -> float:
        """The epsilon of the lowest precision in either step, assumed for operators that have no counterpart."""
        nodes = (node for step in (self.reference, self.suspect) for node in step.nodes if not node.is_setup_only)
        return max(map(get_dtype_epsilon, {value.dtype for node in nodes for value in node.outputs}), default=0.0)

    @cached_property
    def have_parameters_drifted(self) -> bool:
        """Whether updated parameters differ. Updates lost to rounding lie along the gradient, which the model amplifies
        most.
        """
        weights = {value.root for node in self.suspect.nodes for value in node.inputs if value.root.role == "parameter"}
        return any(
            weight.node and weight.node.step < self.suspect.step_index and weight.error > 0.4 * self.max_epsilon
            for weight in weights
        )

    def find_upstream_permutation(self, values: list[GraphValue]) -> DifferenceFinding | None:
        findings = (self.permuted_values.get(value) or self.permuted_values.get(value.root) for value in values)
        return next(filter(None, findings), None) if self.permuted_values else None

    def measure_distance(self, reference_value: GraphValue, suspect_value: GraphValue) -> ValueDistance | None:
        distance = estimate_value_distance(reference_value, suspect_value, self.loss_scale)
        if (
            distance
            and 0 < distance.error < 10 * SKETCH_RESOLUTION
            and suspect_value.dtype == reference_value.dtype == "float64"
        ):
            exact_difference = self.tensor_access.compute_exact_difference(reference_value, suspect_value)
            return distance._replace(error=exact_difference.rel_l2) if exact_difference else distance
        return distance

    def get_min_measurable_error(self, value: GraphValue) -> float:
        return 0.0 if self.tensor_access.has_tensors and value.dtype == "float64" else SKETCH_RESOLUTION

    def compute_error_limit(self, expected_error: float, has_faulty_input: bool = False) -> float:
        """Return the allowed error. It is doubled after a fault or drift, whose error is amplified less predictably
        than noise.
        """
        allowed_error = compute_allowed_error(expected_error) * (
            2 if has_faulty_input or self.have_parameters_drifted else 1
        )
        max_error = (
            _MAX_ERROR_AFTER_DRIFT
            if self.have_parameters_drifted
            else SATURATION_ERROR
            if has_faulty_input
            else math.inf
        )
        return math.inf if allowed_error > max_error else allowed_error

    def exceeds_error_limit_or_tolerance(
        self,
        reference_value: GraphValue,
        suspect_value: GraphValue,
        distance: ValueDistance,
        allowed_error: float,
        has_faulty_input: bool = False,
    ) -> bool:
        if self.tolerance is None:
            return distance.error > allowed_error
        return not has_faulty_input and self.exceeds_tolerance(reference_value, suspect_value, distance)

    def exceeds_tolerance(
        self, reference_value: GraphValue, suspect_value: GraphValue, distance: ValueDistance
    ) -> bool:
        """Apply the user's tolerance: to each element if the tensors are stored, and otherwise to their root mean
        square.
        """
        assert self.tolerance
        exact_difference = (
            self.tensor_access.compute_exact_difference(reference_value, suspect_value, self.tolerance)
            if distance.error and not distance.is_lower_bound
            else None
        )
        if exact_difference:
            return exact_difference.outside > 0
        masks_differ = (
            reference_value.scan
            and suspect_value.scan
            and reference_value.scan.masked_count != suspect_value.scan.masked_count
        )
        return bool(masks_differ) or (
            distance.error - self.tolerance.rtol
        ) * distance.norm > self.tolerance.atol * math.sqrt(suspect_value.size)
