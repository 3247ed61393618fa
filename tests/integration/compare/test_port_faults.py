"""Small ports with one fault each. The line that holds the fault ends in `# origin`."""

import pytest
import torch
import torch.nn.functional as F
from support.run_helpers import record_strictly
from torch import nn

import opscope

WIDTH = 32


def build_feed_forward_stack(side):
    """The error of the wrong GELU is about 1e-4, which the predicted rounding of a long stack exceeds."""
    blocks = [nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU("tanh"), nn.Linear(64, WIDTH))] * 8
    inputs = torch.randn(2, 9, WIDTH)

    def run_program():
        hidden = inputs
        for norm, up, activation, down in blocks:
            if side == "reference":
                hidden = hidden + down(activation(up(norm(hidden))))
            else:
                inner = torch.einsum("bti,oi->bto", norm(hidden), up.weight) + up.bias
                inner = F.gelu(inner, approximate="none" if side == "faulty" else "tanh")  # origin
                hidden = torch.einsum("bti,oi->bto", inner, down.weight) + down.bias + hidden
        return hidden

    return run_program


def build_split_projection(side):
    fused, output, inputs = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), torch.randn(2, 9, WIDTH)
    weights, biases = ([part.detach().clone() for part in tensor.chunk(3)] for tensor in (fused.weight, fused.bias))

    def run_program():
        if side == "reference":
            parts = fused(inputs).chunk(3, -1)
        else:
            parts = [F.linear(inputs, weights[index], biases[index]) for index in (0, 1)]
            parts.append(F.linear(inputs, weights[2], None if side == "faulty" else biases[2]))  # origin
        heads = (part.unflatten(-1, (4, 8)).transpose(1, 2) for part in parts)
        return F.linear(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2), output.weight)

    return run_program


def build_left_padding(side):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(999, WIDTH), nn.Embedding(40, WIDTH)
            self.head = nn.Linear(WIDTH, 50)

        def forward(self, ids):
            positions = (ids > 0).cumsum(1) if side != "faulty" else torch.arange(1, ids.shape[1] + 1)  # origin
            return self.head(self.tokens(ids) + self.positions(positions))

    model, sequences = Encoder(), (torch.randperm(998)[:60] + 1).split([30, 4, 21, 5])
    batch = torch.stack([F.pad(sequence, (30 - len(sequence), 0)) for sequence in sequences])
    if side == "reference":
        return lambda: torch.cat([model(sequence[None])[0] for sequence in sequences])
    return lambda: model(batch)[batch > 0]


def build_shifted_window(side):
    projection, inputs = nn.Linear(WIDTH, WIDTH), torch.randn(2, 6, 6, WIDTH)

    def run_program():
        shifted = inputs.roll((-1, -1), (1, 2))
        if side == "reference":
            return inputs + projection(shifted).roll((1, 1), (1, 2))
        hidden = sum(
            part @ weight.T for part, weight in zip(shifted.chunk(4, -1), projection.weight.chunk(4, 1), strict=True)
        )
        restored = (hidden + projection.bias).roll((2, 2) if side == "faulty" else (1, 1), (1, 2))  # origin
        return inputs + restored

    return run_program


def build_written_out_adam(side):
    model, batches = nn.Linear(8, 12), torch.randn(2, 5, 8)

    class Adam(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * parameter.grad
                state["square"] = 0.99 * state.get("square", 0) + 0.01 * parameter.grad**2
                variance = state["square"] / (1 - 0.99 ** state["count"])
                root = (variance + 1e-5).sqrt() if side == "faulty" else variance.sqrt() + 1e-5  # origin
                parameter.sub_(0.01 * state["mean"] / (1 - 0.9 ** state["count"]) / root)

    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, 0.01, (0.9, 0.99), 1e-5) if side == "reference" else Adam(parameters, {})

    def run_program():
        for batch in batches:
            with torch.enable_grad():
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.zeros(())

    return run_program


@pytest.mark.parametrize(
    "build_program",
    [
        build_feed_forward_stack,
        build_split_projection,
        build_left_padding,
        build_shifted_window,
        build_written_out_adam,
    ],
)
def test_the_healthy_port_passes_and_the_faulty_line_is_named(tmp_path, build_program):
    for side in ("reference", "healthy", "faulty"):
        torch.manual_seed(0)
        run_program = build_program(side)
        with record_strictly(tmp_path / side, tensors=True), torch.no_grad():
            run_program().tolist()
    healthy, faulty = (opscope.compare(tmp_path / "reference", tmp_path / side) for side in ("healthy", "faulty"))
    assert healthy.verdict in ("identical", "rounding"), str(healthy)
    assert faulty.culprit.source.endswith("# origin"), str(faulty)


def test_a_weight_decay_written_as_a_separate_product_passes(tmp_path):
    for side in ("reference", "suspect"):
        torch.manual_seed(0)
        weight, gradient = torch.randn(2, 16, 16)
        with record_strictly(tmp_path / side, tensors=True):
            decayed = gradient.add(weight, alpha=0.01) if side == "reference" else gradient + 0.01 * weight
            (weight - decayed).tolist()
    assert opscope.compare(tmp_path / "reference", tmp_path / "suspect").verdict in ("identical", "rounding")


def test_a_port_that_calls_the_layers_itself_passes(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.PixelShuffle(2), nn.ReLU(), nn.Conv2d(4, 3, 3))
    images = torch.randn(2, 3, 7, 7)
    with record_strictly(tmp_path / "reference", tensors=True), torch.no_grad():
        model(images)
    with record_strictly(tmp_path / "suspect", tensors=True), torch.no_grad():
        blocks = model[0](images).relu().view(2, 4, 2, 2, 5, 5)
        model[3](blocks.permute(0, 1, 4, 2, 5, 3).reshape(2, 4, 10, 10))
    assert opscope.compare(tmp_path / "reference", tmp_path / "suspect").verdict == "identical"
