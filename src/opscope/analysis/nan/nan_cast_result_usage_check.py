"""Determine whether the integers cast from NaN or Inf are discarded, as in T5's relative position buckets."""

from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run

_MAX_FOLLOWED_OPERATORS = 64
_SELECTION_OPERATORS = ("where", "masked_fill")
_MIN_INVALID_MAGNITUDE = 2**30
"""A cast to int32 or int64 gives a value at the end of the type's range, which small offsets hardly move."""


def are_integers_discarded(run: Run, cast_op: Op) -> bool:
    """Return whether every path from `cast_op` soon ends at a selection whose output contains no invalid integer."""
    if cast_op.id is None or not all(map(_contains_integer_cast_from_nan, cast_op.outputs)):
        return False
    invalid_ids, unused_ids = set(cast_op.output_ids), set(cast_op.output_ids)
    for operator_id in range(cast_op.id + 1, cast_op.id + 1 + _MAX_FOLLOWED_OPERATORS):
        op = run.find_op(operator_id, cast_op.rank)
        read_ids = {value for slot, value in enumerate(op.input_ids) if slot not in op.unread} if op else set()
        if op is None or read_ids.isdisjoint(invalid_ids):
            continue
        unused_ids -= read_ids
        invalid_outputs = {
            tensor.id for tensor in op.outputs if op.kind == "view" or _contains_integer_cast_from_nan(tensor)
        }
        if not invalid_outputs and op.canonical_name not in _SELECTION_OPERATORS:
            return False
        invalid_ids |= invalid_outputs
        unused_ids |= invalid_outputs
    return not unused_ids


def _contains_integer_cast_from_nan(tensor: Tensor) -> bool:
    extremes = (tensor.stats.min, tensor.stats.max) if tensor.stats and tensor.dtype.startswith("int") else ()
    return any(abs(extreme or 0) >= _MIN_INVALID_MAGNITUDE for extreme in extremes)
