"""Scan the outputs of collectives after they complete, since a collective returns early. Nothing here blocks on one."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opscope.adapters.pytorch.private_api import PROCESS_GROUP_STATE
from opscope.adapters.pytorch.tracing.call_parser import TorchCall
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver
from opscope.adapters.pytorch.tracing.weak_tensor_ref import WeakTensorRef
from opscope.recording.recorder import Recorder
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue

_MAX_PENDING_OUTPUTS = 1024


class _PendingCollectiveOutput(NamedTuple):
    tensor_ref: WeakTensorRef
    value: TensorValue
    work: Any
    """None for a functional collective, and for a synchronous or coalesced one under NCCL."""
    is_synchronous: bool


def _is_synchronous_collective(call: TorchCall) -> bool:
    """Return whether `call` is a synchronous collective outside a coalescing block.

    NCCL runs such a collective on the current stream. A coalescing block would defer it to the end of the block.
    """
    is_coalescing = bool(PROCESS_GROUP_STATE.resolve().pg_coalesce_state)
    return json.loads(call.row.arguments).get("async_op") is False and not is_coalescing


class PendingCollectives:
    """The outputs of collectives that have been started but not yet scanned."""

    def __init__(self, recorder: Recorder, tensor_resolver: TensorResolver) -> None:
        self._recorder, self._tensor_resolver = recorder, tensor_resolver
        self.outputs: list[_PendingCollectiveOutput] = []
        recorder.before_step_end_callbacks.insert(0, self.scan_completed_collective_outputs)

    def track_pending_collective_outputs(
        self, call: TorchCall, tensors: Sequence[torch.Tensor], return_value: Any
    ) -> None:
        handle = return_value[-1] if isinstance(return_value, tuple) and return_value else return_value
        work = torch.distributed.Work.unbox(handle) if isinstance(handle, torch.ScriptObject) else None
        if "world_size" not in self._recorder.writer.metadata and torch.distributed.is_initialized():
            self._recorder.writer.update_metadata(world_size=torch.distributed.get_world_size())
        is_synchronous = work is None and _is_synchronous_collective(call)
        for tensor in tensors:
            tensor_ref = self._tensor_resolver.resolve_tensor_to_storage_ref(tensor)
            value = self._recorder.dataflow.resolve_tensor_value_without_scan(tensor_ref)
            self.outputs.append(
                _PendingCollectiveOutput(WeakTensorRef(tensor, tensor_ref), value, work, is_synchronous)
            )
        del self.outputs[:-_MAX_PENDING_OUTPUTS]

    def scan_completed_collective_outputs(self, used_refs: Sequence[TensorRef] = ()) -> None:
        """Scan the outputs of completed collectives.

        An output that overlaps `used_refs` counts as complete: a correct program waits for it before using it.
        """
        # `is_completed` queries the device, which invalidates a CUDA graph capture.
        if self._tensor_resolver.active_captures:
            return
        still_pending = []
        for output in self.outputs:
            storage, view = output.tensor_ref.storage, output.tensor_ref.view
            is_used = any(
                used_ref.storage is storage and used_ref.view.overlaps_view(view) and used_ref.content
                for used_ref in used_refs
            )
            if not (is_used or output.is_synchronous or (output.work is not None and output.work.is_completed())):
                if output.tensor_ref.is_alive:
                    still_pending.append(output)
            elif output.value.scan_record is None and storage.current_values.get(view) is output.value:
                self._recorder.capture.scan_and_store_tensor_value(
                    output.value, output.tensor_ref.to_tensor_ref(self._tensor_resolver)
                )
        self.outputs = still_pending
