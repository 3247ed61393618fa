"""Resolve a PyTorch tensor to a `TensorRef`, without modifying the tensor or keeping it alive."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from opscope.adapters.pytorch.private_api import (
    DispatchKey,
    disable_current_modes,
    disable_torch_dispatch,
    disable_torch_function,
    get_data_pointer,
    get_jit_tracing_state,
    get_tensor_dispatch_keys,
    is_jit_tracing,
    is_transform_wrapper,
    set_jit_tracing_state,
    view_as_numpy,
)
from opscope.dtypes import DTYPES
from opscope.recording.tensor_storage_and_view_types import Storage, StorageView, TensorLayout, TensorRef
from opscope.store.stride_arithmetic import compute_row_major_strides
from opscope.store.tensor_note_codes import format_unreadable_tensor_note

HOST_READABLE_DEVICES = ("cpu",)
_MAX_CACHED_VIEWS = 1 << 14
_DTYPE_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_get_tensor_traits = attrgetter("dtype", "shape", "is_cpu")
_get_cached_layout = lru_cache(_MAX_CACHED_VIEWS)(TensorLayout)


class _StorageWeakRef(weakref.ref[Any]):
    __slots__ = ("key", "storage")
    key: int
    storage: Storage


def copy_to_host(tensor: torch.Tensor) -> np.ndarray:
    with disable_torch_dispatch(), disable_torch_function():
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        data_bytes = view_as_numpy(copy.view(-1).view(torch.uint8))
    return data_bytes.view(DTYPES[_DTYPE_NAMES[tensor.dtype]].numpy_dtype).reshape(tensor.shape)


@contextmanager
def suspend_jit_tracing() -> Iterator[None]:
    """Suspend `torch.jit.trace`, which would record opscope's operators and return sizes as tensors."""
    tracing_state = get_jit_tracing_state()
    set_jit_tracing_state(None)
    try:
        yield
    finally:
        set_jit_tracing_state(tracing_state)


class DeviceTensorContent:
    """The content of a tensor that can be scanned on its device. Calling it copies the tensor to the host."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __call__(self) -> np.ndarray:
        return copy_to_host(self.tensor)


def _get_host_address_or_copy_function(tensor: torch.Tensor, note: str | None) -> int | Callable[[], np.ndarray]:
    """Return the address of `tensor` if the host can read it directly, or else a callable that copies it."""
    if tensor.device.type not in HOST_READABLE_DEVICES:
        return DeviceTensorContent(tensor)
    return partial(copy_to_host, tensor) if note else get_data_pointer(tensor)


def _extract_strided_values(tensor: Any) -> tuple[torch.Tensor, str]:
    """Return a strided tensor with the values of the non-strided `tensor`, and a note that describes them."""
    if hasattr(tensor, "__tensor_flatten__"):
        names = [name for name in tensor.__tensor_flatten__()[0] if isinstance(getattr(tensor, name), torch.Tensor)]
        name = max(names, key=lambda name: (getattr(tensor, name).is_floating_point(), getattr(tensor, name).numel()))
        return getattr(tensor, name), f"{type(tensor).__name__}: its {name}"
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype), "zeros without memory"
    if tensor.is_quantized:
        return tensor.dequantize(), f"{str(tensor.dtype).removeprefix('torch.')}, dequantised"
    if tensor.is_mkldnn:
        return tensor.to_dense(), "mkldnn, made dense"
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()]), "nested: its parts, joined"
    note = f"{str(tensor.layout).removeprefix('torch.')} of shape {list(tensor.shape)}: its stored values"
    return tensor._values() if tensor.is_sparse else tensor.values(), note


class TensorResolver:
    """Maps tensors to storages and views, and caches both."""

    def __init__(self, first_id: int = 0) -> None:
        self._storage_refs: dict[int, _StorageWeakRef] = {}
        self._views: dict[tuple[Any, ...], StorageView] = {}
        self._host_views: dict[tuple[Any, ...], StorageView] = {}
        self._device_views: dict[tuple[Any, ...], StorageView] = {}
        self.active_captures: set[int] = set()
        """The ids of the CUDA graphs that any thread is capturing."""
        self._storage_ids = itertools.count(first_id)
        storage_refs = self._storage_refs
        self._remove_storage_ref = lambda reference: storage_refs.pop(reference.key, None)

    def iter_live_storages(self) -> Iterator[Storage]:
        return (reference.storage for reference in list(self._storage_refs.values()))

    def _track_storage(self, owner: object) -> _StorageWeakRef:
        reference = self._storage_refs[id(owner)] = _StorageWeakRef(owner, self._remove_storage_ref)
        reference.key, reference.storage = id(owner), Storage(next(self._storage_ids))
        return reference

    def _get_or_create_storage_view(
        self, dtype: torch.dtype, shape: Any, strides: Any, offset: int, device: Any, note: Any
    ) -> StorageView:
        if len(self._views) > _MAX_CACHED_VIEWS:
            self._views.clear()
            self._host_views.clear()
            self._device_views.clear()
        key = (dtype, shape, strides, offset, str(device), note)
        if key not in self._views:
            name = _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")
            note = note if dtype in _DTYPE_NAMES else format_unreadable_tensor_note("its element type is unknown")
            layout = _get_cached_layout(name, tuple(shape), strides, str(device), note)
            self._views[key] = StorageView(layout, offset * layout.itemsize)
        return self._views[key]

    def resolve_tensor_to_storage_ref(self, tensor: torch.Tensor) -> TensorRef:
        if type(tensor) not in _PLAIN_TENSOR_TYPES:
            return self._resolve_tensor_ref_slow_path(tensor)
        try:
            key = (_get_tensor_traits(tensor), tensor.stride(), tensor.storage_offset(), tensor.is_neg())
            storage, address = tensor.untyped_storage(), get_data_pointer(tensor)
        except RuntimeError:
            return self._resolve_tensor_ref_slow_path(tensor)
        view = self._host_views.get(key)
        if view is None or not address or view.end > storage.nbytes():
            return self._resolve_uncached_or_device_tensor(tensor, key, storage, address)
        tracked_storage = (self._storage_refs.get(id(storage)) or self._track_storage(storage)).storage
        # Storage shared with NumPy, a file or another process is not resizable.
        if not storage.resizable():
            tracked_storage.is_volatile = True
        return TensorRef(tracked_storage, view, address)

    def _resolve_uncached_or_device_tensor(
        self, tensor: torch.Tensor, key: tuple[Any, ...], storage: Any, address: int
    ) -> TensorRef:
        """Resolve a tensor on an accelerator, or the first tensor with its layout."""
        if is_jit_tracing():
            with suspend_jit_tracing():
                return self.resolve_tensor_to_storage_ref(tensor)
        view = self._device_views.get(device_key := (key, tensor.device))
        if view and address and view.end <= storage.nbytes() and not self._is_in_cuda_graph_capture(tensor):
            tracked_storage = (self._storage_refs.get(id(storage)) or self._track_storage(storage)).storage
            tracked_storage.is_volatile |= not storage.resizable()
            return TensorRef(tracked_storage, view, DeviceTensorContent(tensor))
        tensor_ref = self._resolve_tensor_ref_slow_path(tensor)
        # A complex tensor may be a lazy conjugate, which the key does not include.
        if tensor_ref.content is not None and not tensor.is_complex() and not tensor_ref.view.layout.row.note:
            view_cache, key = (
                (self._host_views, key) if type(tensor_ref.content) is int else (self._device_views, device_key)
            )
            view_cache[key] = tensor_ref.view
        return tensor_ref

    def _is_in_cuda_graph_capture(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and (bool(self.active_captures) or torch.cuda.is_current_stream_capturing())

    def _resolve_tensor_ref_slow_path(self, tensor: torch.Tensor) -> TensorRef:
        """Resolve a tensor of any type or layout. An unreadable one has no content, and a note with the reason."""
        with disable_torch_function():
            keys = get_tensor_dispatch_keys(tensor)
            is_wrapped = keys.has(DispatchKey.Python) or is_transform_wrapper(tensor)
            try:
                if hasattr(tensor, "__tensor_flatten__") or not (is_wrapped or _is_strided(tensor)):
                    return self._resolve_non_strided_tensor(tensor)
                if not is_wrapped:
                    return self._resolve_strided_tensor(tensor)
                reason = f"a {type(tensor).__name__} does not expose its elements"
            except (RuntimeError, TypeError, ValueError) as error:
                reason = str(error).partition("\n")[0][:200]
            has_shape = not (tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
            shape = tensor.shape if has_shape and all(type(size) is int for size in tensor.shape) else ()
            view = self._get_or_create_storage_view(
                tensor.dtype,
                shape,
                compute_row_major_strides(shape),
                0,
                tensor.device,
                format_unreadable_tensor_note(reason),
            )
            return TensorRef((self._storage_refs.get(id(tensor)) or self._track_storage(tensor)).storage, view, None)

    def _resolve_strided_tensor(self, tensor: torch.Tensor) -> TensorRef:
        storage = tensor.untyped_storage()
        note = "conjugated" if tensor.is_conj() else None
        note = f"{note or ''} negated".strip() if tensor.is_neg() else note
        is_captured = self._is_in_cuda_graph_capture(tensor)
        note = format_unreadable_tensor_note("a CUDA graph is being captured") if is_captured else note
        offset = int(tensor.storage_offset())
        view = self._get_or_create_storage_view(
            tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.device, note
        )
        tracked_storage = (self._storage_refs.get(id(storage)) or self._track_storage(storage)).storage
        tracked_storage.is_volatile |= is_captured  # Each replay of the graph writes to it without being observed.
        if view.layout.scan_plan is None or tensor.is_meta or is_captured:
            return TensorRef(tracked_storage, view, None)
        if view.layout.extent_bytes and (not get_data_pointer(tensor) or view.end > storage.nbytes()):
            raise ValueError("it has no memory")
        tracked_storage.is_volatile |= not storage.resizable()
        return TensorRef(tracked_storage, view, _get_host_address_or_copy_function(tensor, note))

    def _resolve_non_strided_tensor(self, tensor: torch.Tensor) -> TensorRef:
        with torch.no_grad(), disable_current_modes():
            strided_values, note = _extract_strided_values(tensor)
        inner_ref = self.resolve_tensor_to_storage_ref(strided_values)
        if hasattr(tensor, "__tensor_flatten__"):
            # The result of a functional collective is not valid until it has been waited for.
            return (
                inner_ref
                if getattr(tensor, "completed", True) is not False
                else TensorRef(inner_ref.storage, inner_ref.view, None)
            )
        view = self._get_or_create_storage_view(
            strided_values.dtype,
            strided_values.shape,
            compute_row_major_strides(strided_values.shape),
            0,
            strided_values.device,
            note,
        )
        tracked_storage = (self._storage_refs.get(id(tensor)) or self._track_storage(tensor)).storage
        tracked_storage.is_volatile = True  # Its aliases are not known.
        return TensorRef(
            tracked_storage,
            view,
            None if inner_ref.content is None else _get_host_address_or_copy_function(strided_values, note),
        )


class ParameterMarkingResolver(TensorResolver):
    """Also sets `is_weight` on the storage of each parameter, which operators may use before its module is called."""

    def resolve_tensor_to_storage_ref(self, tensor: torch.Tensor) -> TensorRef:
        tensor_ref = super().resolve_tensor_to_storage_ref(tensor)
        if isinstance(tensor, torch.nn.Parameter):
            tensor_ref.storage.is_weight = True
        return tensor_ref


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
