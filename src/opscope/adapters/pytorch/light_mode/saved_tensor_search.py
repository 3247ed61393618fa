"""Search autograd's saved tensors for the point at which the forward pass became non-finite."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from opscope.adapters.pytorch.private_api import tree_leaves

_PASS_THROUGH_NODE_PREFIXES = (
    "TBackward",
    "ToCopyBackward",
    "TransposeBackward",
    "PermuteBackward",
    "ViewBackward",
    "ExpandBackward",
)


def _classify_non_finite_saved_tensors(node: Any) -> Iterator[bool]:
    """For each tensor that `node` saved with NaN or +Inf, yield whether it is the node's result or a parameter.

    -Inf is ignored, because it may be a mask value.
    """
    for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
        for saved in tree_leaves(getattr(node, name)):
            data = saved.data if saved.unpack_hook is None else None  # Unpacking would recompute a checkpoint.
            if isinstance(data, Tensor) and data.is_floating_point() and bool((data.isnan() | data.isposinf()).any()):
                yield "result" in name or isinstance(data, Parameter)


def _find_parameter_of_autograd_node(node: Any) -> Tensor | None:
    for next_node, _ in node.next_functions:
        while next_node is not None and next_node.name().startswith(_PASS_THROUGH_NODE_PREFIXES):
            next_node = next_node.next_functions[0][0]
        if hasattr(next_node, "variable"):
            return next_node.variable
    return None


def find_last_parameter_before_non_finite(loss: Tensor) -> Tensor | None:
    """Return the last parameter that the forward pass of `loss` used while its saved activations were finite, or
    None.
    """
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    visited = {loss.grad_fn, None}
    for node in nodes:
        nodes += (
            unvisited := list(
                dict.fromkeys(next_node for next_node, _ in node.next_functions if next_node not in visited)
            )
        )
        visited.update(unvisited)
    last_parameter = None
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        parameter = (
            None if node.name().startswith(_PASS_THROUGH_NODE_PREFIXES) else _find_parameter_of_autograd_node(node)
        )
        is_local_flags = list(_classify_non_finite_saved_tensors(node))
        last_parameter = (
            parameter if parameter is not None and (all(is_local_flags) or last_parameter is None) else last_parameter
        )
        if is_local_flags:
            break
    return last_parameter
