"""The reference program and the suspect program of one configuration."""

from contextlib import nullcontext
from typing import NamedTuple

import torch

from rewrites.architectures import TRAINING_MODES, Architecture
from rewrites.faults import PlantedFault
from rewrites.inference import run_port_inference, run_reference_inference
from rewrites.training import backpropagate_port, backpropagate_reference
from rewrites.variant import Variant

TRAINING_STEP_COUNT = 2


class Configuration(NamedTuple):
    architecture: Architecture
    mode: str
    seed: int
    fault: PlantedFault | None = None


@torch.no_grad()
def initialize_weights(model):
    """Give norms, biases and running statistics non-default values, so that a fault in any of them has an effect."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5 if name.endswith("weight") else 0.5)
        elif name.endswith(("weight", "running_var")):
            tensor.uniform_(0.6, 1.4)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.2)


class Program:
    """One execution of the reference or of the port. The reference's weights have `source_dtype`, and the program
    computes in `dtype`. The constructor creates the weights and the data, so that a recording omits their creation.
    """

    def __init__(self, configuration, is_port, source_dtype, dtype):
        self.architecture, self.mode, seed, fault = configuration
        self.is_port, self.dtype = is_port, dtype
        fault_selection = (fault.kind.name, fault.layer) if fault and is_port else ()
        self.variant = Variant(str(seed), self.mode in TRAINING_MODES, *fault_selection)
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            self.reference = self.architecture.build_reference(self.variant).eval()
            initialize_weights(self.reference)
            batches = [self.architecture.generate_batch() for _ in range(TRAINING_STEP_COUNT)]
        self.reference.to(source_dtype)
        self.batches = [[part.to(dtype) if part.is_floating_point() else part for part in batch] for batch in batches]

    def _build_model(self):
        if not self.is_port:
            return self.reference
        with torch.no_grad():
            return self.architecture.port_class(self.reference, self.variant).to(self.dtype).eval()

    @torch.no_grad()
    def _run_inference(self, model):
        infer = run_port_inference if self.is_port else run_reference_inference
        outputs = infer(model, self.batches[0][:-1], self.mode)
        outputs.float().square().mean().item()
        return [outputs]

    def _run_training(self, model, collects_gradients):
        optimizer, results = self.architecture.build_optimizer(model.parameters()), []
        for *inputs, targets in self.batches:
            optimizer.zero_grad()
            if self.is_port:
                loss = backpropagate_port(model, inputs, targets, self.mode)
            else:
                loss = backpropagate_reference(model, inputs, targets)
            results.append(loss)
            if collects_gradients:
                gradients = [weight.grad.double() for weight in model.parameters() if weight.grad is not None]
                results += [model.get_probe_parameter().grad.clone(), torch.nn.utils.get_total_norm(gradients)]
            optimizer.step()
            loss.item()
        return results

    def run(self, recording=None):
        """Convert the weights and run the model, inside the context manager `recording` if there is one.

        Return the outputs, or each step's loss. Without `recording`, also return each step's gradient norm and the
        gradient of a parameter that has the same layout in both implementations.
        """
        with recording or nullcontext():
            model = self._build_model()
            if self.variant.is_training:
                return self._run_training(model, collects_gradients=recording is None)
            return self._run_inference(model)
