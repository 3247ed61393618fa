"""Find a fused normalization whose variance overflowed, so that it returned a constant row."""

import pyarrow.compute as pc

from opscope.analysis.nan.row_lookup_by_column import select_row_ids_by_condition
from opscope.recording.normalization_overflow_constants import INVERSE_DEVIATION_SLOTS, MAX_SQUARABLE_MAGNITUDE
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run

_SQUARE_OVERFLOWS = (pc.field("max") > MAX_SQUARABLE_MAGNITUDE) | (pc.field("min") < -MAX_SQUARABLE_MAGNITUDE)


def _has_normalization_variance_overflow(op: Op) -> bool:
    if not op.outputs or any(tensor.stats and (tensor.stats.nan or tensor.stats.inf) for tensor in op.inputs):
        return False
    slot = INVERSE_DEVIATION_SLOTS[op.type]
    if slot is None:
        return op.inputs[0].dtype != "float64"
    stats = op.outputs[slot].stats
    return bool(stats and stats.zeros)


def find_normalization_overflow(run: Run, rank: int) -> Op | None:
    """Return the first fused normalization operator of `rank` whose variance overflowed, or None."""
    if not run.list_segments(rank) or not len(
        scan_ids := select_row_ids_by_condition(run, rank, "scans", ["min", "max"], _SQUARE_OVERFLOWS)
    ):
        return None
    value_ids = select_row_ids_by_condition(run, rank, "values", ["scan"], pc.field("scan").isin(scan_ids))
    for ops in run.iter_table_chunks("ops", ["id", "type", "inputs"], rank):
        ops = ops.filter(pc.field("type").isin(list(INVERSE_DEVIATION_SLOTS)))
        for op_id in ops["id"].filter(pc.is_in(pc.list_element(ops["inputs"], 0), value_ids)).to_pylist():
            if _has_normalization_variance_overflow(op := run.op(op_id, rank)):
                return op
    return None
