"""Format the lines of MindSpore's statistic.csv as its recent releases write them."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscope.dtypes import DTYPES
from opscope.formats.mindspore.dump_names import STATISTIC_CATEGORIES, TensorFileName
from opscope.formats.mindspore.statistics_reader import KEY_COLUMNS
from opscope.text.csv_escape import escape_csv_cell

_SHA1_CHUNK_ELEMENTS = 20480


def _compute_chunked_sha1(values: np.ndarray) -> str:
    """Return MindSpore's SHA-1 of `values`: the hash of the chunk hashes, if there is more than one chunk."""
    flat = values.reshape(-1)
    chunk_hashes = [
        hashlib.sha1(flat[start : start + _SHA1_CHUNK_ELEMENTS].tobytes()).hexdigest()
        for start in range(0, flat.size or 1, _SHA1_CHUNK_ELEMENTS)
    ]
    return chunk_hashes[0] if len(chunk_hashes) == 1 else hashlib.sha1("".join(chunk_hashes).encode()).hexdigest()


def _compute_mindspore_statistics(row: dict[str, Any]) -> dict[str, Any]:
    """Return the value of each statistic category. MindSpore includes NaN and Inf in its measures, whereas `row` does
    not.
    """
    nan_count, pos_inf_count, neg_inf_count = row["nan"], row["pos_inf"], row["neg_inf"]
    element_count = math.prod(row["shape"])
    scalar_count = element_count * (DTYPES[row["dtype"]].component_count if row["dtype"] in DTYPES else 1)
    has_finite = scalar_count > nan_count + pos_inf_count + neg_inf_count
    negative_count = None if row["negatives"] is None else row["negatives"] + neg_inf_count
    measures = {
        "max": math.inf if pos_inf_count else -math.inf if neg_inf_count and not has_finite else row["max"],
        "min": -math.inf if neg_inf_count else math.inf if pos_inf_count and not has_finite else row["min"],
        "avg": (math.inf if pos_inf_count else 0) - (math.inf if neg_inf_count else 0)
        if pos_inf_count or neg_inf_count
        else row["mean"],
        "l2norm": math.inf if pos_inf_count or neg_inf_count else row["l2"],
    }
    return (dict.fromkeys(measures, math.nan) if nan_count else measures) | {
        "count": element_count,
        "negative zero count": negative_count,
        "positive zero count": None
        if None in (negative_count, row["zeros"])
        else scalar_count - nan_count - negative_count - row["zeros"],
        "nan count": nan_count,
        "negative inf count": neg_inf_count,
        "positive inf count": pos_inf_count,
        "zero count": row["zeros"],
    }


def _format_cell(value: Any) -> str:
    return "null" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def format_statistics_csv_header(categories: Sequence[str]) -> str:
    return ",".join([*KEY_COLUMNS, *(STATISTIC_CATEGORIES[category] for category in categories)]) + "\n"


def format_statistics_csv_row(
    name: TensorFileName, row: dict[str, Any], values: np.ndarray | None, categories: Sequence[str]
) -> str:
    """Return the line for one tensor. It has a trailing comma, as in MindSpore."""
    statistics, dtype = _compute_mindspore_statistics(row), DTYPES.get(row["dtype"])
    if values is not None and "md5" in categories:
        statistics["md5"] = hashlib.md5(values.tobytes(), usedforsecurity=False).hexdigest()
    if values is not None and "hash" in categories:
        statistics["hash"] = _compute_chunked_sha1(values)
    cells = [
        escape_csv_cell(name.type),
        escape_csv_cell(name.name),
        name.task_id,
        name.stream_id,
        name.timestamp_us,
        name.side,
        name.slot,
    ]
    cells += [statistics["count"] * dtype.itemsize, dtype.name] if dtype else [0, "unknown"]
    cells += [f'"{row["shape"]}"'.replace(" ", ""), *map(statistics.get, categories), "\n"]
    return ",".join(map(_format_cell, cells))
