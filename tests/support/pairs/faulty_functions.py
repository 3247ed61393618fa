"""Faults in plain functions."""

import math

import torch
import torch.nn.functional as F

from support.pairs.case_registry import (
    BF16,
    BOTH_BFLOAT16,
    BOTH_FLOAT32,
    F16,
    F32,
    KERNEL_SETTINGS,
    MIXED_PRECISION,
    MoE,
    compute_causal_attention,
    make_random,
    make_weights,
    merge_heads,
    register_fault,
    split_heads,
    swiglu,
)


@register_fault()
def softmax_dim(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 4, 8, 8) for _ in range(3))

    def run_program():
        scores = q @ k.mT * 0.35
        p = scores.softmax(-2 if is_suspect else -1)  # culprit
        return p @ v

    return run_program


@register_fault()
def wrong_slice(is_suspect, dtype):
    x, w, o = make_random(dtype, 8, 32), make_random(dtype, 32, 96, scale=0.2), make_random(dtype, 32, 32)

    def run_program():
        h = x @ w
        value = h[:, 32:64] if is_suspect else h[:, 64:]  # culprit
        gated = h[:, :32].sigmoid() * value  # culprit
        return gated @ o

    return run_program


@register_fault()
def swapped_chunks(is_suspect, dtype):
    x, w, o = make_random(dtype, 8, 32), make_random(dtype, 32, 64, scale=0.2), make_random(dtype, 32, 32)

    def run_program():
        a, b = (x @ w).chunk(2, -1)
        h = F.silu(b) * a if is_suspect else F.silu(a) * b  # culprit
        return h @ o

    return run_program


@register_fault()
def swapped_subtraction(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)

    def run_program():
        u, v = (x @ a).tanh(), (x @ b).tanh()
        d = v - u if is_suspect else u - v  # culprit
        return d @ c

    return run_program


@register_fault()
def missing_transpose(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)

    def run_program():
        h = (x @ a.T).relu()
        h = h @ (b if is_suspect else b.T)  # culprit
        return h.relu() @ c.T

    return run_program


@register_fault()
def heads_merged_without_transpose(is_suspect, dtype):
    x, (a, b, c, o) = make_random(dtype, 2, 8, 32), make_weights(dtype, 4)

    def run_program():
        h = compute_causal_attention(split_heads(x @ a), split_heads(x @ b), split_heads(x @ c))
        h = h.reshape(2, 8, 32) if is_suspect else h.transpose(1, 2).reshape(2, 8, 32)  # culprit
        return h @ o  # culprit

    return run_program


@register_fault()
def missing_residual(is_suspect, dtype):
    x, ws = make_random(dtype, 8, 32), make_weights(dtype, 5)

    def run_program():
        h = x
        for index, w in enumerate(ws):
            update = F.gelu(F.layer_norm(h, (32,)) @ w)
            h = update if is_suspect and index == 2 else h + update  # culprit
        return h

    return run_program


@register_fault()
def missing_scale(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 4, 8, 16) for _ in range(3))

    def run_program():
        scores = q @ k.mT
        if not is_suspect:
            scores = scores / 4  # culprit
        return scores.softmax(-1) @ v

    return run_program


@register_fault()
def scaled_twice_with_sdpa(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 4, 8, 16) for _ in range(3))

    def run_program():
        query = q * 0.25 if is_suspect else q  # culprit
        return F.scaled_dot_product_attention(query, k, v).tanh()

    return run_program


@register_fault()
def mask_off_by_one(is_suspect, dtype):
    q, k, v = (make_random(dtype, 2, 4, 8, 16) for _ in range(3))

    def run_program():
        future = torch.ones(8, 8, dtype=torch.bool).triu(2 if is_suspect else 1)  # culprit
        return (q @ k.mT / 4).masked_fill(future, -math.inf).softmax(-1) @ v

    return run_program


@register_fault()
def padding_mask_le(is_suspect, dtype):
    x, lengths = make_random(dtype, 4, 12, 32), torch.tensor([12, 7, 9, 3])

    def run_program():
        index = torch.arange(12)[None]
        keep = index <= lengths[:, None] if is_suspect else index < lengths[:, None]  # culprit
        return (x * keep[..., None]).sum(1) / lengths[:, None]

    return run_program


@register_fault()
def sdpa_port_not_causal(is_suspect, dtype):
    x, (a, b, c, o) = make_random(dtype, 2, 8, 32), make_weights(dtype, 4)

    def run_program():
        q, k, v = split_heads(x @ a), split_heads(x @ b), split_heads(x @ c)
        if is_suspect:
            h = F.scaled_dot_product_attention(q, k, v)  # culprit
        else:
            scores = q @ k.mT / math.sqrt(8)
            scores = scores.masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -math.inf)  # culprit
            h = scores.softmax(-1) @ v
        return merge_heads(h) @ o

    return run_program


@register_fault()
def rope_sign(is_suspect, dtype):
    x, (w, o), angle = make_random(dtype, 8, 32), make_weights(dtype, 2), torch.randn(8, 16).repeat(1, 2)
    cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)

    def run_program():
        q = x @ w
        a, b = q[:, :16], q[:, 16:]
        rotated = torch.cat([b, -a], -1) if is_suspect else torch.cat([-b, a], -1)  # culprit
        return (q * cos + rotated * sin) @ o

    return run_program


@register_fault()
def grouped_heads_repeated_wrongly(is_suspect, dtype):
    q, k, v = make_random(dtype, 2, 4, 8, 8), make_random(dtype, 2, 2, 8, 8), make_random(dtype, 2, 2, 8, 8)

    def run_program():
        keys = k.repeat(1, 2, 1, 1) if is_suspect else k.repeat_interleave(2, 1)  # culprit
        return compute_causal_attention(q, keys, v.repeat_interleave(2, 1))

    return run_program


@register_fault(BOTH_FLOAT32)
def layernorm_port_unbiased(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        h = x @ a
        if is_suspect:
            h = (h - h.mean(-1, keepdim=True)) / (h.var(-1, keepdim=True) + 1e-5).sqrt()  # culprit
        else:
            h = F.layer_norm(h, (32,))  # culprit
        return h @ b

    return run_program


@register_fault()
def wrong_epsilon(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32, scale=0.05), make_weights(dtype, 2)

    def run_program():
        h = x @ a
        variance = h.pow(2).mean(-1, keepdim=True)
        variance = variance + (1e-5 if is_suspect else 1e-6)  # culprit
        return h * variance.rsqrt() @ b

    return run_program


@register_fault(BOTH_BFLOAT16)
def dropped_float(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        h = x @ a
        h = h if is_suspect else h.float()  # culprit
        h = h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return h.to(dtype) @ b

    return run_program


@register_fault(BOTH_FLOAT32)
def stray_half(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        h = (x @ a).relu()
        h = h.half().float() if is_suspect else h  # culprit
        return h @ b

    return run_program


@register_fault([(F32, F16), (BF16, F16)], cause="overflow")
def half_overflow(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32, scale=150), make_weights(dtype, 2)

    def run_program():
        h = x @ a
        squares = h * h  # culprit
        return h * squares.mean(-1, keepdim=True).rsqrt() @ b

    return run_program


@register_fault([(F32, F16)])
def half_underflow(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32, scale=3e-5), make_weights(dtype, 2)
    x = x * 3

    def run_program():
        h = x @ a
        squares = h * h  # culprit
        return h * squares.mean(-1, keepdim=True).rsqrt() @ b

    return run_program


@register_fault(BOTH_FLOAT32 + MIXED_PRECISION + BOTH_BFLOAT16, type="pairs.swiglu")
def kernel_five_percent_off(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)
    KERNEL_SETTINGS.update(gain=1.05 if is_suspect else 1.0, skip_tail=False)
    return lambda: swiglu(x @ a, x @ b) @ c


@register_fault(type="pairs.swiglu")
def kernel_skips_tail(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)
    KERNEL_SETTINGS.update(gain=1.0, skip_tail=is_suspect)
    return lambda: swiglu(x @ a, x @ b) @ c


@register_fault(type="pairs.swiglu")
def faulty_kernel_replaces_eager(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)
    KERNEL_SETTINGS.update(gain=1.05, skip_tail=False)

    def run_program():
        u, v = x @ a, x @ b
        return (swiglu(u, v) if is_suspect else F.silu(u) * v) @ c

    return run_program


@register_fault()
def cache_write_off_by_one(is_suspect, dtype):
    xs, (a, b) = make_random(dtype, 6, 2, 32), make_weights(dtype, 2)

    def run_program():
        cache = torch.zeros(2, 8, 32, dtype=dtype)
        for t in range(6):
            key = xs[t] @ a
            cache[:, t + 1 if is_suspect and t >= 3 else t] = key  # culprit
            visible_keys = cache[:, : t + 1]  # culprit
            (visible_keys @ (xs[t] @ b)[..., None]).softmax(1)  # culprit

    return run_program


@register_fault()
def slice_overwritten_not_added(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        h = x @ a
        if is_suspect:
            h[:, :8] = x[:, :8]  # culprit
        else:
            h[:, :8] += x[:, :8]  # culprit
        return h @ b

    return run_program


@register_fault()
def inplace_relu_clobbers_skip(is_suspect, dtype):
    x, (a, b, c) = make_random(dtype, 8, 32), make_weights(dtype, 3)

    def run_program():
        h = x @ a
        branch = F.relu(h, inplace=is_suspect) @ b  # culprit
        h = h + branch  # culprit
        return h @ c

    return run_program


@register_fault()
def rnn_stale_state(is_suspect, dtype):
    xs, (w, u) = make_random(dtype, 10, 4, 32), make_weights(dtype, 2)

    def run_program():
        states = [torch.zeros(4, 32, dtype=dtype)]
        for t, x in enumerate(xs):
            carried = states[-2 if is_suspect and t == 6 else -1] @ u  # culprit
            states.append((x @ w + carried).tanh())

    return run_program


@register_fault()
def gru_gates_swapped(is_suspect, dtype):
    xs, (a, b, c, d) = make_random(dtype, 6, 4, 32), make_weights(dtype, 4)

    def run_program():
        h = xs[0]
        for x in xs:
            z, new = (x @ a + h @ b).sigmoid(), (x @ c + h @ d).tanh()
            h = z * new + (1 - z) * h if is_suspect else z * h + (1 - z) * new  # culprit

    return run_program


@register_fault()
def broadcast_loss(is_suspect, dtype):
    x, w, y = make_random(dtype, 16, 32), make_random(dtype, 32, 1), make_random(dtype, 16)

    def run_program():
        out = x @ w
        error = (out if is_suspect else out.squeeze(1)) - y  # culprit
        return error.pow(2).mean()

    return run_program


@register_fault(count=2)
def two_faults(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        left = F.leaky_relu(x @ a, 0.2 if is_suspect else 0.01)  # culprit
        right = (x @ b).cumsum(0 if is_suspect else 1)  # culprit
        return left + right

    return run_program


@register_fault()
def moe_gates_not_normalised(is_suspect, dtype):
    class Routed(MoE):
        def route(self, x):
            gates, chosen = self.router(x).softmax(-1).topk(2)
            if not is_suspect:
                gates = gates / gates.sum(-1, keepdim=True)  # culprit
            return gates, chosen

    model, x = Routed().to(dtype), make_random(dtype, 24, 32)
    return lambda: model(x)


@register_fault(phase="backward")
def wrong_custom_backward(is_suspect, dtype):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.tanh()
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            return grad * (1 - (y if is_suspect else y * y))  # culprit

    x, (a, b) = make_random(dtype, 8, 32), [w.requires_grad_() for w in make_weights(dtype, 2)]

    def run_program():
        h = Tanh.apply(x @ a)  # culprit
        (h @ b).pow(2).mean().backward()

    return run_program


@register_fault(BOTH_FLOAT32)
def slice_write_wrong_row(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        buffer = torch.zeros(4, 8, 32)
        buffer[2 if is_suspect else 1] = x @ a  # culprit
        return buffer @ b  # culprit

    return run_program


@register_fault(BOTH_FLOAT32)
def slice_write_wrong_columns(is_suspect, dtype):
    x, (a, b) = make_random(dtype, 8, 32), make_weights(dtype, 2)

    def run_program():
        h = x @ a
        h[:, is_suspect : 8 + is_suspect] = 0  # culprit
        return h @ b  # culprit

    return run_program


@register_fault(BOTH_FLOAT32)
def temperature_before_argmax(is_suspect, dtype):
    x, (w,) = make_random(dtype, 8, 32), make_weights(dtype, 1)

    def run_program():
        logits = x @ w
        logits = logits * 0.7 if is_suspect else logits / 0.7  # culprit
        probabilities = logits.softmax(-1)
        return probabilities, probabilities.argmax(-1)

    return run_program


@register_fault([(F32, F16)])
def half_underflow_then_log(is_suspect, dtype):
    logits = make_random(dtype, 8, 32, scale=8)

    def run_program():
        probabilities = logits.softmax(-1)  # culprit
        return probabilities.log().mean()  # culprit

    return run_program
