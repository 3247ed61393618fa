"""A Llama-style decoder, with a dense MLP or a mixture of experts in each layer."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.precision import get_accumulation_dtype
from rewrites.reference.attention import Attention

VOCABULARY_SIZE = 96
WIDTH = 64
EXPERT_COUNT = 4
TOP_K = 2


class GatedMlp(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, hidden_size, bias=False)
        self.up_proj = nn.Linear(WIDTH, hidden_size, bias=False)
        self.down_proj = nn.Linear(hidden_size, WIDTH, bias=False)

    def forward(self, x):
        gate = self.gate_proj(x)
        gate = F.silu(gate)
        up = self.up_proj(x)
        hidden = gate * up
        return self.down_proj(hidden)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERT_COUNT, bias=False)
        self.experts = nn.ModuleList(GatedMlp(48) for _ in range(EXPERT_COUNT))
        self.shared_expert = GatedMlp(40)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        logits = self.router(tokens)
        probabilities = logits.softmax(-1, dtype=get_accumulation_dtype(logits))
        weights, choices = probabilities.topk(TOP_K)
        weights = weights / weights.sum(-1, keepdim=True)  # blame: top_k_not_renormalized
        weights = weights.to(x.dtype)
        output = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(choices == index)
            update = expert(tokens[rows])
            update = update * weights[rows, slots, None]
            output = output.index_add(0, rows, update)
        output = output + self.shared_expert(tokens)  # blame: missing_shared_expert
        return output.view_as(x)


class DecoderLayer(nn.Module):
    def __init__(self, variant, has_experts):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, 1e-6)
        self.self_attn = Attention(WIDTH, variant, is_decoder=True)
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, 1e-6)
        self.mlp = MixtureOfExperts() if has_experts else GatedMlp(112)

    def forward(self, x):
        hidden = self.input_layernorm(x)
        hidden = self.self_attn(hidden)
        x = x + hidden  # blame: missing_residual
        hidden = self.post_attention_layernorm(x)  # blame: missing_norm
        hidden = self.mlp(hidden)
        return x + hidden


class Decoder(nn.Module):
    def __init__(self, variant, layer_count, has_experts=False):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer(variant, has_experts) for _ in range(layer_count))
        self.norm = nn.RMSNorm(WIDTH, 1e-6)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY_SIZE, bias=False)
        if not has_experts:
            self.lm_head.weight = self.embed_tokens.weight

    def get_probe_parameter(self):
        return self.embed_tokens.weight

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        return self.lm_head(x)
