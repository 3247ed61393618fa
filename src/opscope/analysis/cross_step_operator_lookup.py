"""Find the occurrences of one operator in all steps of a run."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run

_CALL_SITE_COLUMNS = ["type", "phase", "name", "module", "file", "line"]


def find_operator_calls_across_steps(run: Run, op: Op) -> pa.Table:
    """Return `id`, `step`, `inputs` and `outputs` of the operators with the call site and occurrence index of `op`."""
    ops = run.read_table("ops", ["id", "step", "inputs", "outputs", *_CALL_SITE_COLUMNS], op.rank)
    for column in _CALL_SITE_COLUMNS:
        ops = ops.filter(
            pc.is_null(ops[column]) if getattr(op, column) is None else pc.equal(ops[column], getattr(op, column))
        )
    steps, ids = ops["step"].to_numpy(), ops["id"].to_numpy()
    occurrence_indices = np.arange(len(steps)) - steps.searchsorted(steps)
    return ops.filter(np.isin(occurrence_indices, occurrence_indices[ids == op.id])).drop_columns(_CALL_SITE_COLUMNS)
