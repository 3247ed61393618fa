"""Tests of `compare` on decoders that differ in caching or in their padding rows but give the same logits."""

import pytest
import torch
import transformers
from support.run_helpers import record_strictly
from torch import nn
from torch.nn import functional as F

import opscope

WIDTH = 32


class Decoder(nn.Module):
    """A decoder whose token 0 is padding. Fused attention returns zeros for padding rows; unfused attention a mean."""

    def __init__(self, fused):
        super().__init__()
        self.fused, self.embed, self.head = fused, nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)) for _ in range(6))

    def compute_attention(self, q, k, v, attention_mask):
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, attention_mask)
        return (q @ k.mT * WIDTH**-0.5).masked_fill(~attention_mask, torch.finfo(q.dtype).min).softmax(-1) @ v

    def forward(self, ids, attention_mask, cache, cache_scale):
        x = self.embed(ids)
        for layer in self.layers:
            q, k, v = layer(x)[:, None].chunk(3, -1)
            if layer in cache:
                k, v = torch.cat([cache[layer][0], k], 2), torch.cat([cache[layer][1] * cache_scale, v], 2)
            cache[layer] = k, v
            x = x + self.compute_attention(q, k, v, attention_mask)[:, 0]
        return self.head(x[:, -1])


def record_decoding(output_directory, fused=True, caches=True, cache_scale=1.0, **options):
    torch.manual_seed(0)
    model, ids, cache = Decoder(fused), torch.tensor([[5, 6, 7, 8], [0, 0, 0, 9]]), {}
    with record_strictly(output_directory, **options), torch.no_grad():
        for _ in range(3):
            attention_mask = (ids != 0)[:, None, None] & torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
            step_ids, attention_mask = (ids[:, -1:], attention_mask[:, :, -1:]) if cache else (ids, attention_mask)
            ids = torch.cat(
                [ids, model(step_ids, attention_mask, cache if caches else {}, cache_scale).argmax(-1, keepdim=True)], 1
            )
    return output_directory


@pytest.mark.parametrize("variant", [{"fused": False}, {"caches": False}], ids=str)
def test_an_equivalent_decoder_differs_by_rounding(tmp_path, variant):
    runs = record_decoding(tmp_path / "a", **variant), record_decoding(tmp_path / "b")
    assert opscope.compare(*runs).verdict == opscope.compare(*runs[::-1]).verdict == "rounding"


@pytest.mark.parametrize("variant", [{"fused": False}, {"caches": False}], ids=str)
def test_a_corrupted_cache_diverges(tmp_path, variant):
    reference = record_decoding(tmp_path / "a", **variant, tensors=True)
    result = opscope.compare(reference, record_decoding(tmp_path / "b", cache_scale=0.9, tensors=True))
    assert (result.culprit.type, "cache_scale" in result.culprit.source) == ("aten.mul", True)


def record_top_k_filtering(output_directory, uses_autocast, top_k=20):
    torch.manual_seed(0)
    head, x = nn.Linear(WIDTH, 5000), torch.randn(8, 4, WIDTH)
    nn.init.constant_(head.bias, -50)  # The magnitude of GPT-2's logits, at which bfloat16 has many ties.
    with record_strictly(output_directory), torch.no_grad():
        for batch in x:
            with torch.autocast("cpu", enabled=uses_autocast):
                logits = head(batch * 8).float()
            logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf).softmax(-1).tolist()
    return output_directory


def test_top_k_ties_are_not_a_fault_and_a_different_k_is(tmp_path):
    reference = record_top_k_filtering(tmp_path / "a", False)
    assert opscope.compare(reference, record_top_k_filtering(tmp_path / "b", True)).verdict == "inconclusive"
    assert (
        opscope.compare(reference, record_top_k_filtering(tmp_path / "c", True, top_k=10)).culprit.canonical_name
        == "topk"
    )


def record_padded_llama(output_directory, attention, activation=None, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    torch.manual_seed(0)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, attn_implementation=attention, **sizes))
    net.model.layers[2].mlp.act_fn = activation or net.model.layers[2].mlp.act_fn
    tokens, mask = torch.randint(99, (3, 12)), torch.ones(3, 12, dtype=torch.long)
    mask[0, :4] = 0
    labels = tokens.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    with record_strictly(output_directory, **options), torch.no_grad():
        net(tokens, attention_mask=mask, labels=labels).loss.item()
    return output_directory


def test_a_fault_masked_by_padding_is_noted_with_statistics_and_found_with_tensors(tmp_path):
    healthy = opscope.compare(record_padded_llama(tmp_path / "a", "eager"), record_padded_llama(tmp_path / "b", "sdpa"))
    assert healthy.culprit is None and "values that were compared are bit-identical" not in healthy.reason
    assert any("statistics cannot detect a fault in" in note for note in healthy.notes)
    reference = record_padded_llama(tmp_path / "c", "eager", tensors=True)
    faulty = opscope.compare(reference, record_padded_llama(tmp_path / "d", "sdpa", torch.nn.GELU(), tensors=True))
    assert (faulty.culprit.type, faulty.culprit.module) == ("aten.gelu", "model.layers.2.mlp.act_fn")
