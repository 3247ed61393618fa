"""Export an ATen operator to ONNX nodes, so that a graph runtime can run it."""

import base64
import contextlib
import io
import logging
import warnings
from dataclasses import replace

import torch

from opscope.adapters.pytorch.replay.case_runner import AtenOperatorModule
from opscope.adapters.pytorch.replay.operand_tensors import build_operand_tensors
from opscope.backend.operator_case import ExecutionConfig, OperatorCase
from opscope.backend.runtime_target import RuntimeTarget
from opscope.errors import TargetError


def export_case_to_onnx(case: OperatorCase) -> OperatorCase:
    """Return `case` with its arguments replaced by the exported ONNX model."""
    from torch.fx.experimental.proxy_tensor import make_fx

    config = ExecutionConfig(RuntimeTarget("eager"), "cpu")
    unaliased_case = replace(
        case,
        operands=[replace(operand, storage_id=slot, lazy_transform=None) for slot, operand in enumerate(case.operands)],
    )
    operator, input_names = AtenOperatorModule(case, config), [f"input_{slot}" for slot in range(len(case.operands))]
    with (
        TargetError.wrap_exceptions_as_target_error(f"PyTorch cannot export {case.type} to ONNX"),
        contextlib.ExitStack() as exit_stack,
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        exit_stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        tensors = tuple(tensor.contiguous() for tensor in build_operand_tensors(unaliased_case, config))
        # Clone the inputs, so that an overwritten input becomes an ordinary output.
        graph = make_fx(lambda *inputs: operator.forward(*(operand.clone() for operand in inputs)))(*tensors)
        program = torch.onnx.export(graph, tensors, input_names=input_names, verbose=False)
        assert program
        model = program.model_proto
    original = {
        "model": base64.b64encode(model.SerializeToString()).decode(),
        "inputs": [input_names.index(operand.name) for operand in model.graph.input],
        "outputs": list(range(len(model.graph.output))),
    }
    return replace(case, arguments={"_original": original})
