"""Compute the allowed error of an operator's output from its inherited error, its local rounding and a margin."""

import json
import math
from collections.abc import Sequence
from functools import lru_cache

from opscope.analysis.compare.error_model import operator_sensitivity
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import SKETCH_RESOLUTION, UNRELATED_ERROR, get_dtype_epsilon
from opscope.numerics.local_error import (
    LOW_PRECISION_EPSILON,
    estimate_accumulation_error_factor,
    get_reduced_precision_epsilon,
)
from opscope.operators.canonical_names import is_graph_runtime_operator_type

ERROR_MARGIN = 3.0
SATURATION_ERROR = 0.3
"""From this relative error on, the runs compute on different numbers and statistics cannot detect a fault."""

_WIDE_MARGIN_THRESHOLD = 0.005
_UNIFORM_NOISE_THRESHOLD = 0.03


@lru_cache(4096)
def _get_matmul_epsilon(type_name: str, device: str, settings: str | None) -> float:
    return get_reduced_precision_epsilon(type_name, "float32", device, json.loads(settings or "{}"))


@lru_cache(256)
def _get_inference_epsilon(settings: str | None) -> float:
    """Return the epsilon of the runtime's compute precision, which may be lower than that of its tensors."""
    return get_dtype_epsilon(str(json.loads(settings or "{}").get("precision")))


def get_node_epsilon(node: OperatorNode) -> float:
    """Return the epsilon of the lowest precision that `node` uses."""
    if node.epsilon is None:
        node.epsilon = _compute_operator_precision_epsilon(node)
    return node.epsilon


def _compute_operator_precision_epsilon(node: OperatorNode) -> float:
    lowest = max((get_dtype_epsilon(value.dtype) for value in (*node.inputs, *node.outputs)), default=0.0)
    if is_graph_runtime_operator_type(node.signature.type):
        return max(lowest, _get_inference_epsilon(node.location.settings))
    if node.inputs and node.inputs[0].dtype == "float32":
        return max(lowest, _get_matmul_epsilon(node.signature.type, node.inputs[0].device, node.location.settings))
    return lowest


def compute_allowed_error(expected_error: float) -> float:
    """Return the largest relative L2 error that counts as rounding: 3 to 15 times `expected_error`.

    The margin is wider for small errors, which are far below any significant fault. It is infinite from
    `SATURATION_ERROR` on.
    """
    if expected_error >= SATURATION_ERROR:
        return math.inf
    return (
        expected_error
        * ERROR_MARGIN
        * min(max((_WIDE_MARGIN_THRESHOLD / (expected_error or 1.0)) ** (1 / 3), 1.0), 5.0)
    )


def compute_large_error_margin_factor(expected_error: float) -> float:
    """Return an extra margin of 1 to 2. Errors of several percent concentrate in few elements, which an operator may
    select.
    """
    return min(max(math.sqrt(expected_error / _UNIFORM_NOISE_THRESHOLD), 1.0), 2.0)


def can_dilute_error(node: OperatorNode) -> bool:
    """Whether a large exact input of `node` reliably reduces the relative error from a small inexact input."""
    return node.canonical_name in (
        "add",
        "sub",
        "lerp",
        "cat",
        "stack",
        "assemble",
        "addcmul",
        "addcdiv",
        "_fused_adamw",
        "_fused_adam",
    )


def estimate_operator_rounding_error(node: OperatorNode, epsilon: float, output: GraphValue) -> float:
    """Return the rounding error that `node` itself adds. Long float32 sums accumulate more than one rounding."""
    normal_epsilon, subnormal_epsilon = get_dtype_epsilon(output.dtype), get_dtype_epsilon(output.dtype, output)
    epsilon = max(
        epsilon, subnormal_epsilon if node.kind == "move" else normal_epsilon + 4 * (subnormal_epsilon - normal_epsilon)
    )
    if epsilon > LOW_PRECISION_EPSILON and node.inputs:
        epsilon *= estimate_accumulation_error_factor(
            node.canonical_name, max(value.size for value in node.inputs), output.size
        )
    is_composite = node.kind == "opaque" or not (
        node.signature.type.startswith("aten.") or is_graph_runtime_operator_type(node.signature.type)
    )
    if epsilon > LOW_PRECISION_EPSILON:
        return epsilon * (2.0 if node.kind == "opaque" else 0.5 if output.size < 64 else 0.35)
    return max(epsilon, SKETCH_RESOLUTION) * (
        256 if is_composite else 2 if operator_sensitivity.has_single_rounding(node) else 16
    )


def predict_output_rounding_error(
    node: OperatorNode, input_errors: Sequence[float], output: GraphValue, epsilon: float
) -> float:
    """Return the expected relative error of `output`, given `input_errors` and the lowest precision `epsilon`."""
    if not get_dtype_epsilon(output.dtype):
        max_error = max(input_errors, default=0.0)
        return (
            operator_sensitivity.estimate_threshold_crossing_error(max_error, output)
            if output.dtype == "bool"
            else UNRELATED_ERROR
            if max_error
            else 0.0
        )
    if output.scan is None:
        return max(input_errors, default=0.0)
    local_error = estimate_operator_rounding_error(node, epsilon, output)
    # Sums that cancel magnify the rounding inside the kernel, as they do that of its inputs.
    internal_epsilon = max(epsilon, SKETCH_RESOLUTION) if epsilon < LOW_PRECISION_EPSILON else epsilon / 8
    return min(
        math.hypot(
            local_error,
            operator_sensitivity.predict_inherited_error(node, input_errors, output, internal_epsilon)
            if input_errors
            else 0.0,
        ),
        UNRELATED_ERROR,
    )
