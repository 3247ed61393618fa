"""Look up the rows of one rank's tables by column contents instead of by id."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.store.run_reader import Run


def select_row_ids_by_condition(
    run: Run, rank: int, table_name: str, columns: list[str], condition: pc.Expression
) -> pa.Array:
    """Return the ids of the rows that meet `condition`, which reads `columns`."""
    chunks = run.iter_table_chunks(table_name, ["id", *columns], rank)
    return pa.concat_tables(chunk.filter(condition) for chunk in chunks)["id"].combine_chunks()


class ValueReverseIndex:
    """Maps a value id to the ids of the rows of one table whose list column holds it."""

    def __init__(self, run: Run, rank: int, table_name: str, column: str) -> None:
        value_ids, row_ids = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for chunk in run.iter_table_chunks(table_name, ["id", column], rank):
            value_ids.append(pc.list_flatten(chunk[column]).to_numpy())
            row_ids.append(chunk["id"].take(pc.list_parent_indices(chunk[column])).to_numpy())
        all_value_ids = np.concatenate(value_ids)
        order = np.argsort(all_value_ids, kind="stable")
        self._value_ids, self._row_ids = all_value_ids[order], np.concatenate(row_ids)[order]

    def find_rows(self, value_id: int) -> list[int]:
        start, end = self._value_ids.searchsorted([value_id, value_id + 1])
        return list(dict.fromkeys(self._row_ids[start:end].tolist()))
