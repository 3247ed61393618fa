"""Find an overflow that changed a finite result, as when RMSNorm divides a row by an infinite norm."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.nan.operand_ranges import list_operand_value_ranges
from opscope.analysis.nan.origin_tracer import OriginTracer, PropagationPath, iter_non_finite_literals
from opscope.analysis.nan.overflow_error_bounds import (
    OverflowState,
    compute_initial_overflow_state,
    may_overflow_change_comparison,
    propagate_overflow_state,
)
from opscope.analysis.nan.propagation_rules import (
    INFINITIES,
    SUMS,
    NonFiniteKind,
    count_nan_inf_or_zero_elements,
    list_inputs_singular_at_zero,
)
from opscope.analysis.nan.row_lookup_by_column import ValueReverseIndex
from opscope.dtypes import DTYPES
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.store.schema import WEIGHT_ROLES
from opscope.text.plurals_and_suggestions import parse_word_set

# Their infinities are exact, at the ends of their domains or for an impossible alignment.
_EXACT_INFINITY_OPERATORS = parse_word_set(
    "log log2 log10 log1p atanh erfinv logit lgamma digamma xlogy _ctc_loss ctc_loss"
)
_FINITENESS_TESTS = parse_word_set("isinf isfinite isnan isposinf isneginf")
_SELECTION_OPERATORS = parse_word_set(
    "where masked_fill index_put _index_put_impl index index_select gather masked_select"
)
_COMPUTING_KINDS = ["compute", "mix", "move", "each"]
_MAX_ARGUMENT_DEPTH = 4


def list_overflow_state_history(state: OverflowState) -> list[OverflowState]:
    """Return the states from the overflow to `state`."""
    states = [state]
    while states[-1].previous:
        states.append(states[-1].previous)
    return states[::-1]


def convert_to_propagation_path(state: OverflowState) -> PropagationPath:
    first_state, *later_states = list_overflow_state_history(state)
    path = PropagationPath(
        first_state.tensor,
        "pos_inf" if count_nan_inf_or_zero_elements(first_state.tensor, "pos_inf") else "neg_inf",
        None,
        first_state.tensor,
        "computed",
    )
    for later_state in later_states:
        path = replace(path, tensor=later_state.tensor, previous=path, has_arithmetic=True)
    return path


def _is_output_inf_from_overflow(op: Op, output: Tensor) -> bool:
    """Return whether the infinities that `op` produced represent finite numbers."""
    if (
        op.kind == "opaque"
        or op.canonical_name in _EXACT_INFINITY_OPERATORS
        or list_inputs_singular_at_zero(op, output.slot or 0)
    ):
        return False
    inputs = [op.inputs[slot] for slot in op.get_dependency_slots(output.slot or 0)]
    if output.dtype not in DTYPES or not inputs or any(tensor.stats is None for tensor in inputs):
        return False
    # A mask of `finfo.min` turns into -Inf when a score is added to it or its type is narrowed.
    dtype_max = DTYPES[output.dtype].max_value
    operands = list_operand_value_ranges(op, output.slot or 0)
    # So does `mask * -1e9` in float16, whose constant is out of range.
    if op.canonical_name == "mul" and any(
        operand.slot is None and operand.max_magnitude > dtype_max for operand in operands
    ):
        return not (output.stats and output.stats.zeros and output.stats.zeros + output.stats.inf == output.size)
    is_masked = any(operand.min <= -0.95 * dtype_max for operand in operands)
    return not (
        is_masked
        and not count_nan_inf_or_zero_elements(output, "pos_inf")
        and (op.canonical_name in SUMS or op.kind == "move")
    )


def _is_finiteness_test(op: Op) -> bool:
    """PyTorch's `isfinite` compares a tensor with itself, and its magnitude with Inf."""
    is_self_comparison = len(op.input_ids) == 2 and op.input_ids[0] == op.input_ids[1]
    return op.canonical_name in _FINITENESS_TESTS or (
        op.kind == "test" and (is_self_comparison or "inf" in iter_non_finite_literals(op.arguments))
    )


class AbsorbedOverflowSearch:
    """Follows the overflows of one rank forward through the dataflow, in the order of execution."""

    def __init__(self, run: Run, rank: int, tracer: OriginTracer, non_finite_values: pa.Table) -> None:
        self._run, self._rank, self._tracer, self._non_finite_values = run, rank, tracer, non_finite_values

    @cached_property
    def _consumers(self) -> ValueReverseIndex:
        return ValueReverseIndex(self._run, self._rank, "ops", "inputs")

    @cached_property
    def _derived_values(self) -> ValueReverseIndex:
        return ValueReverseIndex(self._run, self._rank, "values", "sources")

    def _iter_output_ids_with_new_inf(self, sign: NonFiniteKind) -> Iterator[int]:
        """Yield the outputs with an Inf of `sign` whose operator has no input with one."""
        scans = self._run.read_table("scans", ["id", sign], self._rank).filter(pc.field(sign) > 0)
        values = self._non_finite_values.filter(pc.field("scan").isin(scans["id"].combine_chunks()))
        if not len(values):
            return
        value_ids = values["id"].combine_chunks()
        is_producer = pc.field("id").isin(values["op"].combine_chunks()) & pc.field("kind").isin(_COMPUTING_KINDS)
        for chunk in self._run.iter_table_chunks("ops", ["id", "kind", "arguments", "inputs", "outputs"], self._rank):
            ops = chunk.filter(is_producer)
            ops = ops.filter(pc.invert(pc.match_substring(ops["arguments"], 'inf"}')))  # Masks are too many to look up.
            is_infinite_input = pc.is_in(pc.list_flatten(ops["inputs"]), value_ids)
            inheriting_rows = pc.list_parent_indices(ops["inputs"]).filter(is_infinite_input).to_numpy()
            # The tensors of a foreach operator are independent, so an Inf in one says nothing of the others.
            is_candidate = ~np.isin(np.arange(len(ops)), inheriting_rows) | pc.equal(ops["kind"], "each").to_numpy()
            outputs = pc.list_flatten(ops["outputs"].filter(is_candidate))
            yield from outputs.filter(pc.is_in(outputs, value_ids)).to_pylist()

    def _iter_exp_argument_overflow_limits(self, op: Op, log_dtype_max: float) -> Iterator[tuple[int, float]]:
        """Yield the argument of an exponential, and the tensors of which that is a constant multiple."""
        argument, limit = op.inputs[0], log_dtype_max
        for _ in range(_MAX_ARGUMENT_DEPTH):
            yield argument.scan, limit
            producer = None if argument.op is None else self._run.find_op(argument.op, self._rank)
            if producer is None or producer.canonical_name not in ("neg", "mul", "div") or not producer.inputs:
                return
            operands = list_operand_value_ranges(producer, argument.slot or 0)
            constants = [operand for operand in operands if operand.min == operand.max != 0]
            variables = [operand.slot for operand in operands if operand not in constants]
            if len(variables) != 1 or variables[0] is None or (producer.canonical_name == "div" and variables[0] != 0):
                return
            scale = math.prod(operand.max_magnitude for operand in constants)
            argument, limit = (
                producer.inputs[variables[0]],
                limit * scale if producer.canonical_name == "div" else limit / scale,
            )

    def _create_state_if_output_overflowed(self, output: Tensor) -> OverflowState | None:
        assert output.op is not None
        op = self._tracer.get_op(output.op)
        if not _is_output_inf_from_overflow(op, output):
            return None
        paths = filter(None, (self._tracer.trace_non_finite_kind_to_origin(output, sign) for sign in INFINITIES))
        if not any(path.previous is None and path.origin_kind == "computed" and not path.is_mask for path in paths):
            return None
        state = compute_initial_overflow_state(op, output)
        if op.canonical_name in ("exp", "expm1"):
            return replace(state, factor_limits=tuple(self._iter_exp_argument_overflow_limits(op, state.log_bound)))
        return state

    def _iter_next_overflow_states(self, state: OverflowState) -> Iterator[OverflowState]:
        value_id = state.tensor.id
        for derived_id in self._derived_values.find_rows(value_id):
            derived = self._run.tensor(derived_id, self._rank)
            is_affected = not derived.stats or (derived.stats.inf if state.is_infinite else derived.stats.zeros)
            if derived.origin in ("view", "assembled", "carried", "unrecorded") and is_affected:
                yield replace(state, tensor=derived, previous=state)
        for op in map(self._tracer.get_op, self._consumers.find_rows(value_id)):
            is_replaced = (
                op.canonical_name in _SELECTION_OPERATORS
                and not state.is_infinite
                and self._is_overflow_checked_by_program(state)
            )
            for output in () if op.kind == "view" or is_replaced else op.outputs:
                if output.dtype in DTYPES and DTYPES[output.dtype].is_float:
                    slots = (
                        slot for slot in op.get_dependency_slots(output.slot or 0) if op.input_ids[slot] == value_id
                    )
                    yield from filter(None, (propagate_overflow_state(op, output, slot, state) for slot in slots))

    def _list_element_consumers(self, tensor: Tensor) -> list[Op]:
        """Return the operators that read the elements of `tensor`."""
        ops = map(self._tracer.get_op, self._consumers.find_rows(tensor.id))
        return [op for op in ops if op.input_ids.index(tensor.id) not in op.unread]

    def _is_tested_for_finiteness(self, tensor: Tensor) -> bool:
        """Return whether the program tested whether `tensor` is finite."""
        return any(
            _is_finiteness_test(op)
            or (op.canonical_name == "abs" and any(map(self._is_tested_for_finiteness, op.outputs)))
            for op in self._list_element_consumers(tensor)
        )

    def _is_overflow_checked_by_program(self, state: OverflowState) -> bool:
        return any(
            self._is_tested_for_finiteness(earlier_state.tensor)
            for earlier_state in list_overflow_state_history(state)
            if earlier_state.is_infinite
        )

    def _is_gradient(self, tensor: Tensor) -> bool:
        return tensor.role == "gradient" or (
            tensor.op is not None and self._tracer.get_op(tensor.op).phase == "backward"
        )

    @cached_property
    def _result_ids(self) -> set[int]:
        marks = self._run.read_table("marks", ["value", "role"], self._rank)
        return set(marks.filter(pc.field("role").isin([*WEIGHT_ROLES, "output", "read"]))["value"].to_pylist())

    def _are_wrong_elements_consumed(self, state: OverflowState, successors: list[OverflowState]) -> bool:
        """Return whether the program uses the wrong elements here, and does not only scale, move or drop them."""
        if state.tensor.id in self._result_ids:
            return True
        followed_ops = {successor.tensor.op for successor in successors}
        consumers = self._list_element_consumers(state.tensor)
        if consumers or any(successor.tensor.stats for successor in successors):
            other_consumers = (op for op in consumers if op.id not in followed_ops)
            return any(
                op.canonical_name not in _SELECTION_OPERATORS and not _is_finiteness_test(op) for op in other_consumers
            )
        # It has no consumer, so it is a final result, unless it belongs to a step that the program dropped.
        is_gradient = any(
            self._is_gradient(earlier_state.tensor) for earlier_state in list_overflow_state_history(state)
        )
        return not is_gradient and not self._is_overflow_checked_by_program(state)

    def find_results_corrupted_by_overflow(self, end_id: int | None) -> Iterator[tuple[PropagationPath, Op | None]]:
        """Yield the propagation path of each wrong result with an id below `end_id`, and the operator if it is a
        decision.
        """
        pending_ids = sorted({value_id for sign in INFINITIES for value_id in self._iter_output_ids_with_new_inf(sign)})
        states: dict[int, OverflowState] = {}
        queued_ids = set(pending_ids)
        while pending_ids and (end_id is None or pending_ids[0] < end_id):
            value_id = heapq.heappop(pending_ids)
            state = states.pop(value_id, None) or self._create_state_if_output_overflowed(
                self._run.tensor(value_id, self._rank)
            )
            if state is None:
                continue
            successors = list(self._iter_next_overflow_states(state))
            consumers = self._list_element_consumers(state.tensor) if state.is_infinite else []
            if decision_op := next((op for op in consumers if may_overflow_change_comparison(op, state)), None):
                yield convert_to_propagation_path(state), decision_op
            elif state.is_error_above_rounding and self._are_wrong_elements_consumed(state, successors):
                yield convert_to_propagation_path(state), None
            for successor in successors:
                successor_id = successor.tensor.id
                states[successor_id] = max(states.get(successor_id, successor), successor, key=_get_severity_key)
                if successor_id not in queued_ids:
                    queued_ids.add(successor_id)
                    heapq.heappush(pending_ids, successor_id)


def _get_severity_key(state: OverflowState) -> tuple[bool, bool, float]:
    return state.is_error_above_rounding, state.is_infinite, -state.log_bound if state.is_infinite else state.log_bound
