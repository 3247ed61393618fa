"""The loss and the backward pass of one optimizer step. Integer targets are classes, and others are regressed."""

import torch.nn.functional as F

from rewrites.inference import MICRO_BATCH_SIZES, split_micro_batches
from rewrites.precision import get_accumulation_dtype

IGNORED_TARGET = -100


def backpropagate_reference(model, inputs, targets):
    outputs = model(*inputs)
    outputs = outputs.to(get_accumulation_dtype(outputs))
    if targets.is_floating_point():
        loss = F.mse_loss(outputs, targets.to(outputs.dtype))
    else:
        loss = F.cross_entropy(outputs.flatten(0, -2), targets.flatten())
    loss.backward()
    return loss.detach()


def count_targets(targets):
    return targets.numel() if targets.is_floating_point() else (targets != IGNORED_TARGET).sum()


def compute_loss_sum(outputs, targets, variant):
    outputs = outputs.to(get_accumulation_dtype(outputs))
    if targets.is_floating_point():
        targets = targets.to(outputs.dtype)
        if variant.has_fault("wrong_loss_function"):
            return F.smooth_l1_loss(outputs, targets, reduction="sum")  # blame: wrong_loss_function
        if variant.uses("written_out_loss"):
            return (outputs - targets).square().sum()
        return F.mse_loss(outputs, targets, reduction="sum")
    outputs, targets = outputs.flatten(0, -2), targets.flatten()
    if variant.has_fault("wrong_loss_function"):
        return F.cross_entropy(outputs, targets, reduction="sum", label_smoothing=0.1)  # blame: wrong_loss_function
    if variant.uses("written_out_loss"):
        losses = outputs.logsumexp(-1) - outputs.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return (losses * (targets != IGNORED_TARGET)).sum()
    return F.cross_entropy(outputs, targets, reduction="sum")


def backpropagate_port(model, inputs, targets, mode):
    micro_batches = split_micro_batches([*inputs, targets]) if mode == "accumulation" else [(*inputs, targets)]
    target_count, total_loss = count_targets(targets), 0
    for *micro_inputs, micro_targets in micro_batches:
        loss = compute_loss_sum(model(*micro_inputs), micro_targets, model.variant)
        if model.variant.has_fault("mean_of_means"):
            loss = loss / count_targets(micro_targets)  # blame: mean_of_means
            loss = loss / len(MICRO_BATCH_SIZES)  # blame: mean_of_means
        elif model.variant.has_fault("loss_divided_twice"):
            loss = loss / (target_count * len(MICRO_BATCH_SIZES))  # blame: loss_divided_twice
        else:
            loss = loss / target_count
        loss.backward()
        total_loss = total_loss + loss.detach()
    return total_loss
