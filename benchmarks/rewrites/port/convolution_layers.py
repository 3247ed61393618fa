"""The convolution, the group norm and the stem of the U-Net port."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.port.layers import WRONG_EPSILON, copy_parameter, reduce_partial_sums
from rewrites.precision import get_accumulation_dtype


class Convolution(nn.Module):
    def __init__(self, weight, bias, variant):
        super().__init__()
        self.variant, self.padding = variant, weight.shape[-1] // 2
        if self.padding and variant.has_fault("flipped_kernel"):
            weight = weight.flip(2, 3)  # blame: flipped_kernel
        self.is_hwio = variant.uses("hwio_kernels")
        self.is_sharded = weight.shape[1] % 2 == 0 and variant.uses("tensor_parallel")
        shards = weight.chunk(2, 1) if self.is_sharded else [weight]
        if self.is_hwio and self.padding and variant.has_fault("transposed_kernel"):
            shards = [shard.permute(3, 2, 1, 0).contiguous() for shard in shards]  # blame: transposed_kernel
        elif self.is_hwio:
            shards = [shard.permute(2, 3, 1, 0) for shard in shards]
        self.kernels = nn.ParameterList(copy_parameter(shard) for shard in shards)
        self.offset = copy_parameter(bias)

    def _convolve(self, x, kernel, bias=None):
        kernel = kernel.permute(3, 2, 0, 1).contiguous() if self.is_hwio else kernel
        output_size, padding = x.shape[2:], self.padding
        if padding and self.variant.has_fault("wrong_padding_mode"):
            x, padding = F.pad(x, [padding] * 4, "reflect"), 0  # blame: wrong_padding_mode
        elif padding and self.variant.has_fault("asymmetric_padding"):
            x, padding = F.pad(x, [0, 2 * padding] * 2), 0  # blame: asymmetric_padding
        elif padding and self.variant.uses("explicit_padding"):
            x, padding = F.pad(x, [padding] * 4), 0
        if not self.padding and self.variant.uses("pointwise_conv_as_linear"):
            return F.linear(x.permute(0, 2, 3, 1), kernel.flatten(1), bias).permute(0, 3, 1, 2)
        if self.padding and bias is None and self.variant.uses("im2col"):
            columns = F.unfold(x, kernel.shape[2:], padding=padding)
            return (kernel.flatten(1) @ columns).unflatten(2, output_size)
        return F.conv2d(x, kernel, bias, padding=padding)

    def forward(self, x):
        if self.is_sharded:
            shards = zip(x.chunk(2, 1), self.kernels, strict=True)
            output = reduce_partial_sums([self._convolve(shard, kernel) for shard, kernel in shards], self.variant)
        elif self.offset is not None and self.variant.uses("separate_bias"):
            output = self._convolve(x, self.kernels[0])
        else:
            output = self._convolve(x, self.kernels[0], self.offset)
            if self.offset is not None and self.variant.has_fault("doubled_bias"):
                output = output + self.offset[:, None, None]  # blame: doubled_bias
            return output
        return output if self.offset is None else output + self.offset[:, None, None]


class GroupNorm(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.group_count = source.num_groups // 2 if variant.has_fault("wrong_group_count") else source.num_groups
        self.epsilon = WRONG_EPSILON if variant.has_fault("wrong_epsilon") else source.eps
        self.gain, self.offset = copy_parameter(source.weight), copy_parameter(source.bias)

    def forward(self, x):
        if not self.variant.uses("written_out_norm"):
            arguments = self.group_count, self.gain, self.offset, self.epsilon
            return F.group_norm(x, *arguments)  # blame: wrong_epsilon, wrong_group_count
        groups = x.to(get_accumulation_dtype(x))
        groups = groups.reshape(len(x), self.group_count, -1)  # blame: wrong_group_count
        variance, mean = torch.var_mean(groups, -1, correction=0, keepdim=True)  # blame: wrong_group_count
        variance = variance + self.epsilon  # blame: wrong_epsilon
        groups = (groups - mean) * variance.rsqrt()
        return groups.view(x.shape).to(x.dtype) * self.gain[:, None, None] + self.offset[:, None, None]


class Stem(nn.Module):
    """A convolution without a bias, a batch norm with running statistics, and a ReLU."""

    def __init__(self, convolution, norm, variant):
        super().__init__()
        self.variant, self.epsilon = variant, norm.eps
        self.is_folded = variant.uses_in_inference("folded_batch_norm")
        weight, bias = convolution.weight, None
        if self.is_folded:
            if variant.has_fault("batch_norm_folded_by_variance"):
                factor = norm.weight / (norm.running_var + norm.eps)  # blame: batch_norm_folded_by_variance
            else:
                factor = norm.weight / (norm.running_var + norm.eps).sqrt()
            weight = weight * factor[:, None, None, None]
            bias = norm.bias - norm.running_mean * factor
        else:
            self.gain, self.offset = copy_parameter(norm.weight), copy_parameter(norm.bias)
            self.register_buffer("mean", norm.running_mean.clone())
            self.register_buffer("variance", norm.running_var.clone())
        self.convolution = Convolution(weight, bias, variant)

    def _normalize(self, x):
        if self.variant.has_fault("batch_statistics"):
            return F.batch_norm(x, None, None, self.gain, self.offset, True)  # blame: batch_statistics
        if self.variant.uses("batch_norm_as_affine"):
            factor = self.gain * (self.variance + self.epsilon).rsqrt()
            return x * factor[:, None, None] + (self.offset - self.mean * factor)[:, None, None]
        return F.batch_norm(x, self.mean, self.variance, self.gain, self.offset, eps=self.epsilon)

    def forward(self, images):
        x = self.convolution(images)
        if not self.is_folded:
            x = self._normalize(x)
        return torch.where(x > 0, x, 0) if self.variant.uses("relu_as_where") else x.relu()
