"""The largest magnitude and the NaN and Inf counts of the outputs of each operator of a rank."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from opscope.store.run_reader import Run
from opscope.viewer.run_snapshot import RunSnapshot


class OperatorOutputStatistics(NamedTuple):
    """Arrays with one element per operator, in the order of the `ops` table."""

    ids: np.ndarray
    steps: np.ndarray
    max_magnitudes: np.ndarray
    """The largest finite magnitude among the floating-point outputs that are not masks, or NaN."""
    nan_counts: np.ndarray
    inf_counts: np.ndarray
    is_scanned: np.ndarray


def find_row_indices(keys: np.ndarray, requested_keys: np.ndarray) -> np.ndarray:
    """Return the index in `keys` of each of `requested_keys`, or -1 if it is absent."""
    order = np.argsort(keys, kind="stable")  # The stable sort is fast for nearly sorted keys.
    positions = keys[order].searchsorted(requested_keys)
    return np.where(np.append(keys[order], -2)[positions] == requested_keys, np.append(order, 0)[positions], -1)


def _compute_output_statistics(run: Run, rank: int) -> OperatorOutputStatistics:
    ops, values = run.read_table("ops", ["id", "step"], rank), run.read_table("values", ["op", "scan", "dtype"], rank)
    table = run.read_table("scans", ["id", "min", "max", "nan", "pos_inf", "neg_inf", "near_limit"], rank)
    scans = {name: table[name].to_numpy() for name in table.column_names}
    ids = ops["id"].to_numpy()
    operator_rows, scan_rows = (
        find_row_indices(ids, values["op"].fill_null(-1).to_numpy()),
        find_row_indices(scans["id"], values["scan"].to_numpy()),
    )
    is_known = (operator_rows >= 0) & (scan_rows >= 0)
    is_float = pc.or_(pc.starts_with(values["dtype"], "float"), pc.starts_with(values["dtype"], "bfloat")).to_numpy()
    operator_rows, scan_rows = operator_rows[is_known], scan_rows[is_known]
    magnitudes = np.where(
        is_float[is_known] & (scans["near_limit"][scan_rows] == 0),
        np.fmax(-scans["min"], scans["max"])[scan_rows],
        np.nan,
    )
    max_magnitudes = np.full(len(ids), -1.0)
    np.maximum.at(max_magnitudes, operator_rows, np.nan_to_num(magnitudes, nan=-1.0))
    nan_counts, inf_counts = (
        np.bincount(operator_rows, counts[scan_rows], len(ids)).astype(np.int64)
        for counts in (scans["nan"], scans["pos_inf"] + scans["neg_inf"])
    )
    is_scanned = np.bincount(operator_rows, None, len(ids)) > 0
    return OperatorOutputStatistics(
        ids,
        ops["step"].to_numpy(),
        np.where(max_magnitudes < 0, np.nan, max_magnitudes),
        nan_counts,
        inf_counts,
        is_scanned,
    )


def get_cached_output_statistics(snapshot: RunSnapshot, run: Run, rank: int) -> OperatorOutputStatistics:
    return snapshot.get_or_compute(("health", run, rank), lambda: _compute_output_statistics(run, rank))
