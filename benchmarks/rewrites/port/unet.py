"""The port of the U-Net."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.port.convolution_layers import Convolution, GroupNorm, Stem
from rewrites.port.layers import Projection, apply_silu
from rewrites.precision import get_accumulation_dtype
from rewrites.reference.unet import FREQUENCY_COUNT, MAX_PERIOD


class ConditionedBlock(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.in_norm, self.out_norm = GroupNorm(source.norm1, variant), GroupNorm(source.norm2, variant)
        self.in_conv = Convolution(source.conv1.weight, source.conv1.bias, variant)
        self.out_conv = Convolution(source.conv2.weight, source.conv2.bias, variant)
        self.skip_conv = source.shortcut and Convolution(source.shortcut.weight, source.shortcut.bias, variant)
        weight, bias = source.time_proj.weight, source.time_proj.bias
        parts = zip(weight.chunk(2), bias.chunk(2), strict=True) if variant.uses("split_film") else [(weight, bias)]
        self.film = nn.ModuleList(Projection(*part, variant) for part in parts)

    def _modulate(self, x, condition):
        parts = [projection(condition)[:, :, None, None] for projection in self.film]
        if len(parts) == 2:
            scale, shift = parts
        elif self.variant.has_fault("swapped_scale_and_shift"):
            shift, scale = parts[0].chunk(2, 1)  # blame: swapped_scale_and_shift
        else:
            scale, shift = parts[0].chunk(2, 1)
        if not self.variant.has_fault("missing_scale_offset"):
            scale = scale + 1  # blame: swapped_scale_and_shift
        if self.variant.uses("fused_multiply_add"):
            return torch.addcmul(shift, x, scale)  # blame: missing_scale_offset, missing_group_norm
        x = x * scale  # blame: missing_scale_offset, missing_group_norm
        return x + shift

    def forward(self, x, condition):
        residual = self.skip_conv(x) if self.skip_conv else x
        hidden = self.in_conv(apply_silu(self.in_norm(x), self.variant))
        if not self.variant.has_fault("missing_group_norm"):
            hidden = self.out_norm(hidden)
        hidden = self.out_conv(apply_silu(self._modulate(hidden, condition), self.variant))
        if self.variant.has_fault("scaled_residual"):
            residual = residual * 0.5**0.5  # blame: scaled_residual
        return hidden + residual if self.variant.uses("commuted_residual") else residual + hidden


class UNetPort(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        weight = source.time_embedding.weight
        if variant.uses("cosine_first"):
            weight = weight.roll(FREQUENCY_COUNT, 1)
        self.condition = Projection(weight, source.time_embedding.bias, variant)
        self.stem = Stem(source.conv_in, source.batch_norm, variant)
        self.blocks = nn.ModuleList(
            ConditionedBlock(layer, variant.select_layer(index)) for index, layer in enumerate(source.layers)
        )
        self.head = Convolution(source.conv_out.weight, source.conv_out.bias, variant)

    def get_probe_parameter(self):
        return self.stem.gain

    def _encode_timesteps(self, timesteps, dtype):
        indices = torch.arange(FREQUENCY_COUNT, dtype=dtype)
        divisor = FREQUENCY_COUNT - 1 if self.variant.has_fault("wrong_frequency_shift") else FREQUENCY_COUNT
        periods = MAX_PERIOD ** (indices / divisor)  # blame: wrong_frequency_shift
        if self.variant.has_fault("timestep_offset"):
            timesteps = timesteps + 1  # blame: timestep_offset
        angles = timesteps[:, None] / periods
        sin = angles.sin()
        cos = angles.cos()
        if self.variant.uses("cosine_first"):
            return torch.cat([cos, sin], -1)
        if self.variant.has_fault("swapped_sine_and_cosine"):
            return torch.cat([cos, sin], -1)  # blame: swapped_sine_and_cosine
        return torch.cat([sin, cos], -1)

    def _downsample(self, x):
        if self.variant.has_fault("max_pooling"):
            return F.max_pool2d(x, 2)  # blame: max_pooling
        form = self.variant.choose_rewrite("pooling_as_mean", "pooling_as_convolution")
        if form == "pooling_as_mean":
            return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).mean((3, 5))
        if form == "pooling_as_convolution":
            return F.conv2d(x, x.new_full((x.shape[1], 1, 2, 2), 0.25), stride=2, groups=x.shape[1])
        return F.avg_pool2d(x, 2)

    def _upsample(self, x):
        if self.variant.has_fault("wrong_interpolation_mode"):
            return F.interpolate(x, scale_factor=2, mode="bilinear")  # blame: wrong_interpolation_mode
        form = self.variant.choose_rewrite("upsampling_as_repeat", "upsampling_by_size")
        if form == "upsampling_as_repeat":
            return x.repeat_interleave(2, 2).repeat_interleave(2, 3)
        if form == "upsampling_by_size":
            return F.interpolate(x, size=[2 * size for size in x.shape[2:]], mode="nearest-exact")
        return F.interpolate(x, scale_factor=2)

    def _concatenate_skip(self, x, skip):
        if self.variant.has_fault("swapped_skip_connection"):
            return torch.cat([skip, x], 1)  # blame: swapped_skip_connection
        return torch.cat([x, skip], 1)

    def forward(self, images, timesteps):
        features = self._encode_timesteps(timesteps, get_accumulation_dtype(images))
        condition = apply_silu(self.condition(features.to(images.dtype)), self.variant)
        if self.variant.uses("channels_last"):
            images = images.contiguous(memory_format=torch.channels_last)
        skip = self.blocks[0](self.stem(images), condition)
        x = self._upsample(self.blocks[1](self._downsample(skip), condition))
        x = self._concatenate_skip(x, skip)
        return self.head(self.blocks[2](x, condition))
