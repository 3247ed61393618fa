"""Command-line options for commands that run a model file."""

from pathlib import Path
from typing import Annotated, Any

import typer

ModelInputsOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="For a model: .npz, .npy or a test-data directory. Repeat it for more batches."),
]
InputSizesOption = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N", help="For random inputs: a dynamic size, or a shape as x=1x3x224x224."),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The seed of random inputs.")]


def build_model_input_kwargs(inputs: list[Path] | None, sizes: list[str] | None, seed: int) -> dict[str, Any]:
    """Convert `--inputs`, `--size` and `--seed` to the keyword arguments of `record_model` and `compare`."""
    from opscope.backend.runtime_target import parse_input_size_options

    return {"inputs": inputs, "sizes": parse_input_size_options(sizes or []), "seed": seed}
