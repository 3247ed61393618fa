"""Select the scan method for a device, and launch scans and copies with Triton or PyTorch operators."""

import importlib.util
import os
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opscope.adapters.pytorch.device import tensor_scan_without_triton, transfer_channel
from opscope.adapters.pytorch.private_api import get_cuda_device_index, get_data_pointer
from opscope.dtypes import DType
from opscope.scan.device import partial_result_layout
from opscope.scan.device.tensor_traversal import TensorTraversal

if TYPE_CHECKING:
    from opscope.scan.device.kernel_launcher import KernelLauncher

SCAN_METHOD_VARIABLE = "OPSCOPE_DEVICE_SCAN"
SCAN_METHODS = ("triton", "operators", "host")
DEVICES_WITHOUT_FLOAT64 = ("mps",)
# Up to these element counts it is cheaper to transfer the elements and scan them on the host.
MAX_HOST_SCAN_LENGTHS = {"triton": 1 << 12, "operators": 1 << 18}
_MAX_TRITON_COPY_BYTES, _MAX_VECTOR_LOAD_BYTES = 1 << 20, 32


def select_scan_method(device: torch.device, add_note: Callable[[str], None]) -> str:
    if (requested_method := os.environ.get(SCAN_METHOD_VARIABLE, "").lower()) in SCAN_METHODS:
        return requested_method
    if requested_method:
        add_note(f"{SCAN_METHOD_VARIABLE} was ignored: it must be one of {', '.join(SCAN_METHODS)}.")
    return "triton" if device.type == "cuda" and importlib.util.find_spec("triton") else "operators"


def _view_storage_as_integers(tensor: Tensor, traversal: TensorTraversal) -> Tensor:
    """Return the storage range that `traversal` covers as a flat integer tensor."""
    element_count = traversal.memory_span * traversal.component_dtype.itemsize // tensor.itemsize
    return (
        tensor.detach()
        .as_strided((element_count,), (1,))
        .view(tensor_scan_without_triton.INTEGER_DTYPES_BY_SIZE[traversal.component_dtype.itemsize])
    )


class DeviceScanLauncher:
    """Transfers tensors on one stream, as scan rows or as raw elements. Only a tensor's start address is used."""

    def __init__(
        self, device_channel: transfer_channel.TransferChannel, method: str, add_note: Callable[[str], None]
    ) -> None:
        self.channel, self._method, self._add_note = device_channel, method, add_note
        self._tables: dict[str, tuple[Tensor, Tensor, int]] = {}
        self._stream = getattr(device_channel.stream, "cuda_stream", 0)
        self._cuda_device_index = device_channel.device.index if device_channel.device.type == "cuda" else None
        # A compiled kernel is loaded for one device, so this cache is per instance.
        self._get_cached_launch = lru_cache(1 << 14)(_create_scan_or_copy_launcher)

    def can_scan_on_device(self, traversal: TensorTraversal) -> bool:
        return (
            partial_result_layout.get_accumulation_float_itemsize(traversal.component_dtype) == 4
            or self.channel.device.type not in DEVICES_WITHOUT_FLOAT64
        )

    def is_device_scan_faster(self, traversal: TensorTraversal) -> bool:
        return traversal.scalar_count > MAX_HOST_SCAN_LENGTHS[self._method]

    def _get_or_upload_scan_lookup_table(self, component_dtype: DType) -> tuple[Tensor, Tensor, int]:
        """Return the host table, its device copy and the copy's address. The host table must outlive the asynchronous
        copy.
        """
        if component_dtype.name not in self._tables:
            with self.channel.suppress_dispatch():
                host_table = torch.from_numpy(partial_result_layout.build_hash_key_and_decode_table(component_dtype))
                table = host_table.to(self.channel.device, non_blocking=True)
            self._tables[component_dtype.name] = host_table, table, get_data_pointer(table)
        return self._tables[component_dtype.name]

    def launch_scan(self, tensor: Tensor, traversal: TensorTraversal, chunks: transfer_channel.ByteChunks) -> None:
        """Scan `tensor` on the device, and transfer the resulting rows to `chunks`."""
        (_, table, table_address), address = (
            self._get_or_upload_scan_lookup_table(traversal.component_dtype),
            get_data_pointer(tensor),
        )
        if not self._try_triton_launch((traversal, address % _MAX_VECTOR_LOAD_BYTES), chunks, address, table_address):
            with self.channel.suppress_dispatch():
                for fields in tensor_scan_without_triton.iter_partial_scan_results(
                    _view_storage_as_integers(tensor, traversal), traversal, table
                ):
                    self.channel.copy_tensor_to_staging_buffer(chunks, fields)

    def send_raw_elements_to_host(
        self, tensor: Tensor, traversal: TensorTraversal, chunks: transfer_channel.ByteChunks
    ) -> None:
        byte_count = traversal.memory_span * traversal.component_dtype.itemsize
        if byte_count > _MAX_TRITON_COPY_BYTES or not self._try_triton_launch(
            byte_count, chunks, get_data_pointer(tensor)
        ):
            with self.channel.suppress_dispatch():
                self.channel.copy_tensor_to_staging_buffer(chunks, _view_storage_as_integers(tensor, traversal))

    def _try_triton_launch(
        self, job: tuple[TensorTraversal, int] | int, chunks: transfer_channel.ByteChunks, *source_addresses: int
    ) -> bool:
        """Return whether `job` was launched with Triton."""
        if self._method != "triton":
            return False
        try:
            launch = self._get_cached_launch(job)
        except Exception as error:
            return self._disable_triton(error)
        if launch is None:
            return False
        if launch.output_bytes <= transfer_channel.BATCH_BYTES:
            if not (
                is_launched := self._launch_triton_kernel_on_device(
                    launch, *source_addresses, self.channel.reserve_bytes(chunks, launch.output_bytes)
                )
            ):
                self.channel.cancel_last_staging_reservation()
            return is_launched
        with self.channel.suppress_dispatch():
            target = torch.empty(launch.output_bytes, dtype=torch.uint8, device=self.channel.device)
            if is_launched := self._launch_triton_kernel_on_device(launch, *source_addresses, get_data_pointer(target)):
                self.channel.copy_tensor_to_staging_buffer(chunks, target)
        return is_launched

    def _launch_triton_kernel_on_device(self, launch: "KernelLauncher", *addresses: int) -> bool:
        try:
            if self._cuda_device_index is None or self._cuda_device_index == get_cuda_device_index():
                launch(self._stream, *addresses)
            else:
                with self.channel.suppress_dispatch():
                    launch(self._stream, *addresses)
        except Exception as error:
            return self._disable_triton(error)
        return True

    def _disable_triton(self, error: Exception) -> bool:
        """Fall back to PyTorch operators and return False. Triton needs a C compiler, a cache directory and a supported
        GPU.
        """
        self._method = "operators"
        self._add_note(
            f"Triton failed on {self.channel.device}, so plain operators scan there: {format_error_summary(error)}"
        )
        return False


def _create_scan_or_copy_launcher(job: tuple[TensorTraversal, int] | int) -> "KernelLauncher | None":
    """Return the launch for `job`: a traversal and an address remainder for a scan, or a byte count for a copy."""
    from opscope.scan.device import kernel_launcher

    return (
        kernel_launcher.create_copy_launcher(job)
        if isinstance(job, int)
        else kernel_launcher.create_scan_launcher(*job, torch.version.hip is None)
    )


def format_error_summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
