"""Convert MindSpore tensors and operator arguments to the recorder's types."""

import inspect
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from mindspore._c_expression import TensorPy
from mindspore.ops.auto_generate import gen_ops_prim

from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.formats.mindspore.parameter_roles import infer_parameter_role
from opscope.recording.dump_item_types import TensorSource

ADDRESS_KEY_PREFIX = "address"


def collect_tensors(value: Any) -> list[Any]:
    """Return the tensors in `value`, which may be a tensor or a nested list, tuple or dict."""
    if isinstance(value, TensorPy):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in collect_tensors(item)] if isinstance(value, list | tuple) else []


def to_numpy(tensor: Any) -> np.ndarray:
    """Return the elements of `tensor`, without a copy on the CPU. The array is viewed as opscope's dtype, because
    MindSpore has its own NumPy type for bfloat16.
    """
    values = TensorPy.asnumpy(tensor)
    if values.dtype.name not in DTYPES:
        raise DumpError(f"a tensor of type {tensor.dtype} cannot be read.")
    return values.view(DTYPES[values.dtype.name].numpy_dtype)


def to_tensor_source(tensor: Any) -> TensorSource:
    """Describe `tensor` lazily. A parameter is keyed by its name, as in a dump, and any other tensor by its address and
    shape.
    """
    load, parameter_info = partial(to_numpy, tensor), tensor.param_info
    if parameter_info is None:
        return TensorSource(load, key=(ADDRESS_KEY_PREFIX, tensor.data_ptr(), tensor.shape))
    return TensorSource(
        load,
        key=("parameter", parameter_info.name),
        name=parameter_info.name,
        role=infer_parameter_role(parameter_info.name, is_weight=True),
    )


@cache
def _get_argument_names(operator: str) -> list[str]:
    """Return the argument names of `operator`: those of its primitive's `__call__`, then those of its `__init__`."""
    primitive = getattr(gen_ops_prim, operator, None)
    methods = (primitive.__call__, primitive.__init__) if primitive else ()
    return [name for method in methods for name in list(inspect.signature(method).parameters)[1:]]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def extract_non_tensor_args_as_json(operator: str, arguments: Sequence[Any], primitive: Any = None) -> dict[str, Any]:
    """Return the non-tensor arguments of `operator` by name, as JSON values."""
    names = _get_argument_names(operator)
    if len(names) != len(arguments):
        names = [f"input_{slot}" for slot in range(len(arguments))]
    arguments_by_name = {
        name: primitive.attrs[name] for name in getattr(primitive, "init_attrs", ()) if name in primitive.attrs
    }
    arguments_by_name |= dict(zip(names, arguments, strict=True))
    return {name: _to_json_value(value) for name, value in arguments_by_name.items() if not collect_tensors(value)}
