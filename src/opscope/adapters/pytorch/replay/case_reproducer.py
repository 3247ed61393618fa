"""Write a case as PyTorch source and a tensor file. The source contains only validated names and `repr` of plain
values.
"""

import math
from pathlib import Path
from typing import Any

import torch

from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.private_api import tree_leaves
from opscope.adapters.pytorch.replay import aten_binding
from opscope.adapters.pytorch.replay.case_runner import AtenOperatorModule, get_recorded_rng_state
from opscope.adapters.pytorch.replay.operand_tensors import build_operand_tensors, resolve_replay_device
from opscope.adapters.pytorch.tracing.call_parser import flatten_tensors
from opscope.backend.operator_case import ExecutionConfig, OperatorCase, ReproducerSource

AS_ARRAYS_SOURCE = """\
def as_arrays(tensors):
    tensors = [tensor.detach().cpu().to_dense() for tensor in tensors if tensor is not None]
    return [(tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True) for tensor in tensors]"""


class _SourceExpression(str):
    """A string whose `repr` is the string itself, without quotes."""

    __repr__ = str.__str__


def _to_source_literal(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_source_literal(item) for item in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return _SourceExpression(f"{type(value).__name__}({str(value)!r})")
    return _SourceExpression(f"torch.device({str(value)!r})") if isinstance(value, torch.device) else value


def _format_reproducer_return_source(operator: AtenOperatorModule, tensors: list[torch.Tensor]) -> str:
    """Return source for the operator's results and overwritten inputs, excluding uncomparable outputs."""
    if operator.backward:
        gradient_slots = [
            (index, slot) for index, slot in enumerate(operator.backward.output_gradient_slots) if slot is not None
        ]
        roots, gradients = (
            ", ".join(expressions)
            for expressions in zip(
                *((f"result[{index:d}]", f"x[{slot:d}]") for index, slot in gradient_slots), strict=True
            )
        )
        return f"*torch.autograd.grad([{roots}], leaves, [{gradients}])"
    args, kwargs = operator.bind_tensors(tensors)
    result = operator.op(*args, **kwargs)
    outputs, results = aten_binding.list_operator_outputs(operator.op, args, kwargs, result), flatten_tensors([result])
    slots = {id(tensor): slot for slot, tensor in enumerate(tensors)}
    leaves = tree_leaves(result)
    names = [f"result[{index}]" for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names += [f"x[{slots[id(tensor)]}]" for tensor in outputs[len(results) :]]
    uncomparable_slots = aten_binding.get_uncomparable_outputs(operator.op, as_recorded=False)
    return ", ".join(name for slot, name in enumerate(names) if slot not in uncomparable_slots)


def generate_reproducer_source(
    case: OperatorCase, config: ExecutionConfig, function_name: str, directory: Path
) -> ReproducerSource:
    """Return the source of a function `function_name` that runs `case`, and save its inputs in `directory`."""
    operator, tensors = AtenOperatorModule(case, config), build_operand_tensors(case, config)
    device = resolve_replay_device(case.device, case, config)
    rng_state = get_recorded_rng_state(case, device)
    file_name = "_".join(filter(None, ("inputs", config.device and device.type, config.precision))) + ".pt"
    torch.save({"inputs": tensors, "random_state": rng_state}, directory / file_name)
    args, kwargs = operator.bind_tensors([_SourceExpression(f"x[{slot}]") for slot in range(len(tensors))])
    argument_sources = [
        *(repr(_to_source_literal(argument)) for argument in args),
        *(f"{key}={_to_source_literal(argument)!r}" for key, argument in kwargs.items()),
    ]
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        return_source = _format_reproducer_return_source(operator, tensors)
    may_resize = "resize" in case.type or any(argument.is_out for argument in operator.op._schema.arguments)
    is_compiled = config.target.name == "inductor"
    generator = "torch" if device.type == "cpu" else f"torch.{device.type}"
    lines = [
        f"def {function_name}():",
        "def operator(*x):",
        *(
            [f"    leaves = [x[index].requires_grad_() for index in {case.backward.differentiated_slots!r}]"]
            if case.backward
            else []
        ),
        f"    result = tree_leaves(torch.ops.{operator.op}({', '.join(argument_sources)}))",
        f"    return [{return_source}]\n",
        f"data = torch.load(HERE / {file_name!r}, weights_only=True)",
        *(["data = copy.deepcopy(data)  # Loaded tensors cannot be resized."] if may_resize else []),
        *([f"{generator}.set_rng_state(data['random_state'])"] if rng_state is not None else []),
        *(["operator = torch.compile(operator, options={'fallback_random': True})"] if is_compiled else []),
        "return as_arrays(operator(*data['inputs']))",
    ]
    blocks = [
        "\n".join(kernel_settings.format_settings_as_python_statements(case.settings)),
        AS_ARRAYS_SOURCE,
        "\n    ".join(lines),
    ]
    return ReproducerSource(
        [*["import copy"] * may_resize, "import torch", "from torch.utils._pytree import tree_leaves"], blocks
    )
