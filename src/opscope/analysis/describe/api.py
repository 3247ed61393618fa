"""The public `describe` function: build a descriptor from a run, a file or a parsed JSON document."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import msgspec

from opscope.analysis.describe import tbe_reader
from opscope.analysis.describe.descriptor import Descriptor
from opscope.errors import UsageError

if TYPE_CHECKING:
    from opscope.analysis.describe.kernel_inventory import KernelUsage
    from opscope.store.op_and_tensor import Op
    from opscope.store.run_reader import Run

    DescriptorSource = Run | Descriptor | Mapping[str, Any] | str | os.PathLike[str]

_MAX_FILE_BYTES = 64 << 20


def _encode_non_finite_constant(constant: str) -> dict[str, str]:
    """Convert the JSON constant `NaN`, `Infinity` or `-Infinity` to its strict JSON form, such as `{"float":
    "inf"}`.
    """
    return {"float": str(float(constant))}


def _parse_descriptor(document: Any, source_name: str) -> Descriptor:
    """Convert `document`, in opscope's or TBE's JSON, to a descriptor. Errors refer to it as `source_name`."""
    if not isinstance(document, Mapping):
        raise UsageError(f"{source_name} must hold one JSON object, the descriptor of one operator")
    if "binFileName" in document:
        raise UsageError(
            f"{source_name} is the result of a TBE compilation. The descriptor is the .info file beside it."
        )
    is_tbe = "job_content" in document or "op_list" in document
    try:
        descriptor = tbe_reader.parse_tbe_document(dict(document)) if is_tbe else msgspec.convert(document, Descriptor)
        descriptor.as_json()  # Raises if a value cannot be represented in JSON.
        return descriptor
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(f"{source_name} is not {'a TBE' if is_tbe else 'an opscope'} descriptor: {reason}") from error


def _read_descriptor_file(path: Path) -> Descriptor:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than 64 MiB, the size limit for a descriptor")
        return _parse_descriptor(json.loads(path.read_bytes(), parse_constant=_encode_non_finite_constant), str(path))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} as a descriptor in JSON: {error}") from error


def resolve_descriptor_or_run_operator(
    subject: "DescriptorSource", op: "Op | int | None", rank: int | None
) -> "Descriptor | tuple[Run, Op | None]":
    """Return the standalone descriptor in `subject`, or else the opened run and the operator that `op` and `rank`
    select.
    """
    is_file = isinstance(subject, str | os.PathLike) and Path(subject).expanduser().is_file()
    if is_file or isinstance(subject, Descriptor | Mapping):
        if op is not None or rank is not None:
            raise UsageError("a descriptor contains one operator: omit the operator id and rank")
        if isinstance(subject, Descriptor):
            return subject
        return (
            _parse_descriptor(subject, "the mapping")
            if isinstance(subject, Mapping)
            else _read_descriptor_file(Path(subject).expanduser())  # type: ignore[arg-type]
        )
    from opscope.formats.importer.api import open_run
    from opscope.store.op_and_tensor import Op

    run = open_run(subject)
    if isinstance(op, Op) and op.id is None:
        raise UsageError(
            f"{op.name or 'this'} is {'a weight' if op.type == 'parameter' else 'not a recorded operator'}"
        )
    if op is not None and (isinstance(op, bool) or not hasattr(op.id if isinstance(op, Op) else op, "__index__")):
        raise UsageError(f"op must be an operator id or an Op, not {op!r}")
    if op is None:
        return run, None
    return run, run.op(op.id or 0, op.rank) if isinstance(op, Op) else run.op(int(op), rank)


@overload
def describe(subject: "DescriptorSource", op: "Op | int", *, rank: int | None = None) -> Descriptor: ...
@overload
def describe(
    subject: "DescriptorSource", op: None = None, *, rank: int | None = None
) -> "Descriptor | list[KernelUsage]": ...
def describe(subject: "DescriptorSource", op: "Op | int | None" = None, *, rank: int | None = None) -> Any:
    """The descriptor of a run's operator, or of a file in opscope's or TBE's JSON.

    For a run and no `op`, its distinct kernels with their counts.
    """
    resolved = resolve_descriptor_or_run_operator(subject, op, rank)
    if isinstance(resolved, Descriptor):
        return resolved
    from opscope.analysis.describe.descriptor_builder import build_descriptor
    from opscope.analysis.describe.kernel_inventory import list_distinct_kernels

    run, recorded_op = resolved
    return build_descriptor(run, recorded_op) if recorded_op else list_distinct_kernels(run)
