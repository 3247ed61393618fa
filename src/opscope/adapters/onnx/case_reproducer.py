"""Write a case as an .onnx file with its inputs, and generate source that runs it. Names from the run appear only in
the data files.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from opscope.adapters.onnx import case_runner
from opscope.adapters.onnx.standalone_kernel_model_builder import (
    KernelModel,
    build_onnx_model_from_stored_nodes,
    cast_outputs_to_float32,
    convert_inputs_to_initializers,
)
from opscope.adapters.runtime_loader import load_runtime
from opscope.backend.operator_case import ExecutionConfig, OperatorCase, ReproducerSource

_NON_NUMPY_ELEMENT_TYPES = tuple(
    element_type
    for element_type in helper.get_all_tensor_dtypes()
    if helper.tensor_dtype_to_np_dtype(element_type).type.__module__ != "numpy" and element_type != TensorProto.STRING
)
_LOAD_FUNCTION_SOURCE = """\
def load_case(model, inputs):
    with np.load(HERE / inputs) as arrays:
        return str(HERE / model), [arrays[f"arr_{index}"] for index in range(len(arrays))]"""


def _run_model_to_declare_output_types(kernel_model: KernelModel, config: ExecutionConfig) -> None:
    """Run the model to find its output types and declare them, as ONNX's checker and some runtimes require."""
    graph = kernel_model.model.proto.graph
    results = load_runtime(case_runner.resolve_target(config)).compile_model(kernel_model.model)(kernel_model.feeds)
    for output in graph.output:
        if isinstance(value := results.get(output.name), np.ndarray | np.generic):
            element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
            output.type.CopyFrom(helper.make_tensor_type_proto(element_type, [None] * value.ndim))


def generate_reproducer_source(
    case: OperatorCase, config: ExecutionConfig, function_name: str, output_directory: Path
) -> ReproducerSource:
    """Write the model and the inputs of `case` to `output_directory`, and return source for a function `function_name`
    that runs them.
    """
    kernel_model = build_onnx_model_from_stored_nodes(
        case, case_runner.select_original_or_executed_nodes(case), config.precision
    )
    proto, feeds = kernel_model.model.proto, kernel_model.feeds
    cast_outputs_to_float32(proto, _NON_NUMPY_ELEMENT_TYPES)
    convert_inputs_to_initializers(
        proto, feeds, [key for key, value in feeds.items() if value.dtype.type.__module__ != "numpy"]
    )
    suffix = f"_{config.precision}" if config.precision else ""
    model_file_name, inputs_file_name = f"model{suffix}.onnx", f"inputs{suffix}.npz"
    if not (output_directory / model_file_name).exists():
        _run_model_to_declare_output_types(kernel_model, config)
        onnx.save(proto, output_directory / model_file_name)
        np.savez(output_directory / inputs_file_name, *(feeds[graph_input.name] for graph_input in proto.graph.input))
    import_statement, body = load_runtime(case_runner.resolve_target(config)).generate_source()
    lines = [f"def {function_name}():", f"model, inputs = load_case({model_file_name!r}, {inputs_file_name!r})", *body]
    return ReproducerSource([import_statement], [_LOAD_FUNCTION_SOURCE, "\n    ".join(lines)])
