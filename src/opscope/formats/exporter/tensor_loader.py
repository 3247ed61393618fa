"""Load a tensor's elements and statistics for a format writer, and report those that are missing."""

from collections.abc import Container
from typing import Any

import numpy as np

from opscope.dtypes import DTYPES, get_array_dtype
from opscope.errors import RunError
from opscope.formats.exporter.export_entry_selection import ExportEntry, ExportSlot
from opscope.formats.exporter.export_result import ExportResult
from opscope.scan.record_format import COUNT_FIELDS, STATISTIC_FIELDS
from opscope.store.run_reader import Run

NUMPY_NATIVE_DTYPES = frozenset(name for name in DTYPES if not name.startswith(("bfloat", "float8", "complex32")))
_WIDENED_DTYPES = {
    name: "float32" if dtype.component_count == 1 else "complex64"
    for name, dtype in DTYPES.items()
    if dtype.is_float and dtype.itemsize < 4 * dtype.component_count
}


def _widen_dtype(values: np.ndarray, dtype: str) -> np.ndarray:
    if not values.dtype.names:
        return values.astype(dtype)
    widened = np.empty(values.shape, dtype)
    widened.real, widened.imag = values["real"], values["imag"]
    return widened


class ExportTensorLoader:
    """Loads the tensors of one rank, and records conversions and omissions in `result`."""

    def __init__(self, run: Run, rank: int, result: ExportResult) -> None:
        self._run, self._rank, self.result = run, rank, result

    def _try_load_elements(self, slot: ExportSlot) -> np.ndarray | str:
        """Return the elements of the tensor in `slot`, or the reason why they are unavailable."""
        row = slot.tensor
        try:
            return self._run.tensor(row["id"], self._rank).numpy()
        except RunError as error:
            if row["stored"]:
                return str(error).replace(f"tensor {row['id']}", "it").rstrip(".")
            return row["note"] or ("no operator read it" if row["nan"] is None else "only its statistics were kept")

    def record_slot_omitted_from_export(self, entry: ExportEntry, slot: ExportSlot, reason: str) -> None:
        self.result.leave_out(entry.format_tensor_slot_description(slot), reason)

    def load_elements(self, entry: ExportEntry, slot: ExportSlot) -> np.ndarray | None:
        """Return the elements of the tensor in `slot`, or report it as omitted and return None."""
        elements_or_reason = self._try_load_elements(slot)
        if isinstance(elements_or_reason, str):
            self.record_slot_omitted_from_export(entry, slot, elements_or_reason)
            return None
        return elements_or_reason

    def convert_to_supported_dtype(self, values: np.ndarray, supported_dtypes: Container[str]) -> np.ndarray:
        """Convert `values` losslessly to one of `supported_dtypes`, which must include all standard real dtypes."""
        dtype_name = get_array_dtype(values).name
        if dtype_name in supported_dtypes:
            return values
        if (widened_dtype := _WIDENED_DTYPES.get(dtype_name, dtype_name)) in supported_dtypes:
            self.result.convert(f"{dtype_name} to {widened_dtype}")
            return _widen_dtype(values, widened_dtype)
        component_dtype = DTYPES[dtype_name].component_name
        self.result.convert(f"{dtype_name} to {component_dtype}, with a last axis for the real and the imaginary part")
        return np.ascontiguousarray(values).reshape(-1).view(component_dtype).reshape(*values.shape, 2)

    def load_statistics(
        self, entry: ExportEntry, slot: ExportSlot, values: np.ndarray | None, report_missing: bool
    ) -> dict[str, Any] | None:
        """Return the tensor's row with its statistics, or None if they are unavailable.

        A view that no operator read was not scanned, so it is scanned now if the run contains its elements.
        """
        if slot.tensor["nan"] is not None:
            return slot.tensor
        elements = values if values is not None else self._try_load_elements(slot) if self._run.has_tensors else None
        if not isinstance(elements, np.ndarray):
            if report_missing:
                self.record_slot_omitted_from_export(entry, slot, slot.tensor["note"] or "no operator read it")
            return None
        from opscope.scan.cpu_scanner import compute_array_scan_record

        scan = compute_array_scan_record(elements)
        measures = {name: scan[name].item() for name in (*STATISTIC_FIELDS, *COUNT_FIELDS)}
        return slot.tensor | {name: value if value == value else None for name, value in measures.items()}
