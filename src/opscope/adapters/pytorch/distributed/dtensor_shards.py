"""Record the position of each DTensor shard in its global tensor. A DTensor operator is recorded as its local
operators.
"""

from functools import lru_cache
from typing import Any

import torch

from opscope.adapters.pytorch.private_api import COMPUTE_SHARD_SHAPE_AND_OFFSET
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver
from opscope.recording.recorder import Recorder
from opscope.recording.scan_future import ShardPosition
from opscope.store.stride_arithmetic import compute_row_major_strides

DISTRIBUTED_WRAPPER_TYPES = ("DTensor", "AsyncCollectiveTensor")
"""Tensor subclasses that dispatch operators and collectives on their inner tensors, all of which must be recorded."""


def is_dtensor(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


@lru_cache(1 << 12)
def _compute_shard_position(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> ShardPosition | None:
    """Return the shard's element offset in the global tensor and the global strides, or None unless it is one
    rectangular slice.
    """
    from torch.distributed.tensor import Replicate, Shard

    # FSDP over tensor parallelism shards one axis twice, but each rank still holds one contiguous range of it.
    placement_types = {type(placement).__name__ for placement in placements}
    if not placement_types <= {Replicate.__name__, Shard.__name__, "_StridedShard"} or placement_types == {
        Replicate.__name__
    }:
        return None
    if "_StridedShard" in placement_types and Shard.__name__ not in placement_types:
        return None
    strides = tuple(compute_row_major_strides(shape))
    _, offsets = COMPUTE_SHARD_SHAPE_AND_OFFSET.resolve()(shape, mesh, placements)
    return ShardPosition(sum(offset * stride for offset, stride in zip(offsets, strides, strict=True)), strides)


def record_shard_position(recorder: Recorder, tensor_resolver: TensorResolver, tensor: Any) -> None:
    position = _compute_shard_position(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    tensor_ref = tensor_resolver.resolve_tensor_to_storage_ref(tensor._local_tensor)
    if position and tensor_ref.content is not None and recorder.dataflow.has_value_in_current_epoch(tensor_ref):
        recorder.dataflow.record_shard_position(tensor_ref, position.first_position, position.strides)
