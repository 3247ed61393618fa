"""Tests of `compare` on patterns from programs that use pretrained models.

They load weights in varying order, compute matchings in NumPy, and amplify rounding error unevenly.
"""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support.run_helpers import inject_kernel_fault, record_strictly
from torch import nn

import opscope


def record_checkpoint_inference(output_directory, load_direction, corrupted_weight_name=None):
    """Record loading a checkpoint and calling two layers as separate top-level calls, as `generate` calls a decoder."""
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    weights = {name: value + (name == corrupted_weight_name) for name, value in net.state_dict().items()}
    save_file(weights, output_directory.with_suffix(".safetensors"))
    with (
        record_strictly(output_directory),
        safe_open(output_directory.with_suffix(".safetensors"), "pt") as file,
        torch.no_grad(),
    ):
        net.load_state_dict({name: file.get_slice(name)[...] for name in list(weights)[::load_direction]}, assign=True)
        net[1](net[0](x))
    return output_directory


def test_the_order_of_loading_does_not_matter(tmp_path):
    result = opscope.compare(
        record_checkpoint_inference(tmp_path / "a", 1), record_checkpoint_inference(tmp_path / "b", -1)
    )
    assert result.verdict == "identical"
    assert not any(result.table()["rel_l2"].to_pylist())


@pytest.mark.parametrize("wrong", ["0.bias", "1.weight"])
def test_a_corrupted_checkpoint_weight_is_the_culprit(tmp_path, wrong):
    result = opscope.compare(
        record_checkpoint_inference(tmp_path / "a", 1), record_checkpoint_inference(tmp_path / "b", -1, wrong)
    )
    assert [(finding.cause, finding.op.name) for finding in result.culprits] == [("weight", wrong)]


def record_numpy_matching(output_directory, uses_autocast, reads_scores=True, shift=0):
    torch.manual_seed(0)
    net, x, targets = nn.Linear(16, 1), torch.randn(256, 16), torch.randn(256)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with record_strictly(output_directory):
        with torch.autocast("cpu", enabled=uses_autocast):
            scores = net(x).float()[:, 0]
        order = scores.detach().numpy().argsort().tolist() if reads_scores else [(i + shift) % 256 for i in range(256)]
        loss = (scores[torch.tensor(order)] - targets).square().mean()
        loss.item()
        loss.backward()
        optimizer.step()
    return output_directory


def test_rounding_may_change_a_matching_that_the_program_computes(tmp_path):
    result = opscope.compare(record_numpy_matching(tmp_path / "a", False), record_numpy_matching(tmp_path / "b", True))
    assert (result.verdict, result.culprit) == ("inconclusive", None)


def test_indices_that_depend_on_no_host_read_are_the_culprit(tmp_path):
    runs = (
        record_numpy_matching(tmp_path / "a", False, False),
        record_numpy_matching(tmp_path / "b", True, False, shift=1),
    )
    assert opscope.compare(*runs).culprits[0].cause == "constant"


def record_cancellation(output_directory, dtype):
    """Record a subtraction whose cancellation leaves a relative error of several percent, then a matrix product."""
    torch.manual_seed(0)
    x, weight = (torch.randn(64, 64) + 40).to(dtype), torch.randn(64, 64).to(dtype)
    with record_strictly(output_directory):
        (x - 40) @ weight
    return output_directory


@pytest.mark.parametrize(("added", "verdict"), [(0.27, "inconclusive"), (0.6, "diverged")])
def test_a_large_inherited_error_may_grow_severalfold(tmp_path, added, verdict):
    reference = record_cancellation(tmp_path / "a", torch.float32)
    with inject_kernel_fault("mm", lambda y: y.mul_((1 - added**2) ** 0.5).add_(y.flip(0), alpha=added)):
        suspect = record_cancellation(tmp_path / "b", torch.bfloat16)
    assert opscope.compare(reference, suspect).verdict == verdict


DATA_SETS = {
    "batches": lambda rows: [torch.tensor(batch) for batch in rows],
    "views": lambda rows: [torch.tensor(batch.ravel()).view(4, 8) for batch in rows],
    "whole": torch.from_numpy,
    "scaled": lambda rows: torch.tensor(rows) * 2,
}


@pytest.mark.parametrize("kind", DATA_SETS)
def test_data_that_only_a_later_step_reads_is_the_culprit(tmp_path, kind):
    for shift in (0, 1):
        torch.manual_seed(0)
        net, rows = nn.Linear(8, 8), np.random.default_rng(0).random((3, 4, 8), np.float32)
        rows[2] += shift
        with record_strictly(tmp_path / str(shift)), torch.no_grad():
            for batch in DATA_SETS[kind](rows):
                net(batch)
    assert [finding.cause for finding in opscope.compare(tmp_path / "0", tmp_path / "1").culprits] == ["constant"]
