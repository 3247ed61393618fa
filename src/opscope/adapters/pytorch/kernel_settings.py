"""Read, temporarily apply, or format as source the PyTorch settings that determine which kernel runs."""

import contextlib
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch

from opscope.adapters.pytorch.private_api import GET_MPS_GENERATOR

_MAX_THREAD_COUNT = 1024
_BACKEND_FLAG_PATHS = {
    "mkldnn": "mkldnn.enabled",
    "mkldnn_matmul": "mkldnn.matmul.fp32_precision",
    "cuda_matmul": "cuda.matmul.fp32_precision",
    "cudnn": "cudnn.enabled",
    "cudnn_benchmark": "cudnn.benchmark",
    "cudnn_deterministic": "cudnn.deterministic",
    "cudnn_conv": "cudnn.conv.fp32_precision",
}
_SETTER_NAMES = {
    "threads": "set_num_threads",
    "default_dtype": "set_default_dtype",
    "deterministic": "use_deterministic_algorithms",
}
_DEFAULT_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


def get_current_torch_settings() -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    } | {key: attrgetter(path)(torch.backends) for key, path in _BACKEND_FLAG_PATHS.items()}


def get_default_rng_generator(device: torch.device) -> torch.Generator:
    if device.type not in ("cuda", "xpu"):
        return GET_MPS_GENERATOR.resolve()() if device.type == "mps" else torch.default_generator
    backend = getattr(torch, device.type)
    backend.init()
    return backend.default_generators[backend.current_device() if device.index is None else device.index]


def _iter_changed_settings(
    settings: Mapping[str, Any], current_settings: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in current_settings and type(value) is type(current_settings[key]) and value != current_settings[key]:
            decoded_value = _DEFAULT_DTYPES[value] if key == "default_dtype" else value
            yield key, min(max(value, 1), _MAX_THREAD_COUNT) if key == "threads" else decoded_value


def _apply_changed_torch_settings(settings: Mapping[str, Any], current_settings: Mapping[str, Any]) -> None:
    for key, value in _iter_changed_settings(settings, current_settings):
        if key in _SETTER_NAMES:
            getattr(torch, _SETTER_NAMES[key])(value)
        else:
            parent_path, _, name = _BACKEND_FLAG_PATHS[key].rpartition(".")
            setattr(attrgetter(parent_path)(torch.backends), name, value)


@contextlib.contextmanager
def override_torch_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    saved_settings = get_current_torch_settings()
    try:
        _apply_changed_torch_settings(settings, saved_settings)
        yield
    finally:
        _apply_changed_torch_settings(saved_settings, get_current_torch_settings())


def format_settings_as_python_statements(settings: Mapping[str, Any]) -> list[str]:
    """Return the statements that apply `settings`. The thread count is always set, since its default depends on the
    machine.
    """
    return [
        f"torch.{_SETTER_NAMES[key]}({value!r})"
        if key in _SETTER_NAMES
        else f"torch.backends.{_BACKEND_FLAG_PATHS[key]} = {value!r}"
        for key, value in _iter_changed_settings(settings, get_current_torch_settings() | {"threads": 0})
    ]
