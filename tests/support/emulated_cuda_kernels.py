"""CPU implementations of CUDA-only operators, with their real schemas, derivatives and output layouts."""

import contextlib

import torch
from torch.nn import functional as F

aten = torch.ops.aten


def _emulate_batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


def _emulate_batch_norm_backward(source, gradient, *rest):
    return aten.native_batch_norm_backward(gradient, source, *rest[:5], True, rest[5], [True] * 3)


def _emulate_efficient_attention(query, key, value, bias, compute_log_sumexp, dropout=0.0, is_causal=False, scale=None):
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    out, log_sumexp = attend(query, key, value, dropout, is_causal, attn_mask=bias, scale=scale)
    return out, F.pad(log_sumexp, (0, -log_sumexp.shape[-1] % 32), value=torch.inf), torch.tensor(0), torch.tensor(0)


def _emulate_efficient_attention_backward(
    gradient, query, key, value, bias, out, log_sumexp, _, __, dropout, ___, is_causal=False, scale=None
):
    arguments = gradient, query, key, value, out, log_sumexp[..., : query.shape[-2]], dropout, is_causal
    return *aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, attn_mask=bias, scale=scale), None


KERNELS = {
    "cudnn_batch_norm": _emulate_batch_norm,
    "cudnn_batch_norm_backward": _emulate_batch_norm_backward,
    "_scaled_dot_product_efficient_attention": _emulate_efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": _emulate_efficient_attention_backward,
}


@contextlib.contextmanager
def register_cuda_kernels(faulty_name=None, corrupt=None):
    """Register the kernels for the CPU. The first output of the kernel `faulty_name` is passed through `corrupt`."""

    def run_faulty_kernel(*arguments, **keyword_arguments):
        first, *rest = KERNELS[faulty_name](*arguments, **keyword_arguments)
        return corrupt(first), *rest

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in KERNELS.items():
            library.impl(name, run_faulty_kernel if name == faulty_name else kernel, "CPU")
        yield
