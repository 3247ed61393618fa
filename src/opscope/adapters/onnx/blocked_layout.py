"""Convert to and from ONNX Runtime's blocked layout: NC1HWC0 in memory, declared as [N, padded C, H, W]."""

import numpy as np

from opscope.formats.device_layout_conversion import to_device, to_logical


def from_blocked_layout(blocked_array: np.ndarray, channel_count: int, block_size: int) -> np.ndarray:
    """Return `blocked_array` in NCHW order, without the padding channels."""
    batch_size, padded_channel_count, height, width = blocked_array.shape
    channel_count = min(channel_count, padded_channel_count)
    blocks = blocked_array.reshape(batch_size, padded_channel_count // block_size, height, width, block_size)[
        :, : -(-channel_count // block_size)
    ]
    return to_logical(blocks, "NC1HWC0", (batch_size, channel_count, height, width))


def to_blocked_layout(values: np.ndarray, channel_count: int, block_size: int) -> np.ndarray:
    """Return the NCHW array `values` in blocked order, with its channels padded to a multiple of `block_size`."""
    batch_size, _, height, width = values.shape
    return to_device(values, "NC1HWC0", block_size).reshape(
        batch_size, channel_count + -channel_count % block_size, height, width
    )
