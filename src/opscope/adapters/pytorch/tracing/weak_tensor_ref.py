"""A reference to a tensor's memory that keeps neither the tensor nor its storage alive."""

import contextlib
import weakref

import torch

from opscope.adapters.pytorch.private_api import (
    disable_function_transforms,
    disable_torch_dispatch,
    disable_torch_function,
    is_jit_tracing,
)
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import (
    DeviceTensorContent,
    TensorResolver,
    suspend_jit_tracing,
)
from opscope.recording.tensor_storage_and_view_types import TensorRef


class WeakTensorRef:
    """Refers weakly to the storage, because a view is often temporary and `swap_tensors` rejects a weakly referenced
    tensor.
    """

    __slots__ = ("_device", "_dtype", "_is_on_host", "_owner", "storage", "view")

    def __init__(self, tensor: torch.Tensor, tensor_ref: TensorRef) -> None:
        self.storage, self.view, content = tensor_ref.storage, tensor_ref.view, tensor_ref.content
        self._is_on_host = type(content) is int
        is_plain = self._is_on_host or (type(content) is DeviceTensorContent and not self.view.layout.row.note)
        with disable_torch_function():
            self._dtype, self._device = tensor.dtype, tensor.device
            has_storage = is_plain and not hasattr(tensor, "__tensor_flatten__")
            self._owner = weakref.ref(tensor.untyped_storage() if has_storage else tensor)

    @property
    def is_alive(self) -> bool:
        return self._owner() is not None

    def to_tensor_ref(self, tensor_resolver: TensorResolver) -> TensorRef:
        """Return a `TensorRef` with the current address. Its content is None if the storage has been freed."""
        owner, view = self._owner(), self.view
        if isinstance(owner, torch.Tensor):
            return TensorRef(self.storage, view, tensor_resolver.resolve_tensor_to_storage_ref(owner).content)
        if owner is None or owner.nbytes() < view.end:  # FSDP frees a tensor by resizing its storage.
            return TensorRef(self.storage, view, None)
        if self._is_on_host:
            return TensorRef(self.storage, view, owner.data_ptr() + view.start)
        layout = view.layout
        tracing = suspend_jit_tracing() if is_jit_tracing() else contextlib.nullcontext()
        with (
            tracing,
            disable_torch_dispatch(),
            disable_torch_function(),
            disable_function_transforms(),
        ):
            tensor = torch.empty(0, dtype=self._dtype, device=self._device)
            tensor.set_(owner, view.start // layout.itemsize, layout.row.shape, layout.row.strides)
        return TensorRef(self.storage, view, tensor_resolver.resolve_tensor_to_storage_ref(tensor).content)
