"""`compare` on two modules or functions, which it records itself."""

import copy
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.run_helpers import build_small_net
from torch import nn

import opscope


def list_output_names(run):
    return run.query("select name from marks where role = 'output'").column(0).to_pylist()


def test_both_calls_start_from_the_same_state_and_leave_it_unchanged():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    x = torch.randn(6, 4)
    original_x, rng_state, python_state = x.clone(), torch.get_rng_state(), random.getstate()

    def call_model(x):
        return model(x) * random.random() + np.random.rand()

    assert opscope.compare(model, model, args=(x,)).verdict == "identical"
    assert opscope.compare(call_model, call_model, args=x).verdict == "identical"
    assert torch.equal(x, original_x)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert random.getstate() == python_state
    assert not model[2].running_mean.any()


def test_a_faulty_module_is_named_and_the_replay_names_no_temporary_directory(tmp_path):
    reference, x = build_small_net(), torch.randn(6, 4)
    suspect = copy.deepcopy(reference)
    suspect[2][1] = nn.Sigmoid()
    result = opscope.compare(reference, suspect, args=(x,))
    assert (result.verdict, result.culprit.type, result.culprit.module) == ("diverged", "aten.sigmoid", "2.1")
    assert str(result.suspect.path.parent) not in str(result)
    assert result.suspect.has_tensors
    assert str(tmp_path / "suspect") in opscope.compare(reference, suspect, args=(x,), out=tmp_path).replay


def test_every_returned_tensor_is_a_result():
    def reference(x, scale):
        return {"first": x + 1, "rest": [SimpleNamespace(value=x * scale)]}

    def reordered(x, scale):
        return dict(reversed(reference(x, scale).items()))

    def faulty(x, scale):
        return {"first": x + 1, "rest": [SimpleNamespace(value=x)]}

    arguments = {"args": (torch.randn(5, 3),), "kwargs": {"scale": 2}}
    result = opscope.assert_runs_agree(reference, reordered, **arguments)
    assert list_output_names(result.suspect) == ["first", "rest.0.value"]
    assert opscope.compare(reference, faulty, **arguments).verdict == "diverged"


def test_the_modules_that_a_function_calls_add_no_results_or_steps():
    model, x = build_small_net(), torch.randn(6, 4)

    def call_layers(x):
        for layer in model:
            x = layer(x)
        return x

    result = opscope.assert_runs_agree(model, call_layers, args=(x,))
    assert list_output_names(result.suspect) == ["call_layers"]
    assert result.coverage.steps == [0]


def test_floating_inputs_are_cast_to_the_dtype_of_each_module():
    class MaskedModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.linear = nn.Embedding(9, 16), nn.Linear(16, 16)

        def forward(self, batch, mask):
            assert mask.isfinite().all()
            return (self.linear(batch["x"] + self.embedding(batch["ids"])) + mask).softmax(-1)

    reference, mask = MaskedModel(), torch.tensor([0.0] * 15 + [torch.finfo(torch.float32).min])
    batch = {"x": torch.randn(8, 16), "ids": torch.arange(8)}
    result = opscope.compare(reference, copy.deepcopy(reference).bfloat16(), args=(batch, mask))
    assert result.verdict == "rounding", str(result)
    assert batch["x"].dtype == torch.float32


def test_an_exception_names_the_side_that_raised_it():
    with pytest.raises(opscope.TargetError, match="the suspect raised RuntimeError"):
        opscope.compare(nn.Linear(4, 2), nn.Linear(5, 2), args=(torch.ones(1, 4),))


@pytest.mark.parametrize(
    ("suspect", "options", "expected_message"),
    [
        (torch.relu, {"steps": "0"}, "omit steps and seed"),
        (torch.relu, {"kwargs": [1]}, "kwargs must be a mapping"),
        (torch.relu, {"args": (threading.Lock(),)}, "cannot be copied"),
        (nn.LazyLinear(2), {}, "uninitialized lazy parameters"),
    ],
)
def test_invalid_arguments_are_rejected(suspect, options, expected_message):
    with pytest.raises(opscope.UsageError, match=expected_message):
        opscope.compare(torch.relu, suspect, **options)
