"""Faults injected into each compiler stage, and a model that triggers them. A comment marks the line of each fault."""

import contextlib
import inspect
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config, decomposition, lowering

aten = torch.ops.aten
FAULTS = {}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(12, 16), nn.Linear(16, 12), nn.LayerNorm(12)
        self.register_buffer("seen", torch.zeros(12))

    def forward(self, x):
        h = torch.tanh(self.first(x))
        gate = torch.sigmoid(h)
        h = gate * h.cos()  # fused
        h = F.gelu(h)  # pre_grad
        h = torch.tanh(h)  # second_of_its_kind
        h = F.softplus(self.second(h), beta=2.0)  # decomposed
        self.seen.add_(h.detach().mean(0))  # dropped_write
        h = h.sin()  # lowered
        h = torch.atan(h + x)  # backward
        return self.norm(h).log_softmax(-1)  # dynamic


def build_model(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), Block()).to(device), torch.randn(5, 8, device=device)


def find_marked_line(marker):
    lines, first_line = inspect.getsourcelines(Block)
    return first_line + next(index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {marker}"))


def register_fault(type, phase="forward"):
    def register_function(function):
        FAULTS[function.__name__] = contextlib.contextmanager(function), type, phase

    return register_function


@contextlib.contextmanager
def inject_fault(name):
    with (
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        FAULTS[name][0](),
    ):
        yield


def find_call_nodes(graph, target):
    return [node for node in graph.nodes if node.target is target]


def scale_node_output(graph, node, factor):
    with graph.inserting_after(node):
        scaled = graph.call_function(aten.mul.Tensor, (node, factor))
    scaled.meta.update(node.meta)
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)


@register_fault("aten.gelu")
def pre_grad():
    def approximate_gelu(graph):
        for node in find_call_nodes(graph, torch._C._nn.gelu):
            node.kwargs = {"approximate": "tanh"}

    with config.patch(pre_grad_custom_pass=approximate_gelu):
        yield


@register_fault("aten.tanh")
def second_of_its_kind():
    def corrupt_graph(graph):
        for node in find_call_nodes(graph, aten.tanh.default)[1:2]:
            scale_node_output(graph, node, 1.01)

    with config.patch(post_grad_custom_post_pass=corrupt_graph):
        yield


@register_fault("aten.mul")
def fused():
    """The fault disappears as soon as the cosine has a second consumer, such as a graph output."""

    def corrupt_fusion(graph):
        for node in find_call_nodes(graph, aten.cos.default):
            if [user.target for user in node.users] == [aten.mul.Tensor]:
                scale_node_output(graph, node, 0.9)

    with config.patch(joint_custom_pre_pass=corrupt_fusion), torch.no_grad():
        yield


@register_fault("aten.softplus")
def decomposed():
    table = decomposition.select_decomp_table() | {
        aten.softplus.default: lambda x, beta=1, threshold=20: x.exp().log1p()
    }
    with mock.patch("torch._inductor.compile_fx.select_decomp_table", lambda: table):
        yield


@register_fault("aten.add_")
def dropped_write():
    def drop_copies(graph):
        for node in find_call_nodes(graph, aten.copy_.default):
            graph.erase_node(node)

    with config.patch(post_grad_custom_post_pass=drop_copies):
        yield


@register_fault("aten.sin")
def lowered():
    with mock.patch.dict(lowering.lowerings, {aten.sin.default: lowering.lowerings[aten.tanh.default]}):
        yield


@register_fault("aten.div", "backward")
def backward():
    """The derivative of atan divides by x * x + 1."""

    def corrupt_graph(graph):
        for node in find_call_nodes(graph, aten.div.Tensor):
            if getattr(node.args[1], "args", ())[1:] == (1,) and node.args[1].args[0].target is aten.mul.Tensor:
                scale_node_output(graph, node, 1.05)

    with config.patch(joint_custom_post_pass=corrupt_graph):
        yield


@register_fault("aten._log_softmax")
def dynamic():
    def corrupt_graph(graph):
        for node in find_call_nodes(graph, aten.log.default):
            if isinstance(node.meta["val"].shape[0], torch.SymInt):
                scale_node_output(graph, node, 1.1)

    with (
        config.patch(post_grad_custom_post_pass=corrupt_graph),
        torch._dynamo.config.patch(assume_static_by_default=False),
    ):
        yield
