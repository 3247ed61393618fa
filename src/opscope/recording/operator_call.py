"""The description of an operator call that an adapter passes to the recorder."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from opscope.store.schema import CallRow, CallSite, ExecutionContextRow, GraphNodeRow


@dataclass(slots=True, eq=False)
class OperatorCall:
    """An operator with its non-tensor arguments. Adapters cache and reuse instances."""

    row: CallRow
    reads_input: Sequence[bool]
    """For each input, whether the operator reads its elements."""
    written_slots: Sequence[int] = ()
    """The indices of the inputs that the operator overwrites."""
    has_lazy_outputs: bool = False
    """Whether the outputs are incomplete when the operator returns. They are then scanned when first read."""
    is_lookup: bool = False
    """Whether the operator reads only a few elements of its first input, which may be a whole data set."""
    has_opaque_backward: bool = False
    """Whether the operator's backward pass is recorded as a single operator."""


class OperatorScope(Struct, frozen=True, gc=False):
    """The position of an operator call in the program."""

    site: CallSite
    node: GraphNodeRow
    context: ExecutionContextRow
    forward_operator_id: int = -1
    """For a backward operator, the id of the forward operator that it differentiates, or -1."""
