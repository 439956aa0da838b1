"""Integrated gradients against closed forms and a float64 integrator."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ig_reference import random_layers, random_pairs, reference, relative_errors

from espjax.errors import InputError
from espjax.ops import piecewise
from espjax.ops.attribution import integrated_gradients
from espjax.ops.piecewise import relu_integrated_gradients

PAIRS = 150  # more than two blocks, and not a whole number of them
SHALLOW, USUAL, DEEP = (5, 32, 1), (5, 48, 32, 1), (5, 32, 24, 40, 1)

exact = jax.jit(relu_integrated_gradients)


def problem(sizes, length=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return random_layers(rng, sizes), *random_pairs(rng, PAIRS, sizes[0], length)


def errors_and_pieces(layers, preferred, other):
    theta, pieces = reference(layers, preferred, other)
    contributions = np.asarray(exact(layers, preferred, other)) * (preferred - other)
    return relative_errors(contributions, theta, preferred, other), pieces


@pytest.mark.parametrize("length", [1e-3, 0.1, 3.0])
@pytest.mark.parametrize("sizes", [(5, 1), SHALLOW, USUAL, DEEP])
def test_contributions_match_float64(sizes, length):
    errors, _ = errors_and_pieces(*problem(sizes, length))

    assert np.quantile(errors, 0.95) < 1e-6
    assert errors.max() < 1e-5


def test_near_ties_across_a_breakpoint_stay_accurate():
    # Each short path straddles the first unit's kink; plain float32 would misplace it by 1e-3.
    layers, middle, step = problem(USUAL)
    normal, bias = layers[0][0][:, 0], layers[0][1][0]
    middle = middle - np.outer(middle @ normal + bias, normal) / (normal @ normal)
    errors, pieces = errors_and_pieces(layers, middle + 1e-4 * step, middle - 2e-4 * step)

    assert np.median(pieces) == 2
    assert errors.max() < 1e-5


def test_a_zigzag_of_hundreds_of_pieces_is_walked_to_its_end():
    # Two layers each fold [0, 1] onto itself an odd number of times, so 0 stays 0 and 1 stays 1.
    layers, preferred, other = jax.tree.map(np.zeros_like, problem(DEEP))
    source = np.ones(1)
    for (weights, bias), folds in zip(layers, [31, 23, 1], strict=False):
        weights[: len(source), :folds], bias[:folds] = folds * source[:, None], -np.arange(folds)
        source = np.r_[1, 2 * (-1) ** np.arange(1, folds)]
    layers[-1][0][0] = preferred[0, 0] = 1

    assert reference(layers, preferred[:1], other[:1])[1] >= 31 * 23
    # Slopes of ±713 cancel to 1, and one piece missed would be an error of 1.
    assert exact(layers, preferred, other)[0, 0] == pytest.approx(1, abs=2e-3)


def test_units_that_switch_together_are_all_counted():
    # With no biases, every unit switches where the path passes through the origin.
    layers, preferred, _ = problem(DEEP)
    layers = [(weights, 0 * bias) for weights, bias in layers]
    sides = [reference(layers, end, 2 * end)[0] for end in (preferred, -preferred)]

    np.testing.assert_allclose(exact(layers, preferred, -preferred), sum(sides) / 2, atol=1e-5)
    np.testing.assert_allclose(exact(layers, preferred, 0 * preferred), sides[0], atol=1e-5)


@pytest.mark.parametrize("sizes", [SHALLOW, USUAL, DEEP])
def test_swapping_the_actions_gives_the_same_bits(sizes):
    layers, preferred, other = problem(sizes)
    other[::2, :2] = preferred[::2, :2]

    np.testing.assert_array_equal(exact(layers, preferred, other), exact(layers, other, preferred))


@pytest.mark.parametrize("sizes", [SHALLOW, USUAL, DEEP])
def test_equal_ends_give_the_gradient_there(sizes):
    layers, point, _ = problem(sizes)
    gradient, _ = reference(layers, point, point)

    np.testing.assert_allclose(exact(layers, point, point), gradient, atol=1e-6)


@pytest.mark.parametrize("sizes", [(5, 1), SHALLOW, USUAL, DEEP])
def test_an_end_that_is_not_finite_spoils_only_its_own_path(sizes):
    layers, preferred, other = problem(sizes)
    clean = exact(layers, preferred, other)
    preferred[0, 1], other[1, 0] = np.nan, np.inf
    theta = np.asarray(exact(layers, preferred, other))

    assert np.isnan(theta[:2]).all()
    np.testing.assert_allclose(theta[2:], clean[2:], atol=1e-6)


def test_a_diverged_network_gives_nan_and_not_zero():
    layers, preferred, other = problem(USUAL)
    layers[0][1][3] = np.nan

    assert np.isnan(exact(layers, preferred, other)).all()


def test_vmap_over_networks_and_pairs_matches_float64():
    problems = [problem(SHALLOW, seed=seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    over_pairs = jax.vmap(relu_integrated_gradients, (None, 0, 0))
    expected = [reference(*each)[0] for each in problems]

    np.testing.assert_allclose(jax.jit(jax.vmap(over_pairs))(*stacked), expected, atol=1e-6)


def test_long_paths_share_one_block_under_vmap(monkeypatch):
    blocks = []

    def record(layers, start, end):
        jax.debug.callback(lambda step: blocks.append(step.any()), end - start)
        return start

    monkeypatch.setattr(piecewise, "mean_gradients", record)
    layers, preferred, _ = problem((5, 9, 2, 1))
    other = preferred.copy()
    other[::10] *= -5
    jax.jit(jax.vmap(relu_integrated_gradients, (None, 0, 0)))(layers, preferred, other)
    jax.effects_barrier()

    assert blocks == [False, False, True]


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((2, 3, 5), (5,)), ((2, 1, 5), (3, 5)), ((0, 5), (0, 5))]
)
def test_leading_axes_broadcast(shapes):
    layers, ends = problem(SHALLOW)[0], [np.zeros(shape, np.float32) for shape in shapes]
    expected = np.broadcast_shapes(*shapes)

    assert jax.eval_shape(exact, layers, *ends).shape == expected
    assert jax.eval_shape(lambda *x: integrated_gradients(jnp.sum, *x), *ends).shape == expected


def test_quadrature_is_exact_for_a_polynomial():
    # ∂(x²y²)/∂x is cubic along the line, which two nodes integrate exactly.
    theta = jax.jit(lambda: integrated_gradients(lambda v: v.prod() ** 2, [2, 3], [0, 0], 2))()

    assert theta == pytest.approx([2 * 2 * 3**2 / 4, 2 * 2**2 * 3 / 4], rel=1e-6)


def test_quadrature_with_many_steps_matches_a_closed_form_either_way_round():
    preferred, other = random_pairs(np.random.default_rng(0), 1100, 3, length=1.0)
    integrate = jax.jit(lambda *ends: integrated_gradients(lambda v: jnp.exp(v).sum(), *ends, 2000))
    change = np.float64(preferred) - other
    theta = integrate(preferred, other)

    np.testing.assert_allclose(theta, np.exp(np.float64(other)) * np.expm1(change) / change, 1e-6)
    np.testing.assert_array_equal(theta, integrate(other, preferred))


@pytest.mark.parametrize("steps", [0, 2.5])
def test_steps_must_be_a_count(steps):
    with pytest.raises(InputError, match=f"steps={steps}"):
        integrated_gradients(jnp.sum, [1.0], [0.0], steps)


@pytest.mark.parametrize("shapes", [((5,), (4,)), ((5,), (1,)), ((2, 5), (3, 5)), ((), ())])
def test_ends_of_different_shapes_are_refused(shapes):
    with pytest.raises(InputError, match="preferred has shape"):
        integrated_gradients(jnp.sum, *map(np.zeros, shapes))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((5,), "layers is empty"), ((4, 8, 1), r"layers\[0\]"), ((5, 8, 2), r"layers\[1\]")],
)
def test_layers_that_do_not_lead_from_the_features_to_one_output_are_refused(sizes, message):
    layers = [(np.ones(shape), np.ones(shape[1])) for shape in itertools.pairwise(sizes)]
    with pytest.raises(InputError, match=message):
        relu_integrated_gradients(layers, np.ones(5), np.zeros(5))
