"""Load consecutive steps of a run as one graph, so that many model calls can be compared with one."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from opscope.analysis.compare.error_model.error_budget import get_node_epsilon
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode, StepGraph
from opscope.analysis.compare.graph.step_loader import StepGraphLoader
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon
from opscope.analysis.compare.verdict.step_results import PER_WEIGHT_ROLES, StepResult, collect_step_results
from opscope.analysis.compare.verification.tensor_access import RankAccessor
from opscope.errors import RunError


class StepGroup:
    """The operators, values and results of one or more steps of one rank."""

    def __init__(self, accessor: RankAccessor, steps: Sequence[StepGraph]) -> None:
        self.accessor, self.steps = accessor, steps
        self.nodes = [node for step in steps for node in step.nodes if node.outputs and not node.is_setup_only]
        self.node_indices = {node: index for index, node in enumerate(self.nodes)}
        results = [result for step in steps for result in collect_step_results(step)]
        if any(result.role == "gradient" for result in results):
            # The gradients show whether two losses are equivalent, however each is split into micro-batches.
            results = [
                result._replace(role="read") if result.role == "output" and result.value.size == 1 else result
                for result in results
            ]
        latest_versions = {(result.role, result.name): result for result in results}
        self.results: list[StepResult] = [
            result
            for result in results
            if result.role not in PER_WEIGHT_ROLES or not result.name or latest_versions[result[:2]] is result
        ]
        self.activations: set[GraphValue] = set()
        """The root values that depend on floating-point data, and not on weights alone."""
        self.weight_values: set[GraphValue] = set()
        """The root values that depend on weights alone. Values in neither set are tables, masks and indices."""
        self._classify_values()

    def _classify_values(self) -> None:
        data_dependent: set[GraphValue] = set()
        for node in self.nodes:
            for root in (value.root for value in node.inputs if self.get_producer(value) is None):
                if root.is_weight or root.role == "state":
                    self.weight_values.add(root)
                elif get_dtype_epsilon(root.dtype) and root.size > 1:
                    self.activations.add(root)
                if root.role == "parameter" or root in self.activations:
                    data_dependent.add(root)
            roots = [value.root for value in node.inputs]
            is_data_source = not roots and (node.random_state is not None or node.kind == "load")
            for output in node.outputs:
                if roots and all(root in self.weight_values for root in roots):
                    self.weight_values.add(output)
                    data_dependent.update([output] if not data_dependent.isdisjoint(roots) else [])
                elif not data_dependent.isdisjoint(roots) or (
                    is_data_source and get_dtype_epsilon(output.dtype) and output.size > 1
                ):
                    self.activations.add(output)
                    data_dependent.add(output)

    @cached_property
    def values(self) -> list[GraphValue]:
        """Every scanned value that an operator reads or writes, and every result."""
        values = [value for node in self.nodes for value in (*node.inputs, *node.outputs)]
        values += [value.root for value in values if value.root.node is None or value.root.is_weight]
        values += [result.value for result in self.results]
        return [value for value in dict.fromkeys(values) if value.scan and value.size]

    @cached_property
    def epsilon(self) -> float:
        """The epsilon of the lowest precision in which the model computes."""
        return max(
            (get_node_epsilon(node) for node in self.nodes if node.location.phase != "optimizer" and node.inputs),
            default=0.0,
        )

    def get_producer(self, value: GraphValue) -> OperatorNode | None:
        """Return the operator of this group that computed the root of `value`."""
        producer = value.root.node
        return producer if producer in self.node_indices else None

    def load_array(self, value: GraphValue) -> np.ndarray | None:
        """Return the stored elements of `value`, or None."""
        return self.accessor.load_elements(value)

    def load_view(self, value: GraphValue) -> np.ndarray | None:
        """Return the elements of a view, which need not have been scanned itself, or None."""
        try:
            return self.accessor.get_tensor(value).numpy()
        except RunError:
            return None


def iterate_step_groups(accessor: RankAccessor, step_ranges: Sequence[range]) -> Iterator[StepGroup]:
    """Yield a group for each of the ascending `step_ranges`. Requesting the next group releases the previous one."""
    retained_steps = {step for step_range in step_ranges for step in step_range[:-1]}
    steps = iter(StepGraphLoader(accessor.run, accessor.rank, retained_steps))
    for step_range in step_ranges:
        group_steps = []
        for step in steps:
            if step.step_index in step_range:
                group_steps.append(step)
            if step.step_index >= step_range[-1]:
                break
        yield StepGroup(accessor, group_steps)
