"""Find the scalar constants of one program that the other does not use in any form."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.fused_intermediates import get_attention_scale, is_attention
from opscope.analysis.compare.graph.step_graph import OperatorNode

_TRIVIAL_CONSTANTS = (0.0, 1.0)
_MASK_MAGNITUDE = 6e4
_ARITHMETIC_OPERATORS = ("add", "sub", "rsub", "mul", "div", "pow", "clamp", "clamp_min", "clamp_max", "full", "fill")
_IMPLIED_CONSTANTS = {
    "gelu": (0.5, math.sqrt(2), 0.044715, math.sqrt(2 / math.pi), 3.0),
    "rsqrt": (0.5,),
    "sqrt": (0.5,),
}
"""The constants of the written-out form of an operator."""


def iterate_constants(node: OperatorNode) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each scalar argument of `node` that is a quantity, and not a size or an axis."""
    attributes = node.signature.attributes | ({"scale": get_attention_scale(node)} if is_attention(node) else {})
    for name, value in attributes.items():
        is_quantity = isinstance(value, float) or (
            type(value) is int and node.canonical_name in _ARITHMETIC_OPERATORS and name != "size"
        )
        is_square = node.canonical_name == "pow" and name == "exponent" and value == 2
        if (
            is_quantity
            and abs(value) not in _TRIVIAL_CONSTANTS
            and not is_square
            and (abs(value) < _MASK_MAGNITUDE or name == "self")
        ):
            yield name, float(value)


def _collect_logarithms(nodes: Iterable[OperatorNode]) -> np.ndarray:
    """Return the constants of `nodes` in a form that ignores signs and reciprocals, with their roots and squares."""
    magnitudes = {1.0}
    for node in nodes:
        magnitudes.update(abs(value) for _, value in iterate_constants(node))
        magnitudes.update(_IMPLIED_CONSTANTS.get(node.canonical_name, ()))
        magnitudes.update(abs(value.scan.max) for value in node.inputs if value.size == 1 and value.scan)
        if (
            node.inputs
            and node.outputs
            and any(word in node.canonical_name for word in ("mean", "norm", "loss", "avg"))
        ):
            source = max(node.inputs, key=lambda value: value.size)
            magnitudes.update((source.size, source.size / (node.outputs[0].size or 1), *source.shape[-1:]))
    return np.outer(np.abs(np.log([magnitude for magnitude in magnitudes if 0 < magnitude < math.inf])), (1, 0.5, 2))


def _is_among(value: float, logarithms: np.ndarray) -> bool:
    return 0 < abs(value) < math.inf and bool(np.any(np.abs(logarithms - abs(math.log(abs(value)))) < 2e-5))


class ConstantComparison:
    """The constants of two divergent regions, with those of the whole other program."""

    def __init__(
        self,
        nodes: Sequence[OperatorNode],
        other_nodes: Sequence[OperatorNode],
        all_other_nodes: Sequence[OperatorNode],
    ) -> None:
        self._other_logarithms = _collect_logarithms(other_nodes)
        self._all_other_logarithms = _collect_logarithms({node.signature: node for node in all_other_nodes}.values())
        logarithms = _collect_logarithms(nodes)
        self._missing = [
            (node, name, value)
            for node in other_nodes
            for name, value in iterate_constants(node)
            if not _is_among(value, logarithms)
        ]

    def is_known(self, value: float) -> bool:
        """Whether the other region uses `value` in some form."""
        return _is_among(value, self._other_logarithms)

    def blame_constants(self, node: OperatorNode) -> Evidence | None:
        """Return evidence if `node` has a constant that the other region lacks, above all in place of another."""
        for name, value in iterate_constants(node):
            if self.is_known(value):
                continue
            replaced = (
                (other, other_value)
                for other, other_name, other_value in self._missing
                if (other.canonical_name, other_name) == (node.canonical_name, name)
                or ((name == "eps" or other_name == "eps") and max(value, other_value) < 0.1)
            )
            if pair := next(replaced, None):
                return Evidence(
                    EvidenceStrength.PAIRED,
                    "constant",
                    node,
                    node.outputs[0],
                    pair[0],
                    arguments={name: (pair[1], value)},
                )
            is_used_elsewhere = _is_among(value, self._all_other_logarithms)
            if is_used_elsewhere and len(node.inputs) > 2:  # A fused operator spans more than the other region.
                continue
            strength = EvidenceStrength.POSITION if is_used_elsewhere else EvidenceStrength.INDIRECT
            return Evidence(strength, "constant", node, node.outputs[0], arguments={name: (None, value)})
        return None
