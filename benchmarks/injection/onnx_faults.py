"""Faults injected into exported ONNX graphs, which `compare` must find against the original PyTorch run."""

import random
import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import opscope
from injection.models import MODELS, create_padded_token_batch, create_token_batch
from injection.trials import InjectionTrial

EXPORTED_MODELS = ("bert", "llama", "resnet", "convnext")
TARGETS = ("onnxruntime", "openvino:precision=f32", "onnxruntime:opt=none")
GRAPH_FAULTS = {}


class LogitsWrapper(torch.nn.Module):
    def __init__(self, net, names):
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *inputs):
        return self.net(**dict(zip(self.names, inputs, strict=True))).logits


def record_and_export(net, batch, directory, dynamo):
    """Record `net` in `directory`/torch, export it to `directory`/model.onnx, and return its inputs."""
    model, inputs = LogitsWrapper(net, list(batch)).eval(), tuple(batch.values())
    with opscope.record(directory / "torch", overwrite=True), torch.no_grad():
        model(*inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            inputs,
            directory / "model.onnx",
            input_names=list(batch),
            dynamo=dynamo,
            opset_version=18,
            verbose=False,
        )
    return {name: value.numpy() for name, value in batch.items()}


def register_graph_fault(function):
    GRAPH_FAULTS[function.__name__] = function
    return function


def _choose_node(graph, random_generator, *types):
    """Return a random node of `types` that depends on a weight, which excludes masks and tables. Raise IndexError if
    there is none.
    """
    weight_dependent_names = {
        tensor.name
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 1000
    }
    for node in graph.node:
        weight_dependent_names.update(
            node.output if node.op_type != "Shape" and not weight_dependent_names.isdisjoint(node.input) else ()
        )
    return random_generator.choice(
        [node for node in graph.node if node.op_type in types and node.output[0] in weight_dependent_names]
    )


def _insert_node_after(graph, node, op_type, *constants, **attributes):
    names = [f"planted_{index}" for index in range(len(constants))]
    graph.initializer.extend(
        numpy_helper.from_array(np.float32(value), name) for value, name in zip(constants, names, strict=True)
    )
    new_node = helper.make_node(op_type, ["before_planted", *names], [node.output[0]], name="planted", **attributes)
    node.output[0] = "before_planted"
    graph.node.insert(list(graph.node).index(node) + 1, new_node)
    return ["planted"]


@register_graph_fault
def extra_scale(graph, random_generator):
    return _insert_node_after(
        graph, _choose_node(graph, random_generator, "Softmax", "Relu", "LayerNormalization"), "Mul", 1.02
    )


@register_graph_fault
def extra_clip(graph, random_generator):
    return _insert_node_after(
        graph, _choose_node(graph, random_generator, "Relu", "LayerNormalization", "Sigmoid"), "Clip", -0.5, 0.5
    )


@register_graph_fault
def other_activation(graph, random_generator):
    node = _choose_node(graph, random_generator, "Relu", "Sigmoid", "Erf")
    node.op_type = "Tanh"
    return [node.name]


@register_graph_fault
def softmax_axis(graph, random_generator):
    node = _choose_node(graph, random_generator, "Softmax")
    node.ClearField("attribute")
    node.attribute.append(helper.make_attribute("axis", -2))
    return [node.name]


@register_graph_fault
def norm_epsilon(graph, random_generator):
    node = _choose_node(graph, random_generator, "LayerNormalization")
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 0.01
    return [node.name]


@register_graph_fault
def shifted_padding(graph, random_generator):
    padded = [
        (node, attribute)
        for node in graph.node
        for attribute in node.attribute
        if attribute.name == "pads" and any(attribute.ints)
    ]
    node, pads = random_generator.choice(padded)
    pads.ints[0], pads.ints[2] = pads.ints[0] + 1, pads.ints[2] - 1
    return [node.name]


@register_graph_fault
def subtraction(graph, random_generator):
    node = _choose_node(graph, random_generator, "Add")
    node.op_type = "Sub"
    return [node.name]


@register_graph_fault
def weight_noise(graph, random_generator):
    weights = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) > 1}
    node = random_generator.choice(
        [n for n in graph.node if n.op_type in ("MatMul", "Gemm", "Conv") and n.input[1] in weights]
    )
    values = numpy_helper.to_array(weights[node.input[1]])
    noise = 1 + 0.03 * np.random.default_rng(0).standard_normal(values.shape, np.float32)
    weights[node.input[1]].CopyFrom(numpy_helper.from_array(values * noise, node.input[1]))
    return [node.name, node.input[1]]


def _is_expected_culprit(result, expected_names):
    culprit = result.culprit
    culprit_names = {culprit.name, *(culprit.fused or ()), result.culprits[0].tensor.name} if culprit else set()
    return not culprit_names.isdisjoint(expected_names) and bool(culprit.file) and culprit.module is not None


def run_export_trials(directory, name, dynamo, seed):
    torch.manual_seed(seed)
    net, make_batch = MODELS[name]()
    for key, weight in net.state_dict().items():  # A new model's biases are 0 and its scales are 1, so perturb them.
        if weight.ndim == 1:
            weight += 0.1 * (torch.rand_like if "var" in key else torch.randn_like)(weight)
    net.set_attn_implementation("eager")
    batch = create_padded_token_batch() if make_batch is create_token_batch else make_batch()
    feeds = record_and_export(net, {key: value for key, value in batch.items() if key != "labels"}, directory, dynamo)
    label = f"{name} {'dynamo' if dynamo else 'legacy'} {seed}"

    def record_and_compare(model, on):
        opscope.record_model(model, directory / "runtime", on=on, inputs=feeds, overwrite=True)
        return opscope.compare(directory / "torch", directory / "runtime")

    for on in TARGETS:
        result = record_and_compare(directory / "model.onnx", on)
        yield InjectionTrial(f"{label} {on}", "healthy", "exports", result.verdict != "diverged", result)
    for fault, inject_fault in GRAPH_FAULTS.items():
        model, random_generator = onnx.load(directory / "model.onnx"), random.Random(f"{label} {fault}")
        try:
            names = inject_fault(model.graph, random_generator)
        except IndexError:
            continue
        onnx.save(model, directory / "faulty.onnx")
        on = random_generator.choice(TARGETS)
        result = record_and_compare(directory / "faulty.onnx", on)
        yield InjectionTrial(
            f"{label} {fault} {names} {on}", "float32", "exports", _is_expected_culprit(result, names), result
        )
