"""Track the inexact values that the program read on the host. Its control flow may then differ without any fault."""

from typing import Any

from opscope.analysis.compare.error_model.error_budget import ERROR_MARGIN
from opscope.analysis.compare.error_model.operator_sensitivity import can_error_change_discrete_result
from opscope.analysis.compare.graph.step_graph import GraphValue, OperatorNode
from opscope.analysis.compare.graph.value_distance import get_dtype_epsilon

_LITERAL_DIGITS = 9


class HostReadTracker:
    def __init__(self) -> None:
        self._current_step_error = self._previous_step_error = 0.0
        self._branch_modules: set[str] = set()
        self.has_branched = False
        """Whether the program has ever read an integer that rounding changed."""
        self.may_feed_back = False
        """Whether it read such an integer outside the model, where it may compute the next input from it."""
        self.has_model_run = False
        """Whether a model has run in this step. Earlier reads are results of the previous step."""
        self.may_have_reordered = False
        """Whether the program has since read an inexact array, and may sort or match its elements differently."""

    def begin_step(self) -> None:
        self._current_step_error, self._previous_step_error = 0.0, self._current_step_error
        self._branch_modules.clear()
        self.has_model_run = self.may_have_reordered = False

    @property
    def max_read_error(self) -> float:
        """The largest error of a number that was read in this step or the one before."""
        return max(self._current_step_error, self._previous_step_error)

    def record_read(self, value: GraphValue, latest_node: OperatorNode | None) -> None:
        if get_dtype_epsilon(value.dtype):
            self._current_step_error = max(self._current_step_error, value.root.error)
            self.may_have_reordered |= (
                self.has_model_run and value.size > 1 and can_error_change_discrete_result(value.root.error, value)
            )
        elif value.root.error:
            self.mark_control_flow_divergence(latest_node)

    def mark_control_flow_divergence(self, node: OperatorNode | None) -> None:
        self.has_branched = True
        if node is not None and node.location.module is not None:
            self._branch_modules.add(node.location.module)
        else:
            self.may_feed_back = True

    def is_in_divergent_branch(self, node: OperatorNode | None) -> bool:
        """Whether the runs may correctly execute different operators at `node`, as when a token is routed to another
        expert.
        """
        if node is None or not self.has_branched:
            return False
        module = node.location.module
        if module is None:
            return node.location.phase == "optimizer" and bool(self._branch_modules)
        return any(
            not branch_module or module == branch_module or module.startswith(f"{branch_module}.")
            for branch_module in self._branch_modules
        )

    def can_read_error_explain_arg_change(self, reference_argument: Any, suspect_argument: Any) -> bool:
        """Whether the difference between two arguments may result from the error of a value that the program read."""
        if not (isinstance(reference_argument, int | float) and isinstance(suspect_argument, int | float)):
            return False
        if isinstance(reference_argument, int) and isinstance(suspect_argument, int):
            return False
        are_literals = all(
            abs(float(f"{argument:.{_LITERAL_DIGITS}g}") - argument) <= 1e-15 * abs(argument)
            for argument in (reference_argument, suspect_argument)
        )
        return not are_literals and abs(
            reference_argument - suspect_argument
        ) <= ERROR_MARGIN * self.max_read_error * max(abs(reference_argument), abs(suspect_argument))
