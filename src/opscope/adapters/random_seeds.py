"""Seed the global random number generator of a framework."""


def seed_framework(package: str, seed: int) -> None:
    """Seed `package`, an imported entry of `FRAMEWORK_PACKAGES`. The graph runtimes initialize no weights."""
    if package == "torch":
        import torch

        torch.manual_seed(seed)
    elif package == "mindspore":
        import mindspore
        import numpy as np

        numpy_state = np.random.get_state()  # `set_seed` would overwrite a seed that the program has set.
        mindspore.set_seed(seed)
        np.random.set_state(numpy_state)
