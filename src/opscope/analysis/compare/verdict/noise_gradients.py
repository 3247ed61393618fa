"""Find the gradients and parameter updates that consist of rounding noise, whose relative error is meaningless."""

import math
from collections.abc import Iterable

from opscope.analysis.compare.graph.step_graph import GraphValue
from opscope.analysis.compare.verdict.result_matcher import ResultPair
from opscope.analysis.compare.verdict.rounding_error_propagation import compute_baseline_error
from opscope.analysis.compare.verdict.step_results import StepResult


def find_noise_gradients_and_updates(
    pairs: Iterable[ResultPair], results: tuple[list[StepResult], list[StepResult]], epsilon: float
) -> set[GraphValue]:
    """Return the suspect's gradients that are zero up to the rounding of the others, and the parameters they update.

    The gradient of a key bias is one. An adaptive optimizer makes a full update of it, in a random direction.
    """
    gradients = [{result.name: result.value for result in side if result.role == "gradient"} for side in results]
    typical_rms = min(filter(None, (_compute_rms(side.values()) for side in gradients)), default=0.0)
    max_rms = compute_baseline_error(epsilon) * typical_rms / 2
    noise = set()
    for pair in pairs:
        values = pair.reference_value, pair.suspect_value
        if pair.result.role == "gradient":
            is_noise = all(_compute_rms([value]) <= max_rms and _is_finite(value) for value in values)
        else:
            # A dump may not name its gradients, and a gradient of exact zeros causes no update.
            parameter_gradients = (side.get(value.name) for side, value in zip(gradients, values, strict=True))
            is_noise = (
                pair.result.role == "parameter" and 0 < _compute_rms(filter(None, parameter_gradients)) <= max_rms
            )
        if is_noise:
            noise.add(pair.suspect_value.root)
    return noise


def _is_finite(value: GraphValue) -> bool:
    return value.scan is not None and not value.scan.masked_count


def _compute_rms(values: Iterable[GraphValue]) -> float:
    scanned = [(value.scan.sketch_norm, value.size) for value in values if value.scan]
    return math.hypot(*(norm for norm, _ in scanned)) / math.sqrt(sum(size for _, size in scanned) or 1)
