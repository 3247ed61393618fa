"""Make several recordings in one process: mindspore_recording_blocks.py DIRECTORY. Writes its observations to
facts.json.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mindspore as ms
import numpy as np
import torch
from mindspore import nn, ops

import opscope

OUTPUT_DIRECTORY, OBSERVATIONS = Path(sys.argv[1]), {}
X = ms.Tensor(np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4))


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.query = nn.Dense(4, 4)
        self.mask = ms.Tensor(np.triu(np.full((4, 4), -np.inf, "float32"), 1))

    def construct(self, x):
        scores = ops.matmul(self.query(x), x.T)
        weights = ops.softmax(scores + self.mask) + ops.softmax(scores.masked_fill(self.mask < 0, float("-inf")))
        return (weights @ x).sum()


class Root(nn.Cell):
    def __init__(self):
        super().__init__()
        self.scale = ms.Parameter(ms.Tensor(np.zeros(4, "float32")))

    def construct(self, x):
        root = ops.sqrt(self.scale)  # origin
        return (root * x).sum()


def train_network(net, steps, after_step=lambda: None):
    step = nn.TrainOneStepCell(net, nn.Adam(net.trainable_params()))
    for _ in range(steps):
        step(X)
        after_step()


def build_complex_graph():
    @ms.jit
    def sum_magnitudes(x):
        return ops.abs(ops.Complex()(x, x)).sum()

    return sum_magnitudes


def count_dumped_files():
    return len(list(Path(tempfile.gettempdir()).rglob("*.npy")))


def list_installed_hooks():
    owners = [candidate for name, candidate in sys.modules.items() if name.startswith("mindspore")]
    owners += [member for module in owners for member in vars(module).values() if isinstance(member, type)]
    functions = [
        candidate
        for owner in owners
        for candidate in vars(owner).values()
        if type(candidate) is type(list_installed_hooks)
    ]
    opscope_functions = [
        candidate.__qualname__
        for candidate in functions
        if str(Path(opscope.__file__).parent) in candidate.__code__.co_filename
    ]
    return [*opscope_functions, *["dispatch mode"] * ms._c_expression._DispatchGuardStack.depth()]


for mode, name in ((ms.PYNATIVE_MODE, "pynative"), (ms.GRAPH_MODE, "graph")):
    ms.set_context(mode=mode)
    facts = OBSERVATIONS[name] = {"files": []}
    with opscope.record(OUTPUT_DIRECTORY / name / "mask", steps="1,3", watch="max < 1e9 on loss"):
        train_network(Attention(), 4, lambda: facts["files"].append(count_dumped_files()))  # noqa: B023
        facts["hooks inside"] = list_installed_hooks()
    with opscope.record(OUTPUT_DIRECTORY / name / "backward"):
        train_network(Root(), 2)
    try:
        with opscope.record(OUTPUT_DIRECTORY / name / "raised", watch="nonfinite on gradients then raise"):
            train_network(Root(), 2)
    except opscope.WatchpointError as error:
        facts["raised"] = str(error)
    with opscope.record(OUTPUT_DIRECTORY / name / "complex"):
        facts["complex"] = [build_complex_graph()(X).asnumpy().real.item()]
    facts["complex"].append(build_complex_graph()(X).asnumpy().real.item())
    facts["left"] = [
        *list_installed_hooks(),
        *["file"] * count_dumped_files(),
        *(key for key in os.environ if "DUMP" in key),
    ]

ms.set_context(mode=ms.PYNATIVE_MODE)
with opscope.record(OUTPUT_DIRECTORY / "complex_gradient"):
    OBSERVATIONS["complex gradient"] = ms.grad(build_complex_graph())(X).shape
with opscope.record(OUTPUT_DIRECTORY / "threads"), ThreadPoolExecutor(1) as pool:
    pool.submit(lambda: ops.log(X).asnumpy()).result()
    pool.submit(build_complex_graph(), X).result()
with opscope.record(OUTPUT_DIRECTORY / "both", tensors=True):
    y = ms.Tensor(torch.ones(2, 2).numpy()) * 2
    y[0, 1] = -1
    print(ops.sqrt(y.T[1:].astype(ms.bfloat16).float()))  # born after an assignment
(OUTPUT_DIRECTORY / "facts.json").write_text(json.dumps(OBSERVATIONS))
