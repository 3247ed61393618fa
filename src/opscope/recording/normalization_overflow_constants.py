"""PyTorch's fused normalizations, whose sum of squares can overflow with no Inf in any input or output."""

import math

from opscope.dtypes import DTYPES

MAX_SQUARABLE_MAGNITUDE = math.sqrt(DTYPES["float32"].max_value)
"""These kernels accumulate every type but float64 in float32."""

INVERSE_DEVIATION_SLOTS: dict[str, int | None] = {
    "aten.native_layer_norm": 2,
    "aten.native_group_norm": 2,
    "aten.native_batch_norm": 2,
    "aten._native_batch_norm_legit": 2,
    "aten.cudnn_batch_norm": 2,
    "aten._fused_rms_norm": 1,
    # Under inference mode the composite operators are recorded, and return only the result.
    "aten.layer_norm": None,
    "aten.group_norm": None,
    "aten.rms_norm": None,
    "aten.cosine_similarity": None,
}
"""For each operator type, the output slot of the reciprocal standard deviation, which is 0 only after an overflow."""
