"""Collect the results of one step: what the program produces, as opposed to its intermediate values."""

import bisect
from collections import Counter
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.compare.alignment.step_output_matcher import find_unconsumed_operator_outputs
from opscope.analysis.compare.graph.step_graph import BoundaryValue, GraphValue, StepGraph
from opscope.store.run_reader import Run

ResultRole = Literal["output", "gradient", "parameter", "buffer", "read", "unused", "state"]
PER_WEIGHT_ROLES = ("gradient", "parameter", "buffer", "state")


class StepResult(NamedTuple):
    role: ResultRole
    name: str | None
    value: GraphValue

    @property
    def description(self) -> str:
        """A noun phrase, such as `the gradient of head.weight`."""
        producer = self.value.root.node
        source = f" from {producer.signature.type} (operator {producer.id})" if producer else ""
        return {
            "output": f"the model output ({self.name})" if self.name else "the output",
            "gradient": f"the gradient of {self.name}",
            "parameter": f"the updated parameter {self.name}",
            "buffer": f"the updated buffer {self.name}",
            "read": f"the value that the program reads{source}",
            "state": f"the tensor that is updated in place{source}",
            "unused": f"the final value{source}",
        }[self.role]


def collect_step_results(step: StepGraph) -> list[StepResult]:
    """Return the model outputs, the values that the program reads or leaves unused, gradients and updated weights."""
    results = [
        StepResult("output", boundary.name, boundary.value)
        for boundary in step.boundary_values
        if boundary.role == "output"
    ]
    has_output = bool(results)
    results += [
        StepResult("read", None, boundary.value)
        for boundary in step.boundary_values
        if boundary.role == "read" and not _is_read_by_optimizer_or_module(step, boundary, has_output)
    ]
    if not any(boundary.role == "gradient" for boundary in step.boundary_values):
        # A dump marks the values of which it does not show who read them.
        unfollowed = [
            boundary.value for boundary in step.boundary_values if boundary.role == "unfollowed" and not has_output
        ]
        results += [
            StepResult("unused", None, value)
            for value in (*find_unconsumed_operator_outputs(step), *unfollowed)
            if _is_forward_computed_value(value)
        ]
    results += [StepResult("state", None, value) for value in step.values if _is_unnamed_in_place_state(value)]
    latest_versions = {(boundary.role, boundary.name): boundary.value for boundary in step.boundary_values}
    for (role, name), value in latest_versions.items():
        if role == "gradient":
            results.append(StepResult("gradient", name, value))
        elif role in ("parameter", "buffer") and _is_updated(value):
            results.append(StepResult("parameter" if role == "parameter" else "buffer", name, value))
    if step.merged_values:  # A rank's output or loss is only its shard of the result.
        merged_values = {merged_value.parent: merged_value for merged_value in step.merged_values}
        return [
            result
            if result.role in PER_WEIGHT_ROLES
            else result._replace(value=_get_merged_value(result.value, merged_values))
            for result in results
        ]
    return results


def _get_merged_value(value: GraphValue, merged_values: dict[GraphValue | None, GraphValue]) -> GraphValue:
    return merged_values.get(value) or merged_values.get(value.root) or value


def count_marked_results_per_step(run: Run, rank: int, steps: set[int]) -> dict[int, int]:
    """Count the marked results of each step, without building its graph."""
    marks = run.read_table("marks", ["step", "role"], rank)
    is_result = pc.is_in(marks["role"], pa.array(["output", "read", "gradient"]))
    counts = Counter(marks["step"].filter(is_result).to_pylist())
    return {step: counts[step] for step in steps}


def _is_updated(weight: GraphValue) -> bool:
    return not weight.root.is_leaf or weight.root.origin == "changed"


def _is_unnamed_in_place_state(value: GraphValue) -> bool:
    """Whether the program updates `value` in place for later steps, as it does a moving average of a weight."""
    producer = value.node
    if not (value.is_live_out and producer and producer.inputs and producer.location.phase == "forward"):
        return False
    is_outside_model = producer.location.module is None and value.role is None
    return is_outside_model and producer.signature.type.endswith("_") and value.size > 1 and not value.consumers


def _is_forward_computed_value(value: GraphValue) -> bool:
    producer = value.root.node
    return producer is not None and bool(producer.inputs) and producer.location.phase in ("setup", "forward")


def _is_read_by_optimizer_or_module(step: StepGraph, boundary: BoundaryValue, has_output: bool) -> bool:
    """Whether an optimizer or a module reads the value for its own control flow, which other results then cover."""
    root = boundary.value.root
    if root.role == "state" or (root.node and (root.node.location.phase == "optimizer" or root.node.is_setup_only)):
        return True
    index = bisect.bisect_right(step.nodes, boundary.after_operator_id, key=lambda node: node.id)
    neighbors = step.nodes[max(index - 1, 0) : index + 1]
    return has_output and index < len(step.nodes) and all(node.location.module is not None for node in neighbors)
