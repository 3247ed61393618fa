"""The linear layer, the norm and the activations that the ports share."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.precision import get_accumulation_dtype

WRONG_EPSILON = 1e-2


def copy_parameter(tensor):
    if tensor is None:
        return None
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))


def reduce_partial_sums(partial_sums, variant):
    """Emulate the all-reduce of a row-parallel layer."""
    if variant.has_fault("missing_shard_sum"):
        return torch.stack(partial_sums[:1]).sum(0)  # blame: missing_shard_sum
    if variant.has_fault("averaged_shards"):
        return torch.stack(partial_sums).mean(0)  # blame: averaged_shards
    return torch.stack(partial_sums).sum(0)


class Projection(nn.Module):
    """A linear layer. Tensor parallelism splits `weight` along `shard_axis`: 0 for outputs, 1 for inputs."""

    def __init__(self, weight, bias, variant, shard_axis=None):
        super().__init__()
        self.variant = variant
        self.form = variant.choose_rewrite("transposed_weights", "einsum_linear", "matmul_linear", "conv_as_linear")
        self.shard_axis = shard_axis if shard_axis is not None and variant.uses("tensor_parallel") else None
        shards = [weight] if self.shard_axis is None else weight.chunk(2, shard_axis)
        if self.form == "transposed_weights":
            shards = [shard.t() for shard in shards]
        self.kernels = nn.ParameterList(copy_parameter(shard) for shard in shards)
        self.offset = copy_parameter(bias)

    def _multiply(self, x, kernel):
        if self.form == "transposed_weights":
            return x @ kernel  # blame: input
        if self.form == "einsum_linear":
            return torch.einsum("...i,oi->...o", x, kernel)  # blame: input
        if self.form == "matmul_linear":
            return torch.matmul(x, kernel.t())  # blame: input
        if self.form == "conv_as_linear":
            columns = x.reshape(1, -1, x.shape[-1]).transpose(1, 2)  # blame: input
            columns = F.conv1d(columns, kernel[:, :, None])  # blame: input
            return columns[0].t().contiguous().view(*x.shape[:-1], -1)
        return F.linear(x, kernel)  # blame: input

    def forward(self, x):
        if self.shard_axis == 0:
            output = torch.cat([self._multiply(x, kernel) for kernel in self.kernels], -1)
        elif self.shard_axis == 1:
            shards = zip(x.chunk(2, -1), self.kernels, strict=True)
            partial_sums = [self._multiply(shard, kernel) for shard, kernel in shards]
            if self.offset is not None and self.variant.has_fault("bias_on_each_shard"):
                partial_sums = [part + self.offset for part in partial_sums]  # blame: bias_on_each_shard
                return reduce_partial_sums(partial_sums, self.variant)
            output = reduce_partial_sums(partial_sums, self.variant)
        elif self.form is None and (self.offset is None or not self.variant.uses("separate_bias")):
            return F.linear(x, self.kernels[0], self.offset)  # blame: input
        else:
            output = self._multiply(x, self.kernels[0])
        return output if self.offset is None else output + self.offset


class Norm(nn.Module):
    """The port of an `nn.RMSNorm` or an `nn.LayerNorm`."""

    def __init__(self, source, variant):
        super().__init__()
        self.variant, self.is_centered = variant, isinstance(source, nn.LayerNorm)
        self.epsilon = WRONG_EPSILON if variant.has_fault("wrong_epsilon") else source.eps
        self.is_zero_based = variant.uses_in_inference("zero_based_norm_weight")
        gain = source.weight
        if self.is_zero_based and variant.has_fault("wrong_norm_weight_offset"):
            gain = gain + 1  # blame: wrong_norm_weight_offset
        elif self.is_zero_based:
            gain = gain - 1
        self.gain = copy_parameter(gain)
        self.offset = copy_parameter(source.bias) if self.is_centered else None

    def _normalize(self, x):
        hidden = x.to(get_accumulation_dtype(x))  # blame: input
        if self.is_centered:
            hidden = hidden - hidden.mean(-1, keepdim=True)  # blame: input
        if self.is_centered and self.variant.has_fault("unbiased_variance"):
            variance = hidden.var(-1, keepdim=True)  # blame: unbiased_variance
        else:
            squares = hidden.square()  # blame: input
            variance = squares.mean(-1, keepdim=True)
        variance = variance + self.epsilon  # blame: wrong_epsilon
        if self.variant.uses("divide_by_sqrt"):
            return (hidden / variance.sqrt()).to(x.dtype)
        return (hidden * variance.rsqrt()).to(x.dtype)

    def forward(self, x):
        gain = self.gain + 1 if self.is_zero_based else self.gain
        if self.variant.uses("written_out_norm"):
            output = self._normalize(x) * gain
            return output + self.offset if self.is_centered else output
        if self.is_centered and not self.variant.has_fault("rms_norm_for_layer_norm"):
            return F.layer_norm(x, gain.shape, gain, self.offset, self.epsilon)  # blame: input, wrong_epsilon
        if self.is_centered:
            return F.rms_norm(x, gain.shape, gain, self.epsilon) + self.offset  # blame: rms_norm_for_layer_norm
        return F.rms_norm(x, gain.shape, gain, self.epsilon)  # blame: input, wrong_epsilon


def apply_silu(x, variant):
    if variant.has_fault("wrong_activation"):
        return F.gelu(x)  # blame: wrong_activation
    if variant.uses("written_out_activation"):
        return x * torch.sigmoid(x)  # blame: swapped_gate_and_up
    return F.silu(x)  # blame: swapped_gate_and_up


def apply_gelu(x, variant):
    if variant.has_fault("wrong_activation"):
        return x * torch.sigmoid(1.702 * x)  # blame: wrong_activation
    if variant.uses("written_out_activation"):
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))  # blame: missing_bias
    if variant.uses("explicit_defaults"):
        return F.gelu(x, approximate="none")  # blame: missing_bias
    return F.gelu(x)  # blame: missing_bias
