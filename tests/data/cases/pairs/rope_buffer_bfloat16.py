"""A Llama port casts the whole module to bfloat16, which also rounds the RoPE inverse-frequency buffer."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

side = sys.argv[1]


class PortLayer(nn.Module):
    def __init__(self, source):
        super().__init__()
        attention, mlp = source.self_attn, source.mlp
        self.qkv = nn.Parameter(torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]))
        self.gate_up = nn.Parameter(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        self.output, self.down = attention.o_proj, mlp.down_proj
        self.attention_norm, self.mlp_norm = source.input_layernorm, source.post_attention_layernorm

    def forward(self, hidden, cos, sin):
        query, key, value = (
            F.linear(self.attention_norm(hidden), self.qkv).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        )
        query, key = (x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin for x in (query, key))
        context = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.output(context.transpose(1, 2).flatten(2))
        gate, up = F.linear(self.mlp_norm(hidden), self.gate_up).chunk(2, -1)
        return hidden + self.down(F.silu(gate) * up)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.embedding, self.norm, self.head = source.model.embed_tokens, source.model.norm, source.lm_head
        self.layers = nn.ModuleList(PortLayer(layer) for layer in source.model.layers)
        self.register_buffer("frequencies", 1 / 10000 ** (torch.arange(0, 32, 2) / 32), persistent=False)  # origin

    def forward(self, tokens):
        angles = torch.outer(torch.arange(tokens.shape[1]).float(), self.frequencies.float()).repeat(1, 2)  # origin
        hidden = self.embedding(tokens)
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, cos, sin)
        return self.head(self.norm(hidden))


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.15,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
tokens = torch.randint(0, 64, (1, 1024))
with torch.no_grad():
    if side == "reference":
        result = model(tokens, use_cache=False).logits
    elif side == "healthy":
        result = Port(model)(tokens)
    else:
        port = Port(model).to(torch.bfloat16)  # origin
        result = port(tokens)
print(result.float().norm().item())
