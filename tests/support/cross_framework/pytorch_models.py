"""The PyTorch implementations of the models, and their training loop."""

import torch
from torch import nn
from torch.nn import functional

from support.cross_framework import shared_inputs


class Convolutional(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.conv = nn.Conv2d(3, 6, 3)
        self.norm = nn.BatchNorm2d(6, eps=1e-2 if fault == "eps" else 1e-5, track_running_stats=False)
        self.pool = nn.AvgPool2d(2) if fault == "pool" else nn.MaxPool2d(2)
        self.fc = nn.Linear(96, 16)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.pool(torch.relu(self.norm(self.conv(x)))).flatten(1)
        if self.fault != "dropped":
            x = x * (0.49 if self.fault == "factor" else 0.5)  # factor dropped
        x = self.fc(x)
        if self.fault == "gradient":
            x.register_hook(lambda gradient: gradient * 1.05)  # gradient
        x = torch.sigmoid(x) if self.fault == "activation" else torch.tanh(x)  # activation
        return self.head(x)


class Attention(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.embed = nn.Embedding(shared_inputs.VOCABULARY, shared_inputs.WIDTH)
        self.norm = nn.LayerNorm(shared_inputs.WIDTH, eps=1e-3 if fault == "eps" else 1e-5)
        self.query, self.key, self.value, self.fc = (
            nn.Linear(shared_inputs.WIDTH, shared_inputs.WIDTH) for _ in range(4)
        )
        self.head = nn.Linear(shared_inputs.WIDTH, 5)

    def split_heads(self, x):
        return x.reshape(
            -1, shared_inputs.LENGTH, shared_inputs.HEADS, shared_inputs.WIDTH // shared_inputs.HEADS
        ).permute(0, 2, 1, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        h = self.norm(x)
        scores = self.split_heads(self.query(h)) @ self.split_heads(self.key(h)).transpose(2, 3)
        scores = scores * (0.3 if self.fault == "factor" else 0.35)  # factor
        weights = scores.softmax(2 if self.fault == "axis" else 3)  # axis
        x = x + (weights @ self.split_heads(self.value(h))).permute(0, 2, 1, 3).reshape(x.shape)
        x = functional.gelu(self.fc(x), approximate="none" if self.fault == "activation" else "tanh")  # activation
        return self.head(x.mean(1))


def build_model(model, fault=None):
    net = (Attention if model == "attention" else Convolutional)(fault)
    net.load_state_dict(
        {k: torch.from_numpy(shared_inputs.make_weight(k, v.shape, fault)) for k, v in net.state_dict().items()}
    )
    return net


def train_model(net, model, fault=None):
    learning_rate = 0.011 if fault == "rate" else 0.01
    if model == "momentum":
        optimizer = torch.optim.SGD(net.parameters(), learning_rate, momentum=0.8 if fault == "momentum" else 0.9)
    elif model == "decay":  # MindSpore applies no weight decay to normalization parameters.
        decayed = [*net.conv.parameters(), *net.fc.parameters(), *net.head.parameters()]
        groups = [{"params": decayed, "weight_decay": 0.1}, {"params": net.norm.parameters()}]
        optimizer = torch.optim.SGD(groups, learning_rate, momentum=0.9)
    else:
        optimizer = torch.optim.Adam(net.parameters(), learning_rate, eps=1e-12)
    for x, labels in shared_inputs.generate_batches(model, fault):
        loss = functional.cross_entropy(net(torch.from_numpy(x)), torch.from_numpy(labels).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
