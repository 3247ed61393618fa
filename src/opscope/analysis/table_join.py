"""Join arrays of ranks and ids to the rows of a stored table."""

import numpy as np
import pyarrow as pa

from opscope.store.run_reader import Run
from opscope.store.schema import NAME_ROLES


def compute_join_keys(run: Run, ranks: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Combine each rank and id into one integer key, since ids are unique only within a rank."""
    return ids * (max(run.ranks) + 1) + ranks


def join_table_rows_by_rank_and_id(
    run: Run, table_name: str, key_column: str, ranks: np.ndarray, ids: np.ndarray, columns: list[str]
) -> pa.Table:
    """Return `columns` of the row that matches each pair of `ranks` and `ids`, or nulls where no row matches.

    In the table `marks`, only rows whose role is in `NAME_ROLES` match.
    """
    table = run.read_table(table_name, ["rank", key_column, *columns])
    if table_name == "marks":
        table = table.filter(np.isin(table["role"].to_numpy(zero_copy_only=False), NAME_ROLES))
    table_keys, requested_keys = (
        compute_join_keys(run, table["rank"].to_numpy(), table[key_column].to_numpy()),
        compute_join_keys(run, ranks, ids),
    )
    order = np.argsort(table_keys, kind="stable")
    indices = table_keys[order].searchsorted(requested_keys)
    is_missing = np.append(table_keys[order], -1)[indices] != requested_keys
    return table.select(columns).take(pa.array(np.append(order, 0)[indices], mask=is_missing | (ids < 0)))
