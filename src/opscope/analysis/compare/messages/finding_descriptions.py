"""Format a finding as the sentence that a culprit reports as its `reason`."""

import itertools
import math
from collections import Counter
from typing import Any

from opscope.analysis.compare.attribution.placeholder_error_detection import is_error_measured
from opscope.analysis.compare.graph.graph_builder import ASSEMBLE_OPERATOR
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon, is_all_zeros
from opscope.analysis.compare.messages.optimizer_hyperparameters import describe_hyperparameter_change
from opscope.numerics.sketch_distance_estimation import compute_error_bound_from_statistics
from opscope.numerics.tensor_difference import TensorDifference
from opscope.operators.canonical_names import is_graph_runtime_operator_type
from opscope.text.plurals_and_suggestions import format_count

_MAX_LISTED_TYPES = 5
_OPEN_SLICE_END = (1 << 63) - 1


def format_relative_error(error: float) -> str:
    return f"{error:.1%}" if 0.001 <= error < 10 else f"{error:.1e}"


def format_error_clause(error: float) -> str:
    """Return the words that follow "differs". An infinite `error` means that no relative error is defined."""
    return f"by {format_relative_error(error)}" if math.isfinite(error) else "in shape, dtype or NaN/Inf pattern"


def _format_argument(value: Any) -> str:
    if value is None:
        return "the default"
    if value == _OPEN_SLICE_END:
        return "open"
    return str(list(value)) if isinstance(value, tuple) else f"{value:.10g}" if isinstance(value, float) else str(value)


def _format_suspect_and_reference_values(reference_value: object, suspect_value: object) -> str:
    return f"{suspect_value}, and {reference_value} in the reference"


def format_argument_changes(arguments: dict[str, tuple[Any, Any]], reference_label: str) -> str:
    changes = (
        f"{name} is {_format_argument(suspect_value)}, and {_format_argument(reference_value)} {reference_label}"
        for name, (reference_value, suspect_value) in arguments.items()
    )
    return "; ".join(itertools.islice(changes, 3))


def format_operator_types(nodes: list[OperatorNode]) -> str:
    names = [
        name if count == 1 else f"{count} {name}" for name, count in Counter(n.signature.type for n in nodes).items()
    ]
    return ", ".join(names[:_MAX_LISTED_TYPES] + ["others"] * (len(names) > _MAX_LISTED_TYPES))


def _find_common_module(nodes: list[OperatorNode]) -> str:
    paths = [(node.location.module or "").split(".") for node in nodes]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in shared) or "a row"


def describe_value(value: GraphValue) -> str:
    root = value.root
    if root.name:
        return root.name
    return f"the result of {root.node.signature.type} (operator {root.node.id})" if root.node else "an input"


def _describe_difference(finding: DifferenceFinding, exact_difference: TensorDifference | None) -> str:
    """Return the predicate of a sentence whose subject is the suspect's value."""
    reference_value, suspect_value = finding.reference_value, finding.suspect_value
    reference_scan, suspect_scan = reference_value.scan, suspect_value.scan
    if reference_value.size != suspect_value.size or (
        finding.cause == "shape" and reference_value.shape != suspect_value.shape
    ):
        return f"has the shape {list(suspect_value.shape)}, and {list(reference_value.shape)} in the reference"
    if reference_scan is None or suspect_scan is None:
        return "has different elements"
    if reference_scan.non_finite_count != suspect_scan.non_finite_count:
        return (
            f"has {suspect_scan.non_finite_count:,} NaN or Inf, and {reference_scan.non_finite_count:,} in the "
            f"reference"
        )
    if reference_scan.masked_count != suspect_scan.masked_count or (reference_scan.masked_count and finding.error == 1):
        return "has its infinities or masks at different indices"
    if reference_scan.min == reference_scan.max and suspect_scan.min == suspect_scan.max:
        return f"is {suspect_scan.min:z.9g}, and {reference_scan.min:z.9g} in the reference"
    if is_all_zeros(reference_scan) or is_all_zeros(suspect_scan):
        return f"is all zeros only in the {'reference' if is_all_zeros(reference_scan) else 'suspect'}"
    is_float = get_dtype_epsilon(suspect_value.dtype) > 0
    if exact_difference and (exact_difference.differing * 100 <= suspect_value.size or not is_float):
        count = f"{exact_difference.differing:,} of {format_count(suspect_value.size, 'element')}"
        return (
            f"differs in {count}: at {list(exact_difference.worst)} it is "
            f"{_format_suspect_and_reference_values(*(f'{x:.9g}' for x in exact_difference.worst_values))}"
        )
    if not is_float:
        return "has different integer values" if suspect_value.dtype != "bool" else "is true at different indices"
    if (
        finding.error > 0.25
        and suspect_value.size > 8
        and not suspect_scan.masked_count
        and compute_error_bound_from_statistics(reference_scan, suspect_scan, suspect_value.size) < 1e-6
    ):
        return "has the same elements in a different order"
    if not is_error_measured(finding):
        return "has different elements"
    factor = suspect_scan.sketch_norm / reference_scan.sketch_norm if reference_scan.sketch_norm else 0.0
    if not finding.faulty_side and abs(abs(factor - 1) - finding.error) < 0.003 * finding.error < 0.006 and factor:
        return f"is {factor:.{2 - min(math.floor(math.log10(finding.error)), 0) + 1}g} times that of the reference"
    return f"differs by {format_relative_error(finding.error)}"


def _describe_weight_or_input_difference(finding: DifferenceFinding, difference_text: str) -> str:
    root, other = finding.suspect_value.root, finding.reference_value.root
    subject = (
        f"The {root.role} {root.name}"
        if root.is_weight
        else "A constant"
        if finding.cause == "constant"
        else "An input"
    )
    sentence = f"{subject} {difference_text}."
    if {root.origin, other.origin} & {"unrecorded", "carried"}:
        return f"{sentence} Its producer was not recorded: record earlier steps, or with fewer filters."
    initializer = root.initializer and root.initializer.root
    if initializer and initializer.cause and initializer.cause.cause == "random":
        return f"{sentence} It was initialised from different random numbers."
    if root.initializer and root.initializer.node and root.initializer.node.canonical_name == "copy":
        initializer = root.initializer
    if not (initializer and initializer.node):
        return sentence
    if initializer.node.canonical_name == ASSEMBLE_OPERATOR:
        return f"{sentence} A part of it was last written by operator {initializer.node.id}."
    return f"{sentence} It was last written by {initializer.node.signature.type} (operator {initializer.node.id})."


def _describe_random_number_mismatch(finding: DifferenceFinding) -> str:
    states = [node.random_state and node.random_state.scan for node in (finding.counterpart_node, finding.node) if node]
    if len(states) == 2 and states[0] and states[1] and states[0].hash == states[1].hash:
        return "It drew different random numbers from the same generator state: the dtype, layout or device differs."
    return "It drew different random numbers: the seed differs, or earlier code advanced the generator."


def _describe_unmatched_operator(finding: DifferenceFinding, node: OperatorNode, result: str) -> str:
    side = "reference" if finding.in_reference else "suspect"
    if finding.cause == "cast":
        cast, suspect_dtype = next(iter(node.outputs), finding.suspect_value).dtype, finding.suspect_value.dtype
        if finding.in_reference:
            return (
                f"The reference casts to {cast} here. The suspect dropped that cast and continues in {suspect_dtype}."
            )
        return f"An extra cast to {cast} loses precision that the reference keeps."
    if node.canonical_name == "detach":
        return f"Only the {side} detaches here, so that the gradients differ."
    if finding.reference_value is finding.suspect_value:
        return f"Only the {side} computes a gradient for {finding.suspect_value.name}."
    nodes = finding.reference_subgraph if finding.in_reference else finding.suspect_subgraph
    subgraph_text = (
        f" It is one of {len(nodes)} in {_find_common_module(nodes)}: {format_operator_types(nodes)}."
        if len(nodes) > 1
        else ""
    )
    if finding.reference_value.size != finding.suspect_value.size:
        result += " Tensors of different sizes cannot be compared, so if this is intended, the fault is downstream."
    return (
        f"{'A dropped' if finding.in_reference else 'An extra'} operator: only the {side} runs "
        f"it.{subgraph_text} {result}"
    )


def _describe_graph_difference(finding: DifferenceFinding, node: OperatorNode, other: OperatorNode) -> str:
    if node.signature.type.startswith("saved."):
        return "It is the first of the saved arrays to differ by more than rounding."
    if len(finding.suspect_subgraph) > 1:
        return f"The fault is here or in a later node of those that implement the reference's {other.signature.type}."
    if node.location.fused and node.location.node_names == other.location.node_names:
        return (
            f"The two graphs differ in one of the nodes {', '.join(node.location.node_names)}, which run as one kernel."
        )
    if any(value.scan is None for operator in (node, other) for value in operator.inputs):
        return f"It is the first to differ from the reference's {other.signature.type}. Not all its inputs were dumped."
    attributes = ", ".join(
        f"{name}={_format_argument(value)}"
        for name, value in list(node.signature.attributes.items())[:6]
        if name != "inputs"
    )
    subject = f"Its type, inputs or attributes ({attributes})" if attributes else "Its type or its inputs"
    return f"{subject} make it compute something other than the reference's {other.signature.type}."


def describe_finding(finding: DifferenceFinding, exact_difference: TensorDifference | None) -> str:
    node, other, cause, difference_text = (
        finding.node,
        finding.counterpart_node,
        finding.cause,
        _describe_difference(finding, exact_difference),
    )
    if node is None or node.kind == "load":
        return _describe_weight_or_input_difference(finding, difference_text)
    named_value = finding.suspect_value if finding.suspect_value.role in ("parameter", "buffer", "gradient") else None
    result = f"The {f'{named_value.role} {named_value.name} then' if named_value else 'result'} {difference_text}."
    if cause == "bits":
        return f"It is the first operator whose bits differ. {result}"
    if cause == "result":
        last_agreement = finding.last_agreement
        before = (
            f"The last value that agrees is {describe_value(last_agreement)}."
            if last_agreement
            else "No earlier value could be verified."
        )
        return f"It is the first value that differs on the path to a result that diverges. {result} {before}"
    if hyperparameter_change := describe_hyperparameter_change(node, finding.arguments):
        return f"A different hyperparameter: {hyperparameter_change} in the reference. {result}"
    if finding.arguments:
        changes = format_argument_changes(finding.arguments, "in the reference")
        return f"A different {'constant' if cause == 'constant' else 'argument'}: {changes}. {result}"
    if cause in ("extra", "dropped", "cast"):
        return _describe_unmatched_operator(finding, node, result)
    if (
        cause == "different"
        and other
        and (
            is_graph_runtime_operator_type(node.signature.type) or is_graph_runtime_operator_type(other.signature.type)
        )
    ):
        return f"{_describe_graph_difference(finding, node, other)} {result}"
    if cause == "different" and other and node.signature.type == other.signature.type and not finding.suspect_subgraph:
        return f"It is the first operator whose result differs from the reference's. {result}"
    if cause == "different" and other:
        suspect_types, reference_types = (
            format_operator_types(finding.suspect_subgraph or [node]),
            format_operator_types(finding.reference_subgraph or [other]),
        )
        return (
            f"A different operator: the suspect runs {suspect_types} where the reference runs "
            f"{reference_types}. {result}"
        )
    if cause == "wiring":
        if (
            finding.suspect_value in node.outputs
            or finding.suspect_value.root.counterpart is finding.reference_value.root
        ):
            return f"It takes its inputs in a different order, or different slices of them. {result}"
        return (
            f"It reads a different tensor: {describe_value(finding.suspect_value)}, where the reference reads "
            f"{describe_value(finding.reference_value)}."
        )
    if cause == "quantisation":
        return (
            f"Quantising this layer adds an error of {format_relative_error(finding.error)}: "
            f"{finding.error_fraction:.0%} of the total over all layers."
        )
    if cause == "write":
        return "It writes to a different slice of its target than in the reference."
    if cause == "random":
        return _describe_random_number_mismatch(finding)
    if cause == "overflow":
        return f"It overflows {finding.suspect_value.dtype}: the result {difference_text}."
    if cause == "underflow":
        return f"It underflows {finding.suspect_value.dtype} to zeros, from which a later result {difference_text}."
    if cause == "shape":
        return f"A different shape: the result {difference_text}."
    if finding.faulty_side:
        error_text = (
            f"off by {format_relative_error(finding.error)}"
            if finding.error < math.inf
            else "NaN or Inf at the wrong indices"
        )
        return (
            f"The same operator gives a different result: against a rerun on its inputs, the "
            f"{finding.faulty_side}'s is {error_text}."
        )
    inputs = "inputs that differ too little to explain it" if any(node.input_errors) else "the same inputs"
    return f"The same operator on {inputs} gives a different result: it {difference_text}."
