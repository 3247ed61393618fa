"""Parse and format the names in a MindSpore dump: tensor file names, dtypes, operator names and scopes."""

import re
from functools import lru_cache
from typing import NamedTuple

PARAMETER_TYPE = "Parameter"
DEFAULT_FORMAT = "DefaultFormat"
MAX_FILE_NAME_BYTES = 255

DTYPE_NAMES = {
    name.lower(): name
    for name in (
        *("Bool", "BFloat16", "Float16", "Float32", "Float64", "Complex64", "Complex128"),
        *(f"{operator_type}{bits}" for operator_type in ("Int", "UInt") for bits in (8, 16, 32, 64)),
    )
}
"""Maps opscope's dtype names, which the device dump writers also use, to those that the CPU dump writer uses."""

STATISTIC_CATEGORIES = {
    "max": "Max Value",
    "min": "Min Value",
    "avg": "Avg Value",
    "count": "Count",
    "negative zero count": "Negative Zero Count",
    "positive zero count": "Positive Zero Count",
    "nan count": "NaN Count",
    "negative inf count": "Negative Inf Count",
    "positive inf count": "Positive Inf Count",
    "zero count": "Zero Count",
    "l2norm": "L2Norm Value",
    "md5": "MD5",
    "hash": "SHA1",
}
"""Maps each `statistic_category` value to its column. The negative and positive "zero counts" count elements below and
above zero.
"""

_TENSOR_FILE_PATTERN = re.compile(
    r"([^.]+)\.(.+)\.(\d{1,19})\.(\d{1,19})\.(\d{1,19})\.(input|output)\.(\d{1,9})\.(\w+)(?:\.(\w+))?\.npy", re.S
)
_FILE_NAME_ESCAPES = str.maketrans(dict.fromkeys("/\\. ", "_"))
_OPTIMIZER_TYPE_PATTERN = re.compile(r"(?:Sparse)?Apply.*|(?:Fused)?(?:Sparse)?(?:Lazy)?Adam.*|SGD|Lamb.*|LARSUpdate")
_WRAPPER_CELL_PATTERN = re.compile(
    r"(?:network|_?backbone|_network|net_with_loss)-(?:\w*(?:WithLoss|WithEval|TrainOneStep|Virtual)\w*)|_backbone-.*"
)


class TensorFileName(NamedTuple):
    type: str
    name: str
    task_id: int
    stream_id: int
    timestamp_us: int
    """Microseconds since the Unix epoch."""
    side: str
    slot: int
    format: str = DEFAULT_FORMAT
    dtype: str | None = None

    def __str__(self) -> str:
        return ".".join(str(part) for part in (*self, "npy") if part is not None)


def parse_tensor_file_name(file_name: str) -> TensorFileName | None:
    """Parse `file_name`, or return None. It is matched from the right, as an operator name may contain dots and
    digits.
    """
    match = _TENSOR_FILE_PATTERN.fullmatch(file_name)
    if match is None:
        return None
    operator_type, name, task_id, stream_id, timestamp_us, side, slot, layout, dtype = match.groups()
    return TensorFileName(
        operator_type, name, int(task_id), int(stream_id), int(timestamp_us), side, int(slot), layout, dtype
    )


@lru_cache(1 << 12)
def escape_for_file_name(name: str) -> str:
    """Replace slashes, backslashes, dots and spaces with `_`, as MindSpore does. This is not reversible."""
    return name.translate(_FILE_NAME_ESCAPES)


def strip_op_suffix(name: str) -> str:
    """Return `name` without its trailing `-opN`."""
    return re.sub(r"-op\d+$", "", name)


@lru_cache(1 << 16)
def parse_module_and_phase(name: str, operator_type: str) -> tuple[str | None, str | None]:
    """Return the module path and the phase from a full operator `name`. Each is None if a graph rewrite dropped its
    scope.
    """
    scopes = name.split("/")[:-1]
    phase = "backward" if "Gradients" in scopes else "forward" if "Default" in scopes else None
    cells = [scope for scope in scopes if "-" in scope and not re.match(r"grad[A-Z]|Grad_|recompute_", scope)]
    if _OPTIMIZER_TYPE_PATTERN.fullmatch(operator_type) or any(cell.startswith("optimizer-") for cell in cells):
        phase = "optimizer"
    # Parameter names also omit the cells that MindSpore wraps around a network.
    module_parts = [cell.rpartition("-")[0] for cell in cells if not _WRAPPER_CELL_PATTERN.fullmatch(cell)]
    return ".".join(module_parts) if "Default" in scopes else None, phase
