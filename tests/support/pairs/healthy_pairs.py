"""Pairs of equivalent programs, and pairs of unrelated programs."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.pairs.case_registry import (
    BF16,
    BOTH_BFLOAT16,
    BOTH_FLOAT32,
    F16,
    F32,
    F64,
    GPT,
    KERNEL_SETTINGS,
    MIXED_PRECISION,
    MoE,
    build_convnet,
    build_mlp,
    compute_causal_attention,
    make_batches,
    make_random,
    make_training_loop,
    make_weights,
    merge_heads,
    register_healthy,
    register_unrelated,
    split_heads,
    swiglu,
)


@register_healthy(BOTH_FLOAT32 + MIXED_PRECISION + [(F32, F16), (F64, F32), (BF16, F32), (F16, BF16)])
def precision_gpt(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 16))
    return lambda: model(ids)


@register_healthy(MIXED_PRECISION + [(F32, F16)])
def precision_moe(is_suspect, dtype):
    model, x = nn.Sequential(MoE(), MoE(), MoE()).to(dtype), make_random(dtype, 256, 32)
    return lambda: model(x)


@register_healthy(MIXED_PRECISION)
def precision_moe_training(is_suspect, dtype):
    model = nn.Sequential(MoE(), nn.Linear(32, 8)).to(dtype)
    return make_training_loop(model, torch.optim.SGD(model.parameters(), 0.1), make_batches(dtype, 8))


@register_healthy(MIXED_PRECISION)
def precision_generation(is_suspect, dtype):
    model, prompt = GPT().to(dtype), torch.randint(50, (16, 4))

    @torch.no_grad()
    def run_program():
        caches = [], []
        token = model(prompt, None, caches)[:, -1:].argmax(-1)
        for t in range(4, 14):
            token = model(token, torch.tensor([t]), caches).argmax(-1)

    return run_program


@register_healthy(MIXED_PRECISION + [(F64, F32)])
def precision_lstm(is_suspect, dtype):
    model, x = nn.LSTM(32, 32, 2).to(dtype), make_random(dtype, 10, 4, 32)
    return lambda: model(x)[0].pow(2).mean().backward()


@register_healthy(MIXED_PRECISION + [(F64, F32)])
def precision_long_adam(is_suspect, dtype):
    model = build_mlp(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return make_training_loop(
        model, optimizer, make_batches(dtype, 30), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=31)
    )


@register_healthy(MIXED_PRECISION)
def precision_conv_training(is_suspect, dtype):
    model = build_convnet(dtype)
    return make_training_loop(
        model, torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True), make_batches(dtype, 10, 3, 8, 8)
    )


@register_healthy(BOTH_FLOAT32)
def autocast_training(is_suspect, dtype):
    model, data = GPT(), torch.randint(50, (3, 2, 2, 8))
    forward = torch.autocast("cpu", BF16, enabled=is_suspect)(lambda ids: model(ids).mT)
    return make_training_loop(
        forward,
        torch.optim.AdamW(model.parameters()),
        list(map(tuple, data)),
        loss=lambda z, y: F.cross_entropy(z.float(), y),
    )


@register_healthy(BOTH_FLOAT32)
def autocast_with_grad_scaler(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler("cpu", 1024.0, enabled=is_suspect),
    )

    def run_program():
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast("cpu", F16, enabled=is_suspect):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return run_program


@register_healthy(BOTH_FLOAT32 + MIXED_PRECISION + BOTH_BFLOAT16)
def fused_qkv(is_suspect, dtype):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))
            if is_suspect:
                self.qkv = nn.utils.skip_init(nn.Linear, 32, 96)
                self.qkv.weight.data = torch.cat([self.q.weight, self.k.weight, self.v.weight]).data
                self.qkv.bias.data = torch.cat([self.q.bias, self.k.bias, self.v.bias]).data
                del self.q, self.k, self.v

        def forward(self, x):
            q, k, v = self.qkv(x).chunk(3, -1) if is_suspect else (self.q(x), self.k(x), self.v(x))
            return self.o(merge_heads(compute_causal_attention(split_heads(q), split_heads(k), split_heads(v))))

    model, x = Attention().to(dtype), make_random(dtype, 2, 8, 32)
    return lambda: model(x)


@register_healthy(BOTH_FLOAT32 + MIXED_PRECISION + BOTH_BFLOAT16)
def linear_as_matmul(is_suspect, dtype):
    model = build_mlp(dtype)

    def run_decomposed(x):
        for layer in model:
            x = x @ layer.weight.T + layer.bias if isinstance(layer, nn.Linear) else x.clamp(min=0)
        return x

    return make_training_loop(
        run_decomposed if is_suspect else model, torch.optim.SGD(model.parameters(), 0.1), make_batches(dtype, 3)
    )


@register_healthy()
def einsum_attention(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 8, 4, 16) for _ in range(3))

    def run_program():
        if is_suspect:
            p = torch.einsum("bqhd,bkhd->bhqk", q * 0.25, k).softmax(-1)
            return torch.einsum("bhqk,bkhd->bqhd", p, v).flatten(2).tanh()
        p = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 4).softmax(-1)
        return merge_heads(p @ v.transpose(1, 2)).tanh()

    return run_program


@register_healthy(BOTH_FLOAT32 + MIXED_PRECISION + BOTH_BFLOAT16)
def layernorm_written_out(is_suspect, dtype):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            centered = x - x.mean(-1, keepdim=True)
            return centered * (centered.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight + self.bias

    model = nn.Sequential(nn.Linear(32, 32), (Norm if is_suspect else nn.LayerNorm)(32), nn.Linear(32, 8)).to(dtype)
    return make_training_loop(model, torch.optim.SGD(model.parameters(), 0.1), make_batches(dtype, 3))


@register_healthy()
def cross_entropy_written_out(is_suspect, dtype):
    def compute_loss(logits, y):
        return -logits.log_softmax(-1).gather(1, y[:, None]).mean()

    model = build_mlp(dtype)
    return make_training_loop(
        model,
        torch.optim.Adam(model.parameters()),
        make_batches(dtype, 5),
        loss=compute_loss if is_suspect else F.cross_entropy,
    )


@register_healthy(BOTH_FLOAT32 + MIXED_PRECISION + BOTH_BFLOAT16)
def sdpa_training(is_suspect, dtype):
    model, data = GPT().to(dtype), torch.randint(50, (3, 2, 2, 8))
    for block in model.blocks if is_suspect else ():
        block.attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return make_training_loop(lambda ids: model(ids).mT, torch.optim.AdamW(model.parameters()), list(map(tuple, data)))


@register_healthy(BOTH_FLOAT32 + MIXED_PRECISION + BOTH_BFLOAT16)
def default_attention_scale_given_explicitly(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 4, 8, 16).requires_grad_() for _ in range(3))
    return lambda: F.scaled_dot_product_attention(q, k, v, scale=0.25 if is_suspect else None).square().sum().backward()


@register_healthy()
def time_major_gru(is_suspect, dtype):
    model, x, w = (
        nn.GRU(32, 32, batch_first=not is_suspect).to(dtype),
        make_random(dtype, 4, 6, 32),
        make_random(dtype, 32, 8),
    )
    return lambda: model(x.transpose(0, 1).contiguous())[0][-1] @ w if is_suspect else model(x)[0][:, -1] @ w


@register_healthy()
def time_major_encoder(is_suspect, dtype):
    model, x = (
        nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=not is_suspect).to(dtype),
        make_random(dtype, 4, 6, 32),
    )
    return lambda: (model(x.transpose(0, 1)).transpose(0, 1) if is_suspect else model(x)).mean(1)


@register_healthy(BOTH_FLOAT32)
def encoder_fast_path(is_suspect, dtype):
    model, x = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True).eval(), make_random(dtype, 4, 6, 32)

    def run_program():
        with torch.set_grad_enabled(not is_suspect):
            return model(x).tanh()

    return run_program


@register_healthy()
def batchnorm_folded(is_suspect, dtype):
    model, x = build_convnet(F32).eval(), make_random(dtype, 4, 3, 8, 8)
    for index in (0, 4) if is_suspect else ():
        model[index], model[index + 1] = nn.utils.fuse_conv_bn_eval(model[index], model[index + 1]), nn.Identity()
    model.to(dtype)
    return lambda: model(x)


@register_healthy()
def channels_last(is_suspect, dtype):
    model, data = build_convnet(dtype), make_batches(dtype, 3, 3, 8, 8)
    if is_suspect:
        model.to(memory_format=torch.channels_last)
        data = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in data]
    return make_training_loop(model, torch.optim.Adam(model.parameters()), data)


@register_healthy()
def reordered_branches(is_suspect, dtype):
    x, ws = make_random(dtype, 8, 32), make_weights(dtype, 4)

    def run_program():
        parts = {index: (x @ ws[index]).tanh() for index in ((2, 0, 1) if is_suspect else (0, 1, 2))}
        return sum(parts.values()) @ ws[3]

    return run_program


@register_healthy()
def renested_modules(is_suspect, dtype):
    model = build_mlp(dtype)
    if is_suspect:
        model = nn.Sequential(nn.Sequential(*model[:4]), nn.Sequential(nn.Sequential(*model[4:])))
    return make_training_loop(model, torch.optim.Adam(model.parameters()), make_batches(dtype, 3))


@register_healthy()
def identities_shift_indices(is_suspect, dtype):
    model = build_mlp(dtype)
    if is_suspect:
        model = nn.Sequential(nn.Identity(), nn.Identity(), *model)
    return make_training_loop(model, torch.optim.SGD(model.parameters(), 0.1), make_batches(dtype, 3))


@register_healthy()
def logging_added(is_suspect, dtype):
    model, log = build_mlp(dtype), []

    def compute_loss(logits, y):
        if is_suspect:
            log.append((logits.argmax(-1) == y).float().mean().item())
            log.append(sum(p.detach().norm() for p in model.parameters()).item())
            log.append(logits.detach().softmax(-1).max().item())
        return F.cross_entropy(logits, y)

    return make_training_loop(
        model, torch.optim.SGD(model.parameters(), 0.1), make_batches(dtype, 3), loss=compute_loss
    )


@register_healthy()
def checkpointing(is_suspect, dtype):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 8)).to(dtype)
    forward = (lambda x: checkpoint(model, x, use_reentrant=False)) if is_suspect else model
    return make_training_loop(forward, torch.optim.Adam(model.parameters()), make_batches(dtype, 3))


@register_healthy()
def foreach_adam(is_suspect, dtype):
    model = build_mlp(dtype)
    return make_training_loop(
        model, torch.optim.AdamW(model.parameters(), 0.01, foreach=is_suspect), make_batches(dtype, 10)
    )


@register_healthy()
def fused_adam(is_suspect, dtype):
    model = build_mlp(dtype)
    return make_training_loop(
        model, torch.optim.AdamW(model.parameters(), 0.01, fused=is_suspect), make_batches(dtype, 10)
    )


@register_healthy()
def gradients_zeroed_not_freed(is_suspect, dtype):
    model = build_mlp(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    optimizer.zero_grad = lambda: model.zero_grad(set_to_none=not is_suspect)
    return make_training_loop(model, optimizer, make_batches(dtype, 3))


@register_healthy(BOTH_FLOAT32)
def gradient_accumulation(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    optimizer, parts = torch.optim.SGD(model.parameters(), 0.1), 2 if is_suspect else 1

    def run_program():
        for x, y in data:
            optimizer.zero_grad()
            for xs, ys in zip(x.chunk(parts), y.chunk(parts)):
                (F.cross_entropy(model(xs), ys) / parts).backward()
            optimizer.step()

    return run_program


@register_healthy()
def preallocated_against_stack(is_suspect, dtype):
    xs, (w, u) = make_random(dtype, 6, 4, 32), make_weights(dtype, 2)

    def run_program():
        h, out = xs[0], torch.empty(6, 4, 32, dtype=dtype) if is_suspect else [None] * 6
        for t in range(6):
            h = torch.addmm(xs[t] @ w, h, u).tanh_() if is_suspect else (xs[t] @ w + h @ u).tanh()
            out[t] = h
        return (out if is_suspect else torch.stack(out)).mean(0)

    return run_program


@register_healthy()
def correct_kernel_replaces_eager(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)
    KERNEL_SETTINGS.update(gain=1.0, skip_tail=False)
    return lambda: (swiglu(x @ a, x @ b) if is_suspect else F.silu(x @ a) * (x @ b)) @ c


@register_healthy()
def mask_added_not_filled(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 4, 8, 16) for _ in range(3))

    def run_program():
        scores = q @ k.mT / 4
        if is_suspect:
            scores = scores + torch.full((8, 8), torch.finfo(dtype).min, dtype=dtype).triu(1)
        else:
            scores = scores.masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -math.inf)
        return scores.softmax(-1) @ v

    return run_program


@register_healthy()
def lora_merged(is_suspect, dtype):
    x, (w, o), a, b = (
        make_random(dtype, 8, 32),
        make_weights(dtype, 2),
        make_random(dtype, 32, 4, scale=0.2),
        make_random(dtype, 4, 32, scale=0.2),
    )
    return lambda: (x @ (w + a @ b) if is_suspect else x @ w + x @ a @ b).relu() @ o


@register_healthy(BOTH_FLOAT32)
def compiled(is_suspect, dtype):
    model, x = build_mlp(dtype, nn.GELU), make_random(dtype, 8, 32)
    model = torch.compile(copy.deepcopy(model), backend="aot_eager") if is_suspect else model
    return lambda: model(x).tanh()


@register_unrelated()
def mlp_against_convnet(is_suspect, dtype):
    model, x = (
        (build_convnet(dtype), make_random(dtype, 4, 3, 8, 8))
        if is_suspect
        else (build_mlp(dtype), make_random(dtype, 8, 32))
    )
    return lambda: model(x)


@register_unrelated()
def gpt_against_fft(is_suspect, dtype):
    model, ids, x = GPT(), torch.randint(50, (2, 8)), make_random(dtype, 64)
    return lambda: torch.fft.rfft(x).abs().log().sort() if is_suspect else model(ids)


@register_unrelated()
def convnet_against_gru(is_suspect, dtype):
    model, x = (
        (nn.GRU(16, 24), make_random(dtype, 5, 3, 16))
        if is_suspect
        else (build_convnet(dtype), make_random(dtype, 4, 3, 8, 8))
    )
    return lambda: model(x)


@register_unrelated()
def mlp_against_convnet_training(is_suspect, dtype):
    model, data = (
        (build_convnet(dtype), make_batches(dtype, 2, 3, 8, 8))
        if is_suspect
        else (build_mlp(dtype), make_batches(dtype, 2))
    )
    return make_training_loop(model, torch.optim.Adam(model.parameters()), data)


@register_unrelated()
def empty_suspect(is_suspect, dtype):
    model, x = build_mlp(dtype), make_random(dtype, 8, 32)
    return lambda: None if is_suspect else model(x)
