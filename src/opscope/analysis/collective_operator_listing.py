"""List the collective operators by which the ranks of a run exchange tensors."""

from collections.abc import Iterator

import pyarrow.compute as pc

from opscope.operators.canonical_names import is_collective
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run


def iter_collectives(run: Run, rank: int, step: int | None = None) -> Iterator[Op]:
    """Yield the collective operators of `rank` in execution order, only those of `step` if it is not None."""
    for ops in run.iter_table_chunks("ops", ["id", "step", "type"], rank):
        collective_types = list(filter(is_collective, ops["type"].unique().to_pylist()))
        collectives = ops.filter(pc.field("type").isin(collective_types)) if collective_types else ops[:0]
        collectives = collectives if step is None else collectives.filter(pc.field("step") == step)
        yield from (run.op(operator_id, rank) for operator_id in collectives["id"].to_pylist())
