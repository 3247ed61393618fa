"""Train one model in graph mode: MODEL [FAULT]. MINDSPORE_DUMP_CONFIG configures MindSpore's dump."""

import sys

import mindspore
import shared_inputs
from mindspore import Tensor, nn, ops


class Convolutional(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.conv = nn.Conv2d(3, 6, 3, pad_mode="valid", has_bias=True)
        self.norm = nn.BatchNorm2d(6, eps=1e-2 if fault == "eps" else 1e-5)
        self.pool = nn.AvgPool2d(2, 2) if fault == "pool" else nn.MaxPool2d(2, 2)
        self.fc = nn.Dense(96, 16)
        self.head = nn.Dense(16, 5)

    def construct(self, x):
        x = self.pool(ops.relu(self.norm(self.conv(x)))).reshape(-1, 96)
        if self.fault != "dropped":
            x = x * (0.49 if self.fault == "factor" else 0.5)  # factor dropped
        x = self.fc(x)
        x = ops.sigmoid(x) if self.fault == "activation" else ops.tanh(x)  # activation
        return self.head(x)


class Attention(nn.Cell):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.embed = nn.Embedding(shared_inputs.VOCABULARY, shared_inputs.WIDTH)
        self.norm = nn.LayerNorm((shared_inputs.WIDTH,), epsilon=1e-3 if fault == "eps" else 1e-5)
        self.query, self.key, self.value, self.fc = (
            nn.Dense(shared_inputs.WIDTH, shared_inputs.WIDTH) for _ in range(4)
        )
        self.head = nn.Dense(shared_inputs.WIDTH, 5)

    def split_heads(self, x):
        return x.reshape(
            -1, shared_inputs.LENGTH, shared_inputs.HEADS, shared_inputs.WIDTH // shared_inputs.HEADS
        ).transpose(0, 2, 1, 3)

    def construct(self, tokens):
        x = self.embed(tokens)
        h = self.norm(x)
        scores = ops.matmul(self.split_heads(self.query(h)), self.split_heads(self.key(h)).transpose(0, 1, 3, 2))
        scores = scores * (0.3 if self.fault == "factor" else 0.35)  # factor
        weights = ops.softmax(scores, 2 if self.fault == "axis" else 3)  # axis
        x = x + ops.matmul(weights, self.split_heads(self.value(h))).transpose(0, 2, 1, 3).reshape(x.shape)
        x = ops.gelu(self.fc(x), approximate="none" if self.fault == "activation" else "tanh")  # activation
        return self.head(x.mean(1))


def train_model(model, fault=None):
    net = (Attention if model == "attention" else Convolutional)(fault)
    for parameter in net.trainable_params():
        name = parameter.name.replace("gamma", "weight").replace("beta", "bias").replace("embedding_table", "weight")
        parameter.set_data(Tensor(shared_inputs.make_weight(name, parameter.shape, fault)))
    learning_rate = 0.011 if fault == "rate" else 0.01
    if model == "momentum":
        optimizer = nn.Momentum(net.trainable_params(), learning_rate, 0.8 if fault == "momentum" else 0.9)
    elif model == "decay":
        optimizer = nn.SGD(net.trainable_params(), learning_rate, momentum=0.9, weight_decay=0.1)
    else:
        optimizer = nn.Adam(net.trainable_params(), learning_rate, eps=1e-12)
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    step = nn.TrainOneStepCell(nn.WithLossCell(net, loss), optimizer).set_train()
    for x, labels in shared_inputs.generate_batches(model, fault):
        step(Tensor(x), Tensor(labels)).asnumpy()


if __name__ == "__main__":
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    train_model(*sys.argv[1:])
