"""A short training job that a fault or a variation can modify before it is recorded."""

import contextlib
import random

import torch

import opscope


class TrainingJob:
    def __init__(self, build, seed=0, device="cpu", steps=2):
        torch.manual_seed(seed)
        self.model, make_batch = build()
        self.model.train()
        self.batches = [make_batch() for _ in range(steps)]
        self.random = random.Random(seed)
        self.seed, self.dtype, self.autocast, self.uses_loss_scaling, self.thread_count = (
            seed,
            torch.float32,
            None,
            False,
            2,
        )
        self.optimizer, self.optimizer_options = torch.optim.AdamW, {"lr": 1e-3}
        self.is_training, self.max_gradient_norm, self.grad_mode = True, 0.05, torch.enable_grad
        self.device, self.recording_contexts = device, []

    def _run_step(self, batch, optimizer, scaler):
        with torch.autocast(self.device, self.autocast, enabled=bool(self.autocast)), self.grad_mode():
            loss = self.model(**batch)["loss"]
        if self.is_training:
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if self.max_gradient_norm:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_gradient_norm)
            scaler.step(optimizer)
            scaler.update()
        loss.item()

    def record_run(self, output_directory, tensors=False):
        self.model.to(self.device, self.dtype)
        batches = [
            {
                name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
                for name, tensor in batch.items()
            }
            for batch in self.batches
        ]
        optimizer = self.optimizer(self.model.parameters(), **self.optimizer_options) if self.is_training else None
        scaler = torch.amp.GradScaler(self.device, init_scale=512, enabled=self.uses_loss_scaling)
        threads = torch.get_num_threads()
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(self.thread_count)
            torch.manual_seed(self.seed)
            recording = stack.enter_context(opscope.record(output_directory, tensors=tensors, overwrite=True))
            for context in self.recording_contexts:
                stack.enter_context(context(recording))
            for batch in batches:
                self._run_step(batch, optimizer, scaler)
        return output_directory

    def choose_module(self, predicate):
        """Return the path and the module of a random module that satisfies `predicate`. Raise IndexError if there is
        none.
        """
        return self.random.choice([(path, module) for path, module in self.model.named_modules() if predicate(module)])

    def replace_module(self, path, module):
        self.model.set_submodule(path, module)
