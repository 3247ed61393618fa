"""Triton kernels. They run on a GPU if there is one, and otherwise in Triton's interpreter."""

import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def sqrt_kernel(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.sqrt(tl.load(source + offsets, offsets < count, 1.0)), offsets < count)


@triton.jit
def sqrt_backward_kernel(gradient, root, count, BLOCK: tl.constexpr):
    """Overwrite `gradient`, as Liger's backward kernels do."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    tl.store(gradient + offsets, tl.load(gradient + offsets, mask) / (2 * tl.load(root + offsets, mask, 1.0)), mask)


@triton.jit
def scale_kernel(source, target, factor, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < count) * factor, offsets < count)


def get_grid(tensor):
    return (triton.cdiv(tensor.numel(), 1024),)


class Sqrt(torch.autograd.Function):
    @staticmethod
    def forward(context, source):
        root = torch.empty(source.shape, device=source.device)
        sqrt_kernel[get_grid(source)](source, root, source.numel(), BLOCK=1024)
        context.save_for_backward(root)
        return root

    @staticmethod
    def backward(context, gradient):
        gradient, (root,) = gradient.contiguous(), context.saved_tensors
        sqrt_backward_kernel[get_grid(root)](gradient, root, root.numel(), BLOCK=1024)
        return gradient


class SqrtLayer(torch.nn.Module):
    def forward(self, source):
        return Sqrt.apply(source)
