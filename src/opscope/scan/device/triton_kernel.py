"""The scan as a Triton kernel. Each program reduces a range of blocks to one row, without synchronizing with the
others.

A thread loads vectors of contiguous elements, four at a time where they are aligned, and keeps each total in one
register. Only the 64 sketch sums move between threads after each block, to apply the block's rotation.

Sums need a unit and a pivot that fit the data. Both are estimated from the first block. The range is read again only if
the estimate is poor, or if it has elements beyond the mask threshold.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
# Triton reads annotations as types of its own.

import triton
import triton.language as tl

from opscope.scan import record_format
from opscope.scan.device import partial_result_layout

_BLOCK_LENGTH, _SKETCH_BUCKETS = tl.constexpr(record_format.BLOCK_LENGTH), tl.constexpr(record_format.SKETCH_BUCKETS)
WARP_COUNT, MAX_AXES = 1, 4
_THREAD_COUNT = tl.constexpr(32 * WARP_COUNT)
# The elements that a pass selects: all, assuming full blocks below the mask threshold; those below it; those beyond it.
_FAST_PATH, _REGULAR_ONLY, _MASKS_ONLY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _compute_splitmix64(index):
    bits = (index.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _load_strided_block_with_mask(
    source, block, MODE: tl.constexpr, RANK: tl.constexpr, INDEX: tl.constexpr, VECTOR_LENGTH: tl.constexpr
):
    """Return the bits at each position of `block` (0 for padding), and whether the tensor has an element there.

    Both are one-dimensional, since Triton releases differ in how they distribute a two-dimensional load over threads.
    """
    elements, _, first_position, span, axes = source
    start, block_offsets = block * _BLOCK_LENGTH - first_position, tl.arange(0, _BLOCK_LENGTH)
    is_present = (block_offsets >= tl.maximum(-start, 0).to(tl.int32)) & (
        block_offsets < tl.minimum(span - start, _BLOCK_LENGTH).to(tl.int32)
    )
    if RANK == 0:
        pointers = elements + start + block_offsets
    else:
        remainder = start.to(INDEX) + (block_offsets // VECTOR_LENGTH * VECTOR_LENGTH).to(INDEX)
        offset = tl.zeros_like(remainder)
        for axis in tl.static_range(RANK):
            size, step, stride = axes[axis]
            index = remainder // step.to(INDEX)
            remainder -= index * step.to(INDEX)
            offset += index * stride.to(INDEX)
            is_present &= index < size.to(INDEX)
        is_present &= remainder == 0
        pointers = elements + offset + block_offsets % VECTOR_LENGTH
    if VECTOR_LENGTH > 1:
        pointers = tl.max_contiguous(
            tl.multiple_of(pointers, VECTOR_LENGTH * elements.dtype.element_ty.itemsize), VECTOR_LENGTH
        )
    return tl.load(pointers) if MODE == _FAST_PATH else tl.load(pointers, is_present, 0), is_present


@triton.jit
def _reshape_to_row_per_thread(values, VECTOR_LENGTH: tl.constexpr):
    """Reshape `values` to one row per thread, holding the elements that the thread loaded."""
    vectors = tl.reshape(values, [_BLOCK_LENGTH // _THREAD_COUNT // VECTOR_LENGTH, _THREAD_COUNT, VECTOR_LENGTH])
    return tl.reshape(tl.permute(vectors, [1, 0, 2]), [_THREAD_COUNT, _BLOCK_LENGTH // _THREAD_COUNT])


@triton.jit
def _compute_block_sketch(values, keys, block_seed):
    """Return the contribution of one block of `values` to a sketch."""
    word_type: tl.constexpr = tl.core.get_int_dtype(values.dtype.primitive_bitwidth, False)
    signs = keys.to(word_type) << (word_type.primitive_bitwidth - 1)
    signed = (values.to(word_type, bitcast=True) ^ signs).to(values.dtype, bitcast=True)
    sums = tl.sum(tl.reshape(signed, [_BLOCK_LENGTH // _SKETCH_BUCKETS, _SKETCH_BUCKETS]), 0)
    rotated_buckets = (tl.arange(0, _SKETCH_BUCKETS) - (block_seed >> 16).to(tl.int32)) & (_SKETCH_BUCKETS - 1)
    return tl.gather(sums, rotated_buckets, 0) * tl.where((block_seed >> 63) == 1, -1.0, 1.0)


@triton.jit
def _decode_elements(bits, table, TYPE: tl.constexpr, FLOAT: tl.constexpr):
    """Return the elements as floats, and as the 64-bit words that are hashed."""
    bit_width: tl.constexpr = bits.dtype.primitive_bitwidth
    words = bits.to(tl.core.get_int_dtype(bit_width, False), bitcast=True)
    if bit_width == 8:
        values = tl.load(table + record_format.HASH_KEYS.size + words.to(tl.int32)).to(tl.float32, bitcast=True)
    elif tl.bfloat16 == TYPE:
        values = (words.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(TYPE, bitcast=True).to(FLOAT)
    if bit_width == 64:
        words ^= words >> 32
    return values, words.to(tl.uint64)


@triton.jit
def _compute_power_of_two_and_inverse(max_abs):
    """Return a power of two near `max_abs` (1 for 0) and its exact inverse. Neither is subnormal."""
    bit_width: tl.constexpr = max_abs.dtype.primitive_bitwidth
    shift: tl.constexpr = max_abs.dtype.fp_mantissa_width
    bias: tl.constexpr = max_abs.dtype.exponent_bias
    exponent = (max_abs.to(tl.core.get_int_dtype(bit_width, False), bitcast=True) >> shift) & (2 * bias + 1)
    exponent = tl.where(max_abs == 0, bias, tl.minimum(tl.maximum(exponent, 1), 2 * bias - 1))
    unit, scale = exponent << shift, (2 * bias - exponent) << shift
    return unit.to(max_abs.dtype, bitcast=True), scale.to(max_abs.dtype, bitcast=True)


@triton.jit
def _reduce_blocks_to_statistics_row(
    source, output_row, block, end, unit, scale, pivot, MODE: tl.constexpr, CONFIG: tl.constexpr
):
    """Read the blocks from `block` to `end` once, and write the fields of `output_row` that belong to `MODE`."""
    TYPE: tl.constexpr = CONFIG[0]
    MASK_THRESHOLD: tl.constexpr = CONFIG[1]
    FLOAT: tl.constexpr = output_row.dtype.element_ty
    VECTOR_LENGTH: tl.constexpr = CONFIG[4]
    table, buckets = source[1], tl.arange(0, _SKETCH_BUCKETS)
    zero = tl.zeros([_THREAD_COUNT], FLOAT)
    thread_min, thread_max = zero + float("inf"), zero - float("inf")
    deviation_sum, squared_deviation_sum, abs_sum = zero, zero, zero
    # Counted in floats, since a GPU has half as many integer units as float units.
    zeros, negatives, nan, pos_inf, neg_inf = zero, zero, zero, zero, zero
    count, max_finite_abs = tl.zeros([_THREAD_COUNT], tl.int32), zero
    sketch, mask_sketch, hash_sum = (
        tl.zeros([_SKETCH_BUCKETS], FLOAT),
        tl.zeros([_SKETCH_BUCKETS], FLOAT),
        tl.zeros([_THREAD_COUNT], tl.uint64),
    )
    while block < end:
        bits, is_present = _load_strided_block_with_mask(source, block, MODE, CONFIG[2], CONFIG[3], VECTOR_LENGTH)
        flat_values, words = _decode_elements(bits, table, TYPE, FLOAT)
        values = _reshape_to_row_per_thread(flat_values, VECTOR_LENGTH)
        abs_values = tl.abs(values)
        if MODE == _FAST_PATH:
            is_selected = tl.full(values.shape, True, tl.int1)
        elif MODE == _REGULAR_ONLY:
            is_selected = _reshape_to_row_per_thread(is_present, VECTOR_LENGTH) & (abs_values < MASK_THRESHOLD)
        else:
            is_selected = (abs_values >= MASK_THRESHOLD) & (abs_values < float("inf"))
        selected_values = tl.where(is_selected, values, 0.0)
        deviations = tl.where(is_selected, values * scale - pivot, 0.0)
        count += tl.sum(is_selected.to(tl.int32), 1)
        thread_min = tl.minimum(thread_min, tl.min(tl.where(is_selected, values, float("inf")), 1))
        thread_max = tl.maximum(thread_max, tl.max(tl.where(is_selected, values, float("-inf")), 1))
        deviation_sum += tl.sum(deviations, 1)
        squared_deviation_sum += tl.sum(deviations * deviations, 1)
        abs_sum += tl.sum(tl.abs(selected_values) * scale, 1)
        zeros += tl.sum((is_selected & (values == 0)).to(FLOAT), 1)
        negatives += tl.sum((selected_values < 0).to(FLOAT), 1)
        if MODE != _MASKS_ONLY:
            block_seed = _compute_splitmix64(block)
            key_window = (
                table
                + ((block_seed >> 8) % record_format.KEY_WINDOW_COUNT).to(tl.int32) * record_format.KEY_WINDOW_STEP
            )
            keys = tl.max_contiguous(
                tl.multiple_of(key_window + tl.arange(0, _BLOCK_LENGTH), 4 * VECTOR_LENGTH), VECTOR_LENGTH
            )
            keys = tl.load(keys).to(tl.uint32, bitcast=True)
            hash_sum += tl.sum(_reshape_to_row_per_thread(words * (keys | 1).to(tl.uint64), VECTOR_LENGTH), 1) * (
                block_seed | 1
            )
            is_below = True if MODE == _FAST_PATH else tl.abs(flat_values) < MASK_THRESHOLD
            sketch += _compute_block_sketch(tl.where(is_below, flat_values, 0.0), keys, block_seed)
        if MODE == _REGULAR_ONLY:
            mask_codes = tl.where(
                flat_values != flat_values, 3.0, tl.where(is_below, 0.0, tl.where(flat_values < 0, -1.0, 1.0))
            )
            mask_sketch += _compute_block_sketch(mask_codes, keys, block_seed)
            nan += tl.sum((values != values).to(FLOAT), 1)
            pos_inf += tl.sum((values == float("inf")).to(FLOAT), 1)
            neg_inf += tl.sum((values == float("-inf")).to(FLOAT), 1)
            max_finite_abs = tl.maximum(max_finite_abs, tl.max(tl.where(abs_values < float("inf"), abs_values, 0.0), 1))
        block += 1

    selected_count, minimum, maximum = tl.sum(count).to(FLOAT), tl.min(thread_min), tl.max(thread_max)
    sums = tl.sum(deviation_sum), tl.sum(squared_deviation_sum), tl.sum(abs_sum)
    group = selected_count, minimum, maximum, unit, pivot, sums[0], sums[1], sums[2], tl.sum(zeros), tl.sum(negatives)
    for field in tl.static_range(len(group)):
        tl.store(
            output_row
            + (partial_result_layout.MASK_GROUP if MODE == _MASKS_ONLY else partial_result_layout.REGULAR_GROUP)
            + field,
            group[field],
        )
    max_abs = tl.where(selected_count > 0, tl.maximum(tl.abs(minimum), tl.abs(maximum)), 0.0)
    has_other_elements = False
    if MODE != _MASKS_ONLY:
        hash_word_indices = tl.arange(0, 4)
        tl.store(
            output_row + partial_result_layout.HASH + hash_word_indices,
            ((tl.sum(hash_sum) >> (16 * hash_word_indices).to(tl.uint64)) & 0xFFFF).to(tl.int32),
        )
        tl.store(output_row + partial_result_layout.SKETCH + buckets, sketch)
    if MODE == _FAST_PATH:
        has_other_elements = (max_abs >= MASK_THRESHOLD) | (sums[2] != sums[2])
    if MODE == _REGULAR_ONLY:
        folded = tl.sum(
            tl.reshape(mask_sketch, [_SKETCH_BUCKETS // record_format.MASK_BUCKETS, record_format.MASK_BUCKETS]), 0
        )
        tl.store(output_row + partial_result_layout.MASK_SKETCH + tl.arange(0, record_format.MASK_BUCKETS), folded)
        tl.store(output_row + partial_result_layout.NAN, tl.sum(nan))
        tl.store(output_row + partial_result_layout.POS_INF, tl.sum(pos_inf))
        tl.store(output_row + partial_result_layout.NEG_INF, tl.sum(neg_inf))
        has_other_elements = tl.max(max_finite_abs) >= MASK_THRESHOLD
    return selected_count, minimum == maximum, max_abs, sums, has_other_elements


@triton.jit
def _rescan_until_scale_and_pivot_fit(source, output_row, begin, end, MODE: tl.constexpr, CONFIG: tl.constexpr):
    """Repeat passes until the unit and the pivot fit the data. Return whether there are elements that `MODE` does not
    select.
    """
    FLOAT: tl.constexpr = output_row.dtype.element_ty
    unit, scale = _compute_power_of_two_and_inverse(tl.full([], CONFIG[1] if MODE == _MASKS_ONLY else 1.0, FLOAT))
    pivot, stop = tl.full([], 0.0, FLOAT), begin + 1
    # At most four passes: the first block; all blocks; all with the corrected unit; all with the corrected pivot too.
    remaining_passes, has_other_elements = tl.full([], 4, tl.int32), tl.full([], False, tl.int1)
    while remaining_passes > 0:
        count, is_constant, max_abs, sums, pass_has_other_elements = _reduce_blocks_to_statistics_row(
            source, output_row, begin, stop, unit, scale, pivot, MODE, CONFIG
        )
        deviation_sum, squared_deviation_sum, abs_sum = sums
        has_other_elements |= pass_has_other_elements
        inverse_count = 1.0 / tl.maximum(count, 1.0)
        is_in_range = (max_abs == 0) | ((max_abs * scale > 2.0**-30) & (max_abs * scale < 2.0**40))
        is_centered = (deviation_sum * inverse_count * deviation_sum <= 0.9 * squared_deviation_sum) & (
            tl.abs(pivot) <= 4 * abs_sum * inverse_count
        )
        is_done = (stop == end) & is_in_range & (is_constant | is_centered)
        if MODE == _FAST_PATH:
            is_done |= has_other_elements
        remaining_passes, stop = tl.where(is_done, 0, remaining_passes - 1), end
        # A pivot only improves accuracy if most elements have the same sign.
        mean = pivot + deviation_sum * inverse_count
        is_one_sided = (tl.abs(mean) > 0.75 * abs_sum * inverse_count) & (tl.abs(mean * unit) < float("inf"))
        mean = tl.where(is_one_sided, mean * unit, 0.0)
        unit, scale = _compute_power_of_two_and_inverse(max_abs)
        pivot = mean * scale
        tl.debug_barrier()  # Other threads may write the same fields in the next pass.
    return has_other_elements


_RUNTIME_PARAMETERS = ["numbers", "table", "rows", "first", "span", "length", "blocks"]
_RUNTIME_PARAMETERS += [f"{field}{axis}" for axis in range(MAX_AXES) for field in ("size", "step", "stride")]


# Addresses are passed as integers, so that a launch needs no tensors. Only upper-case arguments cause a recompilation.
@triton.jit(do_not_specialize=_RUNTIME_PARAMETERS)
def scan_chunk(
    numbers: tl.int64,
    table: tl.int64,
    rows: tl.int64,
    first: tl.int64,
    span: tl.int64,
    length: tl.int64,
    blocks: tl.int64,
    size0: tl.int64,
    step0: tl.int64,
    stride0: tl.int64,
    size1: tl.int64,
    step1: tl.int64,
    stride1: tl.int64,
    size2: tl.int64,
    step2: tl.int64,
    stride2: tl.int64,
    size3: tl.int64,
    step3: tl.int64,
    stride3: tl.int64,
    TYPE: tl.constexpr,
    MASK_THRESHOLD: tl.constexpr,
    RANK: tl.constexpr,
    INDEX: tl.constexpr,
    VECTOR_LENGTH: tl.constexpr,
    FLOAT: tl.constexpr,
):
    """Reduce one chunk of `blocks` blocks to a row. Elements come in contiguous, aligned vectors of `VECTOR_LENGTH`."""
    CONFIG: tl.constexpr = (TYPE, MASK_THRESHOLD, RANK, INDEX, VECTOR_LENGTH)
    BITS: tl.constexpr = tl.core.get_int_dtype(TYPE.primitive_bitwidth, True)
    axes = (size0, step0, stride0), (size1, step1, stride1), (size2, step2, stride2), (size3, step3, stride3)
    source = numbers.to(tl.pointer_type(BITS)), table.to(tl.pointer_type(tl.int32)), first, span, axes
    chunk_index, fields = tl.program_id(0).to(tl.int64), tl.arange(0, _SKETCH_BUCKETS)
    output_row = rows.to(tl.pointer_type(FLOAT)) + chunk_index * partial_result_layout.ROW_LENGTH
    tl.store(output_row + fields, 0.0, fields < partial_result_layout.SKETCH)
    tl.debug_barrier()
    begin = first // _BLOCK_LENGTH + chunk_index * blocks
    end = tl.minimum(begin + blocks, (first + span + _BLOCK_LENGTH - 1) // _BLOCK_LENGTH)
    needs_slow_path = (length < span) | (begin * _BLOCK_LENGTH < first) | (end * _BLOCK_LENGTH > first + span)
    if not needs_slow_path:
        needs_slow_path = _rescan_until_scale_and_pivot_fit(source, output_row, begin, end, _FAST_PATH, CONFIG)
    if needs_slow_path:  # noqa: SIM102 (`and` would run both sides)
        if _rescan_until_scale_and_pivot_fit(source, output_row, begin, end, _REGULAR_ONLY, CONFIG):
            _rescan_until_scale_and_pivot_fit(source, output_row, begin, end, _MASKS_ONLY, CONFIG)


@triton.jit(do_not_specialize=["source", "target", "size"])
def copy_bytes(source: tl.int64, target: tl.int64, size: tl.int64):
    """Copy `size` bytes from `source` to `target`, with one program per `_BLOCK_LENGTH` bytes."""
    offsets = tl.program_id(0) * _BLOCK_LENGTH + tl.arange(0, _BLOCK_LENGTH)
    data_bytes = tl.load(source.to(tl.pointer_type(tl.int8)) + offsets, offsets < size)
    tl.store(target.to(tl.pointer_type(tl.int8)) + offsets, data_bytes, offsets < size)
