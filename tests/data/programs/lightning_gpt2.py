"""Fine-tune pretrained distilgpt2 on two CPU processes. Rank 1 computes a NaN in its second step.

With an argument, the script records into that directory with a `with` block.
"""

import contextlib
import sys

import lightning
import torch
import transformers


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        self.model.requires_grad_(False).transformer.h[-1].requires_grad_()

    def training_step(self, tokens, batch_index):
        loss = self.model(tokens, labels=tokens).loss
        baseline = 1000.0 if (self.global_rank, batch_index) == (1, 1) else 0.0
        return (loss - baseline).sqrt()  # origin

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.transformer.h[-1].parameters(), lr=1e-4)


def create_recording():
    if not sys.argv[1:]:
        return contextlib.nullcontext()
    import opscope

    return opscope.record(sys.argv[1])


torch.manual_seed(0)
model = LanguageModel()
loader = torch.utils.data.DataLoader(torch.randint(50257, (4, 8)), batch_size=1)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
with create_recording():
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(model, loader)
