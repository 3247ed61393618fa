"""Search one step group for the operator that makes its results differ."""

from typing import NamedTuple

import numpy as np

from opscope.analysis.compare.alignment.group_matcher import compute_close_error
from opscope.analysis.compare.attribution.last_agreement.divergent_region import (
    DivergentRegion,
    find_divergent_region,
    is_distinctive,
)
from opscope.analysis.compare.attribution.last_agreement.evidence import Evidence, EvidenceStrength
from opscope.analysis.compare.attribution.last_agreement.paired_values import ComparedSides
from opscope.analysis.compare.attribution.last_agreement.precision_loss import find_rounded_state
from opscope.analysis.compare.attribution.last_agreement.region_analysis import RegionAnalysis
from opscope.analysis.compare.attribution.last_agreement.region_refinement import Refinement, refine_agreement
from opscope.analysis.compare.attribution.last_agreement.row_order import trace_reordering
from opscope.analysis.compare.error_model.agreement import Agreement
from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.numerics.local_error import LOW_PRECISION_EPSILON

_MAX_REFINEMENTS = 4
_SELECTION_OPERATORS = ("argmax", "argmin", "topk", "sort", "argsort", "multinomial", "max", "min")


class Attribution(NamedTuple):
    evidence: Evidence
    sides: ComparedSides
    """`evidence` describes the run `sides.own`."""
    region: DivergentRegion
    other_region: DivergentRegion
    last_agreement: GraphValue | None
    is_selection_flip: bool
    """Whether rounding may have changed a discrete choice, such as an expert, which explains the divergence."""


def attribute_differing_results(
    reference: Agreement, suspect: Agreement, reference_results: list[GraphValue], suspect_results: list[GraphValue]
) -> Attribution:
    """Return the best explanation of the differing results, in the suspect unless only the reference has such."""
    sides, results = ComparedSides(suspect, reference), (suspect_results, reference_results)
    if not suspect_results:
        sides, results = ComparedSides(reference, suspect), results[::-1]
    refinements = Refinement(), Refinement()
    region, other_region = _find_refined_regions(sides, *results, refinements)
    if not region.nodes:  # The results hold the right rows, or are views of values that agree.
        return Attribution(trace_reordering(sides, results[0][0]), sides, region, other_region, None, False)
    evidence = RegionAnalysis(sides, region, other_region, refinements[0]).find_strongest_evidence()
    if evidence.cause == "result" and not other_region.nodes:
        evidence.cause = "extra"
    inputs = (
        value
        for node in region.nodes
        for value in node.inputs
        if value.root in sides.own.group.activations and not sides.own.index.is_per_weight(value)
    )
    last_agreement = next((value for value in inputs if sides.own.agrees(value) and is_distinctive(value)), None)
    is_flip = evidence.strength < EvidenceStrength.PAIRED and _has_selection_flip(*sides, region, results[0])
    return Attribution(evidence, sides, region, other_region, last_agreement, is_flip)


def attribute_rounded_state(reference: Agreement, suspect: Agreement) -> Attribution | None:
    """Return the attribution to a state that only the suspect rounds, if there is one."""
    if (finding := find_rounded_state(reference, suspect)) is None:
        return None
    evidence, node = finding
    regions = DivergentRegion([node], set(node.outputs)), DivergentRegion([], set())
    return Attribution(evidence, ComparedSides(suspect, reference), *regions, None, False)


def _find_refined_regions(
    sides: ComparedSides,
    results: list[GraphValue],
    other_results: list[GraphValue],
    refinements: tuple[Refinement, Refinement],
) -> list[DivergentRegion]:
    """Return the divergent region of each run, narrowed by the agreements that only a comparison of both finds."""
    cleared = [refinement.cleared for refinement in refinements]
    regions = list(map(find_divergent_region, sides, (results, other_results)))
    for _ in range(_MAX_REFINEMENTS):
        for index in (0, 1):
            refine_agreement(sides[index], regions[index], sides[1 - index], regions[1 - index], refinements[index])
        previous_regions, regions = regions, list(map(find_divergent_region, sides, (results, other_results), cleared))
        if all(set(new.nodes) <= set(old.nodes) for new, old in zip(regions, previous_regions, strict=True)):
            break
    return regions


def _has_selection_flip(side: Agreement, other: Agreement, region: DivergentRegion, results: list[GraphValue]) -> bool:
    """Whether 16-bit rounding may have changed selected indices, and few enough to explain why `results` differ."""
    selections = [
        node
        for node in side.group.nodes
        if node.canonical_name in _SELECTION_OPERATORS and not all(map(side.agrees, node.outputs))
    ]
    if side.epsilon <= LOW_PRECISION_EPSILON or not any(node.id < region.nodes[-1].id for node in selections):
        return False
    other_names = {node.canonical_name for node in other.group.nodes}
    # A sampled token changes all that follows it.
    is_sampling = any(
        node.location.module is None and node.step < region.nodes[0].step and node.canonical_name in other_names
        for node in selections
    )
    if is_sampling or region.nodes[0].location.phase != "forward":
        return True
    matches = (side.matches.get(value) for value in results)
    errors = [match.rows.row_errors for match in matches if match and match.rows]
    return bool(errors) and np.median(np.concatenate(errors)) <= compute_close_error(side.epsilon)
