import jax
import numpy as np
import pytest
from histories import ENVS, LIMIT, history

from espjax import Transition, rollout
from espjax.replay import Buffer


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
