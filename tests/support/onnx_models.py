"""Builders of small ONNX models."""

import runpy
import subprocess
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TARGETS = ("onnxruntime", "openvino:precision=f32", "reference")
FLOAT = TensorProto.FLOAT


def make_onnx_node(op_type, inputs, output, **attributes):
    """Return a node that is named after its first output. `inputs` and `output` are comma-separated names."""
    return helper.make_node(
        op_type, inputs.split(","), output.split(","), name=f"{output.split(',')[0]}_node", **attributes
    )


def make_value_info(name, shape=None, element_type=FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def make_onnx_graph(nodes, inputs, outputs, **weights):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def save_onnx_model(path, onnx_graph, opset=21, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        helper.make_model(onnx_graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), path, **options
    )
    return path


def make_random_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def make_conv_graph():
    """Return a graph with a sum and activations between its convolutions, whose channel counts are not multiples of a
    block size.
    """
    nodes = [
        make_onnx_node("Conv", "x,w0,b0", "c0", pads=[1] * 4),
        make_onnx_node("Relu", "c0", "r0"),
        make_onnx_node("Conv", "r0,w1", "c1", pads=[1] * 4),
        make_onnx_node("Add", "c1,r0", "sum"),
        make_onnx_node("Relu", "sum", "r1"),
        make_onnx_node("Conv", "r1,w2", "c2"),
        make_onnx_node("Sigmoid", "c2", "gate"),
        make_onnx_node("Mul", "c2,gate", "silu"),
        make_onnx_node("Conv", "silu,w3", "c3"),
        make_onnx_node("GlobalAveragePool", "c3", "pooled"),
        make_onnx_node("Flatten", "pooled", "y"),
    ]
    shapes = {"w0": (24, 3, 3, 3), "b0": (24,), "w1": (24, 24, 3, 3), "w2": (40, 24, 1, 1), "w3": (5, 40, 1, 1)}
    weights = {name: make_random_array(*shape) / np.float32(4) for name, shape in shapes.items()}
    return make_onnx_graph(
        nodes, [make_value_info("x", ["batch", 3, 10, 10])], [make_value_info("y", ["batch", 5])], **weights
    )


def build_case(script, directory):
    subprocess.run([sys.executable, script, directory], check=True)
    script_globals = runpy.run_path(str(script))
    target_aliases = {"onnxruntime with optimisation off": "onnxruntime:opt=none"}
    return script_globals, [
        target_aliases.get(script_globals[side], script_globals[side]) for side in ("REFERENCE", "SUSPECT")
    ]
