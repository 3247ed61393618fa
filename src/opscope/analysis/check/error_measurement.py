"""Build the table `checks`: read the errors that were measured during recording, or measure them from the stored
tensors.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from opscope.analysis.operator_rerunner import OperatorRerunner, make_placeholder_array
from opscope.analysis.task_executors import LOCAL_EXECUTOR, TaskExecutor
from opscope.dtypes import DTYPES
from opscope.errors import RunError
from opscope.numerics.local_error import CHECKED_KINDS, generate_local_error_rows, get_reduced_precision_epsilon
from opscope.store import schema
from opscope.store.op_and_tensor import Op
from opscope.store.row_index import iter_rows
from opscope.store.run_reader import Run

_CHECKS_SCHEMA = schema.TABLE_SCHEMAS["checks"]


def _get_compute_epsilon(op: Op) -> float:
    """Return the epsilon of the precision in which `op` computes, which may be lower than that of its tensors."""
    if precision := DTYPES.get(op.settings.get("precision", "")):
        return precision.epsilon
    return (
        get_reduced_precision_epsilon(op.type, op.inputs[0].dtype, op.inputs[0].device, op.settings)
        if op.inputs
        else 0.0
    )


def _check_operator_against_float64(run: Run, op: Op, rerunner: OperatorRerunner) -> Iterator[tuple[Any, ...]]:
    """Rerun `op` and yield its rows of the table `checks`. Yield nothing if one of its inputs is not stored."""
    inputs = [
        make_placeholder_array(tensor.shape, tensor.dtype)
        if slot in op.unread
        else tensor.numpy()
        if run.has_stored_elements(tensor)
        else None
        for slot, tensor in enumerate(op.inputs)
    ]
    if not any(array is None for array in inputs):
        outputs = [tensor.numpy() if run.has_stored_elements(tensor) else None for tensor in op.outputs]
        rerun_function = rerunner.get_rerun_function(op.type, op.overload)
        rows = generate_local_error_rows(
            op.canonical_name, rerun_function, op.arguments, inputs, outputs, _get_compute_epsilon(op)
        )
        yield from ((op.rank, op.id, *row) for row in rows)


def _measure_segment_local_errors(run: Run, task: tuple[int, int]) -> pa.Table:
    (rank, segment_index), rerunner = task, OperatorRerunner(run)
    if not rerunner.is_installed:
        raise RunError(f"rerunning the operators of {run.path} needs its framework: pip install {rerunner.package}")
    ops = iter_rows(run.list_segments(rank)[segment_index].read_table("ops"))
    checkable_rows = (row for row in ops if row["kind"] in CHECKED_KINDS and rerunner.can_rerun(row["type"]))
    rows = [
        row
        for op_row in checkable_rows
        for row in _check_operator_against_float64(run, Op.from_row(op_row, run.tensor), rerunner)
    ]
    return (
        pa.table(list(map(list, zip(*rows, strict=True))), schema=_CHECKS_SCHEMA)
        if rows
        else _CHECKS_SCHEMA.empty_table()
    )


def measure_local_errors(run: Run, executor: TaskExecutor = LOCAL_EXECUTOR) -> pa.Table:
    """Return the table `checks` of `run`. Raise RunError if it was recorded with neither `--check` nor `--tensors`."""
    if not OperatorRerunner(run).package:
        raise RunError(f"{run.path} cannot be checked: only recordings of PyTorch, ONNX Runtime and OpenVINO can")
    if run.metadata["options"].get("check"):
        return run.read_table("checks")
    if not run.has_tensors:
        raise RunError(
            f"{run.path} contains only statistics, and a rerun needs each operator's inputs. "
            "Record with --check, which stores no tensors, or with --tensors."
        )
    tasks = [(rank, segment_index) for rank in run.ranks for segment_index in range(len(run.list_segments(rank)))]
    return pa.concat_tables(
        [
            _CHECKS_SCHEMA.empty_table(),
            *executor.map_tasks(partial(_measure_segment_local_errors, run), tasks, use_threads=False),
        ]
    )
