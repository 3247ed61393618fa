"""Property tests of row fingerprints and the nearest-row search."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.analysis.compare.alignment.row_fingerprints import compute_fingerprints, get_row_width, view_as_rows
from opscope.analysis.compare.alignment.row_index import RowIndex

SEEDS = st.integers(0, 2**32 - 1)


def make_rows(generator, row_count, width):
    return generator.standard_normal((row_count, width), np.float32)


@settings(max_examples=40)
@given(SEEDS, st.lists(st.integers(1, 60), min_size=1, max_size=4), st.sampled_from([8, 16, 40, 300]), st.booleans())
def test_noisy_rows_are_found_in_any_order(seed, row_counts, width, is_shuffled):
    generator = np.random.default_rng(seed)
    tensors = [make_rows(generator, row_count, width) for row_count in row_counts]
    locations = np.array([(owner, row) for owner, count in enumerate(row_counts) for row in range(count)])
    order = generator.permutation(len(locations)) if is_shuffled else np.arange(len(locations))
    queries = np.concatenate(tensors)[order] + 1e-3 * make_rows(generator, len(order), width)
    matches = RowIndex(list(map(compute_fingerprints, tensors))).match_rows(compute_fingerprints(queries), 0.05)
    np.testing.assert_array_equal(np.stack([matches.owners, matches.rows], 1), locations[order])
    assert 3e-4 < matches.compute_error() < 3e-3


@settings(max_examples=40)
@given(SEEDS, st.integers(1, 200), st.sampled_from([16, 64]))
def test_an_exhaustive_search_finds_exactly_the_rows_that_exist(seed, row_count, width):
    generator = np.random.default_rng(seed)
    rows, is_replaced = make_rows(generator, row_count, width), generator.random(row_count) < 0.5
    queries = np.where(is_replaced[:, None], make_rows(generator, row_count, width), rows)
    matches = RowIndex([compute_fingerprints(rows)]).match_rows(compute_fingerprints(queries), 0.05, is_exhaustive=True)
    np.testing.assert_array_equal(matches.owners < 0, is_replaced)
    np.testing.assert_allclose(matches.row_errors, is_replaced, atol=1e-5)


@pytest.mark.parametrize("mask_value", [-1e9, np.finfo(np.float32).min])
def test_masks_of_any_magnitude_match_at_the_same_indices_only(mask_value):
    rows, is_masked = make_rows(np.random.default_rng(0), 12, 12), ~np.tri(12, dtype=bool)
    index = RowIndex([compute_fingerprints(np.where(is_masked, -np.inf, rows))])
    assert index.match_rows(compute_fingerprints(np.where(is_masked, mask_value, rows)), 0.05).compute_error() < 1e-6
    assert index.match_rows(compute_fingerprints(np.where(is_masked, 0, rows)), 0.05).compute_error() > 0.5


def test_channels_first_rows_equal_channels_last_rows():
    images = make_rows(np.random.default_rng(0), 2 * 8, 3 * 5).reshape(2, 8, 3, 5)
    width = get_row_width(images.shape, "channels", is_per_weight=False)
    np.testing.assert_array_equal(view_as_rows(images, "channels", width), images.transpose(0, 2, 3, 1).reshape(-1, 8))
