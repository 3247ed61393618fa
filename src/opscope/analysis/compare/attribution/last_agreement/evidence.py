"""The reasons for which an operator of a divergent region may be the culprit."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from opscope.analysis.compare.graph.step_graph import FindingCause, GraphValue, OperatorNode


class EvidenceStrength(IntEnum):
    HARMLESS = 0
    """The operator only moves or multiplies values that agree."""
    POSITION = 1
    """The operator is only the first after the last agreement."""
    INDIRECT = 2
    """Something differs that a correct program could also change."""
    DIRECT = 3
    """A constant, an input or an operator differs, where the activations agree."""
    PAIRED = 4
    """An argument differs from that of the same operator on the same inputs."""


@dataclass
class Evidence:
    strength: EvidenceStrength
    cause: FindingCause
    node: OperatorNode | None
    """None for a weight or an input that no recorded operator wrote."""
    value: GraphValue
    """The value that shows the difference."""
    counterpart: OperatorNode | None = None
    other_value: GraphValue | None = None
    in_other_run: bool = False
    """Whether `node` belongs to the other run, which performs an operation that this one lacks."""
    arguments: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Each differing argument with the other run's value, and then this run's."""
    elements: tuple[float, float] | None = None
    """The element that differs most between `other_value` and `value`, for the same token or sample."""
    weight: GraphValue | None = None
    """The weight or optimizer state that carries the difference."""
