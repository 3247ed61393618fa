"""An operator's type and arguments, parsed once for all operators that share them."""

import json
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from opscope.dtypes import DTYPES
from opscope.operators.canonical_names import get_canonical_name
from opscope.operators.device_kernel_to_cpu_form import convert_operator_to_cpu_form
from opscope.operators.operator_table import get_operator_spec
from opscope.store.op_and_tensor import INTERNAL_ARGUMENT_NAMES, Op, get_input_names
from opscope.text.plurals_and_suggestions import parse_word_set

# These arguments affect the layout of a result or how it is computed, and not its mathematical value.
_NON_SEMANTIC_ARGUMENTS = parse_word_set(
    """dtype layout device pin_memory memory_format non_blocking generator half_to_float input_dtype output_mask
    bias_sizes keepdim implicit benchmark deterministic cudnn_enabled cudnn_enable allow_tf32 unsafe sparse_grad
    grad_input_mask out"""
)
_AXIS_ARGUMENTS = ("dim", "dims", "dim0", "dim1", "dim2", "axis")


class OperatorSignature:
    def __init__(
        self, type_name: str, overload: str | None, kind: str, arguments: Any, metadata_only_inputs: tuple[int, ...]
    ):
        self.type, self.overload, self.kind, self.arguments, self.metadata_only_inputs = (
            type_name,
            overload,
            kind,
            arguments,
            metadata_only_inputs,
        )
        self.canonical_form = canonical = convert_operator_to_cpu_form(type_name, arguments)
        canonical_name = get_canonical_name(canonical.type)
        self.canonical_name = get_operator_spec(canonical_name).equivalent_name or canonical_name
        self.spec = get_operator_spec(self.canonical_name)
        names, self.has_rewritten_arguments = get_input_names(canonical.arguments), canonical.arguments is not arguments
        slots = sorted(
            names,
            key=(lambda slot: list(canonical.arguments).index(names[slot])) if self.has_rewritten_arguments else None,
        )
        self.data_input_slots = [slot for slot in slots if slot not in metadata_only_inputs]
        self.data_input_names = [names[slot] for slot in self.data_input_slots]
        self.attributes = {
            name: _to_hashable(value)
            for name, value in canonical.arguments.items()
            if name not in _NON_SEMANTIC_ARGUMENTS
            and name not in INTERNAL_ARGUMENT_NAMES
            and value not in (None, [])
            and not get_input_names({name: value})
        }
        original = arguments.get("_original") if isinstance(arguments.get("_original"), dict) else {}
        self.is_guessed, self.original_model = bool(original.get("guessed")), original.get("model")
        # The key omits argument names, which differ between the foreach form of an operator and the plain form.
        self.key = (self.canonical_name, *self.attributes.values())
        self.foreach_elements = (
            list(self._split_foreach_elements()) if kind == "each" and self._count_foreach_elements() > 0 else []
        )

    def get_numeric_argument(self, *names: str, default: float = 1.0) -> float:
        """Return the first numeric argument among `names`, or `default`."""
        values = (self.attributes.get(name) for name in names)
        return next((float(value) for value in values if isinstance(value, int | float)), default)

    def _count_foreach_elements(self) -> int:
        first = next(iter(self.arguments.values()), None)
        return len(first) if isinstance(first, list) else 0

    def _split_foreach_elements(self) -> Iterator[tuple["OperatorSignature", list[int]]]:
        """Yield the signature of each element of a foreach operator, with the slots of its inputs."""
        count = self._count_foreach_elements()
        for index in range(count):
            element_arguments = {
                k: v[index : index + 1] if isinstance(v, list) and len(v) == count else v
                for k, v in self.arguments.items()
            }
            slots: list[int] = []
            text = json.dumps({name: _renumber_tensor_slots(value, slots) for name, value in element_arguments.items()})
            metadata_only_inputs = tuple(i for i, slot in enumerate(slots) if slot in self.metadata_only_inputs)
            yield parse_operator_signature(self.type, self.overload, "lane", text, metadata_only_inputs), slots


def _renumber_tensor_slots(value: Any, slots: list[int]) -> Any:
    if isinstance(value, list):
        return [_renumber_tensor_slots(item, slots) for item in value]
    if isinstance(value, dict) and "tensor" in value:
        slots.append(value["tensor"])
        return {"tensor": len(slots) - 1}
    return value


def _to_hashable(value: Any) -> Any:
    if isinstance(value, list):
        return _to_hashable(value[0]) if len(value) == 1 else tuple(map(_to_hashable, value))
    if isinstance(value, dict):
        return float(value["float"]) if value.get("float") in ("inf", "-inf") else "".join(map(str, value.values()))
    return value


@lru_cache(1 << 14)
def parse_operator_signature(
    type_name: str, overload: str | None, kind: str, arguments: str, metadata_only_inputs: tuple[int, ...]
) -> OperatorSignature:
    return OperatorSignature(type_name, overload, kind, json.loads(arguments), metadata_only_inputs)


def get_operator_signature(op: Op) -> OperatorSignature:
    return OperatorSignature(op.type, op.overload, op.kind, op.arguments, tuple(op.unread))


def _classify_finfo_constant(number: float) -> str | None:
    """Return which `finfo` constant `number` is, or None. Such an argument changes with the dtype."""
    if abs(number) >= DTYPES["float16"].max_value and (
        math.isinf(number) or _is_finfo_constant(abs(number), "max_value")
    ):
        return "lowest" if number < 0 else "largest"
    return next((name for name in ("epsilon", "smallest_normal") if _is_finfo_constant(number, name)), None)


def _is_finfo_constant(number: float, constant: str) -> bool:
    return any(number == getattr(DTYPES[name], constant) for name in ("float64", "float32", "bfloat16", "float16"))


def _are_arguments_equivalent(name: str, first: Any, second: Any, ndim: int, tolerance: float) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return all(_are_arguments_equivalent(name, *pair, ndim, tolerance) for pair in zip(first, second, strict=True))
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return bool(first == second)
    if name in _AXIS_ARGUMENTS:
        return first % ndim == second % ndim
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return math.isclose(first, second, rel_tol=tolerance) or (
        _classify_finfo_constant(first) or 0
    ) == _classify_finfo_constant(second)


def find_differing_arguments(
    reference: OperatorSignature, suspect: OperatorSignature, ndim: int, tolerance: float
) -> dict[str, tuple[Any, Any]]:
    """Return the reference and suspect value of each argument that differs. None represents the default value."""
    reference_attributes, suspect_attributes = reference.attributes, suspect.attributes
    if reference.key == suspect.key and (
        reference.type != suspect.type or reference_attributes.keys() == suspect_attributes.keys()
    ):
        return {}
    if (reference.type, reference.overload) != (suspect.type, suspect.overload) and len(reference_attributes) == len(
        suspect_attributes
    ):
        reference_attributes = dict(zip(suspect_attributes, reference_attributes.values(), strict=True))
    pairs = {
        name: (reference_attributes.get(name), suspect_attributes.get(name))
        for name in reference_attributes | suspect_attributes
    }
    return {
        name: pair
        for name, pair in pairs.items()
        if not _are_arguments_equivalent(name, *pair, max(ndim, 1), tolerance)
    }
