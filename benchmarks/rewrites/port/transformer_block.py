"""The pre-norm block of the transformer ports."""

import torch
from torch import nn

from rewrites.port.attention import SelfAttention
from rewrites.port.layers import Norm


class TransformerBlock(nn.Module):
    def __init__(self, source, feed_forward, variant):
        super().__init__()
        self.variant = variant
        self.attention_norm = Norm(source.input_layernorm, variant)
        self.attention = SelfAttention(source.self_attn, variant)
        self.ffn_norm = Norm(source.post_attention_layernorm, variant)
        self.ffn = feed_forward

    def forward(self, x, state=None):
        normalized = self.attention_norm(x)
        update = self.attention(normalized, state)
        if self.variant.has_fault("missing_residual"):
            x = update
        elif self.variant.has_fault("residual_after_norm"):
            x = normalized + update  # blame: residual_after_norm
        elif self.variant.uses("commuted_residual"):
            x = torch.add(update, x)
        else:
            x = x + update
        normalized = x if self.variant.has_fault("missing_norm") else self.ffn_norm(x)
        update = self.ffn(normalized)
        if self.variant.has_fault("doubled_residual"):
            update = update + x  # blame: doubled_residual
        return x + update  # blame: missing_shared_expert
