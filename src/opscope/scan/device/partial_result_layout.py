"""The layout of the row of partial results that a device reports for one chunk of a tensor.

A row holds floats of one type: float32 if that represents the elements exactly, since not every device has float64.
"""

import numpy as np

from opscope.dtypes import DType
from opscope.scan import record_format

# A group is the finite elements on one side of the mask threshold. With x = element / UNIT and d = x - PIVOT,
# DEVIATION_SUM is the sum of d, SQUARED_DEVIATION_SUM the sum of d * d, and ABS_SUM the sum of |x|. UNIT is a power of
# two.
COUNT, MINIMUM, MAXIMUM, UNIT, PIVOT, DEVIATION_SUM, SQUARED_DEVIATION_SUM, ABS_SUM, ZEROS, NEGATIVES = range(10)
REGULAR_GROUP, MASK_GROUP = 0, 10
NAN, POS_INF, NEG_INF = range(20, 23)
HASH = 23
"""Four fields of 16 bits each, least significant first."""
MASK_SKETCH = HASH + 4
SKETCH = MASK_SKETCH + record_format.MASK_BUCKETS
ROW_LENGTH = SKETCH + record_format.SKETCH_BUCKETS


def get_accumulation_float_itemsize(component_dtype: DType) -> int:
    """Return the size in bytes of the floats in a row for elements of `component_dtype`."""
    return 4 if component_dtype.itemsize < 4 or component_dtype.name == "float32" else 8


def get_mask_threshold(component_dtype: DType) -> float:
    return record_format.MASK_THRESHOLD_FLOAT16 if component_dtype.name == "float16" else record_format.MASK_THRESHOLD


def build_hash_key_and_decode_table(component_dtype: DType) -> np.ndarray:
    """Return the kernel's int32 lookup table: the hash keys, each with its sketch sign in the lowest bit, which is
    constant in a key.

    For a one-byte dtype, its 256 decoded values follow as float32 bits.
    """
    keys = record_format.HASH_KEYS ^ (record_format.SKETCH_SIGNS > 0)
    if component_dtype.itemsize > 1:
        return keys.view(np.int32)
    byte_values = np.arange(256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        decoded_values = (
            byte_values != 0 if component_dtype.name == "bool" else byte_values.view(component_dtype.numpy_dtype)
        ).astype(np.float32)
    return np.concatenate([keys.view(np.int32), decoded_values.view(np.int32)])
