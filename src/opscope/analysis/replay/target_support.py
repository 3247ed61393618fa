"""`supports`: test whether a target has a kernel for a descriptor by running it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from opscope.adapters import replay_dispatch
from opscope.analysis.describe.api import describe
from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.describe.descriptor_fields import Port
from opscope.analysis.replay.api import parse_replay_options
from opscope.analysis.replay.case_builder import build_replay_case_from_descriptor
from opscope.backend.operator_case import ExecutionConfig, UnsupportedCaseError
from opscope.backend.runtime_target import TORCH_TARGETS
from opscope.errors import TargetError, UsageError
from opscope.store.op_and_tensor import Op

if TYPE_CHECKING:
    from opscope.analysis.describe.api import DescriptorSource

_PROBED_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class Support:
    """Whether a target runs an operator, and in which dtypes."""

    type: str
    target: str
    supported: bool
    """Whether the target runs it with the descriptor's dtypes."""
    reason: str | None
    """The target's error message if `supported` is False."""
    dtypes: list[str]
    """The dtypes in which it runs when they replace its primary dtype: that of its first floating-point input, or else
    of its first input.
    """
    refused: dict[str, str]

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))


def _run_descriptor_and_get_error(descriptor: Descriptor, config: ExecutionConfig) -> str | None:
    """Run `descriptor` with `config`, and return the target's error message, or None on success."""
    try:
        replay_dispatch.run_case(build_replay_case_from_descriptor(descriptor, 0).case, config)
    except UnsupportedCaseError:
        raise
    except TargetError as error:
        return str(error)
    return None


def _replace_descriptor_input_dtype(descriptor: Descriptor, old_dtype: str | None, new_dtype: str) -> Descriptor:
    def replace_port_dtype(port: Port) -> Port:
        # Values that are converted between float and integer might round to a divisor of 0.
        keeps_values = ("float" in new_dtype) == ("float" in str(old_dtype))
        cleared_fields = {} if keeps_values else {"bounds": None, "value": None}
        return msgspec.structs.replace(port, dtype=new_dtype, **cleared_fields) if port.dtype == old_dtype else port

    replaced_ports = {
        field_name: list(map(replace_port_dtype, getattr(descriptor, field_name)))
        for field_name in ("inputs", "sources")
    }
    return msgspec.structs.replace(descriptor, **replaced_ports)


def supports(
    subject: "DescriptorSource", op: Op | int | None = None, *, on: str, device: Any = None, rank: int | None = None
) -> Support:
    """Test whether the target `on` runs a descriptor or an operator of a run, and in which dtypes."""
    descriptor, options = describe(subject, op, rank=rank), parse_replay_options(on, device, None)
    if not isinstance(descriptor, Descriptor) or options.target is None:
        raise UsageError("a support query is for one operator: pass its id after the run, and the target with --on")
    config = ExecutionConfig(
        options.target, options.device or ("cpu" if options.target.name in TORCH_TARGETS else None)
    )
    dtypes = [str(port.dtype) for port in descriptor.inputs if port.present]
    primary_dtype = next((dtype_name for dtype_name in dtypes if "float" in dtype_name), next(iter(dtypes), None))
    reason = _run_descriptor_and_get_error(descriptor, config)
    failure_reasons = {
        probed_dtype: reason
        if probed_dtype == primary_dtype
        else _run_descriptor_and_get_error(
            _replace_descriptor_input_dtype(descriptor, primary_dtype, probed_dtype), config
        )
        for probed_dtype in _PROBED_DTYPES
        if primary_dtype
    }
    refused = {dtype: failure_reason for dtype, failure_reason in failure_reasons.items() if failure_reason}
    return Support(
        descriptor.type,
        str(config),
        not reason,
        reason,
        [dtype_name for dtype_name in failure_reasons if dtype_name not in refused],
        refused,
    )
