"""The schemas of a run's tables, and the values of their enumerated columns."""

from typing import NamedTuple

import pyarrow as pa

from opscope.dtypes import LOW_PRECISION_DTYPES
from opscope.operators.operator_spec import OperatorKind
from opscope.scan.record_format import COUNT_FIELDS, MASK_BUCKETS, SKETCH_BUCKETS, STATISTIC_FIELDS

ORIGINS = ("output", "view", "external", "assembled", "changed", "carried", "unrecorded", "shard")
OUTPUT, VIEW, EXTERNAL, ASSEMBLED, CHANGED, CARRIED, UNRECORDED, SHARD = range(len(ORIGINS))

WEIGHT_ROLES = ("parameter", "buffer", "state")
NAME_ROLES = (*WEIGHT_ROLES, "gradient", "value")

UNDEFINED_OBSERVATION_ERROR = 1e300
"""The stored `observation_error` of outputs that differ in shape, dtype or NaN/Inf pattern. JSON has no Inf."""

CHECK_MEASURES = (
    "error",
    "peak",
    "allowed",
    "epsilon",
    "largest",
    *(f"underflow_{name}" for name in LOW_PRECISION_DTYPES),
)


class CallRow(NamedTuple):
    """The columns of `ops` that describe the call. The field names are column names."""

    type: str
    overload: str | None
    kind: OperatorKind
    arguments: str
    unread: tuple[int, ...]


class CallSite(NamedTuple):
    """The columns of `ops` that locate an operator in the model and the source code."""

    model: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    library_file: str | None = None
    library_line: int | None = None
    library_source: str | None = None


class GraphNodeRow(NamedTuple):
    """The columns of `ops` that identify an operator's node and kernel in a graph."""

    name: str | None = None
    fused: tuple[str, ...] | None = None
    kernel: str | None = None
    graph: str | None = None
    iteration: int | None = None


class ExecutionContextRow(NamedTuple):
    """The columns of `ops` that describe the phase, thread and settings of the execution."""

    phase: str
    thread: str | None = None
    settings: str | None = None
    device_stream: int | None = None


class LayoutRow(NamedTuple):
    """The columns of `values` that describe a tensor's dtype, layout and device."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    note: str | None


class AnnotationRow(NamedTuple):
    """The columns of `marks` that give a value's role, name and source location."""

    role: str
    name: str | None = None
    file: str | None = None
    line: int | None = None


_INT, _TEXT, _INT_LIST = pa.int64(), pa.string(), pa.list_(pa.int64())


def _make_table_schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema([("rank", _INT), *columns.items()])


TABLE_SCHEMAS = {
    "ops": _make_table_schema(
        id=_INT, step=_INT, phase=_TEXT, type=_TEXT, overload=_TEXT, kind=_TEXT, name=_TEXT,
        model=_TEXT, module=_TEXT, file=_TEXT, line=_INT, source=_TEXT,
        library_file=_TEXT, library_line=_INT, library_source=_TEXT,
        inputs=_INT_LIST, outputs=_INT_LIST, unread=_INT_LIST, arguments=_TEXT, forward=_INT, random_state=_INT,
        fused=pa.list_(_TEXT), kernel=_TEXT, graph=_TEXT, iteration=_INT,
        thread=_TEXT, settings=_TEXT, device_stream=_INT, start_ns=_INT, duration_ns=_INT,
    ),
    "values": _make_table_schema(
        id=_INT, step=_INT, op=_INT, slot=_INT, origin=_TEXT, sources=_INT_LIST,
        dtype=_TEXT, shape=_INT_LIST, strides=_INT_LIST, device=_TEXT, storage=_INT, offset=_INT,
        scan=_INT, transposed=pa.bool_(), note=_TEXT,
    ),
    "scans": _make_table_schema(
        id=_INT, **dict.fromkeys(STATISTIC_FIELDS, pa.float64()), **dict.fromkeys(COUNT_FIELDS, _INT), hash=pa.uint64(),
        sketch=pa.binary(4 * SKETCH_BUCKETS), mask_sketch=pa.binary(4 * MASK_BUCKETS),
        data=_TEXT, file=_INT, position=_INT,
    ),
    "marks": _make_table_schema(value=_INT, step=_INT, after=_INT, role=_TEXT, name=_TEXT, file=_TEXT, line=_INT),
    "steps": _make_table_schema(step=_INT, ended_by=_TEXT, end_ns=_INT),
    "checks": _make_table_schema(op=_INT, slot=_INT, **dict.fromkeys(CHECK_MEASURES, pa.float64())),
}  # fmt: skip

OPTIONAL_COLUMNS = {"ops": ("library_source",)}
"""The text columns that runs of earlier releases lack, by table. They read as null."""

DATA_LAYOUTS = (None, "strided", "packed", "source")
NO_DATA, STRIDED, PACKED, IN_SOURCE = range(len(DATA_LAYOUTS))
STEP_END_REASONS = ("optimizer", "scaled", "skipped", "model", "manual")
MAX_CONSECUTIVE_SKIPPED_STEPS = 24
"""A GradScaler halves its scale at each skipped step, so an overflow due to the scale ends well before this many."""
