"""Per-operator rules that estimate, from statistics, how input errors are amplified.

Each rule returns the typical relative L2 error of an output, not the worst case.
"""

import math
from collections.abc import Callable, Sequence

from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR, get_dtype_epsilon

_SensitivityRule = Callable[[OperatorNode, Sequence[float], GraphValue], float]
_SENSITIVITY_RULES: dict[str, _SensitivityRule] = {}
_MIN_DIVISOR = 1e-300


def _register_error_propagation_rule(canonical_names: str) -> Callable[[_SensitivityRule], _SensitivityRule]:
    def add_rule(rule: _SensitivityRule) -> _SensitivityRule:
        _SENSITIVITY_RULES.update(dict.fromkeys(canonical_names.split(), rule))
        return rule

    return add_rule


def _is_float(value: GraphValue) -> bool:
    return get_dtype_epsilon(value.dtype) > 0


def _get_max_magnitude(value: GraphValue) -> float:
    """Return the largest magnitude in the scale of `value.rms`, which is the reference's scale if that is larger."""
    scan = value.scan
    if scan is None or scan.masked_count or not scan.sketch_norm:
        return value.rms
    return max(-scan.min, scan.max) * max(1.0, value.norm / scan.sketch_norm)


def _get_min_magnitude(value: GraphValue) -> float:
    scan = value.scan
    return value.rms if scan is None else max(scan.min, -scan.max, 0.0)


def _estimate_peak_magnitude(value: GraphValue) -> float:
    """Return the geometric mean of the RMS and the largest magnitude, for operators that large elements dominate."""
    return math.sqrt(value.rms * _get_max_magnitude(value))


def _compute_unmasked_rms_ratio(value: GraphValue) -> float:
    """Return the ratio of the RMS of the unmasked elements to `value.rms`, which counts masked elements as zeros."""
    return (
        math.sqrt(value.size / max(value.size - value.scan.masked_count, 1))
        if value.scan and value.scan.masked_count
        else 1.0
    )


def _get_named_input(node: OperatorNode, name: str) -> GraphValue | None:
    return node.inputs[node.signature.data_input_names.index(name)] if name in node.signature.data_input_names else None


def can_error_change_discrete_result(error: float, value: GraphValue) -> bool:
    """Whether `error` is likely to change a discrete result. That needs a near tie, which is rare among few
    elements.
    """
    return value.size * error > 1e-3


def estimate_threshold_crossing_error(error: float, value: GraphValue) -> float:
    """Return the error after a step function, whose threshold a fraction of the elements crosses."""
    return math.sqrt(error) + 1 / math.sqrt(value.size or 1) if error else 0.0


@_register_error_propagation_rule(
    "add sub rsub lerp assemble where cat stack masked_fill maximum minimum clamp clamp_min clamp_max"
)
@_register_error_propagation_rule(
    "relu hardtanh leaky_relu gelu silu elu selu celu mish softplus hardswish hardsigmoid tanh sigmoid erf"
)
@_register_error_propagation_rule(
    "sin cos abs neg tril triu index index_select gather embedding take topk sort max min amax amin"
)
@_register_error_propagation_rule(
    "max_pool2d_with_indices max_pool3d_with_indices max_pool2d adaptive_max_pool2d index_put scatter"
)
@_register_error_propagation_rule(
    "constant_pad_nd reflection_pad2d roll flip repeat log_sigmoid_forward nll_loss_forward nll_loss2d_forward"
)
def _propagate_absolute_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    """Pass on the absolute error of the inputs unchanged, however small the output is."""
    has_flips = any(error and value.dtype == "bool" for value, error in zip(node.inputs, errors, strict=True))
    if has_flips and output.scan and output.scan.masked_count:
        return UNRELATED_ERROR  # One more -inf, as from a tie in top-k sampling, makes the distance unmeasurable.
    scales = (
        [1.0, abs(node.signature.get_numeric_argument("alpha", "weight"))] if len(errors) == 2 else [1.0] * len(errors)
    )
    terms = [
        error * (value.rms * scale / (output.rms or _MIN_DIVISOR) if _is_float(value) else 1.0)
        for value, error, scale in zip(node.inputs, errors, scales, strict=True)
    ]
    if node.canonical_name in ("add", "sub", "rsub", "lerp"):
        return math.hypot(*terms)
    return max(terms)


@_register_error_propagation_rule("mul")
def _propagate_product_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    if len(errors) == 1:
        return errors[0]
    uncorrelated_scale = node.inputs[0].rms * node.inputs[1].rms
    return math.hypot(*errors) * max(1.0, uncorrelated_scale / (output.rms or _MIN_DIVISOR))


def _compute_rms_to_min_magnitude_ratio(value: GraphValue) -> float:
    """Return the factor by which the relative error of the smallest elements may exceed the overall error."""
    return value.rms / (_get_min_magnitude(value) or _MIN_DIVISOR)


@_register_error_propagation_rule("div reciprocal rsqrt log log2 log10 log1p")
def _propagate_quotient_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    if node.canonical_name == "div" and len(errors) == 1:
        return errors[0]
    divisor = node.inputs[-1]
    # A positive divisor is usually a sum of squares or an exponential, whose errors are relative per element.
    dynamic_range = _compute_rms_to_min_magnitude_ratio(divisor) ** (
        0.5 if divisor.scan and divisor.scan.min > 0 else 1.0
    )
    elementwise_error = errors[-1] * min(dynamic_range, 1e6)
    if node.canonical_name.startswith("log"):
        return max(errors[-1], elementwise_error / (output.rms or _MIN_DIVISOR))
    numerator_error = (
        errors[0] * node.inputs[0].rms / (_get_min_magnitude(divisor) or _MIN_DIVISOR) / (output.rms or _MIN_DIVISOR)
        if len(errors) > 1
        else 0
    )
    return math.hypot(elementwise_error, errors[0], math.sqrt(numerator_error * errors[0]) if errors[0] else 0.0)


@_register_error_propagation_rule("addcmul addcdiv")
def _propagate_addcmul_addcdiv_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    if len(errors) < 3:
        return _propagate_default_error(node, errors, output)
    start, first, second = node.inputs[:3]
    factor = abs(node.signature.get_numeric_argument("value", "scalars", "scalar"))
    if node.canonical_name == "addcmul":
        update = factor * _estimate_peak_magnitude(first) * _estimate_peak_magnitude(second) * (errors[1] + errors[2])
    else:
        update = factor * (errors[1] + errors[2]) * first.rms / (_get_min_magnitude(second) or _MIN_DIVISOR)
    return math.hypot(errors[0] * start.rms, min(update, start.rms + output.rms)) / (output.rms or _MIN_DIVISOR)


@_register_error_propagation_rule("_fused_adam _fused_adamw")
def _propagate_adam_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    """The update of a weight is about the learning rate, even where its gradient is nothing but noise."""
    if output is not node.outputs[0]:
        return 2 * math.hypot(*errors[1:])
    squares = node.outputs[3]
    dynamic_range = math.sqrt(squares.rms) / (
        math.sqrt(_get_min_magnitude(squares)) + node.signature.get_numeric_argument("eps") / 32
    )
    return errors[0] + node.signature.get_numeric_argument("lr") * min(math.hypot(*errors[1:]) * dynamic_range, 1.0) / (
        output.rms or _MIN_DIVISOR
    )


@_register_error_propagation_rule("adam adamw adamweightdecay applyadam applyadamax applyrmsprop applyadagrad lamb")
def _propagate_mindspore_optimizer_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    """Apply the Adam rule to MindSpore's adaptive optimizers, whose last output is the sum of squares."""
    error, squares = 2 * math.hypot(*errors), node.outputs[-1]
    if output is not node.outputs[0] and output.role != "parameter":
        return error
    rate = next((value.rms for value in node.inputs if "learning_rate" in (value.root.name or "")), 1e-3)
    dynamic_range = math.sqrt(squares.rms) / (math.sqrt(_get_min_magnitude(squares)) + 1e-9)
    return errors[0] + rate * min(error * dynamic_range, 1.0) / (output.rms or _MIN_DIVISOR)


@_register_error_propagation_rule("pow square sqrt")
def _propagate_power_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    exponent = 0.5 if node.canonical_name == "sqrt" else node.signature.get_numeric_argument("exponent", default=2.0)
    if len(errors) == 2 and (exponent_scan := node.inputs[1].scan) and exponent_scan.min == exponent_scan.max:
        exponent = exponent_scan.max  # A graph gives a constant exponent as a tensor.
    elif len(errors) > 1 or "exponent" in node.signature.data_input_names:
        return _propagate_exponential_error(node, errors, output) * 10
    if exponent < 1:
        return (
            errors[0] * min(_compute_rms_to_min_magnitude_ratio(node.inputs[0]), 1e6) ** min(1 - exponent, 1.0)
            if exponent < 0
            else 2 * errors[0]
        )
    return errors[0] * exponent


@_register_error_propagation_rule("exp expm1 exp2 _softmax logsumexp logcumsumexp cosh sinh")
def _propagate_exponential_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    return sum(
        error * _estimate_peak_magnitude(value) * _compute_unmasked_rms_ratio(value)
        for value, error in zip(node.inputs, errors, strict=True)
    )


@_register_error_propagation_rule("_log_softmax")
def _propagate_log_softmax_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    return errors[0] * _estimate_peak_magnitude(node.inputs[0]) / (output.rms or _MIN_DIVISOR)


def _find_multiplied_input_slots(node: OperatorNode) -> list[int]:
    """Return the slots of the multiplied inputs, excluding the bias."""
    added = "self" if node.canonical_name.startswith(("add", "_add", "badd")) else "bias"
    return [
        slot
        for slot, name in enumerate(node.signature.data_input_names)
        if name not in (added, "inputs[2]", "inputs[3]")
    ]


@_register_error_propagation_rule(
    "mm bmm addmm baddbmm addmv mv dot matmul linear _addmm_activation convolution _convolution conv1d conv2d"
)
def _propagate_contraction_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    slots = _find_multiplied_input_slots(node)
    if len(slots) != 2:
        return _propagate_default_error(node, errors, output)
    first, second = (node.inputs[slot] for slot in slots)
    length = math.prod(second.shape[1:]) if "conv" in node.canonical_name else first.shape[-1] if first.shape else 1
    uncorrelated_scale = (
        first.rms
        * second.rms
        * math.sqrt(length)
        * abs(node.signature.get_numeric_argument("alpha"))
        / (output.rms or _MIN_DIVISOR)
    )
    added = sum(errors[i] * value.rms for i, value in enumerate(node.inputs) if i not in slots) / (
        output.rms or _MIN_DIVISOR
    )
    return math.hypot(*(errors[slot] * max(1.0, uncorrelated_scale) for slot in slots), added)


@_register_error_propagation_rule("convolution_backward")
def _propagate_convolution_backward_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    gradient, source, weight = node.inputs[:3]
    position_count = gradient.size / (gradient.shape[1] or 1)
    if output.shape == source.shape:
        other, error, length = weight.rms, errors[2], weight.size / (source.shape[1] or 1)
    elif output.shape == weight.shape:
        other, error, length = source.rms, errors[1], position_count
    else:
        other, error, length = 1.0, 0.0, position_count**1.5
    return math.hypot(errors[0], error) * max(
        1.0, gradient.rms * other * math.sqrt(length) / (output.rms or _MIN_DIVISOR)
    )


@_register_error_propagation_rule(
    "sum mean cumsum avg_pool2d _adaptive_avg_pool2d embedding_dense_backward index_add scatter_add"
)
def _propagate_reduction_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    total = 0.0
    for value, error in zip(node.inputs, errors, strict=True):
        count = max(value.size / (output.size or 1), 1.0)
        # Halfway between errors that cancel and errors that add up, as those of a broadcast value do.
        scale = count**0.75 / (count if "mean" in node.canonical_name or "avg" in node.canonical_name else 1)
        total += error * (value.rms * scale / (output.rms or _MIN_DIVISOR) if _is_float(value) else 1.0)
    return total


@_register_error_propagation_rule(
    "native_layer_norm native_batch_norm native_group_norm _native_batch_norm_legit layer_norm batch_norm"
)
@_register_error_propagation_rule(
    "_native_batch_norm_legit_no_training cudnn_batch_norm group_norm instance_norm _fused_rms_norm rms_norm"
)
def _propagate_normalization_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    source, weight, variance = node.inputs[0], _get_named_input(node, "weight"), _get_named_input(node, "running_var")
    parameter_error = math.hypot(*errors[1:])
    if output is not node.outputs[0]:
        # A running statistic keeps `1 - momentum` of itself, which is rounded in its own type.
        previous_statistic = variance if output is node.outputs[-1] else _get_named_input(node, "running_mean")
        retained_error = (
            get_dtype_epsilon(output.dtype) * previous_statistic.rms / (output.rms or _MIN_DIVISOR)
            if previous_statistic and output in node.outputs[3:]
            else 0.0
        )
        return (
            parameter_error
            + retained_error / 2
            + errors[0] * max(2.0, source.rms / (output.rms or _MIN_DIVISOR), _compute_rms_to_std_ratio(source))
        )
    inverse = node.outputs[2].rms if len(node.outputs) > 2 else 0.0
    if variance and not node.signature.attributes.get("training"):
        inverse = 1 / math.sqrt(
            math.sqrt(variance.rms * _get_min_magnitude(variance))
            + node.signature.get_numeric_argument("eps", default=1e-5)
        )
    scale = (
        source.rms
        * (inverse or _compute_rms_to_std_ratio(source) / (source.rms or 1))
        * (weight.rms if weight else 1.0)
    )
    return math.hypot(errors[0], parameter_error) * max(1.0, scale / (output.rms or _MIN_DIVISOR))


def _compute_rms_to_std_ratio(value: GraphValue) -> float:
    return value.rms / value.scan.std if value.scan and value.scan.std else 1.0


@_register_error_propagation_rule("var std var_mean std_mean")
def _propagate_variance_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    return (
        2
        * errors[0]
        * max(_compute_rms_to_std_ratio(node.inputs[0]), node.inputs[0].rms / (output.rms or _MIN_DIVISOR))
    )


@_register_error_propagation_rule(
    "native_layer_norm_backward native_batch_norm_backward native_group_norm_backward _fused_rms_norm_backward"
)
def _propagate_normalization_backward_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    gradient, source = node.inputs[:2]
    inverse = _get_named_input(node, "rstd") or _get_named_input(node, "save_invstd")
    weight = _get_named_input(node, "weight")
    if output.shape == source.shape:
        scale = (inverse.rms if inverse else 0.0) * (weight.rms if weight else 1.0)
    else:
        scale = (gradient.size / (output.size or 1)) ** 0.75
    centered_error = errors[1] * max(1.0, source.rms * inverse.rms if inverse else _compute_rms_to_std_ratio(source))
    return math.hypot(centered_error, *errors) * max(1.0, gradient.rms * scale / (output.rms or _MIN_DIVISOR))


@_register_error_propagation_rule("_softmax_backward_data _log_softmax_backward_data")
def _propagate_softmax_backward_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    gradient, result = node.inputs[:2]
    if "log" in node.canonical_name:
        return math.hypot(errors[0], errors[1] * max(1.0, _estimate_peak_magnitude(result))) * max(
            1.0, gradient.rms / (output.rms or _MIN_DIVISOR)
        )
    return math.hypot(*errors) * max(1.0, gradient.rms * result.rms / (output.rms or _MIN_DIVISOR))


@_register_error_propagation_rule(
    "threshold_backward hardtanh_backward leaky_relu_backward hardswish_backward hardsigmoid_backward"
)
def _propagate_piecewise_backward_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    passed = max(1.0, node.inputs[0].rms / (output.rms or _MIN_DIVISOR))
    return math.hypot(errors[0], estimate_threshold_crossing_error(errors[1], output)) * passed


@_register_error_propagation_rule(
    "gelu_backward silu_backward tanh_backward sigmoid_backward elu_backward softplus_backward mish_backward"
)
def _propagate_smooth_backward_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    gradient, point = node.inputs[:2]
    flat = gradient.rms / (output.rms or _MIN_DIVISOR) * (0.25 if node.canonical_name == "sigmoid_backward" else 1.0)
    return math.hypot(errors[0], errors[1] * max(1.0, point.rms) * max(1.0, flat))


@_register_error_propagation_rule(
    "floor ceil round trunc sign sgn remainder fmod floor_divide fake_quantize_per_tensor_affine_cachemask"
)
def _propagate_step_function_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    return UNRELATED_ERROR if any(errors) else 0.0


@_register_error_propagation_rule(
    "mse_loss mse_loss_backward l1_loss smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward"
)
def _propagate_residual_loss_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    size = max(value.rms for value in node.inputs[-2:])
    if node.canonical_name.endswith("backward"):
        residual_rms = (
            output.rms
            * (output.size if node.signature.get_numeric_argument("reduction") == 1 else 1)
            / (2 * node.inputs[0].rms or 1)
        )
    else:
        residual_rms = math.sqrt(
            output.rms / (node.inputs[0].size if node.signature.get_numeric_argument("reduction") == 2 else 1)
        )
    return 2 * math.hypot(*errors) * max(1.0, size / (residual_rms or _MIN_DIVISOR))


def _propagate_attention_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    query, key, value = (_get_named_input(node, name) for name in ("query", "key", "value"))
    if not (query and key and value):
        return _propagate_default_error(node, errors, output)
    width = query.shape[-1]
    scores = (
        _estimate_peak_magnitude(query)
        * _estimate_peak_magnitude(key)
        * math.sqrt(width)
        * node.signature.get_numeric_argument("scale", default=width**-0.5)
    )
    error = math.hypot(*errors) * max(1.0, scores / 2)
    return 4 * error if node.canonical_name.endswith("backward") else error


def _propagate_default_error(node: OperatorNode, errors: Sequence[float], output: GraphValue) -> float:
    return math.hypot(*errors)


def has_sensitivity_rule(node: OperatorNode) -> bool:
    return node.canonical_name in _SENSITIVITY_RULES


def is_contraction(node: OperatorNode) -> bool:
    return _SENSITIVITY_RULES.get(node.canonical_name) in (
        _propagate_contraction_error,
        _propagate_convolution_backward_error,
    )


def is_piecewise_backward(node: OperatorNode) -> bool:
    """Whether the second input of `node` only selects the branch of a piecewise activation for each element."""
    return _SENSITIVITY_RULES.get(node.canonical_name) is _propagate_piecewise_backward_error


def does_output_norm_follow_inputs(node: OperatorNode) -> bool:
    """Whether the norm of its output follows the norms of its inputs, unlike that of `exp` or of a quotient."""
    return _SENSITIVITY_RULES.get(node.canonical_name) in (
        _propagate_absolute_error,
        _propagate_product_error,
        _propagate_contraction_error,
        _propagate_convolution_backward_error,
        _propagate_normalization_error,
    )


def has_single_rounding(node: OperatorNode) -> bool:
    return _SENSITIVITY_RULES.get(node.canonical_name) in (_propagate_absolute_error, _propagate_product_error)


def predict_inherited_error(node: OperatorNode, errors: Sequence[float], output: GraphValue, min_error: float) -> float:
    """Return the error that `output` inherits from `errors`. Each floating-point input has at least `min_error`."""
    rule = _SENSITIVITY_RULES.get(node.canonical_name) or (
        _propagate_attention_error if "attention" in node.canonical_name else _propagate_default_error
    )
    # These rules select the same branch on equal inputs.
    if rule not in (_propagate_piecewise_backward_error, _propagate_step_function_error):
        errors = [max(error, min_error * _is_float(value)) for value, error in zip(node.inputs, errors, strict=True)]
    try:
        return rule(node, errors, output)
    except (ValueError, IndexError, ArithmeticError):  # An overload with other inputs than the rule knows.
        return _propagate_default_error(node, errors, output)
