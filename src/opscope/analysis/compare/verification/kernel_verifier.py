"""Confirm, exclude or detect a faulty kernel by rerunning the reference's operator on the suspect's inputs."""

from typing import NamedTuple

from opscope.analysis.compare.error_model import operator_sensitivity
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, OperatorNode
from opscope.analysis.compare.verification.tensor_access import TensorAccess
from opscope.numerics.local_error import HIGH_PRECISION_ERROR_FACTOR, LOW_PRECISION_EPSILON, LocalError

_OBVIOUS_FAULT_FACTOR = 30
_MAX_ROUTINE_RERUNS = 20_000
"""After this many reruns, only operators that exceed their error budget are rerun."""


class RerunCandidate(NamedTuple):
    node: OperatorNode
    counterpart: OperatorNode
    changed_outputs: list[DifferenceFinding]
    """One for each output that differs."""
    epsilon: float


def verify_finding_by_operator_rerun(
    tensor_access: TensorAccess, candidate: RerunCandidate, suspected_finding: DifferenceFinding, has_faulty_input: bool
) -> DifferenceFinding | None:
    """Verify an output that exceeds its budget. An obvious or a secondary fault is accepted without loading the
    framework.
    """
    node = candidate.node
    is_obvious = (
        not any(node.input_errors)
        and operator_sensitivity.has_sensitivity_rule(node)
        and suspected_finding.error > _OBVIOUS_FAULT_FACTOR * suspected_finding.allowed_error
    )
    return (
        suspected_finding
        if is_obvious or (has_faulty_input and not tensor_access.is_exhaustive)
        else _rerun_operator_to_confirm_fault(tensor_access, candidate, suspected_finding)
    )


def find_masked_kernel_faults_by_rerun(
    tensor_access: TensorAccess, candidates: list[RerunCandidate], before_operator_id: float
) -> list[DifferenceFinding]:
    """Return faults smaller than the inherited error: all if `is_exhaustive`, else the first before
    `before_operator_id`.
    """
    findings: list[DifferenceFinding] = []
    for candidate in candidates:
        if tensor_access.reruns.rerun_count >= _MAX_ROUTINE_RERUNS or (
            not tensor_access.is_exhaustive and (findings or candidate.node.id >= before_operator_id)
        ):
            break
        # In low precision, rounding error alone hides one wrong element among thousands.
        may_hide = candidate.epsilon > LOW_PRECISION_EPSILON or any(
            c.error > HIGH_PRECISION_ERROR_FACTOR * candidate.epsilon for c in candidate.changed_outputs
        )
        if may_hide and (finding := _rerun_operator_to_confirm_fault(tensor_access, candidate, None)):
            finding.cause = (
                "kernel" if candidate.node.canonical_name == candidate.counterpart.canonical_name else "different"
            )
            finding.position = candidate.node.id
            findings.append(finding)
    return findings


def _get_local_error_of_changed_output(
    errors: list[LocalError | None], node: OperatorNode, change: DifferenceFinding
) -> LocalError | None:
    slot = node.outputs.index(change.suspect_value)
    return errors[slot] if slot < len(errors) else None


def _rerun_operator_to_confirm_fault(
    tensor_access: TensorAccess, candidate: RerunCandidate, suspected_finding: DifferenceFinding | None
) -> DifferenceFinding | None:
    node, counterpart, changed, epsilon = candidate
    suspect_errors = tensor_access.measure_local_errors(tensor_access.suspect, node, epsilon, counterpart)
    is_within_tolerance = not any(local_error and local_error.error_ratio > 1 for local_error in suspect_errors)
    if (
        (is_within_tolerance and not suspected_finding)
        if any(suspect_errors)
        else counterpart.signature.type == node.signature.type
    ):
        return suspected_finding
    # If the reference's operator cannot be rerun, the suspect's may be, on the reference's inputs.
    reference_errors = tensor_access.measure_local_errors(
        tensor_access.reference, counterpart, epsilon, counterpart if any(suspect_errors) else node
    )
    for change in changed:
        local_error = {
            "suspect": _get_local_error_of_changed_output(suspect_errors, node, change),
            "reference": _get_local_error_of_changed_output(reference_errors, node, change),
        }
        excessive_errors = [(side, error) for side, error in local_error.items() if error and error.error_ratio > 1]
        if len(excessive_errors) == 1:  # A kernel that is equally wrong in both runs does not make them differ.
            change.faulty_side, error = excessive_errors[0]
            change.error, change.allowed_error = error.error, max(error.allowed, change.suspect_value.expected_error)
            return change
        if change is suspected_finding and any(local_error.values()) and not excessive_errors:
            suspected_finding = None
    return suspected_finding
