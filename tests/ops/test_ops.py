import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from espjax import ops
from espjax._jax import keys
from espjax._jax.batches import pack, unpack
from espjax.networks.layers import Network, affine

RANDOM = np.random.default_rng(0)
KEY = keys.stream_key(0, keys.Stream.INIT)


def test_td_target_bootstraps_unless_terminated():
    terminated, next_value = np.array([False, True]), np.array([10.0, -np.inf])
    target = jax.jit(ops.td_target)(np.ones(2), 0.9, terminated, next_value)
    np.testing.assert_allclose(target, [10.0, 1.0])


def test_advantages_match_a_plain_loop_across_episode_ends():
    errors, done = RANDOM.normal(size=12), np.arange(12) % 5 == 3
    expected = np.zeros(12)
    for start in range(12):
        for time in range(start, 12):
            expected[start] += (0.9 * 0.8) ** (time - start) * errors[time]
            if done[time]:
                break
    found = jax.jit(ops.generalized_advantages)(errors, 0.9, 0.8, done)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_clipping_removes_only_the_gain_beyond_the_range():
    ratio, advantage = np.array([1.5, 1.5, 0.5, 0.5]), np.array([1.0, -1.0, 1.0, -1.0])
    found = jax.jit(ops.clipped_objective)(ratio, advantage, 0.2)
    np.testing.assert_allclose(found, [1.2, -1.5, 0.5, -0.8], rtol=1e-6)


def test_epsilon_greedy_splits_ties_and_never_takes_an_illegal_action():
    values = np.tile([1.0, 1.0, 0.0, -np.inf], (20_000, 1))
    shares = np.bincount(jax.jit(ops.epsilon_greedy)(KEY, values, 0.3), minlength=4) / 20_000
    np.testing.assert_allclose(shares[:3], [0.45, 0.45, 0.1], atol=0.012)
    assert shares[3] == 0


def test_distributions_match_scipy():
    first, second = RANDOM.normal(size=(2, 3)).astype(np.float32)

    @jax.jit
    def measure():
        choice, normal = ops.Categorical(first), ops.Gaussian(first, second)
        return (
            (choice.log_prob(jnp.array(1)), choice.entropy(), choice.kl(ops.Categorical(second))),
            (
                normal.log_prob(second),
                normal.entropy(),
                normal.kl(ops.Gaussian(0 * first, 0 * second)),
            ),
        )

    p, q = scipy.special.softmax(first), scipy.special.softmax(second)
    normal = scipy.stats.norm(first, np.exp(second))
    to_standard = -normal.entropy() + 0.5 * (np.log(2 * np.pi) + normal.moment(2))
    expected = [
        [np.log(p[1]), scipy.stats.entropy(p), scipy.stats.entropy(p, q)],
        [normal.logpdf(second).sum(), normal.entropy().sum(), to_standard.sum()],
    ]
    np.testing.assert_allclose(measure(), expected, rtol=1e-4)


def test_running_moments_equal_those_of_all_the_data():
    data = RANDOM.normal(3, 2, size=(50, 2))
    moments = jax.jit(lambda: ops.Moments.empty((2,)).add(data[:7]).add(data[7:]))()
    np.testing.assert_allclose([moments.mean, moments.variance], [data.mean(0), data.var(0)], 1e-5)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_map_where_equals_where(share):
    table, mask = RANDOM.normal(size=(6, 7)), RANDOM.random((6, 7)) < share
    fill = jax.jit(lambda t, m: ops.map_where(lambda i, j: t[i, j], m, jnp.zeros(m.shape), 4))
    np.testing.assert_allclose(fill(table, mask), np.where(mask, table, 0), rtol=1e-6)


def test_binary_images_survive_packing():
    images = RANDOM.random((3, 5, 7, 2)) < 0.5
    like = jax.ShapeDtypeStruct(images.shape[1:], bool)
    assert (jax.jit(lambda: unpack(pack(images), like))() == images).all()


@pytest.mark.parametrize("shape", [(5, 3, 20), (5, 20, 3), (3000, 30, 2)])
def test_affine_has_the_derivatives_of_the_plain_formula(shape):
    batch, inputs, outputs = shape
    point = tuple(RANDOM.normal(size=s) for s in [(batch, inputs), (inputs, outputs), (outputs,)])

    def derivatives(fn):
        gradient = jax.grad(lambda *point: jnp.sin(fn(*point)).mean(), (0, 1, 2))
        return jax.jit(lambda p: (*gradient(*p), jax.jvp(fn, p, p)[1]))(point)

    for found, plain in zip(
        derivatives(affine), derivatives(lambda x, w, b: x @ w + b), strict=True
    ):
        np.testing.assert_allclose(found, plain, atol=2e-5)


def test_the_torso_is_a_convolution():
    images, network = RANDOM.random((2, 5, 6, 3), np.float32), Network(4, (), channels=(7,))
    params = jax.jit(network.init)(KEY, images)
    convolution, head = params["params"]["convolution_0"], params["params"]["mlp"]["layer_0"]
    kernel = np.reshape(convolution["kernel"], (3, 3, 3, 7))
    maps = jax.lax.conv_general_dilated(
        images, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    hidden = np.maximum(np.add(maps, convolution["bias"]), 0).reshape(2, -1)
    expected = hidden @ np.asarray(head["kernel"]) + np.asarray(head["bias"])
    np.testing.assert_allclose(jax.jit(network.apply)(params, images), expected, atol=1e-5)


def test_philox_matches_the_generator_of_that_name_in_jax():
    key = jax.random.wrap_key_data(np.uint32([12345]), impl="philox2x32")
    words = jax.jit(keys.philox)(
        np.uint32(12345), np.zeros(9, "uint32"), np.arange(9, dtype="uint32")
    )
    assert (np.bitwise_xor(*words) == jax.random.bits(key, (9,))).all()


def test_the_portable_high_word_matches_wide_arithmetic():
    words, factor = np.uint32([0, 2**32 - 1, *RANDOM.integers(2**32, size=1000)]), 0xD256D193
    found = jax.jit(keys.high_word)(words, np.uint32(factor))
    assert (found == np.uint64(words) * np.uint64(factor) >> np.uint64(32)).all()


def test_derived_keys_are_distinct_and_their_draws_independent():
    def draws(seed, iteration):
        key = jax.random.fold_in(keys.stream_key(seed, keys.Stream.TRAIN), iteration)
        leaves = jax.vmap(lambda k: jax.random.split(k, 8))(jax.random.split(key)).ravel()
        return jax.random.key_data(leaves), jax.vmap(jax.random.uniform)(leaves)

    grid = jax.vmap(jax.vmap(draws, (None, 0)), (0, None))
    words, uniform = map(np.asarray, jax.jit(grid)(np.arange(64), np.arange(512)))
    assert len(np.unique(words.copy().view(np.uint64))) == uniform.size
    for axis in range(3):  # neighbouring seeds, iterations and environments
        first, second = np.delete(uniform, 0, axis).ravel(), np.delete(uniform, -1, axis).ravel()
        counts = np.histogram2d(first, second, 16, [[0, 1], [0, 1]])[0]
        assert scipy.stats.chisquare(counts.ravel()).pvalue > 1e-3


@pytest.mark.parametrize("count", [3, 500])
def test_best_is_the_first_highest_value(count):
    values = np.random.default_rng(0).integers(5, size=(20, count)).astype("f")
    values[values == 0], values[0] = -np.inf, -np.inf
    assert jax.jit(ops.best)(values).tolist() == values.argmax(axis=-1).tolist()
