"""Scan a tensor with the device implementation, and compare the result with the CPU kernel's."""

import contextlib

import numpy as np
import pytest
import torch

from opscope.adapters.pytorch.device.scan_launcher import DeviceScanLauncher
from opscope.adapters.pytorch.device.tensor_scan_without_triton import INTEGER_DTYPES_BY_SIZE
from opscope.adapters.pytorch.device.transfer_channel import TensorTransfer, TransferChannel
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import copy_to_host
from opscope.dtypes import DTYPES
from opscope.scan.cpu_scanner import compute_array_scan_record
from opscope.scan.device import partial_result_layout
from opscope.scan.device.partial_result_merge import merge_partials_into_scan_record
from opscope.scan.device.tensor_traversal import plan_strided_tensor_traversal
from opscope.scan.record_format import COUNT_FIELDS, SCAN_RECORD_DTYPE
from opscope.scan.shard_hash_and_sketch import compute_shard_global_hash_and_sketch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def scan_on_device(tensor, method, *position):
    dtype, records = DTYPES[str(tensor.dtype).removeprefix("torch.")], []
    layout = plan_strided_tensor_traversal(dtype.name, tensor.shape, tensor.stride(), *position)
    stream = torch.get_device_module(DEVICE).current_stream()
    channel = TransferChannel(DEVICE, stream, lambda event: event.synchronize(), contextlib.nullcontext)
    transfer = TensorTransfer(
        lambda rows, _: records.append(
            merge_partials_into_scan_record(
                rows, partial_result_layout.get_accumulation_float_itemsize(layout.component_dtype)
            )
        )
    )
    if layout.scalar_count:
        raw_elements = tensor.as_strided((layout.memory_span // dtype.component_count,), (1,)).view(
            INTEGER_DTYPES_BY_SIZE[layout.component_dtype.itemsize]
        )
        with np.errstate(all="ignore"):  # Triton's interpreter computes in NumPy.
            DeviceScanLauncher(channel, method, pytest.fail).launch_scan(
                raw_elements.to(DEVICE), layout, transfer.row_chunks
            )
    channel.append_transfer_to_open_batch(transfer)
    channel.submit_batch()
    channel.collect_batches(0)
    return np.frombuffer(records[0], SCAN_RECORD_DTYPE)[0]


def assert_scans_match(actual, expected):
    for name in ("hash", "min", "max", "mask_sketch", *COUNT_FIELDS):
        np.testing.assert_array_equal(actual[name], expected[name], name)
    for name in ("std", "mean_abs", "l2", "sketch_norm"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-323, err_msg=name)
    tolerance = 2e-6 * np.nan_to_num(expected["mean_abs"]) + 1e-323
    np.testing.assert_allclose(actual["mean"], expected["mean"], rtol=0, atol=tolerance)
    assert np.linalg.norm(actual["sketch"] - expected["sketch"]) < 1e-5


def assert_device_scan_matches_cpu(tensor, method, *position):
    values = copy_to_host(tensor)
    expected = compute_array_scan_record(values)
    if position:
        expected = np.frombuffer(
            compute_shard_global_hash_and_sketch(expected.tobytes(), values, *position), SCAN_RECORD_DTYPE
        )[0]
    assert_scans_match(scan_on_device(tensor, method, *position), expected)
