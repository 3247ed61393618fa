"""Write a miscompiled subgraph as a standalone script that depends only on PyTorch."""

import re
import textwrap
from pathlib import Path
from typing import Any

import torch

from opscope.adapters.pytorch import kernel_settings
from opscope.adapters.pytorch.compiler.graph_minimizer import FailingSubgraph
from opscope.adapters.pytorch.compiler.isolated_call_runner import generate_random_output_gradients
from opscope.adapters.pytorch.private_api import INDUCTOR_CONFIG
from opscope.adapters.pytorch.replay.case_reproducer import AS_ARRAYS_SOURCE
from opscope.backend import reproducer_script
from opscope.backend.operator_case import ReproducerSource

_SCRIPT_IMPORTS = ["import torch", "from math import inf, nan", "from torch import device"]
_SUPPORTED_GLOBALS = {"math", "torch", "inf", "nan", "device", "NoneType", "fx_pytree", "pytree"}

_RUN_FUNCTION_TEMPLATE = """\
def run(function):
    data = torch.load(HERE / "inputs.pt", weights_only=True)
    leaves = [value.requires_grad_() for value, role in zip(data["inputs"], data["tracks"]) if role]
    inputs = [value.clone() if role == "inner" else value for value, role in zip(data["inputs"], data["tracks"])]
    torch.manual_seed(0)
    with {modes}:
        outputs = function(*inputs)
{end}"""
_FORWARD_RETURN_SOURCE = "    return as_arrays([torch.as_tensor(value) for value in (*outputs, *inputs)])"
_BACKWARD_RETURN_SOURCE = """\
    roots, gradients = [outputs[index] for index in data["cotangents"]], list(data["cotangents"].values())
    return as_arrays(torch.autograd.grad(roots, leaves, gradients, materialize_grads=True))"""


def _get_inductor_options(backend: Any) -> dict[str, Any]:
    """Return the scalar Inductor options that the program has set, plus `fallback_random`."""
    config = INDUCTOR_CONFIG.resolve()
    current_options = config.get_config_copy()
    changed_options = {
        key: value for key, value in current_options.items() if value != vars(config)["_config"][key].default
    }
    options = changed_options | getattr(getattr(backend, "_torchdynamo_orig_backend", backend), "config", {})
    return {key: value for key, value in options.items() if type(value) in (bool, int, float, str)} | {
        "fallback_random": True
    }


def write_subgraph_reproducer(
    failing_subgraph: FailingSubgraph,
    backend: Any,
    compile_mode: str,
    metadata: dict[str, str | None],
    output_directory: Path,
) -> Path | None:
    """Write the script and return its path. Return None if the subgraph refers to anything outside PyTorch."""
    graph, snapshot, comparator = (
        failing_subgraph.subgraph.module.graph,
        failing_subgraph.subgraph.snapshot,
        failing_subgraph.comparator,
    )
    code = graph.python_code("self")
    if not _SUPPORTED_GLOBALS.issuperset(code.globals) or any(
        node.op in ("get_attr", "call_module") for node in graph.nodes
    ):
        return None
    body = re.sub(r";  \w+( = \w+)* = None$", "", textwrap.dedent(code.src).strip(), flags=re.MULTILINE)
    modes = [f"torch.set_grad_enabled({snapshot.modes.is_grad_enabled})"]
    modes += [
        f"torch.autocast({device!r}, {dtype})" for device, dtype in snapshot.modes.autocast_dtypes.items() if dtype
    ]
    compiled_source = (
        "lambda *x: checkpoint(operators, *x, use_reentrant=False)" if compile_mode == "checkpoint" else "operators"
    )
    blocks = [
        "\n".join(kernel_settings.format_settings_as_python_statements(kernel_settings.get_current_torch_settings())),
        re.sub(r"^def forward\(self,? ?", "def operators(", body),
        AS_ARRAYS_SOURCE,
        _RUN_FUNCTION_TEMPLATE.format(
            modes=", ".join(modes), end=_BACKWARD_RETURN_SOURCE if snapshot.backward else _FORWARD_RETURN_SOURCE
        ),
        "def reference():\n    return run(operators)",
        f"def suspect():\n    options = {_get_inductor_options(backend)!r}\n"
        f"    return run(torch.compile({compiled_source}, dynamic={compile_mode == 'dynamic'}, options=options))",
    ]
    values_and_tolerances = zip(
        comparator.expected.get_gradients_or_outputs_and_inputs(snapshot.backward),
        comparator.allowed_errors,
        strict=True,
    )
    cotangents = generate_random_output_gradients(comparator.expected.outputs) if snapshot.backward else {}
    with reproducer_script.stage_output_in_temporary_directory(output_directory) as directory:
        torch.save(
            {"inputs": snapshot.inputs, "tracks": snapshot.gradient_roles, "cotangents": cotangents},
            directory / "inputs.pt",
        )
        metadata = metadata | {
            "suspect": "inductor, without any passes or backend of your own",
            "reference": "eager",
            "recorded with": f"torch {torch.__version__}",
        }
        reproducer_script.write_reproducer_script(
            directory,
            [
                ReproducerSource(
                    _SCRIPT_IMPORTS
                    + ["from torch.utils.checkpoint import checkpoint"] * (compile_mode == "checkpoint"),
                    blocks,
                )
            ],
            metadata,
            [allowed_error for value, allowed_error in values_and_tolerances if value is not None],
            None,
        )
    return output_directory / reproducer_script.SCRIPT_FILE_NAME
