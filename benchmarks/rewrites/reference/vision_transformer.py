"""A vision transformer that classifies images from a class token."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.reference.attention import Attention

WIDTH = 48
IMAGE_SIZE = 12
PATCH_SIZE = 4
CLASS_COUNT = 10


class EncoderLayer(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH)
        self.self_attn = Attention(WIDTH, variant, is_decoder=False)
        self.post_attention_layernorm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 80)
        self.fc2 = nn.Linear(80, WIDTH)

    def forward(self, x):
        hidden = self.input_layernorm(x)
        hidden = self.self_attn(hidden)
        x = x + hidden  # blame: missing_residual
        hidden = self.post_attention_layernorm(x)  # blame: missing_norm
        hidden = self.fc1(hidden)  # blame: missing_bias
        hidden = F.gelu(hidden)
        hidden = self.fc2(hidden)
        return x + hidden


class VisionTransformer(nn.Module):
    def __init__(self, variant, layer_count):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, WIDTH, PATCH_SIZE, PATCH_SIZE)
        self.class_token = nn.Parameter(torch.empty(1, 1, WIDTH))
        self.position_embedding = nn.Parameter(torch.empty(1, (IMAGE_SIZE // PATCH_SIZE) ** 2 + 1, WIDTH))
        self.layers = nn.ModuleList(EncoderLayer(variant) for _ in range(layer_count))
        self.norm = nn.LayerNorm(WIDTH)
        self.classifier = nn.Linear(WIDTH, CLASS_COUNT)

    def get_probe_parameter(self):
        return self.position_embedding

    def forward(self, images):
        x = self.patch_embedding(images)
        x = x.flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1)
        x = x + self.position_embedding
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        return self.classifier(x[:, 0])
