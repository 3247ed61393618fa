"""The dtypes of the reference and the suspect in each precision setting."""

import torch

PRECISIONS = {
    "float32": (torch.float32, torch.float32),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "bfloat16_against_float32": (torch.float32, torch.bfloat16),
}


def get_accumulation_dtype(tensor):
    """Return float32, or float64 for a float64 `tensor`, so that the validation in float64 loses no precision."""
    return torch.promote_types(tensor.dtype, torch.float32)
