"""Decide whether the pairing of operators or the matching of values answers a comparison."""

from collections import Counter
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.compare.alignment.step_alignment import StepRangePair
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.attribution.last_agreement.evidence import EvidenceStrength
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.compare.value_comparison import ValueComparison
from opscope.analysis.compare.verification.tensor_access import RankAccessor

_SAME_PROGRAM_SIMILARITY, _EDITED_PROGRAM_SIMILARITY = 0.9, 0.8
_MAX_EDITED_OPERATORS = 4
_MAX_REFUTING_ERROR = 1e-4
_COPY_TYPES = ["aten._to_copy", "aten.clone", "aten.to", "aten.contiguous"]
_LOCAL_CAUSES = (
    "kernel",
    "argument",
    "constant",
    "weight",
    "input",
    "random",
    "cast",
    "overflow",
    "underflow",
    "write",
)
"""The causes that the pairing establishes at one operator, and not from the structure around it."""
_FOLDABLE_ARGUMENTS = ("alpha", "beta", "value")
"""Another program may apply the same factor with a separate operator."""

ProgramRelation = Literal["same", "edited", "different"]
"""`same` programs differ in a few operators. An `edited` one has most of the other's operators on the same shapes."""


def _count_operators(accessor: RankAccessor, steps: range) -> Counter[tuple[str, str]]:
    """Count the forward operators that compute numbers, by type and the shape of their first output."""
    run, rank = accessor.run, accessor.rank
    is_counted = (pc.field("step") >= steps.start) & (pc.field("step") < steps.stop) & (pc.field("phase") == "forward")
    is_counted &= ~(pc.field("kind").isin(["view", "allocate"]) | pc.field("type").isin(_COPY_TYPES))
    operators = run.read_table("ops", ["id", "step", "phase", "kind", "type"], rank).filter(is_counted)
    outputs = run.read_table("values", ["op", "slot", "shape"], rank).filter(pc.field("slot") == 0)
    shapes = outputs["shape"].take(pc.index_in(operators["id"], outputs["op"].combine_chunks()))
    shape_texts = pc.binary_join(shapes.cast(pa.list_(pa.string())), "x")
    groups = pa.table({"type": operators["type"], "shape": shape_texts}).group_by(["type", "shape"])
    rows = groups.aggregate([([], "count_all")]).to_pylist()
    return Counter({(row["type"], row["shape"]): row["count_all"] for row in rows})


def classify_programs(
    reference: RankAccessor, suspect: RankAccessor, step_ranges: list[StepRangePair]
) -> ProgramRelation:
    """Return how alike the programs of two runs are, judged by the operators of their first steps."""
    first = step_ranges[0]
    if first.reference.start != first.suspect.start:
        return "different"
    shared_steps = range(first.reference.start, min(first.reference.stop, first.suspect.stop))
    counts = _count_operators(reference, shared_steps), _count_operators(suspect, shared_steps)
    smaller_total, larger_total = sorted(side_counts.total() for side_counts in counts)
    shared_count = (counts[0] & counts[1]).total()
    if shared_count >= _SAME_PROGRAM_SIMILARITY * larger_total or (
        # A program that calls the layers itself ends a step at each, so its first step lacks the others.
        shared_count and larger_total - shared_count <= _MAX_EDITED_OPERATORS and first.reference == first.suspect
    ):
        return "same"
    return "edited" if shared_count >= _EDITED_PROGRAM_SIMILARITY * smaller_total else "different"


def adjust_relation(result: CompareResult, relation: ProgramRelation) -> ProgramRelation:
    """Return `edited` instead of `same` if the first culprit of `result` may be a rearranged weight or factor."""
    if relation != "same" or not result.culprits:
        return relation
    culprit = result.culprits[0]
    is_foldable = culprit.cause == "argument" and all(
        name in _FOLDABLE_ARGUMENTS and None in values for name, values in culprit.arguments.items()
    )
    return "edited" if is_foldable or (culprit.cause == "weight" and not _has_same_size(culprit)) else relation


def _has_same_size(culprit: Culprit) -> bool:
    return not (culprit.tensor and culprit.reference_tensor) or culprit.tensor.size == culprit.reference_tensor.size


def is_pairing_conclusive(result: CompareResult, relation: ProgramRelation) -> bool:
    """Whether `result`, from paired operators, needs no check by matching values."""
    if relation != "same" or not result.culprits:
        return False
    culprit = result.culprits[0]
    return culprit.cause in _LOCAL_CAUSES or culprit.op.canonical_name == "detach" or _is_unary_change(culprit)


def _is_unary_change(culprit: Culprit) -> bool:
    """Whether `culprit` is an added or replaced function of one tensor, such as an activation function."""
    op = culprit.op
    is_unary = op.phase == "forward" and op.kind != "view" and len(op.inputs) == 1
    return is_unary and culprit.cause in ("extra", "different") and op.inputs[0].shape == op.outputs[0].shape


def prefers_values(result: CompareResult, comparison: ValueComparison, relation: ProgramRelation) -> bool:
    """Whether `comparison` replaces `result`, which is the more precise where the runs share their operators."""
    if not comparison.agreeing_count:
        return False
    if not result.culprits:
        is_decided = comparison.culprit is not None or not comparison.results.examples
        return is_decided and (relation != "same" or "unbounded" not in result.results.examples)
    culprit = result.culprits[0]
    if comparison.has_unshared_samples and culprit.cause == "input":
        return False
    if comparison.unconfirmed_culprit and _get_source_line(comparison.unconfirmed_culprit) == _get_source_line(culprit):
        return False
    if relation == "different" or (not _has_same_size(culprit) and (relation == "edited" or culprit.op.kind == "view")):
        return True
    if comparison.culprit is None and (relation == "same" or not comparison.results.examples):
        # Results within the wide bounds of a 16-bit type do not refute a difference that was measured at an operator.
        is_imprecise = comparison.results.largest_error > _MAX_REFUTING_ERROR
        return relation == "edited" and not (is_imprecise and _is_unary_change(culprit))
    if comparison.culprit and _get_source_line(comparison.culprit) == _get_source_line(culprit) and relation == "same":
        return False
    key = culprit.in_reference, culprit.op.name if culprit.op.id is None else culprit.op.id
    if relation == "same":
        # Optimizers order the same terms differently, so a term that agrees was merely paired with the wrong one.
        is_substituted = culprit.cause == "different" and culprit.op.phase == "optimizer"
        is_cleared = key in comparison.cleared and (
            comparison.strength >= EvidenceStrength.DIRECT
            or (comparison.culprit is not None and comparison.culprit.op.phase == culprit.op.phase)
        )
        return is_cleared or (is_substituted and key not in comparison.suspected)
    return key not in comparison.suspected or (
        comparison.culprit is not None and comparison.strength >= EvidenceStrength.DIRECT
    )


def _get_source_line(culprit: Culprit) -> tuple[object, ...]:
    return culprit.op.file, culprit.op.line, culprit.op.module
