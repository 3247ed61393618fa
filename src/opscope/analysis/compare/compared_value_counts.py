"""Count how many of the suspect's values a comparison covered."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.adapters import GRAPH_RUNTIMES
from opscope.analysis.compare.graph.step_loader import list_rank_segments
from opscope.store.run_reader import Run
from opscope.store.schema import TABLE_SCHEMAS

_EMPTY_IDS = np.empty(0, np.int64)


def uses_dump_profile(run: Run) -> bool:
    """Whether `run` was recorded from MindSpore or imported from another tool's dump."""
    return run.metadata.get("framework") == "mindspore" or "dump" in run.metadata


def count_compared_values(
    suspect: Run, rank: int, compared: list[np.ndarray], pairs: np.ndarray, unverified: Sequence[np.ndarray] = ()
) -> Counter[str]:
    """Return the `compared`, `unverified`, `weak` and `total` counts of the values with statistics on `rank`.

    The parameters `compared` and `unverified` hold scan ids.
    """
    # A graph runtime's constants are excluded, because it generates them arbitrarily.
    is_graph = suspect.metadata.get("framework") in GRAPH_RUNTIMES or uses_dump_profile(suspect)
    segments = list_rank_segments(suspect, rank)
    scanned = [segment.read_table("scans", ["id"])["id"].to_numpy() for segment in segments]
    empty_table = TABLE_SCHEMAS["values"].empty_table().select(["id", "scan", "op", "origin"])
    values = pa.concat_tables(
        [empty_table, *(segment.read_table("values", empty_table.column_names) for segment in segments)]
    )
    values = values.filter(pc.field("origin") != "shard")  # These rows only store the offset of another value.
    ids, scans, *_ = (values.drop_null() if is_graph else values).columns
    categories = {
        "compared": (scans, compared),
        "unverified": (
            scans,
            [np.setdiff1d(np.concatenate([_EMPTY_IDS, *unverified]), np.concatenate([_EMPTY_IDS, *compared]))],
        ),
        "total": (scans, scanned),
        "weak": (ids, [pairs["value"][pairs["weak"] > 0]]),
    }
    return Counter(
        {
            name: int(np.isin(column.to_numpy(), np.concatenate([_EMPTY_IDS, *id_arrays])).sum())
            for name, (column, id_arrays) in categories.items()
        }
    )
