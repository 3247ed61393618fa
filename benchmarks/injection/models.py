"""Small models with random weights. Each builder returns the model and a function that creates one batch of
arguments.
"""

import torch
import transformers
from torch import nn

VOCABULARY_SIZE = 211
_TEXT_MODEL_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
}
_ATTENTION_HEAD_CONFIG = {"num_attention_heads": 4, "num_key_value_heads": 2}


def create_token_batch():
    ids = torch.randint(VOCABULARY_SIZE, (3, 24))
    return {"input_ids": ids, "labels": ids}


def create_padded_token_batch():
    return create_token_batch() | {"attention_mask": (torch.arange(24) < torch.tensor([[24], [17], [9]])).long()}


def create_image_batch():
    return {"pixel_values": torch.randn(6, 3, 48, 48), "labels": torch.randint(2, (6,))}


class RecurrentLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 32)
        self.cell = nn.GRUCell(32, 48)
        self.norm = nn.LayerNorm(48)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Sequential(
            nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 64), nn.GELU(), nn.Linear(64, VOCABULARY_SIZE)
        )

    def forward(self, input_ids, labels):
        state, states = None, []
        for token in self.embedding(input_ids[:, :10]).unbind(1):
            state = self.cell(token, state)
            states.append(state)
        logits = self.head(self.dropout(self.norm(torch.stack(states, 1))))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:11].flatten())}


def llama():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_TEXT_MODEL_CONFIG, **_ATTENTION_HEAD_CONFIG, use_cache=False)
    ), create_token_batch


def gpt2():
    sizes = {"vocab_size": VOCABULARY_SIZE, "n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, attn_pdrop=0, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config), create_token_batch


def bert():
    config = transformers.BertConfig(**_TEXT_MODEL_CONFIG, num_attention_heads=4, attention_probs_dropout_prob=0)
    return transformers.BertForMaskedLM(config), create_padded_token_batch


def mixtral():
    config = transformers.MixtralConfig(
        **_TEXT_MODEL_CONFIG, **_ATTENTION_HEAD_CONFIG, num_local_experts=4, use_cache=False
    )
    config._experts_implementation = "eager"
    return transformers.MixtralForCausalLM(config), create_token_batch


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 96], depths=[1, 2, 1])
    return transformers.ResNetForImageClassification(config), create_image_batch


def convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[24, 48], depths=[2, 2], layer_scale_init_value=0.5)
    return transformers.ConvNextForImageClassification(config), create_image_batch


def recurrent():
    return RecurrentLanguageModel(), create_token_batch


MODELS = {model.__name__: model for model in (llama, gpt2, bert, mixtral, resnet, convnext, recurrent)}
