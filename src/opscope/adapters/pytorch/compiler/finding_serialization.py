"""Serialize a `MinimizedFailure` to the JSON data that a run stores."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, fx

from opscope.adapters.pytorch.compiler import node_metadata
from opscope.adapters.pytorch.compiler.eager_comparator import is_input_aliased_only_when_compiled
from opscope.adapters.pytorch.compiler.fx_subgraph_extraction import CapturedGraph
from opscope.adapters.pytorch.compiler.graph_minimizer import FailingSubgraph, MinimizedFailure
from opscope.adapters.pytorch.compiler.isolated_call_runner import CallSnapshot
from opscope.adapters.pytorch.tracing.scope_tracker import ScopeTracker
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import copy_to_host
from opscope.numerics.tensor_difference import compute_tensor_difference_metrics
from opscope.store.schema import CallSite

_MAX_LISTED_NODES = 16


def _describe_mismatch(failing_subgraph: FailingSubgraph, slot: int) -> dict[str, Any]:
    """Return the finding's fields that describe how the value at `slot` differs from its eager counterpart."""
    is_backward = failing_subgraph.subgraph.snapshot.backward
    expected, actual = (
        result.get_gradients_or_outputs_and_inputs(is_backward)[slot : slot + 1]
        for result in (failing_subgraph.comparator.expected, failing_subgraph.actual)
    )
    value_role = (
        "gradient" if is_backward else "result" if slot < len(failing_subgraph.actual.outputs) else "overwritten"
    )
    if not all(
        values and isinstance(values[0], Tensor) and values[0].layout == torch.strided for values in (expected, actual)
    ):
        return {"what": value_role}
    if not is_backward and is_input_aliased_only_when_compiled(
        failing_subgraph.comparator.expected, failing_subgraph.actual, slot
    ):
        return {"what": value_role, "is_alias": True}
    type_descriptions = [
        f"{str(values[0].dtype).removeprefix('torch.')}{list(values[0].shape)}" for values in (expected, actual)
    ]
    if type_descriptions[0] != type_descriptions[1]:
        return {"what": value_role, "forms": type_descriptions}
    return {
        "what": value_role,
        "size": actual[0].numel(),
        "difference": asdict(compute_tensor_difference_metrics(copy_to_host(expected[0]), copy_to_host(actual[0]))),
    }


def build_finding(
    failure: MinimizedFailure,
    graph: CapturedGraph,
    snapshot: CallSnapshot,
    scope_tracker: ScopeTracker,
    call_site: CallSite,
) -> dict[str, Any]:
    def describe_node(node: fx.Node) -> dict[str, Any]:
        type_name, name = node_metadata.find_primary_aten_op_of_node(graph, node, snapshot)
        return {
            "type": type_name,
            "name": name or node.name,
            **node_metadata.resolve_node_site(node, scope_tracker, call_site)._asdict(),
        }

    failing_subgraph = failure.failing_subgraph
    group = failing_subgraph.nodes if failing_subgraph else []
    return {
        "op": describe_node(failure.faulty_node),
        "group": list(map(describe_node, group[:_MAX_LISTED_NODES])),
        "group_size": len(group),
        "graph_size": len(graph.compute_nodes),
        "is_minimal": failure.is_minimal,
        "mistyped": failure.input_dtype_mismatch,
        "is_located": failure.is_located,
        "error": failure.mismatch.error,
        "allowed": failure.mismatch.allowed_error,
    } | (_describe_mismatch(failing_subgraph, failure.mismatch.slot) if failing_subgraph else {})
