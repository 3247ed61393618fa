"""The port of the decoder, with dense or sparse feed-forward layers."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.port.attention import SequenceState
from rewrites.port.feed_forward import SparseFeedForward, SwiGlu
from rewrites.port.layers import Norm, Projection, copy_parameter
from rewrites.port.transformer_block import TransformerBlock
from rewrites.reference.decoder import MixtureOfExperts


class DecoderPort(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.token_table = copy_parameter(source.embed_tokens.weight)
        self.blocks = nn.ModuleList()
        for index, layer in enumerate(source.layers):
            layer_variant = variant.select_layer(index)
            feed_forward_class = SparseFeedForward if isinstance(layer.mlp, MixtureOfExperts) else SwiGlu
            self.blocks.append(TransformerBlock(layer, feed_forward_class(layer.mlp, layer_variant), layer_variant))
        self.final_norm = Norm(source.norm, variant)
        is_tied = source.lm_head.weight is source.embed_tokens.weight and not variant.uses_in_inference("untied_head")
        self.output = None if is_tied else Projection(source.lm_head.weight, None, variant, 0)

    def get_probe_parameter(self):
        return self.token_table

    def _embed_tokens(self, tokens):
        form = self.variant.choose_rewrite("indexed_embedding", "one_hot_embedding")
        if form == "indexed_embedding":
            return self.token_table[tokens]
        if form == "one_hot_embedding":
            return F.one_hot(tokens, len(self.token_table)).to(self.token_table.dtype) @ self.token_table
        return F.embedding(tokens, self.token_table)

    def forward(self, tokens, state=None):
        state = state or SequenceState(torch.arange(tokens.shape[1])[None])
        x = self._embed_tokens(tokens)
        if self.variant.has_fault("scaled_embedding"):
            x = x * x.shape[-1] ** 0.5  # blame: scaled_embedding
        if self.variant.uses("sequence_first"):
            x = x.transpose(0, 1).contiguous()
        for block in self.blocks:
            x = block(x, state)
        x = self.final_norm(x)
        if self.variant.uses("sequence_first"):
            x = x.transpose(0, 1)
        return self.output(x) if self.output else x @ self.token_table.t()
