"""Changes that introduce no fault. Each function modifies the suspect job; some first modify both jobs."""

import torch
from torch import nn

VARIATIONS = {}


def register_variation(function):
    VARIATIONS[function.__name__] = function
    return function


def _skip_unless(condition):
    if not condition:
        raise IndexError("the variation does not apply to this model")


def _has_attention(job):
    return hasattr(getattr(job.model, "config", None), "num_attention_heads")


def _switch_to_inference(*jobs):
    for job in jobs:
        job.model.eval()
        job.is_training, job.grad_mode = False, torch.no_grad


@register_variation
def bfloat16(reference, suspect):
    suspect.dtype = torch.bfloat16


@register_variation
def bfloat16_inference(reference, suspect):
    _switch_to_inference(reference, suspect)
    suspect.dtype = torch.bfloat16


@register_variation
def float16(reference, suspect):
    for job in (reference, suspect):  # Adam's epsilon is zero in float16.
        job.optimizer, job.optimizer_options = torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}
    suspect.dtype = torch.float16


@register_variation
def float64(reference, suspect):
    reference.dtype = torch.float64


@register_variation
def autocast(reference, suspect):
    suspect.autocast = torch.bfloat16


@register_variation
def autocast_with_scaler(reference, suspect):
    suspect.autocast, suspect.uses_loss_scaling = torch.float16, True


@register_variation
def written_out_attention(reference, suspect):
    _skip_unless(_has_attention(suspect))
    suspect.model.set_attn_implementation("eager")


@register_variation
def fused_attention_in_bfloat16(reference, suspect):
    written_out_attention(suspect, reference)
    suspect.dtype = torch.bfloat16


@register_variation
def written_out_attention_both_bfloat16(reference, suspect):
    written_out_attention(reference, suspect)
    reference.dtype = suspect.dtype = torch.bfloat16


@register_variation
def channels_last(reference, suspect):
    _skip_unless("pixel_values" in suspect.batches[0])
    suspect.model.to(memory_format=torch.channels_last)
    for batch in suspect.batches:
        batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)


@register_variation
def one_thread(reference, suspect):
    suspect.thread_count = 1


@register_variation
def checkpointing(reference, suspect):
    _skip_unless(_has_attention(suspect))
    suspect.model.gradient_checkpointing_enable()


@register_variation
def foreach_optimizer(reference, suspect):
    suspect.optimizer_options |= {"foreach": True}


@register_variation
def fused_optimizer(reference, suspect):
    suspect.optimizer_options |= {"fused": True}


@register_variation
def inference_mode(reference, suspect):
    _switch_to_inference(reference, suspect)
    suspect.grad_mode = torch.inference_mode


@register_variation
def harmless_extras(reference, suspect):
    def add_redundant_operators(module, inputs, output):
        output.detach().float().abs().max().item()
        return (output.clone() * 3 + 0).contiguous() / 3

    for _ in range(4):
        suspect.choose_module(lambda candidate: type(candidate).__name__ in ("Linear", "Conv1D", "Conv2d"))[
            1
        ].register_forward_hook(add_redundant_operators)


@register_variation
def renamed(reference, suspect):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, **batch):
            return self.inner(**batch)

    suspect.model, suspect.dtype = Wrapper(suspect.model), torch.bfloat16
