"""Compute the intermediate values of fused operators, so that a written-out implementation can be followed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.step_group import StepGroup

_MAX_ELEMENT_COUNT = 1 << 26


class Intermediate(NamedTuple):
    array: np.ndarray
    inputs: tuple[GraphValue, ...]
    """The inputs of the fused operator that are correct if this value is."""
    is_probability: bool = False
    lacks_bias: bool = False


def is_attention(node: OperatorNode) -> bool:
    return "attention" in node.canonical_name and "backward" not in node.canonical_name


def get_named_inputs(node: OperatorNode) -> dict[str, GraphValue]:
    return dict(zip(node.signature.data_input_names, node.inputs, strict=False))


def get_attention_scale(node: OperatorNode) -> float:
    return node.signature.get_numeric_argument("scale", default=1 / math.sqrt(node.inputs[0].shape[-1]))


def compute_intermediates(group: StepGroup, node: OperatorNode) -> list[Intermediate]:
    """Return the values that a written-out form of `node` would compute before its result."""
    if is_attention(node):
        compute = _expand_attention
    elif node.canonical_name in ("native_layer_norm", "native_group_norm", "_fused_rms_norm"):
        compute = _expand_normalization
    elif node.canonical_name == "convolution":
        compute = _expand_convolution
    elif node.canonical_name in ("addmm", "linear"):
        compute = _remove_bias
    else:
        return []
    values = get_named_inputs(node) | {"result": node.outputs[0]}
    arrays = {name: array for name, value in values.items() if (array := group.load_array(value)) is not None}
    if len(arrays) < len(values) or not all(array.size for array in arrays.values()):
        return []
    with np.errstate(all="ignore"):
        floats = {name: array if array.dtype == bool else array.astype(np.float32) for name, array in arrays.items()}
        return list(compute(node, values, floats))


def _expand_attention(
    node: OperatorNode, values: dict[str, GraphValue], arrays: dict[str, np.ndarray]
) -> Iterator[Intermediate]:
    query, key = arrays.get("query"), arrays.get("key")
    if (
        query is None
        or key is None
        or query.ndim != 4
        or query.size // query.shape[-1] * key.shape[-2] > _MAX_ELEMENT_COUNT
    ):
        return
    scale, inputs = get_attention_scale(node), (values["query"], values["key"])
    yield from (Intermediate(array * factor, ()) for array in (query, key) for factor in (scale, math.sqrt(abs(scale))))
    scores = query @ np.repeat(key, query.shape[1] // key.shape[1], axis=1).swapaxes(-1, -2)
    yield Intermediate(scores, inputs)
    yield Intermediate(scores := scores * scale, inputs)
    mask = arrays.get("attn_mask", arrays.get("attn_bias"))
    if node.signature.attributes.get("is_causal"):
        mask = np.tri(*scores.shape[-2:], dtype=bool)
    if mask is not None:
        yield Intermediate(scores := np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask, inputs)
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    yield Intermediate(np.nan_to_num(exponentials / exponentials.sum(-1, keepdims=True)), inputs, is_probability=True)


def _expand_normalization(
    node: OperatorNode, values: dict[str, GraphValue], arrays: dict[str, np.ndarray]
) -> Iterator[Intermediate]:
    source, is_grouped = arrays["input"], node.canonical_name == "native_group_norm"
    if is_grouped:
        rows = source.reshape(source.shape[0], int(node.signature.get_numeric_argument("group")), -1)
    else:
        rows = source.reshape(*source.shape[:-1], -1)
    centered = rows if node.canonical_name == "_fused_rms_norm" else rows - rows.mean(-1, keepdims=True)
    variance = np.square(centered).mean(-1, keepdims=True)
    regularized = variance + node.signature.get_numeric_argument("eps", default=float(np.finfo(np.float32).eps))
    normalized = centered / np.sqrt(regularized)
    for array in (
        centered,
        np.square(centered),
        variance,
        regularized,
        np.sqrt(regularized),
        regularized**-0.5,
        normalized,
    ):
        yield Intermediate(array, ())
    yield Intermediate(normalized := normalized.reshape(source.shape), ())
    if "weight" in arrays and (is_grouped or arrays["weight"].ndim == 1):
        yield Intermediate(normalized * arrays["weight"].reshape(-1, *[1] * (source.ndim - 2) * is_grouped), ())


def _expand_convolution(
    node: OperatorNode, values: dict[str, GraphValue], arrays: dict[str, np.ndarray]
) -> Iterator[Intermediate]:
    yield from _remove_bias(node, values, arrays)
    source, kernel_shape, arguments = arrays["input"], arrays["weight"].shape[2:], node.signature.arguments
    if source.ndim != 4 or arguments.get("transposed") or source.size * math.prod(kernel_shape) > _MAX_ELEMENT_COUNT:
        return
    padding, stride = (
        np.resize(arguments.get(name) or default, 2) for name, default in (("padding", 0), ("stride", 1))
    )
    yield Intermediate(padded := np.pad(source, [(0, 0), (0, 0), *((size, size) for size in padding)]), ())
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel_shape, (2, 3))[:, :, :: stride[0], :: stride[1]]
    yield Intermediate(np.moveaxis(windows, 1, 3).reshape(-1, source.shape[1] * math.prod(kernel_shape)), ())


def _remove_bias(
    node: OperatorNode, values: dict[str, GraphValue], arrays: dict[str, np.ndarray]
) -> Iterator[Intermediate]:
    bias_name, result = "self" if node.canonical_name == "addmm" else "bias", arrays["result"]
    if (bias := arrays.get(bias_name)) is not None and bias.ndim == 1:
        spatial_axes = [1] * (result.ndim - 2) * (node.canonical_name == "convolution")
        factors = tuple(value for name, value in values.items() if name not in (bias_name, "result"))
        yield Intermediate(result - bias.reshape(-1, *spatial_axes), factors, lacks_bias=True)
