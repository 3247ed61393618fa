"""Build the table of all compared value pairs with their difference metrics."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.analysis.compare.graph.value_distance import is_placeholder_error
from opscope.analysis.table_join import join_table_rows_by_rank_and_id
from opscope.numerics.sketch_distance_estimation import ScanDistance
from opscope.numerics.tensor_difference import (
    Tolerance,
    compute_cosine_similarity,
    compute_sqnr_db,
    compute_tensor_difference_metrics,
)
from opscope.store.run_reader import Run

_METRIC_SCHEMA = pa.schema(
    [
        *((name, pa.float64()) for name in ("max_abs", "max_rel", "rel_l2", "cosine", "sqnr_db", "max_ulps")),
        ("worst", pa.list_(pa.int64())),
        *((name, pa.int64()) for name in ("differing", "unmatched", "outside")),
        ("method", pa.string()),
    ]
)


def _compute_pair_metrics(
    reference: Run, suspect: Run, pair: Any, has_tensors: bool, tolerance: Tolerance | None
) -> dict[str, Any]:
    rank, reference_rank, value, reference_value, _, _, is_lower_bound, error, gain, _ = pair
    if not error and not is_lower_bound:
        zeros = dict.fromkeys(("max_abs", "max_rel", "rel_l2", "max_ulps", "differing", "unmatched", "outside"), 0)
        return zeros | {"cosine": 1.0, "method": "hash"}
    if has_tensors and not is_lower_bound:
        reference_tensor, suspect_tensor = (
            reference.tensor(reference_value, reference_rank),
            suspect.tensor(value, rank),
        )
        if reference.has_stored_elements(reference_tensor) and suspect.has_stored_elements(suspect_tensor):
            return vars(
                compute_tensor_difference_metrics(reference_tensor.numpy(), suspect_tensor.numpy(), tolerance)
            ) | {"method": "exact"}
    method = "order-free" if is_lower_bound else "sketch"
    if is_placeholder_error(error, gain):
        return {"method": method}
    # `error` and `gain` are in units of the bounding norm, which is half the suspect's norm if `gain` exceeds 1.
    reference_norm = 1.0 if is_lower_bound else min(1.0, 2 - gain)
    distance = ScanDistance(error, reference_norm, reference_norm + gain)
    estimates = {
        "rel_l2": distance.error,
        "cosine": None if is_lower_bound else compute_cosine_similarity(reference_norm, distance.suspect_norm, error),
        "sqnr_db": compute_sqnr_db(distance.error),
    }
    return estimates | {"method": method}


def build_difference_table(reference: Run, suspect: Run, pairs: np.ndarray, tolerance: Tolerance | None) -> pa.Table:
    _, first = np.unique(pairs[["rank", "value", "reference_value"]], return_index=True)
    pairs = pairs[np.sort(first)]
    suspect_values = join_table_rows_by_rank_and_id(
        suspect, "values", "id", pairs["rank"], pairs["value"], ["op", "slot", "dtype", "shape"]
    )
    reference_values = join_table_rows_by_rank_and_id(
        reference, "values", "id", pairs["reference_rank"], pairs["reference_value"], ["op", "dtype"]
    )
    producer_ids = suspect_values["op"].fill_null(-1).to_numpy()
    ops = join_table_rows_by_rank_and_id(
        suspect, "ops", "id", pairs["rank"], producer_ids, ["phase", "type", "module", "file", "line"]
    )
    has_tensors = reference.has_tensors and suspect.has_tensors
    batches = (
        pa.Table.from_pylist(
            [_compute_pair_metrics(reference, suspect, pair, has_tensors, tolerance) for pair in chunk.tolist()],
            _METRIC_SCHEMA,
        )
        for chunk in np.array_split(pairs, math.ceil(len(pairs) / 65536) or 1)
    )
    metrics = pa.concat_tables(batches)
    columns = {
        **{name: pairs[name] for name in ("rank", "step")},
        "op": suspect_values["op"],
        **dict(zip(ops.column_names, ops.columns, strict=True)),
        "slot": suspect_values["slot"],
        "name": join_table_rows_by_rank_and_id(
            suspect, "marks", "value", pairs["rank"], pairs["value"], ["role", "name"]
        )["name"],
        "tensor": pairs["value"],
        **{name: suspect_values[name] for name in ("dtype", "shape")},
        "reference_op": reference_values["op"],
        "reference_tensor": pairs["reference_value"],
        "reference_dtype": reference_values["dtype"],
        **dict(zip(metrics.column_names, metrics.columns, strict=True)),
        "allowed": pa.array(pairs["allowed"], mask=np.isinf(pairs["allowed"]) | (pairs["error"] == 0)),
    }
    return pa.table(columns).drop_columns([] if tolerance else ["outside"])
