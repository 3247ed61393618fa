"""Decode blocks of raw elements of any dtype to floats, hash their bits and add them to an accumulator."""

from typing import Any

import numpy as np

from opscope.scan import record_format, statistics_accumulator
from opscope.scan.numba_intrinsics import allocate_on_stack, as_pointer, jit_inline, jit_strict, prefetch_address
from opscope.scan.record_format import BLOCK_LENGTH, HASH_KEYS

# Types up to FLOAT32 are exact in float32; the rest need float64. The code of a float8 type is not listed here:
# it is the address of a table of its 256 values.
DTYPE_CODES = (
    *("bool", "uint8", "int8", "uint16", "int16", "bfloat16", "float16", "float32"),
    *("uint32", "int32", "uint64", "int64", "float64"),
)
BOOL, UINT8, INT8, UINT16, INT16, BFLOAT16, FLOAT16, FLOAT32, UINT32, INT32, UINT64, INT64, FLOAT64 = range(13)

_BLOCK_BYTES = 8 * BLOCK_LENGTH
_compute_splitmix64 = jit_strict(record_format.compute_splitmix64)


@jit_strict
def _hash_words(words: Any, element_count: int, block_seed: Any) -> Any:
    """Return the keyed hash of `element_count` unsigned `words`, with the keys that `block_seed` selects."""
    keys = as_pointer(
        np.int64(HASH_KEYS.ctypes.data) + 4 * statistics_accumulator.get_hash_key_table_offset(block_seed), np.uint32
    )
    total = np.uint64(0)
    for i in range(element_count):
        word = np.uint64(words[i])
        total += (word ^ (word >> np.uint64(32))) * np.uint64(keys[i])
    return total * (block_seed | np.uint64(1))


@jit_strict
def _hash_block(address: int, itemsize: int, element_count: int, block_seed: Any) -> Any:
    if itemsize == 4:
        return _hash_words(as_pointer(address, np.uint32), element_count, block_seed)
    if itemsize == 2:
        return _hash_words(as_pointer(address, np.uint16), element_count, block_seed)
    if itemsize == 8:
        return _hash_words(as_pointer(address, np.uint64), element_count, block_seed)
    return _hash_words(as_pointer(address, np.uint8), element_count, block_seed)


@jit_strict
def _copy_elements_with_cast(source: Any, destination: Any, element_count: int) -> None:
    for i in range(element_count):
        destination[i] = source[i]


@jit_strict
def _decode_float16(bits: int) -> Any:
    # Uses integer operations, since not every CPU has a float16 conversion instruction.
    magnitude_bits = np.int32(bits & 0x7FFF)
    normal_value = np.int32((magnitude_bits << 13) + (0x70000000 if magnitude_bits >= 0x7C00 else 0x38000000)).view(
        np.float32
    )
    value = np.float32(magnitude_bits) * np.float32(2.0**-24) if magnitude_bits < 0x400 else normal_value
    return -value if bits & 0x8000 else value


@jit_strict
def _decode_to_float32(address: int, dtype_code: int, element_count: int, destination: Any) -> None:
    """Decode `element_count` elements at `address` into `destination`, and pad it with zeros to a whole block."""
    data_bytes, words16 = as_pointer(address, np.uint8), as_pointer(address, np.uint16)
    if dtype_code == FLOAT32:
        _copy_elements_with_cast(as_pointer(address, np.float32), destination, element_count)
    elif dtype_code == BFLOAT16:
        for i in range(element_count):
            destination[i] = np.uint32(np.uint32(words16[i]) << 16).view(np.float32)
    elif dtype_code == FLOAT16:
        for i in range(element_count):
            destination[i] = _decode_float16(words16[i])
    elif dtype_code == BOOL:
        for i in range(element_count):
            destination[i] = data_bytes[i] != 0
    elif dtype_code == UINT8:
        _copy_elements_with_cast(data_bytes, destination, element_count)
    elif dtype_code == INT8:
        _copy_elements_with_cast(as_pointer(address, np.int8), destination, element_count)
    elif dtype_code == UINT16:
        _copy_elements_with_cast(words16, destination, element_count)
    elif dtype_code == INT16:
        _copy_elements_with_cast(as_pointer(address, np.int16), destination, element_count)
    else:
        table = as_pointer(dtype_code, np.float32)
        for i in range(element_count):
            destination[i] = table[data_bytes[i]]
    for i in range(element_count, BLOCK_LENGTH):
        destination[i] = 0


@jit_strict
def _decode_to_float64(address: int, dtype_code: int, element_count: int, destination: Any) -> None:
    """Decode `element_count` elements at `address` into `destination`, and pad it with zeros to a whole block."""
    if dtype_code == FLOAT64:
        _copy_elements_with_cast(as_pointer(address, np.float64), destination, element_count)
    elif dtype_code == INT64:
        _copy_elements_with_cast(as_pointer(address, np.int64), destination, element_count)
    elif dtype_code == INT32:
        _copy_elements_with_cast(as_pointer(address, np.int32), destination, element_count)
    elif dtype_code == UINT64:
        _copy_elements_with_cast(as_pointer(address, np.uint64), destination, element_count)
    else:
        _copy_elements_with_cast(as_pointer(address, np.uint32), destination, element_count)
    for i in range(element_count, BLOCK_LENGTH):
        destination[i] = 0


@jit_inline
def hash_and_accumulate_elements(
    accumulator_address: int, address: int, dtype_code: int, itemsize: int, first_position: int, length: int
) -> None:
    """Add `length` contiguous elements at `address` to the accumulator.

    `first_position`, a multiple of `BLOCK_LENGTH`, is the row-major position of the first element in its tensor.
    """
    float_buffer = allocate_on_stack(_BLOCK_BYTES)
    mask_threshold = record_format.MASK_THRESHOLD_FLOAT16 if dtype_code == FLOAT16 else record_format.MASK_THRESHOLD
    for start in range(0, length, BLOCK_LENGTH):
        element_count = min(BLOCK_LENGTH, length - start)
        block_address = address + start * itemsize
        block_seed = _compute_splitmix64(np.uint64((first_position + start) // BLOCK_LENGTH))
        as_pointer(accumulator_address + statistics_accumulator.COUNTS_OFFSET, np.uint64)[
            statistics_accumulator.HASH
        ] += _hash_block(block_address, itemsize, element_count, block_seed)
        if start + BLOCK_LENGTH < length:
            for cache_line_offset in range(0, BLOCK_LENGTH * itemsize, 64):
                prefetch_address(block_address + BLOCK_LENGTH * itemsize + cache_line_offset)
        if UINT32 <= dtype_code <= FLOAT64:
            _decode_to_float64(block_address, dtype_code, element_count, as_pointer(float_buffer, np.float64))
            statistics_accumulator.accumulate_block_statistics(
                accumulator_address, as_pointer(float_buffer, np.float64), element_count, block_seed, mask_threshold
            )
            continue
        if dtype_code != FLOAT32 or element_count < BLOCK_LENGTH:
            _decode_to_float32(block_address, dtype_code, element_count, as_pointer(float_buffer, np.float32))
            block_address = float_buffer
        statistics_accumulator.accumulate_block_statistics(
            accumulator_address, as_pointer(block_address, np.float32), element_count, block_seed, mask_threshold
        )
