"""Run an operator case in PyTorch, eagerly or with Inductor, and restore the process state afterwards."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from opscope.adapters.pytorch import kernel_settings, operator_traits
from opscope.adapters.pytorch.private_api import COMPILE_WITH_INDUCTOR, INDUCTOR_CONFIG
from opscope.adapters.pytorch.replay import aten_binding
from opscope.adapters.pytorch.replay.operand_tensors import build_operand_tensors, resolve_replay_device
from opscope.adapters.pytorch.tracing.call_parser import flatten_tensors
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver, copy_to_host
from opscope.backend.operator_case import CaseResult, ExecutionConfig, OperatorCase
from opscope.errors import TargetError


def get_recorded_rng_state(case: OperatorCase, device: torch.device) -> torch.Tensor | None:
    """Return the case's RNG state, or None if it has none for this device type. Each type has its own state format."""
    if case.random_state is None or device.type != case.device.partition(":")[0]:
        return None
    return torch.from_numpy(np.array(case.random_state))


@contextlib.contextmanager
def _override_rng_state(generator: torch.Generator, state: torch.Tensor | None) -> Iterator[torch.Tensor]:
    """Set `generator` to `state`, or to seed 0 if that is None. Yield the new state, and restore the old one on
    exit.
    """
    saved_state = generator.get_state()
    try:
        generator.manual_seed(0) if state is None else generator.set_state(state)
        yield generator.get_state()
    finally:
        generator.set_state(saved_state)


class AtenOperatorModule(torch.nn.Module):
    """A case's operator as a module that maps its input tensors to its outputs."""

    def __init__(self, case: OperatorCase, config: ExecutionConfig) -> None:
        super().__init__()
        self.op = aten_binding.require_aten_operator(case.type, case.overload)
        self.backward = case.backward
        self.scalar_result: complex | None = None
        device = partial(resolve_replay_device, case=case, config=config)
        self.bind_tensors = partial(
            aten_binding.bind_arguments, self.op, case.arguments, precision=config.precision, device=device
        )

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self.bind_tensors(tensors)
        if self.backward:
            leaves = [tensors[slot].requires_grad_() for slot in self.backward.differentiated_slots]
            with torch.enable_grad():
                results = flatten_tensors([self.op(*args, **kwargs)])
            root_gradient_pairs = [
                (root, tensors[slot])
                for root, slot in zip(results, self.backward.output_gradient_slots, strict=False)
                if slot is not None
            ]
            return list(
                torch.autograd.grad(
                    [root for root, _ in root_gradient_pairs], leaves, [gradient for _, gradient in root_gradient_pairs]
                )
            )
        result = self.op(*args, **kwargs)
        self.scalar_result = result if isinstance(result, int | float | complex) else None
        return aten_binding.list_operator_outputs(self.op, args, kwargs, result)


def _run_with_inductor(operator: AtenOperatorModule, tensors: list[torch.Tensor]) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx

    compile_graph = COMPILE_WITH_INDUCTOR.resolve()
    graph = make_fx(operator.forward, tracing_mode="fake")(*tensors)
    with INDUCTOR_CONFIG.resolve().patch(fallback_random=True):
        return compile_graph(graph, tensors)(*tensors)


def run_case(case: OperatorCase, config: ExecutionConfig) -> CaseResult:
    operator = AtenOperatorModule(case, config)
    device = resolve_replay_device(case.device, case, config)
    generator = kernel_settings.get_default_rng_generator(device)
    with (
        TargetError.wrap_exceptions_as_target_error(f"{case.type} fails on {config}"),
        kernel_settings.override_torch_settings(case.settings),
        torch.set_grad_enabled(case.type in operator_traits.BACKWARD_WORKSPACE_OPS),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(),
        _override_rng_state(generator, get_recorded_rng_state(case, device)) as initial_rng_state,
    ):
        warnings.simplefilter("ignore")
        tensors = build_operand_tensors(case, config)
        results = (
            _run_with_inductor(operator, tensors) if config.target.name == "inductor" else operator.forward(*tensors)
        )
        uncomparable_slots = (
            () if case.backward else aten_binding.get_uncomparable_outputs(operator.op, config.as_recorded)
        )
        tensor_refs = list(map(TensorResolver().resolve_tensor_to_storage_ref, results))
        outputs = [
            None
            if slot in uncomparable_slots or tensor_ref.content is None
            else tensor_ref.content()
            if callable(tensor_ref.content)
            else copy_to_host(tensor)
            for slot, (tensor, tensor_ref) in enumerate(zip(results, tensor_refs, strict=True))
        ]
        strides = [tensor_ref.view.layout.row.strides for tensor_ref in tensor_refs]
        return CaseResult(
            outputs, strides, not torch.equal(initial_rng_state, generator.get_state()), operator.scalar_result
        )
