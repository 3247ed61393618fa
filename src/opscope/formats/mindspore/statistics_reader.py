"""Read MindSpore's statistic.csv, with the fixed columns of old releases or the configured columns of recent ones."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.formats.mindspore.csv_reader import read_csv_rows
from opscope.formats.mindspore.dump_names import STATISTIC_CATEGORIES, TensorFileName
from opscope.recording.dump_item_types import TensorStatistics
from opscope.text.plurals_and_suggestions import format_count, pluralize_noun

STATISTICS_FILE = "statistic.csv"
STATISTICS_DIGITS = 6
KEY_COLUMNS = (
    "Op Type",
    "Op Name",
    "Task ID",
    "Stream ID",
    "Timestamp",
    "IO",
    "Slot",
    "Data Size",
    "Data Type",
    "Shape",
)

_MEASURE_BY_CATEGORY = {"max": "max", "min": "min", "avg": "mean", "l2norm": "l2"}
_COUNT_BY_CATEGORY = {
    "negative zero count": "negatives",
    "nan count": "nan",
    "negative inf count": "neg_inf",
    "positive inf count": "pos_inf",
    "zero count": "zeros",
}
_NOT_COUNTED_NOTE = "its NaN and Inf were not counted: 1 stands for some"
_NUMBER_PATTERN = re.compile(r"(?:value=\s*\[?\s*|^)([-+]?(?:nan|inf|\d[\d.,]*(?:e[-+]?\d+)?|\.\d+))\s*\]?\)?$", re.I)


@lru_cache(1 << 8)
def _normalize_column_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _parse_number(cell: str) -> float | None:
    """Parse `cell`, accepting a device's tensor notation and a spreadsheet's decimal comma. Return None if it is
    empty.
    """
    if cell.lower() in ("", "null", "true", "false"):
        return {"true": 1.0, "false": 0.0}.get(cell.lower())
    if not (match := _NUMBER_PATTERN.search(cell)):
        raise ValueError(f"{cell[:80]!r} is not a number")
    return float(match[1].replace(",", "."))


@lru_cache(1 << 10)  # Most cells are 0, or one of a few sizes.
def _parse_integer(cell: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}(\.0*)?", cell):
        hint = ". A spreadsheet may have rounded it" * ("e+" in cell.lower())
        raise ValueError(f"{cell[:80]!r} is not a non-negative integer{hint}")
    return int(cell.partition(".")[0])


def _parse_statistics_columns(row: dict[str, str], element_count: int) -> tuple[dict[str, float], str | None]:
    cells = {category: row.get(_normalize_column_title(title), "") for category, title in STATISTIC_CATEGORIES.items()}
    measures = {
        name: value for key, name in _MEASURE_BY_CATEGORY.items() if (value := _parse_number(cells[key])) is not None
    }
    counts = {
        name: _parse_integer(cells[key])
        for key, name in _COUNT_BY_CATEGORY.items()
        if cells[key].lower() not in ("", "null")
    }
    return infer_non_finite_counts(measures, counts, element_count)


def infer_non_finite_counts(
    measures: dict[str, float], counts: dict[str, int], element_count: int
) -> tuple[dict[str, float], str | None]:
    """Return the finite `measures` merged with `counts`, and a note if a count had to be inferred.

    In recent MindSpore releases and in msprobe, a NaN or Inf makes the measures non-finite. That shows only that at
    least one exists, so a missing count is set to 1.
    """
    if element_count and not measures.keys() & {"min", "max"} and not math.isfinite(measures.get("mean", 0.0)):
        measures = measures | {"max" if measures["mean"] > 0 else "min": measures["mean"]}
    is_present_by_kind = {
        "nan": any(math.isnan(measures.get(name, 0.0)) for name in ("max", "min", "l2")),
        "pos_inf": measures.get("max") == math.inf,
        "neg_inf": measures.get("min") == -math.inf,
    }
    inferred_counts = {name: 1 for name, is_present in is_present_by_kind.items() if is_present and name not in counts}
    finite_measures = {name: value for name, value in measures.items() if math.isfinite(value)}
    if (
        "l2" in finite_measures
        and "mean" in finite_measures
        and element_count
        and finite_measures["l2"] < 1e150 > abs(finite_measures["mean"])
    ):
        finite_measures["std"] = math.sqrt(
            max(finite_measures["l2"] ** 2 / element_count - finite_measures["mean"] ** 2, 0.0)
        )
    return finite_measures | counts | inferred_counts, _NOT_COUNTED_NOTE if inferred_counts else None


def _parse_statistics_csv_row(
    row: dict[str, str], row_index: int
) -> tuple[TensorFileName, TensorStatistics, str | None]:
    side, dtype = row["io"].lower(), row["datatype"].lower()
    if side not in ("input", "output"):
        raise ValueError(f"IO is {side[:80]!r}, and not input or output")
    if not re.fullmatch(r"[(\[]?[\d\s,;]{0,700}[)\]]?|-\d{1,18}", row["shape"]):  # A spreadsheet reads (4) as -4.
        raise ValueError(f"{row['shape'][:80]!r} is not a shape")
    shape = tuple(map(int, re.findall(r"\d+", row["shape"])))
    if math.prod(filter(None, shape)) >= 1 << 58:
        raise ValueError("the shape has too many elements")
    measures, note = _parse_statistics_columns(row, math.prod(shape))
    task_and_stream_ids = [_parse_integer(row.get(column) or "0") for column in ("taskid", "streamid")]
    # A spreadsheet rounds timestamps. The row order is then used instead.
    timestamp_us = int(cell) if re.fullmatch(r"[0-9]{1,16}", cell := row.get("timestamp", "")) else row_index
    name = TensorFileName(
        row["optype"],
        row["opname"],
        *task_and_stream_ids,  # type: ignore[arg-type]
        timestamp_us,
        side,
        _parse_integer(row["slot"]),  # type: ignore[call-arg]
    )
    return name, TensorStatistics(dtype if dtype in DTYPES else "unknown", shape, measures), note


def read_statistics_csv(file: Path) -> Iterator[tuple[TensorFileName, TensorStatistics, str | None]]:
    """Yield the name and statistics of each tensor in `file`, with an optional note about the statistics."""
    rows = read_csv_rows(file)
    header = list(map(_normalize_column_title, next(rows, [])))
    required_titles = ("Op Type", "Op Name", "IO", "Slot", "Data Type", "Shape")
    if header and (
        missing_titles := [title for title in required_titles if _normalize_column_title(title) not in header]
    ):
        raise DumpError(f"{file} lacks the {pluralize_noun(len(missing_titles), 'column')} {', '.join(missing_titles)}")
    column_count = max((row_index + 1 for row_index, title in enumerate(header) if title), default=0)
    for row_index, cells in enumerate(rows):
        try:
            if len(cells) < column_count or any(cells[column_count:]):
                raise ValueError(f"it has {format_count(len(cells), 'field')}, and the header {column_count}")
            if _normalize_column_title(cells[0]) != header[0]:  # Concatenated files repeat the header row.
                yield _parse_statistics_csv_row(dict(zip(header, cells, strict=False)), row_index)
        except ValueError as error:
            raise DumpError(f"cannot read row {row_index + 2} of {file}: {error}") from error
