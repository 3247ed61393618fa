"""Collect the findings of all steps as culprits, merging repeats and the backward counterparts of forward faults."""

import math
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.attribution.placeholder_error_detection import is_error_measured
from opscope.analysis.compare.graph.step_graph import DifferenceFinding, OperatorNode
from opscope.analysis.compare.graph.value_distance import UNRELATED_ERROR
from opscope.analysis.compare.messages.finding_descriptions import describe_finding
from opscope.analysis.compare.verification.tensor_access import TensorAccess
from opscope.analysis.placeholder_operator import make_placeholder_op
from opscope.numerics.sketch_distance_estimation import ScanDistance, compute_error_denominator_norm
from opscope.numerics.tensor_difference import TensorDifference
from opscope.operators.canonical_names import is_collective, is_graph_runtime_operator_type
from opscope.store.op_and_tensor import Op, Tensor

MAX_DESCRIBED_CULPRITS = 100


@dataclass
class Culprit:
    op: Op
    """As it ran in the suspect, or in the reference if `in_reference`."""
    cause: str
    reason: str
    in_reference: bool
    counterpart: Op | None
    tensor: Tensor | None
    """None for a value inside a compiled graph, which no run holds."""
    reference_tensor: Tensor | None
    error: float
    """Relative L2. Unless `is_measured`, it is a placeholder that only ranks the culprit."""
    allowed: float | None
    """The relative L2 error that rounding explains."""
    difference: TensorDifference | None
    position: tuple[int, int]
    """The step, and the suspect's operator near which it lies."""
    arguments: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    occurrences: int = 1
    details: dict[str, Any] = field(default_factory=dict)
    """On two targets `referee`, `level` and `passes`, or `group` and `reproducer`; for a quantised layer `share`."""
    is_measured: bool = True
    """False if no relative error is defined or known, as for tensors of different shapes."""

    @property
    def measured_error(self) -> float | None:
        return self.error if self.is_measured and math.isfinite(self.error) else None

    def as_json(self) -> dict[str, Any]:
        scalar_fields = {
            name: getattr(self, name) for name in ("cause", "reason", "in_reference", "allowed", "occurrences")
        }
        return (
            scalar_fields
            | self.details
            | {
                "error": self.measured_error,
                "op": self.op.as_json(),
                "counterpart": self.counterpart and self.counterpart.as_json(),
                "tensor": self.tensor and self.tensor.as_json(),
                "reference_tensor": self.reference_tensor and self.reference_tensor.as_json(),
                "difference": self.difference and asdict(self.difference),
                "arguments": {
                    name: {"reference": reference_argument, "suspect": suspect_argument}
                    for name, (reference_argument, suspect_argument) in self.arguments.items()
                },
            }
        )


def _get_call_site_key(node: OperatorNode) -> Hashable:
    return (
        node.location.module,
        node.location.source,
        is_graph_runtime_operator_type(node.signature.type) and node.location.name,
    )


class CulpritCollector:
    def __init__(self, mapping: UserMapping) -> None:
        self._mapping = mapping
        self._culprits_by_site: dict[Hashable, Culprit | None] = {}
        self._forward_sites: set[Hashable] = set()
        self._has_random_difference = False
        self.ignored_count = 0

    def __len__(self) -> int:
        return len(self._culprits_by_site)

    def is_ignored(self, finding: DifferenceFinding) -> bool:
        node = finding.node
        return self._mapping.is_ignored(
            *(
                (node.location.module, node.signature.type, node.location.name)
                if node
                else (finding.suspect_value.root.name,)
            )
        )

    def add_finding(
        self,
        finding: DifferenceFinding,
        tensor_access: TensorAccess,
        step: int,
        assign_rank: Callable[[DifferenceFinding, Culprit], Culprit] | None = None,
    ) -> None:
        """Add `finding` unless it is ignored or a repeat. `assign_rank` moves the first culprit to the rank that caused
        it.
        """
        node, root = finding.node, finding.suspect_value.root
        nodes = [
            related_node
            for related_node in (node, finding.counterpart_node, *finding.suspect_subgraph, *finding.reference_subgraph)
            if related_node
        ]
        if self.is_ignored(finding):
            self.ignored_count += 1
            return
        # A differing forward operator has a differing backward, and one extra random draw shifts all later draws.
        in_backward = node is not None and node.location.phase == "backward"
        if (
            node
            and in_backward
            and any(_get_call_site_key(related_node) in self._forward_sites for related_node in nodes)
        ):
            return
        if finding.cause == "random" and self._has_random_difference:
            return
        self._has_random_difference |= any(
            related_node.random_state and not related_node.inputs for related_node in nodes
        )
        if node and node.location.phase == "forward":
            self._forward_sites.update(map(_get_call_site_key, nodes))
        key: Hashable = (
            (node.location.phase, _get_call_site_key(node))
            if node
            else root.name or (finding.consumer and _get_call_site_key(finding.consumer), root.shape)
        )
        if node and node.location.phase == "forward":
            key = (key, node.signature.type if finding.cause == "kernel" else None)
        if key not in self._culprits_by_site:
            culprit = (
                _build_culprit(finding, tensor_access, step)
                if len(self._culprits_by_site) < MAX_DESCRIBED_CULPRITS
                else None
            )
            self._culprits_by_site[key] = (
                assign_rank(finding, culprit) if assign_rank and culprit and not self._culprits_by_site else culprit
            )
        elif existing := self._culprits_by_site[key]:
            existing.occurrences += 1

    def add_culprit(self, culprit: Culprit) -> None:
        self._culprits_by_site[id(culprit)] = culprit

    def merge_results(self, collectors: list["CulpritCollector"]) -> None:
        """Merge the culprits of several ranks, starting with the rank that diverged first."""
        # A collective only propagates the fault of another rank.
        has_local_culprit = any(
            not is_collective(first_culprit.op.type)
            for other in collectors
            for first_culprit in other.list_culprits_by_priority()[:1]
        )
        collectors = [
            other
            for other in collectors
            if not (
                has_local_culprit
                and any(is_collective(first_culprit.op.type) for first_culprit in other.list_culprits_by_priority()[:1])
            )
        ]
        for other in sorted(
            collectors, key=lambda other: [culprit.position for culprit in other.list_culprits_by_priority()[:1]]
        ):
            self.ignored_count += other.ignored_count
            for key, culprit in other._culprits_by_site.items():
                if key not in self._culprits_by_site:
                    self._culprits_by_site[key] = (
                        culprit if len(self._culprits_by_site) < MAX_DESCRIBED_CULPRITS else None
                    )
                elif existing := self._culprits_by_site[key]:
                    existing.occurrences += culprit.occurrences if culprit else 1

    def list_culprits_by_priority(self) -> list[Culprit]:
        """Return the earliest culprit first, since it may cause the others, and the rest by decreasing error."""
        culprits = sorted(filter(None, self._culprits_by_site.values()), key=lambda culprit: culprit.position[0])
        return culprits[:1] + sorted(culprits[1:], key=lambda culprit: -culprit.error)


def _copy_source_location(op: Op, source: Op, weight: str | None) -> Op:
    """Fill in the location of an exported node from `source`, the corresponding PyTorch operator."""
    if op.type == "parameter" and weight:
        op = replace(op, name=weight, module=weight.rpartition(".")[0])
    # A convolution may have the module of the batch norm that was folded into it.
    is_same = op.canonical_name == source.canonical_name
    if op.file and op.module is not None and op.id is not None and not is_same:
        return op
    module = source.module if op.module is None or is_same else op.module
    location_fields = ("model", "file", "line", "source", "library_file", "library_line", "library_source")
    return replace(op, module=module, **{name: getattr(source, name) for name in location_fields})


def _build_culprit(finding: DifferenceFinding, tensor_access: TensorAccess, step: int) -> Culprit:
    reference, suspect, node = tensor_access.reference, tensor_access.suspect, finding.node
    culprit_side, other_side = (reference, suspect) if finding.in_reference else (suspect, reference)
    one_sided = finding.reference_value is finding.suspect_value
    tensor = (culprit_side if one_sided else suspect).get_tensor(finding.suspect_value)
    if node is None:
        root = finding.suspect_value.root
        consumer = finding.consumer or next(iter(root.consumers), None)
        writer = root.initializer and root.initializer.node
        if writer and writer.canonical_name == "copy":  # The line that loaded or converted it.
            consumer = writer
        op = make_placeholder_op(suspect.get_tensor(root), suspect.get_operator(consumer) if consumer else None)
    else:
        op = (
            replace(culprit_side.get_operator(node), name=finding.node_name)
            if finding.node_name
            else culprit_side.get_operator(node)
        )
    counterpart = other_side.get_operator(finding.counterpart_node) if finding.counterpart_node else None
    if counterpart and counterpart.type.startswith("aten.") and not op.type.startswith(("aten.", "mindspore.")):
        op = _copy_source_location(op, counterpart, finding.reference_value.root.name)
    exact_difference = (
        None if one_sided else tensor_access.compute_exact_difference(finding.reference_value, finding.suspect_value)
    )
    reference_scan, suspect_scan = finding.reference_value.scan, finding.suspect_value.scan
    if finding.error_fraction:
        exact_difference = None
    elif (
        not (finding.faulty_side or one_sided)
        and finding.cause not in ("extra", "dropped")
        and exact_difference
        and not exact_difference.unmatched
    ):
        finding.error = (
            exact_difference.rel_l2
            if exact_difference.rel_l2 < math.inf and finding.error != UNRELATED_ERROR
            else finding.error
        )
    elif (
        reference_scan
        and suspect_scan
        and 0 < 2 * reference_scan.sketch_norm < suspect_scan.sketch_norm
        and finding.error > UNRELATED_ERROR
    ):
        norms = reference_scan.sketch_norm, suspect_scan.sketch_norm
        finding.error = ScanDistance(finding.error * compute_error_denominator_norm(*norms), *norms).error
    return Culprit(
        op,
        finding.cause,
        describe_finding(finding, exact_difference),
        finding.in_reference,
        counterpart,
        tensor,
        tensor if one_sided else reference.get_tensor(finding.reference_value),
        finding.error,
        finding.allowed_error if 0 < finding.allowed_error < 1 else None,
        exact_difference,
        (step, int(finding.position)),
        finding.arguments,
        details={"share": finding.error_fraction} if finding.error_fraction else {},
        is_measured=is_error_measured(finding),
    )
