"""Parse targets and the options of model inputs. A target is a runtime with options, such as `onnxruntime:opt=none`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opscope.errors import UsageError
from opscope.text.plurals_and_suggestions import format_suggestions

NamedValues = dict[str, Any]

_GRAPH_TARGET_OPTIONS = {
    "onnxruntime": ("opt", "provider", "threads", "disable"),
    "openvino": ("precision", "device", "threads"),
    "reference": (),
}
TORCH_TARGETS = ("eager", "inductor")


@dataclass(frozen=True)
class RuntimeTarget:
    """The name of a runtime with its options."""

    name: str
    options: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return ":".join(filter(None, (self.name, ",".join(f"{key}={value}" for key, value in self.options.items()))))


def parse_runtime_target(text: str) -> RuntimeTarget:
    name, _, options_text = (part.strip() for part in str(text).partition(":"))
    name = name.lower()
    if name not in (*_GRAPH_TARGET_OPTIONS, *TORCH_TARGETS):
        raise UsageError(f"{name!r} is not a target: choose from {', '.join((*_GRAPH_TARGET_OPTIONS, *TORCH_TARGETS))}")
    option_names, options = _GRAPH_TARGET_OPTIONS.get(name, ()), {}
    for item in filter(str.strip, options_text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key.lower() not in option_names or not value:
            options_hint = (
                f"its options are {', '.join(f'{option_name}=' for option_name in option_names)}"
                if option_names
                else "it has no options"
            )
            raise UsageError(
                f"{item.strip()!r} is not an option of {name}: "
                f"{options_hint}.{format_suggestions(key, option_names, 0.7)}"
            )
        options[key.lower()] = value
    return RuntimeTarget(name, options)


def parse_choice(option: str, value: str, choices: Mapping[str, Any]) -> Any:
    """Return the entry of `choices` for `value`, ignoring case. Raise a UsageError that names `option` if there is
    none.
    """
    if value.lower() not in choices:
        raise UsageError(f"{option} cannot be {value!r}: choose from {', '.join(choices)}")
    return choices[value.lower()]


def parse_thread_count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text) <= 4096):
        raise UsageError(f"threads cannot be {text!r}: pass an integer from 0 to 4096")
    return int(text)


def parse_input_size_options(items: Sequence[str]) -> dict[str, Any]:
    """Parse `--size` values, such as `batch=4` and `images=4x3x224x224`, into integers and shapes by name."""
    sizes: dict[str, Any] = {}
    for item in filter(str.strip, ",".join(items).split(",")):
        name, _, text = (part.strip() for part in item.rpartition("="))
        if not name or not re.fullmatch(r"[0-9]{1,12}(x[0-9]{1,12})*", text.lower()):
            raise UsageError(
                f"a size cannot be {item!r}: write batch=4, or an input's full shape as images=4x3x224x224"
            )
        dimensions = tuple(map(int, text.lower().split("x")))
        sizes[name] = dimensions if len(dimensions) > 1 else dimensions[0]
    return sizes
