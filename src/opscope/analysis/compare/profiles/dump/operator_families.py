"""Group the operators that different frameworks name differently into families."""

import re

from opscope.analysis.compare.error_model import operator_sensitivity
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.operators.canonical_names import get_canonical_name
from opscope.operators.operator_table import get_operator_spec


def get_operator_family(node: OperatorNode) -> str:
    # This represents all the computation of one autograd node in PyNative mode.
    if node.kind == "opaque" and node.signature.type.endswith("Backward"):
        forward = get_canonical_name(node.signature.type.removesuffix("Backward"))
        return get_operator_spec(forward).backward_family or f"{forward}_backward"
    if operator_sensitivity.is_contraction(node) or "backprop" in node.canonical_name:
        return "contraction"
    return node.signature.spec.family or re.sub(r"^_?(native|cudnn)_|_legit.*", "", node.canonical_name)


def _has_bias_input(node: OperatorNode) -> bool:
    is_forward = node.location.phase == "forward"
    return is_forward and (
        node.canonical_name == "linear" or sum(get_dtype_epsilon(value.dtype) > 0 for value in node.inputs) > 2
    )


def have_same_producer_family(reference_value: GraphValue, suspect_value: GraphValue) -> bool:
    first, second = reference_value.root.node, suspect_value.root.node
    return bool(first and second and get_operator_family(first) == get_operator_family(second))


def is_bias_in_only_one(reference_value: GraphValue, suspect_value: GraphValue) -> bool:
    """Whether only one of two contractions adds a bias. The other run may add it in an operator that was not dumped."""
    products = [
        node
        for node in (reference_value.root.node, suspect_value.root.node)
        if node and get_operator_family(node) == "contraction"
    ]
    return len(products) == 2 and _has_bias_input(products[0]) != _has_bias_input(products[1])
