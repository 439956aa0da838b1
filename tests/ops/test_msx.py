"""MSX and MSX− against a search of all subsets in exact arithmetic."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espjax.errors import InputError
from espjax.ops.sufficiency import msx, msx_minus

FEATURES = 6


def fewest_exceeding(sizes, threshold):
    """The smallest subset above the threshold; then the largest sum; then the lowest indices."""
    candidates = [index for index, size in enumerate(sizes) if size > 0]
    for count in range(1, len(candidates) + 1):
        best = max(itertools.combinations(candidates, count), key=lambda s: total(sizes, s))
        if total(sizes, best) > threshold:
            return list(best)
    return []


def total(sizes, subset):
    return sum(sizes[index] for index in subset)


def brute_force(row):
    reasons = [Fraction(float(value)) for value in row]
    drawbacks = [max(-value, 0) for value in reasons]
    members = fewest_exceeding(reasons, sum(drawbacks))
    if not members:
        return [], []
    without_one = max(total(reasons, members) - reasons[index] for index in members)
    everything = [index for index, size in enumerate(drawbacks) if size]
    return members, fewest_exceeding(drawbacks, without_one) or everything


def indices(mask):
    return np.flatnonzero(mask).tolist()


def both(row):
    row = np.asarray(row, np.float32)
    return indices(msx(row)), indices(msx_minus(row))


# Whole numbers tie exactly; tenths tie but for their rounding.
entries = st.one_of(
    st.integers(-3, 4),
    st.integers(-5, 5).map(lambda tenths: tenths / 10),
    st.floats(-100, 100).map(lambda value: round(value, 3)),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(entries, min_size=FEATURES, max_size=FEATURES))
def test_masks_equal_brute_force(row):
    assert both(row) == brute_force(np.float32(row))


def test_a_batch_full_of_ties_equals_brute_force_under_jit_and_vmap():
    rows = np.float32(np.random.default_rng(0).integers(-3, 5, (2, 200, FEATURES)))
    rows[1] /= 10
    masks = jax.jit(jax.vmap(lambda batch: (msx(batch), msx_minus(batch))))(rows)
    members, against = (np.reshape(mask, (-1, FEATURES)) for mask in masks)

    for row, *found in zip(rows.reshape(-1, FEATURES), members, against, strict=True):
        assert tuple(map(indices, found)) == brute_force(row)


@pytest.mark.parametrize(
    ("row", "members", "against"),
    [
        pytest.param([3, 1, -3, 0, 0, 0], [0, 1], [2], id="a draw does not suffice"),
        pytest.param([0, 2, 2, 2, -1, -2], [1, 2], [4, 5], id="ties go to the lower index"),
        pytest.param([1, 5, 0, 2, 0, 0], [1], [], id="no drawbacks"),
        pytest.param([5, 1, -1, -2, 0, 0], [0], [3], id="one reason suffices"),
        pytest.param([1e8, 1, -1e8, 0, 0, 0], [0, 1], [2], id="a lead below float32's step"),
        pytest.param([1, 2, -3, 0, 0, 0], [], [], id="equal values"),
        pytest.param([1, -3, 0, 0, 0, 0], [], [], id="not preferred"),
        pytest.param([0, 0, 0, 0, 0, -0.0], [], [], id="all zero"),
        pytest.param([5, np.nan, -1, 0, 0, 0], [], [], id="nan"),
        pytest.param([np.inf, 1, -1, 0, 0, 0], [], [], id="infinite"),
    ],
)
def test_worked_examples(row, members, against):
    assert both(row) == (members, against)


@pytest.mark.parametrize("contributions", [1.0, []])
def test_contributions_need_a_feature_axis(contributions):
    with pytest.raises(InputError, match="contributions has shape"):
        msx(contributions)
