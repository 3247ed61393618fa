"""A diffusion-style U-Net with one downsampling level. The stem's batch norm always uses its running statistics."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.precision import get_accumulation_dtype

WIDTH = 32
IMAGE_SIZE = 8
GROUP_COUNT = 8
FREQUENCY_COUNT = 8
MAX_PERIOD = 10000.0


class ResidualBlock(nn.Module):
    def __init__(self, input_width):
        super().__init__()
        self.norm1 = nn.GroupNorm(GROUP_COUNT, input_width)
        self.conv1 = nn.Conv2d(input_width, WIDTH, 3, padding=1)
        self.time_proj = nn.Linear(WIDTH, 2 * WIDTH)
        self.norm2 = nn.GroupNorm(GROUP_COUNT, WIDTH)
        self.conv2 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.shortcut = nn.Conv2d(input_width, WIDTH, 1) if input_width != WIDTH else None

    def forward(self, x, time_embedding):
        hidden = self.norm1(x)
        hidden = F.silu(hidden)
        hidden = self.conv1(hidden)
        modulation = self.time_proj(time_embedding)
        scale, shift = modulation[:, :, None, None].chunk(2, 1)
        hidden = self.norm2(hidden)  # blame: missing_group_norm
        scale = 1 + scale  # blame: missing_scale_offset
        hidden = hidden * scale
        hidden = hidden + shift
        hidden = F.silu(hidden)
        hidden = self.conv2(hidden)
        if self.shortcut:
            x = self.shortcut(x)
        return x + hidden


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_embedding = nn.Linear(2 * FREQUENCY_COUNT, WIDTH)
        self.conv_in = nn.Conv2d(3, WIDTH, 3, padding=1, bias=False)
        self.batch_norm = nn.BatchNorm2d(WIDTH)
        self.layers = nn.ModuleList(ResidualBlock(width) for width in (WIDTH, WIDTH, 2 * WIDTH))
        self.conv_out = nn.Conv2d(WIDTH, 3, 1)

    def get_probe_parameter(self):
        return self.batch_norm.weight

    def forward(self, images, timesteps):
        indices = torch.arange(FREQUENCY_COUNT, dtype=get_accumulation_dtype(images))
        frequencies = torch.exp(indices * (-math.log(MAX_PERIOD) / FREQUENCY_COUNT))
        angles = timesteps[:, None] * frequencies
        features = torch.cat([angles.sin(), angles.cos()], -1)
        time_embedding = self.time_embedding(features.to(images.dtype))
        time_embedding = F.silu(time_embedding)
        x = self.conv_in(images)
        x = self.batch_norm(x)
        x = F.relu(x)
        skip = self.layers[0](x, time_embedding)
        x = F.avg_pool2d(skip, 2)
        x = self.layers[1](x, time_embedding)
        x = F.interpolate(x, scale_factor=2)
        x = torch.cat([x, skip], 1)
        x = self.layers[2](x, time_embedding)
        return self.conv_out(x)
