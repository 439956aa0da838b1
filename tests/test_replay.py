import jax
import numpy as np
import pytest

from espjax import Transition, rollout
from espjax.replay import Buffer

ENVS, LIMIT = 3, 4


def history(steps):
    """Transitions [steps, envs] with unique images, from episodes that end both ways."""
    random, counter = np.random.default_rng(0), iter(range(1, 10**6))
    rows = []
    for _ in range(ENVS):
        image, time, column = next(counter), 0, []
        for _ in range(steps):
            time, final, terminated = time + 1, next(counter), random.random() < 0.15
            truncated = time == LIMIT and not terminated
            column.append((image, final, terminated, truncated))
            image, time = (next(counter), 0) if terminated or truncated else (final, time)
        rows.append(column)
    image, final, terminated, truncated = np.array(rows, np.int32).T
    image, final = (np.tile(x[..., None, None], (1, 1, 2, 2)) for x in (image, final))
    action = np.arange(steps * ENVS, dtype=np.int32).reshape(steps, ENVS)
    return Transition(image, action, np.float32(action) / 2, final, terminated > 0, truncated > 0)


@pytest.mark.parametrize("gap", [None, LIMIT])
@pytest.mark.parametrize("steps", [3, 47])
def test_samples_are_whole_recent_transitions(gap, steps):
    written = history(steps)

    @jax.jit
    def sample(written):
        empty = Buffer.empty(jax.tree.map(lambda x: x[0], written), 10 * ENVS, gap)
        add = lambda buffer, step: (buffer.add(*step), None)  # noqa: E731
        buffer = jax.lax.scan(add, empty, (np.arange(steps), written))[0]
        return buffer.sample(jax.random.key(0), steps, 1000)

    batch = jax.device_get(sample(written))
    assert set(batch.action) == set(written.action[-10:].ravel())
    truth = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[batch.action], written)
    for name in ("observation", "reward", "terminated", "truncated"):
        assert (getattr(batch, name) == getattr(truth, name)).all()
    assert (batch.next_observation == truth.next_observation)[~truth.terminated].all()


def test_the_tally_counts_whole_episodes_across_rollouts():
    steps = history(20)
    halves = [
        jax.tree.map(lambda x, part=part: x[part], steps) for part in (slice(9), 9, slice(10, 20))
    ]
    found = jax.jit(
        lambda a, b, c: rollout.EpisodeStats.empty(ENVS).add(a).add(b).add(c).report()[1]
    )(*halves)
    episodes = []
    for reward, done in zip(steps.reward.T, np.asarray(steps.done).T, strict=True):
        episodes += np.split(reward, np.flatnonzero(done) + 1)[:-1]
    expected = np.mean([[episode.sum(), len(episode)] for episode in episodes], axis=0)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_integers_come_back_exactly():
    wide = np.array([2**24 + 1, -(2**24) - 1, 2**31 - 1, -(2**31), 7], np.int32)
    flags, unsigned = np.zeros(5, bool), wide.astype(np.uint32)[:, None]
    batch = Transition(unsigned, wide, np.ones(5, np.float32), ~unsigned, flags, flags)
    stored = jax.jit(lambda batch: Buffer.empty(batch, 5).add(0, batch).get(np.arange(5), 1))(batch)
    assert jax.tree.all(jax.tree.map(np.array_equal, stored, batch))
