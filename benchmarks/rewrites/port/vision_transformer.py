"""The port of the vision transformer."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.port.layers import Norm, Projection, apply_gelu, copy_parameter
from rewrites.port.transformer_block import TransformerBlock
from rewrites.reference.vision_transformer import PATCH_SIZE


class Mlp(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        bias = None if variant.has_fault("missing_bias") else source.fc1.bias
        self.w1 = Projection(source.fc1.weight, bias, variant, 0)
        self.w2 = Projection(source.fc2.weight, source.fc2.bias, variant, 1)

    def forward(self, x):
        return self.w2(apply_gelu(self.w1(x), self.variant))


class PatchEmbedding(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.form = variant.choose_rewrite("unfolded_patches", "channels_last_patches")
        weight = source.weight
        if self.form == "channels_last_patches" and variant.has_fault("wrong_patch_weight_layout"):
            weight = weight.permute(0, 3, 2, 1).flatten(1)  # blame: wrong_patch_weight_layout
        elif self.form == "channels_last_patches":
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        if self.form:
            self.projection = Projection(weight.flatten(1), source.bias, variant)
        else:
            self.kernel, self.offset = copy_parameter(weight), copy_parameter(source.bias)

    def forward(self, images):
        if self.form == "unfolded_patches":
            return self.projection(F.unfold(images, PATCH_SIZE, stride=PATCH_SIZE).transpose(1, 2))
        if self.form == "channels_last_patches":
            patches = images.unflatten(3, (-1, PATCH_SIZE)).unflatten(2, (-1, PATCH_SIZE))
            return self.projection(patches.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2))
        features = F.conv2d(images, self.kernel, self.offset, PATCH_SIZE)
        if self.variant.has_fault("column_major_patches"):
            return features.permute(0, 3, 2, 1).flatten(1, 2)  # blame: column_major_patches
        return features.permute(0, 2, 3, 1).flatten(1, 2)


class VisionTransformerPort(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.stem = PatchEmbedding(source.patch_embedding, variant)
        self.prefix = copy_parameter(source.class_token)
        self.position_table = copy_parameter(source.position_embedding)
        self.blocks = nn.ModuleList()
        for index, layer in enumerate(source.layers):
            layer_variant = variant.select_layer(index)
            self.blocks.append(TransformerBlock(layer, Mlp(layer, layer_variant), layer_variant))
        self.final_norm = Norm(source.norm, variant)
        self.head = Projection(source.classifier.weight, source.classifier.bias, variant)

    def get_probe_parameter(self):
        return self.position_table

    def _embed_images(self, images):
        if self.variant.has_fault("reversed_channels"):
            images = images.flip(1)  # blame: reversed_channels
        patches = self.stem(images)
        if not self.variant.uses("positions_before_concatenation"):
            return torch.cat([self.prefix.repeat(len(images), 1, 1), patches], 1) + self.position_table
        prefix = self.prefix + self.position_table[:, :1]
        if self.variant.has_fault("shifted_position_table"):
            patches = patches + self.position_table[:, :-1]  # blame: shifted_position_table
        else:
            patches = patches + self.position_table[:, 1:]
        return torch.cat([prefix.expand(len(images), -1, -1), patches], 1)

    def _pool_tokens(self, x, token_axis):
        if self.variant.has_fault("mean_pooling"):
            return x.mean(token_axis)  # blame: mean_pooling
        return x.select(token_axis, 0)

    def forward(self, images):
        x = self._embed_images(images)
        token_axis = 0 if self.variant.uses("sequence_first") else 1
        if token_axis == 0:
            x = x.transpose(0, 1).contiguous()
        for block in self.blocks:
            x = block(x)
        if self.variant.uses("pooling_before_norm"):
            return self.head(self.final_norm(self._pool_tokens(x, token_axis)))
        return self.head(self._pool_tokens(self.final_norm(x), token_axis))
