"""Models with random weights, each with a function that runs one step."""

import torch
import transformers


def _create_training_workload(model, vocabulary_size, shape, device):
    model, tokens = model.to(device), torch.randint(vocabulary_size, shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model.train()

    def run_step():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return model, run_step


def resnet50_infer(batch=4, device="cpu"):
    model = transformers.ResNetModel(transformers.ResNetConfig()).to(device).eval()

    def run_step():
        with torch.no_grad():
            model(torch.randn(batch, 3, 224, 224, device=device))

    return model, run_step


def gpt2_train(device="cpu"):
    return _create_training_workload(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), 50_000, (2, 128), device
    )


def gpt2_large_batch_train(device="cpu"):
    """A batch large enough to saturate a GPU."""
    return _create_training_workload(transformers.GPT2LMHeadModel(transformers.GPT2Config()), 50_000, (8, 1024), device)


def tiny_llama_train(device="cpu"):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 4}
    return _create_training_workload(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes)), 512, (2, 32), device
    )


WORKLOADS = {
    workload.__name__: workload for workload in (resnet50_infer, gpt2_train, gpt2_large_batch_train, tiny_llama_train)
}
