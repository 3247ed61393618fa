"""One small model in each framework, recorded with several options: conformance_model.py FRAMEWORK DIRECTORY.

y = second(first(log(x))), which is finite unless x is negative.
"""

import sys
from pathlib import Path

import numpy as np

import opscope

RANDOM = np.random.default_rng(0)
FIRST_WEIGHT, SECOND_WEIGHT = RANDOM.normal(size=(5, 4)).astype("float32"), RANDOM.normal(size=(2, 5)).astype("float32")
BATCHES = RANDOM.uniform(1, 2, (3, 6, 4)).astype("float32")
NEGATIVE_BATCHES = BATCHES * np.float32([1, -1, 1]).reshape(3, 1, 1)


def build_pytorch_model(directory):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 5, bias=False), torch.nn.Linear(5, 2, bias=False)

        def forward(self, x):
            hidden = self.first(torch.log(x))  # origin in pytorch
            return self.second(hidden)

    net = Net().requires_grad_(False)
    net.load_state_dict({"first.weight": torch.tensor(FIRST_WEIGHT), "second.weight": torch.tensor(SECOND_WEIGHT)})
    return lambda x: net(torch.tensor(x)).numpy()


def write_onnx_model(directory):
    import onnx
    from onnx import helper, numpy_helper

    nodes = [
        helper.make_node("Log", ["x"], ["a"], "log"),
        helper.make_node("Gemm", ["a", "first.weight"], ["b"], "first", transB=1),
        helper.make_node("Gemm", ["b", "second.weight"], ["y"], "second", transB=1),
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [6, n]) for name, n in (("x", 4), ("y", 2)))
    weights = [
        numpy_helper.from_array(FIRST_WEIGHT, "first.weight"),
        numpy_helper.from_array(SECOND_WEIGHT, "second.weight"),
    ]
    graph = helper.make_graph(nodes, "net", [x], [y], weights)
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), directory / "net.onnx"
    )
    return str(directory / "net.onnx")


def build_onnxruntime_model(directory):
    import onnxruntime

    session = onnxruntime.InferenceSession(write_onnx_model(directory))
    return lambda x: session.run(None, {"x": x})[0]


def build_openvino_model(directory):
    import openvino

    model = openvino.Core().compile_model(write_onnx_model(directory), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: model(x)[0]


def build_mindspore_model(directory, mode):
    import mindspore as ms

    class Net(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.first = ms.nn.Dense(4, 5, ms.Tensor(FIRST_WEIGHT), has_bias=False)
            self.second = ms.nn.Dense(5, 2, ms.Tensor(SECOND_WEIGHT), has_bias=False)

        def construct(self, x):
            hidden = self.first(ms.ops.log(x))  # origin in mindspore
            return self.second(hidden)

    ms.set_context(mode=mode)
    net = Net()
    return lambda x: net(ms.Tensor(x)).asnumpy()


BUILDERS = {
    "pytorch": build_pytorch_model,
    "onnxruntime": build_onnxruntime_model,
    "openvino": build_openvino_model,
    "mindspore_graph": lambda directory: build_mindspore_model(directory, 0),
    "mindspore_pynative": lambda directory: build_mindspore_model(directory, 1),
}
RECORDINGS = {
    "whole": (BATCHES, {"tensors": True}),
    "filtered": (BATCHES, {"type": "log", "steps": "1"}),
    "spoiled": (NEGATIVE_BATCHES, {"watch": "overflow"}),
}


def record_all(framework, directory):
    def compute_outputs(batches):
        model = BUILDERS[framework](directory)
        return np.stack([model(x) for x in batches])

    for name, (batches, options) in RECORDINGS.items():
        with opscope.record(directory / name, **options):
            np.save(directory / f"{name}.npy", compute_outputs(batches))
    np.save(directory / "unrecorded.npy", compute_outputs(BATCHES))


if __name__ == "__main__":
    record_all(sys.argv[1], Path(sys.argv[2]))
