"""Load the elements of a stored tensor. A view has no stored bytes, and is sliced from its base tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from opscope.dtypes import DTYPES
from opscope.errors import RunError
from opscope.store import stride_arithmetic
from opscope.store.local_and_remote_paths import StorageLocation, read_byte_range
from opscope.store.op_and_tensor import Tensor


class TensorDataSource(Protocol):
    """The methods of `Run` that loading a tensor needs."""

    @property
    def omits_weights(self) -> bool: ...
    def tensor(self, id: int, rank: int | None = None) -> Tensor: ...
    def find_stored_scan(self, tensor: Tensor) -> tuple[dict[str, Any], StorageLocation] | None: ...
    def find_saved_file(self, tensor: Tensor) -> StorageLocation | None: ...


def compute_byte_span(tensor: Tensor) -> int:
    """Return the number of bytes from the start of the tensor's first element to the end of its last."""
    return stride_arithmetic.compute_storage_span_in_elements(tensor.shape, tensor.strides) * (
        DTYPES[tensor.dtype].itemsize if tensor.dtype in DTYPES else 1
    )


def _view_buffer_as_array(buffer: Any, offset: int, tensor: Tensor, strides: Sequence[int] | None) -> np.ndarray:
    dtype = DTYPES[tensor.dtype].numpy_dtype
    if not tensor.size:
        return np.empty(tensor.shape, dtype)
    return np.ndarray(tensor.shape, dtype, buffer, offset, strides and [stride * dtype.itemsize for stride in strides])


def _read_array_from_file(
    file: StorageLocation, offset: int, tensor: Tensor, strides: Sequence[int] | None
) -> np.ndarray:
    byte_count = (
        stride_arithmetic.compute_storage_span_in_elements(tensor.shape, strides) if strides else tensor.size
    ) * DTYPES[tensor.dtype].numpy_dtype.itemsize
    return _view_buffer_as_array(tensor.size and read_byte_range(file, offset, byte_count), 0, tensor, strides)


def _load_stored_elements(run: TensorDataSource, tensor: Tensor) -> np.ndarray | None:
    """Return the elements stored for the scan of `tensor` or saved by a hit, or None if there are none."""
    stored_scan = run.find_stored_scan(tensor)
    if stored_scan is None:
        saved_file = run.find_saved_file(tensor)
        return _read_array_from_file(saved_file, 0, tensor, None) if saved_file else None
    (scan, file), scanned_tensor = stored_scan, run.tensor(tensor.scan, tensor.rank)
    strides = scanned_tensor.strides if scan["data"] == "strided" else None
    values = _read_array_from_file(file, scan["position"], scanned_tensor, strides)
    return values.reshape(tensor.shape[::-1]).T if tensor.transposed else values.reshape(tensor.shape)


def _verify_tensor_content_hash(tensor: Tensor, values: np.ndarray, run: TensorDataSource) -> None:
    from opscope.scan.cpu_scanner import compute_array_scan_record

    stats = run.tensor(tensor.scan, tensor.rank).stats
    if stats and compute_array_scan_record(values.T if tensor.transposed else values)["hash"] != stats.hash:
        raise ValueError("its bytes do not match their hash")


def _slice_from_base_tensor(run: TensorDataSource, tensor: Tensor, verify: bool) -> np.ndarray | None:
    base = tensor
    while base.origin in ("view", "assembled") and len(base.sources) == 1 and base.sources[0] < base.id:
        base = run.tensor(base.sources[0], base.rank)
        start = tensor.offset - base.offset
        values = (
            _load_stored_elements(run, base)
            if start >= 0 and start + compute_byte_span(tensor) <= compute_byte_span(base)
            else None
        )
        if values is None or base.note or not stride_arithmetic.is_dense(base.shape, base.strides):
            continue
        if verify and tensor.stats is None:
            _verify_tensor_content_hash(base, values, run)
        in_memory_order = values.transpose(np.argsort(base.strides, kind="stable")[::-1]).reshape(-1)
        return _view_buffer_as_array(in_memory_order.view(np.uint8), start, tensor, tensor.strides)
    return None


def load_elements(
    run: TensorDataSource, tensor: Tensor, verify: bool, read_external: Callable[[], np.ndarray] | None = None
) -> np.ndarray:
    """Return the elements of `tensor` as a read-only array. `read_external` reads them from another tool's file."""
    if not tensor.size and tensor.dtype in DTYPES:  # An empty tensor is fully determined by its shape.
        return np.broadcast_to(np.empty((), DTYPES[tensor.dtype].numpy_dtype), tensor.shape)
    try:
        values = read_external() if read_external else None
        if values is None and tensor.dtype in DTYPES:
            values = _load_stored_elements(run, tensor)
            # The elements of a lazy conjugate or negation differ from the contents of its storage.
            if values is None and not tensor.note:
                values = _slice_from_base_tensor(run, tensor, verify)
        if values is not None and verify:
            _verify_tensor_content_hash(tensor, values, run)
    except (OSError, ValueError, TypeError) as error:
        raise RunError(f"tensor {tensor.id} is damaged: {error}") from error
    if values is None:
        reason = tensor.note or ("no operator read it" if tensor.stats is None else "only its statistics were kept")
        raise RunError(
            f"the run does not hold the elements of tensor {tensor.id}: {reason}. "
            + (
                "It was recorded with --no-weights, which stores only activations and their gradients."
                if run.omits_weights
                else "Elements are kept under --tensors (tensors=True), within the size limits."
            )
        )
    values.flags.writeable = False
    return values
