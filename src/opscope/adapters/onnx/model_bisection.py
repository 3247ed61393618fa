"""Locate a fault that disappears when intermediate values are observed, by bisecting over truncated models."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto

from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, infer_type_proto
from opscope.adapters.onnx.runtime_protocols import GraphRuntime
from opscope.adapters.onnx.trace_types import RuntimeValue
from opscope.backend.runtime_target import NamedValues
from opscope.errors import TargetError
from opscope.numerics.tensor_difference import compute_l2_and_peak_relative_errors


def compute_relative_error(reference_value: Any, suspect_value: Any) -> float:
    """Return the relative L2 error between two runtime values. Integer and string arrays give 0 if equal, else 1."""
    first, second = RuntimeValue(reference_value).get_arrays(), RuntimeValue(suspect_value).get_arrays()
    if [item.size for item in first] != [item.size for item in second]:
        return math.inf
    errors = (
        float(not np.array_equal(a.reshape(-1), b.reshape(-1)))
        if a.dtype.kind in "iubOUS"
        else compute_l2_and_peak_relative_errors(a.astype(float), b.astype(float))[0]
        for a, b in zip(first, second, strict=True)
    )
    return max(errors, default=0.0)


def truncate_model_after_value(model: OnnxModel, name: str, feeds: NamedValues) -> tuple[OnnxModel, NamedValues]:
    """Return the model truncated after the value `name`, and its feeds. No earlier value is an output, so fusions are
    preserved.
    """
    declared = {item.name: item.type for item in model.proto.graph.input}
    submodel = model.extract_subgraph(
        model.find_ancestor_nodes([name], ()),
        {key: declared.get(key) or infer_type_proto(value) for key, value in feeds.items()},
        [name],
    )
    return submodel, {item.name: feeds[item.name] for item in submodel.proto.graph.input}


def make_divergence_predicate(
    model: OnnxModel, runtimes: tuple[GraphRuntime, GraphRuntime], feeds: NamedValues, limit: float
) -> Callable[[str], bool]:
    def is_divergent(name: str) -> bool:
        submodel, submodel_feeds = truncate_model_after_value(model, name, feeds)
        try:
            return (
                compute_relative_error(*(runtime.compile_model(submodel)(submodel_feeds)[name] for runtime in runtimes))
                > limit
            )
        except TargetError:
            return False

    return is_divergent


def bisect_to_first_divergent_node(
    model: OnnxModel, divergent_name: str, is_divergent: Callable[[str], bool]
) -> NodeProto:
    """Return a node whose output diverges while all its ancestors agree."""
    agreeing_names: set[str] = set()
    top_level = {name for node in model.proto.graph.node for name in node.output}
    while True:
        nodes = [
            node
            for node in model.find_ancestor_nodes([divergent_name], agreeing_names)[:-1]
            if node.output[0] in top_level
        ]
        if not nodes:
            return model.producers[divergent_name]
        middle = nodes[len(nodes) // 2]
        if is_divergent(middle.output[0]):
            divergent_name = middle.output[0]
        else:
            agreeing_names.update(
                name for node in model.find_ancestor_nodes([middle.output[0]], agreeing_names) for name in node.output
            )
