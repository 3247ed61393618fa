"""A training script that does not import opscope: mindspore_training.py MODE STYLE. Prints a hash of the trained
weights.
"""

import hashlib
import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops

mode, style = sys.argv[1:]
ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
ms.set_seed(0)


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)

    def construct(self, x):
        return ops.relu(self.norm(self.conv(x)))  # block


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.blocks, self.drop, self.head = nn.SequentialCell(Block()), nn.Dropout(p=0.2), nn.Dense(32, 4)
        self.scalar, self.image = ops.ScalarSummary(), ops.ImageSummary()
        self.histogram, self.tensor = ops.HistogramSummary(), ops.TensorSummary()

    def construct(self, x):
        y = self.head(self.drop(self.blocks(x).reshape(2, -1)))
        self.scalar("total", x.sum())
        self.image("picture", x)
        self.histogram("spread", x)
        self.tensor("batch", x)
        if x.sum() > 0:
            y = y * ops.log(x[:, 0, 0])  # origin
        return y[:, 1:] + ops.log(ops.abs(y[:, :3]) + 1)


if style == "jit":
    Block.construct = ms.jit(Block.construct)
net, loss = Net().set_train(), nn.CrossEntropyLoss()
optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
images = np.random.default_rng(0).random((4, 2, 1, 4, 4), "float32")
labels = np.int32([[0, 1], [2, 0], [1, 1], [0, 2]])
images[3, 0, 0, 0, 1] = -1
digest = hashlib.sha256()


def forward(x, label):
    return loss(net(x), label)


def update_digest():
    digest.update(b"".join(weight.asnumpy().tobytes() for weight in net.get_parameters()))


if style == "model":
    data = ms.dataset.NumpySlicesDataset((images, labels), shuffle=False)
    callback = ms.train.LambdaCallback(on_train_step_end=lambda _: update_digest())
    ms.Model(net, loss, optimizer).train(1, data, callback, dataset_sink_mode=True)
else:
    for x, label in zip(images, labels, strict=True):
        optimizer(ms.grad(forward, None, optimizer.parameters)(ms.Tensor(x), ms.Tensor(label)))
        update_digest()
print(digest.hexdigest())
