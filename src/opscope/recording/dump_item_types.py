"""The items that an `OperatorSink` accepts. A tensor's elements are read only when they are requested."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opscope.operators.canonical_names import get_graph_node_kind
from opscope.operators.operator_spec import OperatorKind
from opscope.store.hit_and_summary_events import Summary
from opscope.store.schema import CallSite, GraphNodeRow


class TensorStatistics(NamedTuple):
    """A tensor for which a dump has only statistics. The keys of `measures` are column names of the table `scans`."""

    dtype: str
    shape: tuple[int, ...]
    measures: Mapping[str, float]


@dataclass(eq=False, slots=True)
class TensorSource:
    """One tensor of a dump. If `load` and `statistics` are both None, it was not dumped and only `key` identifies
    it.
    """

    load: Callable[[], np.ndarray] | None = None
    """Returns the elements in logical order with a dtype of `DTYPES`, or raises DumpError. It does not cache them."""
    statistics: TensorStatistics | None = None
    key: Hashable | None = None
    """Equal for an output and the inputs that consume it. If None, they are linked by content hash."""
    name: str | None = None
    role: str = "value"
    """value, parameter, buffer, state, gradient, constant, or output for a result of the model."""
    note: str | None = None
    shape: tuple[int, ...] | None = None
    """The shape of a tensor that was not dumped, if known."""


@dataclass(slots=True)
class DumpedOperator:
    """One execution of an operator, with lazily loaded input and output tensors."""

    type: str
    inputs: Sequence[TensorSource]
    outputs: Sequence[TensorSource]
    node: GraphNodeRow = field(default_factory=GraphNodeRow)
    site: CallSite = field(default_factory=CallSite)
    phase: str = "forward"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Strict JSON."""
    time_ns: int = 0
    kind: OperatorKind | None = None
    """Set only if it cannot be derived from `type`."""
    forward_operator_id: int = -1
    """For a backward operator, the id of its forward operator in the run; otherwise -1."""

    @property
    def has_known_inputs(self) -> bool:
        """Whether the dump lists the inputs. Few operator kinds have none, so an empty list usually means they were
        omitted.
        """
        return bool(self.inputs) or (self.kind or get_graph_node_kind(self.type)) in ("fill", "allocate", "load")


DumpItem = DumpedOperator | TensorSource | Summary
"""A standalone `TensorSource` is a named tensor, such as a weight, with its value at that point of the step."""
