"""The element types of the run format. Adapters map their dtypes to this table, which defines ranges and tolerances."""

import importlib
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int
    component_name: str
    """The dtype of one scanned component: that of the real part for a complex type, otherwise `name`."""
    max_value: float
    epsilon: float = 0.0
    smallest_normal: float = 1.0

    @property
    def is_float(self) -> bool:
        return self.epsilon > 0

    @property
    def component_count(self) -> int:
        return 1 if self.component_name == self.name else 2

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        if self.name == "complex32":
            return np.dtype([("real", "float16"), ("imag", "float16")])
        # Importing ml_dtypes takes almost a second, so import it only for the types that need it.
        is_builtin = not self.name.startswith(("bfloat", "float8"))
        return np.dtype(self.name if is_builtin else getattr(importlib.import_module("ml_dtypes"), self.name))


def _create_float_dtype(name: str, itemsize: int, max_value: float, mantissa_bits: int, min_exponent: int) -> DType:
    return DType(name, itemsize, name, max_value, 2.0**-mantissa_bits, 2.0**min_exponent)


_REAL_DTYPES = {
    dtype.name: dtype
    for dtype in (
        _create_float_dtype("float64", 8, 1.7976931348623157e308, 52, -1022),
        _create_float_dtype("float32", 4, 3.4028234663852886e38, 23, -126),
        _create_float_dtype("bfloat16", 2, 3.3895313892515355e38, 7, -126),
        _create_float_dtype("float16", 2, 65504.0, 10, -14),
        _create_float_dtype("float8_e4m3fn", 1, 448.0, 3, -6),
        _create_float_dtype("float8_e4m3fnuz", 1, 240.0, 3, -7),
        _create_float_dtype("float8_e5m2", 1, 57344.0, 2, -14),
        _create_float_dtype("float8_e5m2fnuz", 1, 57344.0, 2, -15),
        _create_float_dtype("float8_e8m0fnu", 1, 2.0**127, 0, -127),
        DType("bool", 1, "bool", 1.0),
        *(DType(f"int{bits}", bits // 8, f"int{bits}", 2.0 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)),
        *(DType(f"uint{bits}", bits // 8, f"uint{bits}", 2.0**bits - 1) for bits in (8, 16, 32, 64)),
    )
}

DTYPES = _REAL_DTYPES | {
    f"complex{2 * bits}": replace(_REAL_DTYPES[f"float{bits}"], name=f"complex{2 * bits}", itemsize=bits // 4)
    for bits in (16, 32, 64)
}

LOW_PRECISION_DTYPES = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
"""The dtypes for which `opscope check` and the viewer report the risk of overflow and underflow."""


@cache  # NumPy recomputes `dtype.name` in Python on every access.
def _convert_numpy_to_opscope_dtype(dtype: np.dtype) -> DType:
    return DTYPES["complex32" if dtype.names else dtype.name]


def get_array_dtype(values: np.ndarray) -> DType:
    return _convert_numpy_to_opscope_dtype(values.dtype)
