"""Tests that the device-specific kernels of one operator are treated as the same operator."""

import pytest
import torch
from support import emulated_cuda_kernels
from support.run_helpers import record_strictly
from torch import nn
from torch.nn import functional as F

import opscope


class AttentionNet(nn.Module):
    def __init__(self, as_cuda, eps):
        super().__init__()
        self.as_cuda, self.eps = as_cuda, eps
        self.norm, self.into, self.out = nn.BatchNorm1d(20), nn.Linear(16, 96), nn.Linear(8, 3)

    def forward(self, x):
        norm, x = self.norm, self.into(x)
        arguments = x, norm.weight, norm.bias, norm.running_mean, norm.running_var, True, 0.1, self.eps
        x = torch.cudnn_batch_norm(*arguments)[0] if self.as_cuda else torch.batch_norm(*arguments, False)
        heads = x.view(4, 20, 3, 4, 8).permute(2, 0, 3, 1, 4)
        if self.as_cuda:
            return self.out(torch._scaled_dot_product_efficient_attention(*heads, None, True, is_causal=True)[0])
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True))


def record_training(output_directory, as_cuda, *fault, dtype=torch.float32, eps=1e-5, **options):
    torch.manual_seed(0)
    net, x = AttentionNet(as_cuda, eps).to(dtype), torch.randn(4, 20, 16).to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with emulated_cuda_kernels.register_cuda_kernels(*fault), record_strictly(output_directory, **options):
        net(x).square().mean().backward()
        optimizer.step()
    return output_directory


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_and_cuda_kernels_are_matched_as_the_same_operator(tmp_path, dtype, tensors):
    reference = record_training(tmp_path / "a", True, tensors=tensors)
    result = opscope.compare(reference, record_training(tmp_path / "b", False, dtype=dtype, tensors=tensors))
    assert result.verdict == ("identical" if dtype == torch.float32 else "rounding")
    assert not result.notes and result.coverage.compared >= result.coverage.total - 2


@pytest.mark.parametrize("kernel", emulated_cuda_kernels.KERNELS)
def test_a_faulty_kernel_is_reported_by_compare_and_check(tmp_path, kernel):
    suspect = record_training(tmp_path / "b", True, kernel, lambda result: result * 1.01, tensors=True)
    finding = opscope.compare(record_training(tmp_path / "a", False, tensors=True), suspect).culprits[0]
    assert (finding.op.type, finding.cause) == (f"aten.{kernel}", "kernel")
    result = opscope.check(suspect)
    assert (result.culprit.type, result.faulty, result.unchecked) == (f"aten.{kernel}", 1, {})


def test_an_argument_is_compared_under_either_name(tmp_path):
    result = opscope.compare(record_training(tmp_path / "a", False), record_training(tmp_path / "b", True, eps=1e-3))
    assert result.culprit.type == "aten.cudnn_batch_norm" and "eps" in result.reason
