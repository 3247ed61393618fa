"""Tests of `compare` between PyTorch runs and MindSpore dumps, both stored samples and newly written ones."""

import functools
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cross_framework import pytorch_models
from support.run_helpers import (
    MINDSPORE_PYTHON,
    SAMPLES_DIRECTORY,
    needs_mindspore,
    needs_samples,
    parse_strict_json,
    record_strictly,
    run_cli,
)
from torch import nn

import opscope

SAMPLE_V2_10, SAMPLE_V2_0 = SAMPLES_DIRECTORY / "v2.10_convnet", SAMPLES_DIRECTORY / "v2.0_convnet"


class SampleNet(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.conv, self.fc = fault, nn.Conv2d(1, 2, 3), nn.Linear(18, 3)
        self.relu = nn.LeakyReLU(0.1) if fault == "leaky" else nn.ReLU()
        self.pool = nn.AvgPool2d(2) if fault == "average" else nn.MaxPool2d(2)

    def forward(self, x):
        x = self.pool(self.relu(self.conv(x)))
        x = (x.permute(0, 2, 3, 1) if self.fault == "permuted" else x).flatten(1)
        x = x if self.fault == "dropped" else x * {"quarter": 0.25, "slight": 0.5001}.get(self.fault, 0.5)
        if self.fault == "hook":
            x.register_hook(lambda gradient: gradient * 3)
        return self.fc(x + 0.01 if self.fault == "extra" else x)


def record_sample(output_directory, fault=None):
    net, data = SampleNet(fault), np.load(SAMPLES_DIRECTORY / "convnet" / "inputs.npz")
    net.load_state_dict(
        {name: torch.tensor(v) for name, v in np.load(SAMPLES_DIRECTORY / "convnet" / "weights.npz").items()}
    )
    net.conv.bias.data[0] += 0.01 * (fault == "bias")
    optimizer = torch.optim.SGD(net.parameters(), 0.2 if fault == "rate" else 0.1, momentum=0.9)
    with record_strictly(output_directory):
        for x, labels in zip(data["x"], data["labels"], strict=True):
            x = x[..., ::-1].copy() if fault == "mirrored" else x
            loss = nn.functional.cross_entropy(net(torch.tensor(x)), torch.tensor(labels).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return output_directory


@needs_samples
def test_the_sample_differs_from_pytorch_by_rounding_forward_and_backward(out):
    record_sample(out)
    for pair in (
        (out, SAMPLE_V2_10),
        (SAMPLE_V2_10, out),
        (out, SAMPLE_V2_0),
        (SAMPLE_V2_0, out),
        (SAMPLE_V2_0, SAMPLE_V2_10),
        (SAMPLE_V2_10, SAMPLE_V2_0),
    ):
        assert opscope.compare(*pair).verdict == "rounding"
    table = opscope.compare(out, SAMPLE_V2_10).table().to_pylist()
    assert {row["type"] for row in table if row["step"] == 1} >= {
        f"mindspore.{name}" for name in ("MaxPool", "ReluGrad", "Conv2DBackpropFilter", "BiasAddGrad", "ApplyMomentum")
    }
    result = run_cli("compare", out, SAMPLE_V2_10, "--json")
    coverage = parse_strict_json(result.stdout)["coverage"]
    assert result.returncode == 0 and coverage["compared"] > 0.9 * coverage["total"]
    assert opscope.compare(SAMPLE_V2_10, SAMPLE_V2_10).verdict == "identical"


@needs_samples
@pytest.mark.parametrize(
    ("fault", "cause", "expected_culprit", "phase"),
    [
        ("leaky", "different", "aten.leaky_relu", "forward"),
        ("average", "different", "aten.avg_pool2d", "forward"),
        ("permuted", "extra", "aten.permute", "forward"),
        ("quarter", "argument", "aten.mul", "forward"),
        ("slight", "argument", "aten.mul", "forward"),
        ("dropped", "dropped", "mindspore.Mul", "forward"),
        ("extra", "extra", "aten.add", "forward"),
        ("hook", "different", "aten.mul", "backward"),
        ("mirrored", "input", "input", "forward"),
        ("bias", "weight", "conv.bias", "forward"),
        ("rate", "different", "aten.add_", "optimizer"),
    ],
)
def test_a_pytorch_fault_is_the_culprit_against_the_sample(out, fault, cause, expected_culprit, phase):
    [finding] = opscope.compare(SAMPLE_V2_10, record_sample(out, fault)).culprits
    assert (finding.cause, finding.op.name if cause == "weight" else finding.op.type, finding.op.phase) == (
        cause,
        expected_culprit,
        phase,
    )


@needs_samples
@pytest.mark.parametrize(
    ("sample", "name"),
    [
        (SAMPLE_V2_10, name)
        for name in ("ReLU-op0", "fc-Dense_BiasAdd-op0", "MaxPoolGrad-op0", "Conv2DBackpropFilter-op0")
    ]
    + [(SAMPLE_V2_0, name) for name in ("MaxPool-op47", "MatMul-op53", "ReluGrad-op60", "BiasAddGrad-op63")],
)
def test_a_corrupted_output_in_the_sample_is_the_culprit(tmp_path, out, sample, name):
    corrupted_dump = shutil.copytree(sample, tmp_path / "spoiled")
    [file] = corrupted_dump.glob(f"rank_0/Net/0/1/*{name}.*.output.0.*")
    np.save(file, np.load(file) * np.float32(1.01))
    culprit = opscope.compare(record_sample(out), corrupted_dump).culprit
    assert culprit.name.replace("/", "_").endswith(name) and culprit.step == 1


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    @functools.cache
    def record_run(framework, model, fault=None, sides=0, kernels=()):
        directory = tmp_path_factory.mktemp(framework)
        if framework == "pytorch":
            net = pytorch_models.build_model(model, fault)
            with record_strictly(directory):
                pytorch_models.train_model(net, model, fault)
            return directory
        settings = {
            "dump_mode": int(bool(kernels)),
            "path": str(directory / "dump"),
            "net_name": "Net",
            "iteration": "all",
        }
        settings |= {"input_output": sides, "kernels": kernels, "support_device": [0]}
        config = {"common_dump_settings": settings, "e2e_dump_settings": {"enable": True}}
        (directory / "config.json").write_text(json.dumps(config))
        command = [
            MINDSPORE_PYTHON,
            Path(pytorch_models.__file__).with_name("mindspore_models.py"),
            model,
            *[fault] * bool(fault),
        ]
        environment = os.environ | {"MINDSPORE_DUMP_CONFIG": str(directory / "config.json")}
        subprocess.run(command, env=environment, cwd=directory, check=True, capture_output=True)
        return opscope.open_run(directory / "dump")

    return record_run


@needs_mindspore
@pytest.mark.parametrize(("model", "sides"), [("adam", 2), ("momentum", 1), ("attention", 0)])
def test_models_agree_for_every_input_output_setting(get_run, model, sides):
    pytorch_run, mindspore_run = get_run("pytorch", model), get_run("mindspore", model, sides=sides)
    assert (
        opscope.compare(pytorch_run, mindspore_run).verdict
        == opscope.compare(mindspore_run, pytorch_run).verdict
        == "rounding"
    )
    culprit = opscope.compare(mindspore_run, get_run("pytorch", model, "factor")).culprit
    assert "# factor" in culprit.source


@needs_mindspore
@pytest.mark.parametrize(
    ("model", "fault", "expected_culprit"),
    [
        ("attention", "axis", "mindspore.Softmax"),
        ("adam", "eps", "mindspore.BatchNorm"),
        ("adam", "rate", "mindspore.Adam"),
    ],
)
def test_a_fault_in_a_mindspore_program_is_the_culprit(get_run, model, fault, expected_culprit):
    culprit = opscope.compare(get_run("pytorch", model), get_run("mindspore", model, fault)).culprit
    assert (culprit.type, culprit.step) == (expected_culprit, 0)
    assert fault == "rate" or Path(culprit.file).name == "mindspore_models.py"


@needs_mindspore
def test_a_partial_dump_agrees_and_still_detects_a_fault(get_run):
    partial_dump = get_run("mindspore", "attention", kernels=("MatMul", "Softmax"))
    for full_run in (get_run("pytorch", "attention"), get_run("mindspore", "attention", sides=0)):
        assert "diverged" not in (
            opscope.compare(full_run, partial_dump).verdict,
            opscope.compare(partial_dump, full_run).verdict,
        )
    assert opscope.compare(partial_dump, get_run("pytorch", "attention", "axis")).culprit.type == "aten._softmax"
    for pair in itertools.permutations((partial_dump, get_run("pytorch", "attention", "eps"))):
        result = opscope.compare(*pair)
        assert result.culprit.module in ("query", "key", "value") and "not recorded" in result.reason


@needs_mindspore
def test_a_small_fault_is_detected_in_the_first_step_of_a_dump_without_inputs(get_run):
    culprit = opscope.compare(get_run("mindspore", "adam", sides=2), get_run("pytorch", "adam", "eps")).culprit
    assert (culprit.module, culprit.step) == ("norm", 0)


@needs_mindspore
def test_the_gradient_of_a_graph_is_the_one_before_weight_decay(get_run, out):
    script = Path(pytorch_models.__file__).with_name("mindspore_models.py")
    assert run_cli("record", "-o", out, script, "decay", python=MINDSPORE_PYTHON).returncode == 0
    assert opscope.compare(get_run("pytorch", "decay"), out).verdict == "rounding"
    gradient_names = opscope.open_run(out).query("select distinct name from marks where role = 'gradient'")
    assert {"head.weight", "norm.gamma"} <= set(gradient_names["name"].to_pylist())


@needs_samples
def test_the_undefined_output_of_an_in_place_update_is_ignored(tmp_path):
    modified_dump = shutil.copytree(SAMPLE_V2_10, tmp_path / "other")
    for file in modified_dump.glob("rank_0/Net/0/*/ApplyMomentum.*.output.0.*"):
        np.save(file, np.random.default_rng(0).normal(size=np.load(file).shape).astype(np.float32))
    assert opscope.compare(SAMPLE_V2_10, modified_dump).verdict != "diverged"


def test_a_run_with_a_batch_norm_agrees_with_its_export(tmp_path, out):
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    with record_strictly(out, tensors=True):
        net(torch.randn(5, 6)).square().sum().backward()
    opscope.export(out, tree := tmp_path / "tree", format="mindspore")
    assert "diverged" not in (opscope.compare(out, tree).verdict, opscope.compare(tree, out).verdict)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_arrays_upcast_for_saving_are_compared_at_their_original_precision(tmp_path, dtype):
    def save_activations(name, dtype, factor=1.0):
        torch.manual_seed(0)
        (directory := tmp_path / name).mkdir()
        x = torch.randn(8, 32).to(dtype)
        for layer in range(5):
            x = nn.Linear(32, 32).to(dtype)(x).tanh().detach() * (factor if layer == 3 else 1.0)
            np.save(directory / f"layer{layer}.npy", x.float().numpy())
        return directory

    reference = save_activations("reference", torch.float32)
    assert opscope.compare(reference, save_activations("narrow", dtype)).verdict == "rounding"
    assert opscope.compare(reference, save_activations("wrong", dtype, 1.2)).culprit.name == "layer3"
    assert opscope.compare(reference, save_activations("slightly", torch.float32, 1.001)).culprit.name == "layer3"
