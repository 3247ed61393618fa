"""The layout of a scan record, and the constants of the hash and the sketch. All of this is part of the run format."""

import numpy as np

BLOCK_LENGTH = 1024
SKETCH_BUCKETS = 64
MASK_BUCKETS = 16
KEY_WINDOW_COUNT = 64
KEY_WINDOW_STEP = 16

MASK_THRESHOLD = 2.0**96
MASK_THRESHOLD_FLOAT16 = 63488.0
"""An element of at least this magnitude is a mask value: its position is sketched instead of its value."""

STATISTIC_FIELDS = ("min", "max", "mean", "std", "mean_abs", "l2", "sketch_norm")
COUNT_FIELDS = ("nan", "pos_inf", "neg_inf", "zeros", "negatives", "near_limit")

SCAN_RECORD_DTYPE = np.dtype(
    [(name, "<f8") for name in STATISTIC_FIELDS]
    + [(name, "<i8") for name in COUNT_FIELDS]
    + [("hash", "<u8"), ("sketch", "<f4", SKETCH_BUCKETS), ("mask_sketch", "<f4", MASK_BUCKETS)]
)


def compute_splitmix64(index):  # type: ignore[no-untyped-def]  # NumPy runs it on arrays, Numba on scalars
    """Return output number `index` of the SplitMix64 generator seeded with 0."""
    bits = (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


_RANDOM_BITS = compute_splitmix64(
    np.arange(BLOCK_LENGTH + KEY_WINDOW_COUNT * KEY_WINDOW_STEP, dtype=np.uint64) + np.uint64(1 << 63)
)
HASH_KEYS = (_RANDOM_BITS | np.uint64(1)).astype(np.uint32)
SKETCH_SIGNS = np.where(_RANDOM_BITS >> np.uint64(63), -1, 1).astype(np.float32)
