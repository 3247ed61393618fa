"""Identify the hyperparameter behind a scalar argument of an operator in an optimizer step.

An optimizer passes its hyperparameters to generic operators, as in `param.mul_(1 - lr * weight_decay)`. The patterns
here are those of `torch.optim`, in both its single-tensor and its foreach implementations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from opscope.analysis.compare.graph.step_graph import OperatorNode

_MAX_EPSILON = 0.1


class _Hyperparameter(NamedTuple):
    name: str
    decode: Callable[[float], float]
    """Converts the operator's argument to the value of the hyperparameter."""


def _negate(argument: float) -> float:
    return -argument


def _subtract_from_one(argument: float) -> float:
    return 1 - argument


def _collect_updated_tensor_roles(node: OperatorNode) -> set[str | None]:
    """Return the roles of the tensor that `node` updates.

    An intermediate version has no role, as in `buffer.mul_(momentum).add_(gradient)`, so the next update counts too.
    """
    outputs = [output.root for output in node.outputs]
    next_versions = [
        next_version.root
        for output in outputs
        for consumer in output.consumers
        if consumer.inputs and consumer.inputs[0].root is output
        for next_version in consumer.outputs
    ]
    return {value.role for value in (node.inputs[0].root, *outputs, *next_versions)}


def _identify_hyperparameter(node: OperatorNode, argument_name: str, values: list[float]) -> _Hyperparameter | None:
    target, *operands = (value.root for value in node.inputs)
    target_roles = _collect_updated_tensor_roles(node)
    updates_parameter = "parameter" in target_roles
    is_fraction = all(0 <= value <= 1 for value in values)
    is_descent = updates_parameter and max(values) <= 0
    match node.canonical_name:
        case "add" if argument_name == "alpha" and is_descent:
            return _Hyperparameter("learning rate", _negate)
        case "addcdiv" if is_descent:  # Adam divides the learning rate by its bias correction.
            return _Hyperparameter("effective learning rate", _negate)
        case "mul" if updates_parameter and is_fraction:
            return _Hyperparameter("learning rate * weight decay", _subtract_from_one)
    if updates_parameter or not is_fraction:
        return None
    follows_square_root = target.node is not None and target.node.canonical_name in ("sqrt", "div")
    match node.canonical_name:
        case "add" if argument_name == "alpha" and any(operand.role == "parameter" for operand in operands):
            return _Hyperparameter("weight decay", float)
        case "add" if not operands and follows_square_root and max(values) <= _MAX_EPSILON:
            return _Hyperparameter("epsilon", float)
        case "mul" if "state" in target_roles:
            return _Hyperparameter("momentum or beta", float)
        case "lerp" if "state" in target_roles:
            return _Hyperparameter("beta", _subtract_from_one)
        case "addcmul" if "state" in target_roles:
            return _Hyperparameter("beta2", _subtract_from_one)
    return None


def describe_hyperparameter_change(node: OperatorNode, arguments: dict[str, tuple[Any, Any]]) -> str | None:
    """Return "NAME is SUSPECT, and REFERENCE", or None unless `arguments` differ in one known hyperparameter."""
    if node.location.phase != "optimizer" or len(arguments) != 1 or not node.inputs:
        return None
    [(argument_name, values)] = arguments.items()
    if not all(isinstance(value, int | float) for value in values):
        return None
    hyperparameter = _identify_hyperparameter(node, argument_name, list(values))
    if hyperparameter is None:
        return None
    reference_text, suspect_text = (f"{hyperparameter.decode(value):z.7g}" for value in values)
    return f"{hyperparameter.name} is {suspect_text}, and {reference_text}" if suspect_text != reference_text else None
