"""Faults in modules and in their training."""

import torch
import torch.nn.functional as F
from torch import nn

from support.pairs.case_registry import (
    BOTH_FLOAT32,
    GPT,
    MoE,
    build_convnet,
    build_mlp,
    make_batches,
    make_random,
    make_training_loop,
    register_fault,
)


@register_fault()
def labels_not_shifted(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 9))

    def run_program():
        logits = model(ids[:, :-1]).flatten(0, 1)
        labels = (ids[:, :-1] if is_suspect else ids[:, 1:]).flatten()  # culprit
        return F.cross_entropy(logits, labels)  # culprit

    return run_program


@register_fault(module="^[24]$|^$", name=r"^[24]\.|^$")
def swapped_layers(is_suspect, dtype):
    model, x = build_mlp(dtype), make_random(dtype, 8, 32)
    if is_suspect:
        model[2], model[4] = model[4], model[2]
    return lambda: model(x)


@register_fault(module=r"blocks\.1")
def dropped_block(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 8))
    if is_suspect:
        del model.blocks[1]
    return lambda: model(ids)


@register_fault(where=r"blocks\.1\.v")
def missing_bias(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 8))
    if is_suspect:
        model.blocks[1].v.bias = None
    return lambda: model(ids)


@register_fault(module=r"blocks\.1\.ff\.1")
def gelu_tanh(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 8))
    model.blocks[1].ff[1].approximate = "tanh" if is_suspect else "none"
    return lambda: model(ids)


@register_fault(module=r"blocks\.0\.ff\.1")
def silu_for_gelu(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 8))
    if is_suspect:
        model.blocks[0].ff[1] = nn.SiLU()
    return lambda: model(ids)


@register_fault(name=r"blocks\.1\.k\.weight")
def one_weight_element(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 8))
    model.blocks[1].k.weight.data[3, 5] += 0.25 * is_suspect
    return lambda: model(ids)


@register_fault(name=r"blocks\.0\.o\.weight")
def weight_loaded_transposed(is_suspect, dtype):
    model, ids = GPT().to(dtype), torch.randint(50, (2, 8))
    if is_suspect:
        model.blocks[0].o.weight.data = model.blocks[0].o.weight.data.T.contiguous()
    return lambda: model(ids)


@register_fault(cause="input")
def bgr_input(is_suspect, dtype):
    model, x = build_convnet(dtype).eval(), make_random(dtype, 4, 3, 8, 8)
    x = x.flip(1) if is_suspect else x
    return lambda: model(x)


@register_fault(cause="input|shape")
def batch_size(is_suspect, dtype):
    model, x = build_mlp(dtype), make_random(dtype, 8, 32)[: 6 if is_suspect else 8].clone()
    return lambda: model(x)


@register_fault(module="^5$")
def batchnorm_left_training(is_suspect, dtype):
    model, x = build_convnet(dtype).eval(), make_random(dtype, 4, 3, 8, 8)
    model[5].train(is_suspect)
    return lambda: model(x)


@register_fault(module="^4$")
def conv_padding_mode(is_suspect, dtype):
    model, x = build_convnet(dtype).eval(), make_random(dtype, 4, 3, 8, 8)
    model[4].padding_mode = "reflect" if is_suspect else "zeros"
    return lambda: model(x)


@register_fault(module="^1$")
def dropout_left_on(is_suspect, dtype):
    model, x = (
        nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 8)).to(dtype).train(is_suspect),
        make_random(dtype, 8, 32),
    )
    return lambda: model(x)


@register_fault(cause="random")
def different_seed(is_suspect, dtype):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 8)).to(dtype), make_random(dtype, 8, 32)
    torch.manual_seed(1 + is_suspect)
    return lambda: model(x)


@register_fault(BOTH_FLOAT32, module=r"1\.experts\.2\.1")
def moe_late_expert_activation(is_suspect, dtype):
    model, x = nn.Sequential(MoE(), MoE()).to(dtype), make_random(dtype, 256, 32)
    if is_suspect:
        model[1].experts[2][1] = nn.ReLU()
    return lambda: model(x)


@register_fault()
def generation_position_off_by_one(is_suspect, dtype):
    model, prompt = GPT().to(dtype), torch.randint(50, (1, 4))

    @torch.no_grad()
    def run_program():
        caches = [], []
        token = model(prompt, None, caches)[:, -1:].argmax(-1)
        for t in range(4, 8):
            position = torch.arange(t - is_suspect, t - is_suspect + 1)  # culprit
            token = model(token, position, caches).argmax(-1)

    return run_program


@register_fault()
def sampling_temperature(is_suspect, dtype):
    model, prompt = GPT().to(dtype), torch.randint(50, (1, 4))

    @torch.no_grad()
    def run_program():
        ids = prompt
        for _ in range(4):
            logits = model(ids)[:, -1].float()
            logits = logits * 0.7 if is_suspect else logits / 0.7  # culprit
            ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)

    return run_program


@register_fault(step="1", phase="backward", type="aten.add_?")
def missing_zero_grad(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if is_suspect:
        optimizer.zero_grad = lambda: None
    return make_training_loop(model, optimizer, data)


@register_fault(where=r"^2(\.|$)", step="0")
def frozen_layer(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    model[2].requires_grad_(not is_suspect)
    return make_training_loop(model, torch.optim.Adam(model.parameters(), 0.01), data)


@register_fault(phase="optimizer", step="0")
def layer_missing_from_optimizer(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    return make_training_loop(model, torch.optim.SGD((model[:-1] if is_suspect else model).parameters(), 0.1), data)


@register_fault(phase="optimizer", step="0")
def weight_decay(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    return make_training_loop(
        model, torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1 if is_suspect else 0.01), data
    )


@register_fault(phase="optimizer", step="0")
def adam_for_adamw(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    return make_training_loop(
        model, (torch.optim.Adam if is_suspect else torch.optim.AdamW)(model.parameters(), 0.01, weight_decay=0.1), data
    )


@register_fault(BOTH_FLOAT32, phase="optimizer", step="0")
def foreach_with_wrong_beta(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    return make_training_loop(
        model,
        torch.optim.Adam(model.parameters(), 0.01, (0.9, 0.95 if is_suspect else 0.999), foreach=is_suspect),
        data,
    )


@register_fault(phase="optimizer", step="20")
def late_scheduler_milestone(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 24)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return make_training_loop(
        model, optimizer, data, torch.optim.lr_scheduler.MultiStepLR(optimizer, [21 if is_suspect else 20])
    )


@register_fault(cause="input", step="12")
def late_label_corrupted(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 14)
    data[12][1][3] = (data[12][1][3] + is_suspect) % 8
    return make_training_loop(model, torch.optim.RMSprop(model.parameters(), 0.001), data)


@register_fault()
def stray_detach(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 2)

    def forward(x):
        h = model[1](model[0](x))
        skip = h.detach() if is_suspect else h  # culprit
        return model[6](skip + model[2](h))

    return make_training_loop(forward, torch.optim.SGD(model.parameters(), 0.1), data)


@register_fault()
def softmax_before_cross_entropy(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 2)

    def compute_loss(logits, y):
        logits = logits.softmax(-1) if is_suspect else logits  # culprit
        return F.cross_entropy(logits, y)

    return make_training_loop(model, torch.optim.SGD(model.parameters(), 0.1), data, loss=compute_loss)


@register_fault()
def clipping_dropped(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run_program():
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if not is_suspect:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)  # culprit
            optimizer.step()

    return run_program


@register_fault()
def accumulation_not_averaged(is_suspect, dtype):
    model, data = build_mlp(dtype), make_batches(dtype, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run_program():
        for index, (x, y) in enumerate(data):
            loss = F.cross_entropy(model(x), y)
            loss = loss if is_suspect else loss / 2  # culprit
            loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()

    return run_program


@register_fault(BOTH_FLOAT32, where=r"blocks\.[01]")
def swapped_blocks(is_suspect, dtype):
    model, ids = GPT(), torch.randint(50, (2, 8))
    if is_suspect:
        model.blocks = model.blocks[::-1]
    return lambda: model(ids)


@register_fault(BOTH_FLOAT32, where=r"blocks\.1\.[qk]")
def q_and_k_weights_swapped(is_suspect, dtype):
    model, ids = GPT(), torch.randint(50, (2, 8))
    if is_suspect:
        q, k = model.blocks[1].q, model.blocks[1].k
        q.weight.data, k.weight.data = k.weight.data, q.weight.data
    return lambda: model(ids)
