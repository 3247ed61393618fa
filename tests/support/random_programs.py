"""Random small programs for the verdict's property test: layers, rewrites that keep the results, and faults."""

import contextlib
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import opscope

WIDTH, BATCH_SIZE, SEQUENCE_LENGTH = 16, 8, 4
LAYER_KINDS = ("tanh", "relu", "gelu", "layer_norm", "batch_norm", "attention", "residual", "gate")
LAYER_REWRITES = ("matmul", "split_columns", "split_rows", "transposed", "decomposed", "custom_operator")
PROGRAM_REWRITES = ("micro_batches", "wrapper", "logging", "function", "foreach")
WEIGHT_FAULTS = ("permuted_weight", "transposed_weight", "scaled_weight")
ACTIVATION_FAULTS = ("scale", "roll", "swap_halves", "mix_samples", "zero_row", "no_bias", "hidden_scale", "wide_mask")
TRAINING_FAULTS = ("gradient_scale", "detach", "kept_gradients", "learning_rate", "skipped_update")


@dataclass(frozen=True)
class InjectedFault:
    kind: str
    layer_index: int
    first_step: int
    factor: float


@dataclass(frozen=True)
class RandomProgram:
    layer_kinds: tuple[str, ...]
    optimizer_name: str | None
    step_count: int
    seed: int
    precision: str = "float32"
    layer_rewrites: tuple[str | None, ...] = ()
    program_rewrites: frozenset[str] = frozenset()
    fault: InjectedFault | None = None

    def make_plain(self, precision):
        return replace(self, precision=precision, layer_rewrites=(), program_rewrites=frozenset(), fault=None)


@st.composite
def draw_program(draw):
    layer_kinds = tuple(draw(st.lists(st.sampled_from(LAYER_KINDS), min_size=1, max_size=4)))
    optimizer_name, step_count = draw(st.sampled_from([None, "SGD", "Adam"])), draw(st.integers(1, 3))
    faults = st.builds(
        InjectedFault,
        st.sampled_from(WEIGHT_FAULTS + ACTIVATION_FAULTS + (TRAINING_FAULTS if optimizer_name else ())),
        st.integers(0, len(layer_kinds) - 1),
        st.integers(0, step_count - 1),
        st.sampled_from([1.02, 1.5, -1.0, 0.1, 30.0]),
    )
    return RandomProgram(
        layer_kinds,
        optimizer_name,
        step_count,
        draw(st.integers(0, 1000)),
        draw(st.sampled_from(["float32", "float32", "bfloat16", "float16", "autocast"])),
        tuple(draw(st.none() | st.sampled_from(LAYER_REWRITES)) for _ in layer_kinds),
        draw(st.frozensets(st.sampled_from(PROGRAM_REWRITES), max_size=2)),
        draw(faults) if draw(st.integers(0, 3)) else None,
    )


hidden_factors = {}


@torch.library.custom_op("random_programs::copy", mutates_args=())
def copy_opaquely(x: torch.Tensor, layer_index: int) -> torch.Tensor:
    return x * hidden_factors.get(layer_index, 1.0)


copy_opaquely.register_autograd(lambda context, gradient: (gradient, None))


class Layer(nn.Linear):
    def __init__(self, index, kind, rewrite):
        super().__init__(WIDTH, WIDTH)
        if index % 2 == 0:  # Zero is in the subnormal range, where float16 has no relative precision.
            nn.init.zeros_(self.bias)
        self.index, self.kind, self.rewrite, self.fault = index, kind, rewrite, None

    def apply_projection(self, x):
        weight, bias = self.weight, self.bias * 0 if self.fault and self.fault.kind == "no_bias" else self.bias
        match self.rewrite:
            case "matmul":
                return x @ weight.T + bias
            case "split_columns":
                return torch.cat([F.linear(x, *part) for part in zip(weight.chunk(2), bias.chunk(2), strict=True)], -1)
            case "split_rows":
                return sum(F.linear(*part) for part in zip(x.chunk(2, -1), weight.chunk(2, 1), strict=True)) + bias
            case "transposed":
                return (weight @ x.mT + bias[:, None]).mT
        return F.linear(x, weight, bias)

    def apply_activation(self, x, y):
        is_decomposed = self.rewrite == "decomposed"
        match self.kind:
            case "tanh":
                return 2 * (2 * y).sigmoid() - 1 if is_decomposed else y.tanh()
            case "relu":
                return y.clamp(min=0) if is_decomposed else y.relu()
            case "gelu":
                return y * 0.5 * (1 + (y * 0.5**0.5).erf()) if is_decomposed else F.gelu(y)
            case "layer_norm" if is_decomposed:
                return (y - y.mean(-1, keepdim=True)) * (y.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
            case "layer_norm":
                return F.layer_norm(y, (WIDTH,))
            case "batch_norm":
                return F.batch_norm(y.flatten(0, 1), None, None, training=True).view(y.shape)
            case "attention" if is_decomposed:
                return (y @ x.mT.to(y.dtype) / WIDTH**0.5).softmax(-1) @ y
            case "attention":
                return F.scaled_dot_product_attention(y, x.to(y.dtype), y)
            case "residual":
                return x + y
        return x * y.sigmoid()

    def corrupt_output(self, y):
        match self.fault.kind:
            case "scale":
                return y * self.fault.factor
            case "roll":
                return y.roll(1, 1)
            case "swap_halves":
                return torch.cat(y.chunk(2, -1)[::-1], -1)
            case "mix_samples":
                return y.transpose(0, 1).reshape(y.shape)
            case "zero_row":
                return torch.cat([y[:1] * 0, y[1:]])
            case "wide_mask":  # The mask is finite in every type but float16, where a whole row then gives NaN.
                return y + (y - 1e5 * torch.eye(SEQUENCE_LENGTH, 1, dtype=y.dtype)).softmax(-1) * 0
            case "detach":
                return y.detach() + 0 * self.bias
            case "gradient_scale":
                y.register_hook(lambda gradient, factor=self.fault.factor: gradient * factor)
        return y

    def forward(self, x):
        y = self.apply_projection(x)
        is_hidden = bool(self.fault) and self.fault.kind == "hidden_scale"
        hidden_factors[self.index] = self.fault.factor if is_hidden else 1.0
        if is_hidden or self.rewrite == "custom_operator":
            y = copy_opaquely(y, self.index)
        return self.apply_activation(x, self.corrupt_output(y) if self.fault else y)


def corrupt_weight(weight, fault):
    match fault.kind:
        case "permuted_weight":
            weight.copy_(weight.view(2, -1, WIDTH).transpose(0, 1).reshape(WIDTH, WIDTH))
        case "transposed_weight":
            weight.copy_(weight.T.clone())
        case "scaled_weight":
            weight.mul_(fault.factor)


def run_program(program, output_directory=None):
    """Return the outputs, the gradients and the final weights of `program`, each as one float64 vector."""
    results = {"outputs": [], "gradients": []}
    # The setup is recorded too, as under `opscope record`.
    with opscope.record(output_directory, overwrite=True) if output_directory else contextlib.nullcontext():
        torch.manual_seed(program.seed)
        fault, rewrites = program.fault, program.program_rewrites
        layer_rewrites = program.layer_rewrites or (None,) * len(program.layer_kinds)
        layers = [Layer(index, kind, layer_rewrites[index]) for index, kind in enumerate(program.layer_kinds)]
        dtype = torch.float32 if program.precision == "autocast" else getattr(torch, program.precision)
        model = nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH))
        batches = torch.randn(program.step_count, 2, BATCH_SIZE, SEQUENCE_LENGTH, WIDTH).to(dtype)
        if fault:
            with torch.no_grad():
                corrupt_weight(layers[fault.layer_index].weight, fault)
        model = (nn.Sequential(model) if "wrapper" in rewrites else model).to(dtype)
        optimizer = make_optimizer(program, model)
        for step_index, (inputs, targets) in enumerate(batches):
            fault_kind = fault.kind if fault and step_index >= fault.first_step else None
            if fault_kind:
                layers[fault.layer_index].fault = fault
            if optimizer and fault_kind != "kept_gradients":
                optimizer.zero_grad()
            part_count = 2 if "micro_batches" in rewrites else 1
            for input_part, target_part in zip(inputs.chunk(part_count), targets.chunk(part_count), strict=True):
                autocast = torch.autocast("cpu", enabled=program.precision == "autocast")
                with torch.set_grad_enabled(bool(optimizer)), autocast:
                    outputs = (model.forward if "function" in rewrites and optimizer else model)(input_part)
                results["outputs"].append(outputs)
                if "logging" in rewrites and optimizer:
                    outputs.detach().abs().max().item()
                if optimizer:
                    (F.mse_loss(outputs.float(), target_part.float()) / part_count).backward()
            if optimizer:
                results["gradients"] += [(parameter, parameter.grad) for parameter in model.parameters()]
                factor = {"learning_rate": fault and fault.factor, "skipped_update": 0.0}.get(fault_kind, 1.0)
                optimizer.param_groups[0]["lr"] = abs(factor) * optimizer.defaults["lr"]
                optimizer.step()
    if optimizer:
        results["gradients"] = [0 * parameter if grad is None else grad for parameter, grad in results["gradients"]]
        results["weights"] = list(model.parameters())
    return {
        role: torch.cat([tensor.detach().double().flatten() for tensor in tensors])
        for role, tensors in results.items()
        if tensors
    }


def make_optimizer(program, model):
    uses_foreach = "foreach" in program.program_rewrites
    if program.optimizer_name == "Adam":
        # Adam's default epsilon is zero in float16.
        return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3, foreach=uses_foreach)
    return program.optimizer_name and torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=uses_foreach)
