"""Run a function forward and backward on copies of its arguments, and restore the process state afterwards."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.private_api import tree_leaves, tree_map
from opscope.store.stride_arithmetic import compute_storage_span_in_elements, is_dense

_ALIGNMENT_BYTES = 512

GraphFunction = Callable[..., Any]


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a non-empty strided `Tensor` or `Parameter` whose storage holds its values
    directly.
    """
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized
    return type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided and not is_lazy and tensor.numel() > 0


def get_storage_byte_range(tensor: Tensor) -> tuple[int, int]:
    """Return the start and end offsets of `tensor` in its storage."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + compute_storage_span_in_elements(tensor.shape, tensor.stride()) * tensor.element_size()


def copy_tensors(values: Any) -> Any:
    """Return `values` with each tensor replaced by a detached copy with the same strides, alignment and aliasing."""
    tensors_by_storage: dict[int, list[Tensor]] = {}
    copies: dict[int, Tensor] = {}
    for tensor in (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)):
        if is_plain_tensor(tensor):
            tensors_by_storage.setdefault(id(tensor.untyped_storage()), []).append(tensor)
        else:
            copies[id(tensor)] = tensor.detach().clone()
    for group in tensors_by_storage.values():
        starts, ends = zip(*map(get_storage_byte_range, group), strict=True)
        aligned_start = min(starts) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
        storage = group[0].untyped_storage()[aligned_start : max(ends)].clone()
        for tensor, start in zip(group, starts, strict=True):
            empty_tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            offset = (start - aligned_start) // tensor.element_size()
            copies[id(tensor)] = empty_tensor.set_(storage, offset, tensor.shape, tensor.stride())
    return tree_map(lambda leaf: copies.get(id(leaf), leaf), values)


def _list_default_rng_generators() -> list[torch.Generator]:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_initialized())]
    return [kernel_settings.get_default_rng_generator(device) for device in (torch.device("cpu"), *devices)]


def get_rng_states() -> list[Tensor]:
    return [generator.get_state() for generator in _list_default_rng_generators()]


def set_rng_states(rng_states: Sequence[Tensor]) -> None:
    for generator, state in zip(_list_default_rng_generators(), rng_states, strict=False):
        generator.set_state(state)


@contextlib.contextmanager
def preserve_rng_grad_and_autocast_state(rng_states: Sequence[Tensor] = ()) -> Iterator[None]:
    """Set `rng_states`, and restore the RNG states, grad mode and autocast on exit.

    A graph may change grad mode or autocast, and raise before restoring them.
    """
    saved_states = get_rng_states()
    with (
        torch.set_grad_enabled(torch.is_grad_enabled()),
        GradAutocastModes.from_current_thread().override_grad_and_autocast_modes(),
    ):
        try:
            set_rng_states(rng_states)
            yield
        finally:
            set_rng_states(saved_states)


class GradAutocastModes(NamedTuple):
    is_grad_enabled: bool
    autocast_dtypes: dict[str, torch.dtype | None]

    @classmethod
    def from_current_thread(cls) -> "GradAutocastModes":
        devices = ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",)
        dtypes = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in devices
        }
        return cls(torch.is_grad_enabled(), dtypes)

    @contextlib.contextmanager
    def override_grad_and_autocast_modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            # The autocast cache would retain every copy of a parameter.
            for device, dtype in self.autocast_dtypes.items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
            yield


class GraphRunResult(NamedTuple):
    outputs: list[Any]
    inputs: list[Any]
    """The inputs after the call, including in-place updates."""
    gradients: list[Tensor | None]
    has_used_rng: bool = False

    def get_gradients_or_outputs_and_inputs(self, is_backward: bool) -> list[Any]:
        """Return the gradients if `is_backward`, or else the outputs followed by the inputs."""
        return list(self.gradients) if is_backward else [*self.outputs, *self.inputs]


@dataclass(frozen=True)
class CallSnapshot:
    """The inputs, RNG states and modes at the start of one call."""

    inputs: list[Any]
    gradient_roles: list[str | None]
    """For each input: "leaf", "parameter" or "inner" if it requires a gradient, or else None."""
    rng_states: list[Tensor]
    modes: GradAutocastModes
    backward: bool = False
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    """The gradients of the outputs, by index. If empty, random ones are generated."""

    @classmethod
    def from_inputs(cls, inputs: Sequence[Any]) -> "CallSnapshot":
        return cls(
            copy_tensors(list(inputs)),
            list(map(classify_requires_grad_tensor, inputs)),
            get_rng_states(),
            GradAutocastModes.from_current_thread(),
        )

    def copy_with_transformed_inputs(self, transform: Callable[[Tensor], Tensor]) -> "CallSnapshot":
        """Return a copy with `transform` applied to each plain, dense input tensor."""
        inputs = copy_tensors(self.inputs)
        for value in inputs:
            if isinstance(value, Tensor) and is_plain_tensor(value) and is_dense(value.shape, value.stride()):
                value.copy_(transform(value))
        return replace(self, inputs=inputs)

    def copy_inputs_with_gradient_leaves(self) -> tuple[list[Any], list[Tensor | None]]:
        """Return copies of the inputs, and the leaf tensors that receive their gradients."""
        inputs, leaves = copy_tensors(self.inputs), [None] * len(self.inputs)
        copies_by_id: dict[int, tuple[Tensor, Any]] = {}
        for index, (value, gradient_role) in enumerate(zip(list(inputs), self.gradient_roles, strict=True)):
            if gradient_role and id(value) not in copies_by_id:
                leaf = Parameter(value) if gradient_role == "parameter" else value.detach().requires_grad_()
                # Autograd allows in-place writes only to non-leaf tensors.
                is_inner = gradient_role == "inner" and is_plain_tensor(value) and is_dense(value.shape, value.stride())
                with torch.enable_grad():
                    copies_by_id[id(value)] = (leaf.clone() if is_inner else leaf), leaf
            if gradient_role:
                inputs[index], leaves[index] = copies_by_id[id(value)]
        return inputs, leaves  # type: ignore[return-value]

    def run_function_on_input_copies(self, function: GraphFunction, context_manager: Any = None) -> GraphRunResult:
        """Run `function` on copies of the inputs inside `context_manager`, and compute gradients if `backward` is
        set.
        """
        inputs, leaves = self.copy_inputs_with_gradient_leaves()
        with preserve_rng_grad_and_autocast_state(self.rng_states), context_manager or contextlib.nullcontext():
            with self.modes.override_grad_and_autocast_modes():
                outputs = tree_leaves(function(*inputs))
            has_used_rng = not all(map(torch.equal, self.rng_states, get_rng_states()))
            gradients = self._compute_gradients(outputs, leaves) if self.backward else []
        return GraphRunResult(outputs, inputs, gradients, has_used_rng)

    def _compute_gradients(self, outputs: list[Any], leaves: list[Tensor | None]) -> list[Tensor | None]:
        cotangents_by_index = self.cotangents or generate_random_output_gradients(outputs)
        roots = {index: outputs[index] for index in cotangents_by_index if outputs[index].requires_grad}
        gradient_leaves = [leaf for leaf in leaves if leaf is not None]
        if not roots or not gradient_leaves:
            return [None] * len(leaves)
        cotangents = [cotangents_by_index[index].clone() for index in roots]
        with GradAutocastModes(True, dict.fromkeys(self.modes.autocast_dtypes)).override_grad_and_autocast_modes():
            gradients = iter(
                torch.autograd.grad(list(roots.values()), gradient_leaves, cotangents, materialize_grads=True)
            )
        return [None if leaf is None else next(gradients) for leaf in leaves]


def classify_requires_grad_tensor(value: Any) -> str | None:
    if not (isinstance(value, Tensor) and value.requires_grad):
        return None
    return "parameter" if type(value) is Parameter else "leaf" if value.is_leaf else "inner"


def generate_random_output_gradients(outputs: Sequence[Any]) -> dict[int, Tensor]:
    """Return a seeded random gradient for each of `outputs` that requires one, by index."""
    generator = torch.Generator().manual_seed(0)
    return {
        index: torch.randn(output.shape, generator=generator, device="cpu").to(output.device, output.dtype)
        for index, output in enumerate(outputs)
        if isinstance(output, Tensor) and output.requires_grad
    }
