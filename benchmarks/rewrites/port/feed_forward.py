"""The ports of the gated MLP and of the mixture of experts."""

import torch
import torch.nn.functional as F
from torch import nn

from rewrites.port.layers import Projection, apply_silu, copy_parameter
from rewrites.precision import get_accumulation_dtype
from rewrites.reference.decoder import EXPERT_COUNT, TOP_K


class SwiGlu(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.fusion = variant.choose_rewrite("fused_gate_and_up", "interleaved_gate_and_up")
        weights = [source.gate_proj.weight, source.up_proj.weight]
        if self.fusion == "fused_gate_and_up":
            self.w13 = Projection(torch.cat(weights), None, variant, 0)
        elif self.fusion:
            self.w13 = Projection(torch.stack(weights, 1).flatten(0, 1), None, variant, 0)
        else:
            self.w1, self.w3 = (Projection(weight, None, variant, 0) for weight in weights)
        self.w2 = Projection(source.down_proj.weight, None, variant, 1)

    def forward(self, x):
        if self.fusion is None:
            gate, up = self.w1(x), self.w3(x)
        elif self.fusion == "interleaved_gate_and_up":
            gate, up = self.w13(x).unflatten(-1, (-1, 2)).unbind(-1)
        elif self.variant.has_fault("swapped_gate_and_up"):
            up, gate = self.w13(x).chunk(2, -1)  # blame: swapped_gate_and_up
        else:
            gate, up = self.w13(x).chunk(2, -1)
        return self.w2(up * apply_silu(gate, self.variant))


class SparseFeedForward(nn.Module):
    def __init__(self, source, variant):
        super().__init__()
        self.variant = variant
        self.form = variant.choose_rewrite("dense_experts", "gathered_experts", "sorted_tokens")
        router_weight = source.router.weight
        if variant.has_fault("wrong_expert_order"):
            router_weight = router_weight.roll(1, 0)  # blame: wrong_expert_order
        self.gate = Projection(router_weight, None, variant)
        self.shared = SwiGlu(source.shared_expert, variant)
        if self.form is None:
            self.routed = nn.ModuleList(SwiGlu(expert, variant) for expert in source.experts)
        else:
            gate_and_up = [torch.cat([expert.gate_proj.weight, expert.up_proj.weight]) for expert in source.experts]
            self.w13 = copy_parameter(torch.stack(gate_and_up).transpose(1, 2))
            self.w2 = copy_parameter(torch.stack([expert.down_proj.weight.t() for expert in source.experts]))

    def _compute_scores(self, logits):
        if self.variant.has_fault("sigmoid_router"):
            return logits.sigmoid()  # blame: sigmoid_router
        return logits.softmax(-1)

    def _route_tokens(self, tokens):
        logits = self.gate(tokens).to(get_accumulation_dtype(tokens))
        top_k = TOP_K + 1 if self.variant.has_fault("wrong_top_k") else TOP_K
        if self.variant.uses("top_k_before_softmax"):
            logits, choices = logits.topk(top_k)  # blame: wrong_top_k
            return logits.softmax(-1), choices
        scores = self._compute_scores(logits)
        weights, choices = scores.topk(top_k)  # blame: wrong_top_k
        if not self.variant.has_fault("top_k_not_renormalized"):
            weights = weights / weights.sum(-1, keepdim=True)
        return weights, choices

    def _activate(self, fused):
        gate, up = fused.chunk(2, -1)
        return apply_silu(gate, self.variant) * up

    def _run_dense_experts(self, tokens, weights, choices):
        dense_weights = weights.new_zeros(len(tokens), EXPERT_COUNT)
        dense_weights = dense_weights.scatter(1, choices, weights)  # blame: top_k_not_renormalized
        hidden = self._activate(torch.einsum("td,edh->eth", tokens, self.w13))
        outputs = torch.bmm(hidden, self.w2)
        return torch.einsum("etd,te->td", outputs, dense_weights)  # blame: top_k_not_renormalized

    def _run_gathered_experts(self, tokens, weights, choices):
        hidden = self._activate(torch.einsum("td,tkdh->tkh", tokens, self.w13[choices]))
        outputs = torch.einsum("tkh,tkhd->tkd", hidden, self.w2[choices])
        outputs = outputs * weights[:, :, None]  # blame: top_k_not_renormalized
        return outputs.sum(1)

    def _run_sorted_tokens(self, tokens, weights, choices):
        order = choices.flatten().argsort(stable=True)
        rows = order // choices.shape[1]
        groups = tokens[rows].split(choices.flatten().bincount(minlength=EXPERT_COUNT).tolist())
        hidden = [self._activate(group @ self.w13[index]) for index, group in enumerate(groups)]
        outputs = torch.cat([group @ self.w2[index] for index, group in enumerate(hidden)])
        outputs = outputs * weights.flatten()[order, None]  # blame: top_k_not_renormalized
        return torch.zeros_like(tokens).index_add(0, rows, outputs)

    def _run_expert_loop(self, tokens, weights, choices):
        output = torch.zeros_like(tokens)
        assignments = F.one_hot(choices, EXPERT_COUNT)
        for index, expert in enumerate(self.routed):
            rows, slots = assignments[:, :, index].nonzero(as_tuple=True)
            if not len(rows):
                continue
            update = expert(tokens[rows])
            update = update * weights[rows, slots, None]  # blame: top_k_not_renormalized
            if self.variant.has_fault("overwritten_expert_output"):
                output[rows] = update  # blame: overwritten_expert_output
            else:
                output[rows] += update
        return output

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self._route_tokens(tokens)
        weights = weights.to(x.dtype)  # blame: top_k_not_renormalized
        if self.variant.has_fault("reversed_routing_weights"):
            weights = weights.flip(-1)  # blame: reversed_routing_weights
        run_experts = {
            "dense_experts": self._run_dense_experts,
            "gathered_experts": self._run_gathered_experts,
            "sorted_tokens": self._run_sorted_tokens,
            None: self._run_expert_loop,
        }[self.form]
        output = run_experts(tokens, weights, choices)
        if not self.variant.has_fault("missing_shared_expert"):
            output = self.shared(tokens) + output
        return output.view_as(x)  # blame: missing_shared_expert
