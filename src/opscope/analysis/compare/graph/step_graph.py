"""The data types of a step's dataflow graph. They are small enough to build for a million operators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from opscope.numerics.scan_result_type import ValueScan
from opscope.store.schema import WEIGHT_ROLES

if TYPE_CHECKING:
    from opscope.analysis.compare.graph.operator_signature import OperatorSignature


class GraphValue:
    """One tensor value in a step graph.

    `root` is the value of which this one is a view, copy or cast. Alignment pairs only roots.
    """

    __slots__ = (
        "baseline_error", "cause", "consumers", "counterpart", "device", "dtype", "error", "expected_error", "id",
        "initializer", "is_live_out", "is_measured", "is_overwritten", "name", "node", "norm", "offset", "origin",
        "outlives_step", "parent", "possible_sources", "role", "root", "scan", "scan_owner", "shape", "size",
        "transposed",
    )  # fmt: skip

    def __init__(
        self, value_id: int, dtype: str, shape: Sequence[int], offset: int, origin: str, transposed: bool, device: str
    ) -> None:
        self.id, self.dtype, self.shape, self.size = value_id, dtype, tuple(shape), math.prod(shape)
        self.offset, self.origin, self.transposed, self.device = offset, origin, transposed, device
        # The value whose scan this value shares.
        self.scan_owner: GraphValue | None = None
        self.scan: ValueScan | None = None
        self.node: OperatorNode | None = None
        self.parent: GraphValue | None = None
        self.root = self
        self.consumers: list[OperatorNode] = []
        self.is_overwritten = self.outlives_step = False
        # Whether this is a root, and a later step uses it or a view or copy of it.
        self.is_live_out = False
        self.name: str | None = None
        self.role: str | None = None
        # For a weight: the value that initialized it during the setup phase.
        self.initializer: GraphValue | None = None
        # Candidate sources, if a dump omits the value or an unrecorded write changed it.
        self.possible_sources: Sequence[GraphValue] = ()
        self.counterpart: GraphValue | None = None
        # Relative L2 errors: measured against the reference, predicted from the inputs, and typical upstream.
        self.error = self.expected_error = self.baseline_error = 0.0
        # The L2 norm to which `error` is relative.
        self.norm = 0.0
        self.is_measured = False
        self.cause: DifferenceFinding | None = None

    @property
    def is_weight(self) -> bool:
        return self.role in WEIGHT_ROLES

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operator computed this value."""
        return self.node is None or self.node.kind == "load"

    @property
    def rms(self) -> float:
        norm = self.norm or (self.scan.sketch_norm if self.scan else 0.0)
        return norm / math.sqrt(self.size or 1) if norm == norm else 0.0

    def get_view_chain(self) -> list["OperatorNode"]:
        """The views, copies and casts between the root and this value, in the order they ran."""
        nodes, value = [], self
        while value.parent is not None:
            if value.node is not None:
                nodes.append(value.node)
            value = value.parent
        return nodes[::-1]


class NodeLocation(NamedTuple):
    """The phase, module, source line and graph node names of an operator."""

    phase: str
    model: str | None
    module: str | None
    source: str | None
    settings: str | None
    name: str | None
    fused: list[str] | None
    iteration: int | None

    @property
    def node_names(self) -> list[str]:
        """The names of the nodes in the user's model graph that this operator implements."""
        return self.fused or ([self.name] if self.name else [])


class OperatorNode:
    """An operator, or one element of a foreach operator. `inputs` excludes metadata-only inputs."""

    __slots__ = (
        "all_inputs", "canonical_name", "counterpart", "differs_structurally", "epsilon", "forward_id", "id", "index",
        "input_errors", "inputs", "inputs_measured", "is_exact_match", "is_setup_only", "kind", "location", "outputs",
        "random_state", "signature", "step",
    )  # fmt: skip

    def __init__(
        self,
        operator_id: int,
        step: int,
        signature: "OperatorSignature",
        location: NodeLocation,
        inputs: list[GraphValue],
        outputs: list[GraphValue],
    ) -> None:
        self.id, self.step, self.signature, self.canonical_name, self.kind, self.location = (
            operator_id,
            step,
            signature,
            signature.canonical_name,
            signature.kind,
            location,
        )
        self.all_inputs, self.outputs = inputs, outputs
        self.inputs = (
            [inputs[slot] for slot in signature.data_input_slots]
            if signature.metadata_only_inputs or signature.has_rewritten_arguments
            else inputs
        )
        self.forward_id: int | None = None
        self.random_state: GraphValue | None = None
        self.index = 0
        self.counterpart: OperatorNode | None = None
        # Whether the counterpart has the same signature key, output shape and input count.
        self.is_exact_match = False
        # Whether it ran during setup and contributes to nothing but weight initialization.
        self.is_setup_only = False
        # For each input: its error, and whether that was measured.
        self.input_errors: list[float] = []
        self.inputs_measured: list[bool] = []
        # Whether the two programs differ in structure at this operator.
        self.differs_structurally = False
        # The cached result of `get_node_epsilon`.
        self.epsilon: float | None = None


class BoundaryValue(NamedTuple):
    """A value that leaves the graph: a weight, a gradient, a model output, or a value that the program read."""

    role: str
    name: str | None
    value: GraphValue
    after_operator_id: int


FindingCause = Literal[
    "weight", "input", "constant", "argument", "different", "extra", "dropped", "cast", "wiring", "random", "shape",
    "write", "overflow", "underflow", "kernel", "quantisation", "sync", "result", "bits",
]  # fmt: skip

STRUCTURAL_CAUSES = ("extra", "dropped", "different", "wiring", "shape")
"""The causes that may only reflect an equivalent computation."""


@dataclass(eq=False)
class DifferenceFinding:
    """A difference that the inputs of an operator do not explain. Each value that inherits it refers to it."""

    cause: FindingCause
    reference_value: GraphValue
    suspect_value: GraphValue
    """The two values that show the difference."""
    error: float
    allowed_error: float
    node: OperatorNode | None = None
    """The faulty operator, or None for a weight or an input."""
    in_reference: bool = False
    counterpart_node: OperatorNode | None = None
    """The corresponding operator in the other run."""
    consumer: OperatorNode | None = None
    """The consumer of `suspect_value`, if the difference is on the path into that operator."""
    arguments: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    suspect_subgraph: list[OperatorNode] = field(default_factory=list)
    reference_subgraph: list[OperatorNode] = field(default_factory=list)
    is_certain: bool = False
    """Whether it is a fault even if the values reconverge."""
    is_tentative: bool = False
    """Whether it is a fault only if it propagates to an output."""
    faulty_side: str | None = None
    """`reference` or `suspect`: the run whose output disagrees with a rerun."""
    position: float = 0
    node_name: str | None = None
    """The name of the faulty node within a fused kernel."""
    error_fraction: float = 0.0
    """This layer's fraction of the total quantization error."""
    last_agreement: GraphValue | None = None
    """For the cause `result`: the latest verified value before `suspect_value`."""

    @property
    def is_overflow(self) -> bool:
        reference_scan, suspect_scan = self.reference_value.scan, self.suspect_value.scan
        return bool(
            reference_scan
            and suspect_scan
            and suspect_scan.non_finite_count > reference_scan.non_finite_count
            and self.suspect_value.dtype != self.reference_value.dtype
        )


@dataclass
class StepGraph:
    """The dataflow graph of one step on one rank."""

    step_index: int
    is_finished: bool = False
    nodes: list[OperatorNode] = field(default_factory=list)
    """The operators that compute new values, in execution order."""
    passthrough_nodes: list[OperatorNode] = field(default_factory=list)
    """Views, copies and casts."""
    values: list[GraphValue] = field(default_factory=list)
    merged_values: list[GraphValue] = field(default_factory=list)
    """In a sharded run: the full tensors that this rank's shards form with those of the other ranks."""
    boundary_values: list[BoundaryValue] = field(default_factory=list)
    rows: dict[str, list[Any]] = field(default_factory=lambda: {"ops": [], "marks": [], "sources": []})
