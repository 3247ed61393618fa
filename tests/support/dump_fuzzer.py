"""Corrupt a file's bytes, and check that a reader returns a result or raises DumpError, within a memory limit."""

import contextlib
import tracemalloc

import numpy as np
from hypothesis import strategies as st

from opscope.errors import DumpError
from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.formats.importer.directory_listing import list_files
from opscope.recording.dump_item_types import DumpedOperator, TensorSource

_MAX_PEAK_BYTES = 32 << 20
_EXTREME_FIELD_VALUES = [bytes([byte]) * width for byte in (0, 0x7F, 0xFF) for width in (1, 4, 8)] + [
    b"9" * 12,
    b"\x01\0\0\x40",
]


@st.composite
def draw_corrupted_bytes(draw, data, header_size=None):
    """Draw `data` truncated, or with a few bit flips and extreme field values in its first `header_size` bytes."""
    if draw(st.integers(0, 4)) == 0:
        return data[: draw(st.integers(0, len(data) - 1))]
    corrupted, random = bytearray(data), draw(st.randoms(use_true_random=False))
    for _ in range(draw(st.integers(1, 3))):
        offset = random.randrange(min(header_size or len(data), len(data)))
        replacement = (
            draw(st.sampled_from(_EXTREME_FIELD_VALUES))
            if draw(st.booleans())
            else bytes([data[offset] ^ 1 << random.randrange(8)])
        )
        corrupted[offset : offset + len(replacement)] = replacement[: len(data) - offset]
    return bytes(corrupted)


@contextlib.contextmanager
def assert_fails_safely():
    """Allow only DumpError in the block, and assert that its peak memory stays below `_MAX_PEAK_BYTES`."""
    tracemalloc.start()
    try:
        with contextlib.suppress(DumpError):
            yield
        assert tracemalloc.get_traced_memory()[1] < _MAX_PEAK_BYTES
    finally:
        tracemalloc.stop()


def load_arrays(item):
    if isinstance(item, DumpedOperator | TensorSource):
        sources = [item] if isinstance(item, TensorSource) else [*item.inputs, *item.outputs]
        return [np.array(source.load()) for source in sources if source.load]
    return item.values


def read_all_arrays(reader, path, **options):
    """Return every array that `reader` reads from `path`, without the cost of creating a run."""
    dump = reader.read_dump(path, list_files(path), ImportOptions(**options))
    steps = [step for rank_steps in dump.ranks.values() for step in rank_steps] if dump else []
    return [values for step in steps for item in step.items for values in load_arrays(item)]


def are_arrays_identical(left, right):
    return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())
