"""Agents' states as format 1 stored them go on learning as they then would have.

The fixture was written by version 0.1.0. For each agent below it holds the state after updates on
batches 0 to 2, of 100 planned, and the values of batch 4's observations after one on batch 3.
"""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from espjax import FeatureSpec, Spec, Transition, agents
from espjax.networks.statistics import Scale
from espjax.store.trees import from_arrays

SPEC = Spec((3,), 2, features=(FeatureSpec("a"), FeatureSpec("b")))
SMALL = {"hidden": (4,), "learning_rate": 0.05, "layer_norm": False}
WHOLE = {"epochs": 1, "minibatches": 1, "normalize_observations": True}


def in_plain_units(kind):
    """Format 1 did not divide its losses by the running size of the values."""
    return type(kind.__name__, (kind,), {"value_scale": lambda self, params: Scale()})


AGENTS = {
    "dqn": lambda: in_plain_units(agents.DQN)(
        **SMALL, standardize=True, target_period=2, max_grad_norm=1.0
    ),
    "lion": lambda: agents.DQN(**SMALL, optimizer=optax.lion),
    "esp": lambda: in_plain_units(agents.ESPDQN)(
        **SMALL, standardize=True, baseline_hidden=(3,), combiner_optimizer="rmsprop"
    ),
    "ppo": lambda: agents.PPO(**SMALL, **WHOLE),
    "trpo": lambda: agents.TRPO(**SMALL, **WHOLE),
    "reinforce": lambda: agents.Reinforce(**SMALL, optimizer="adamw"),
}


def batch_for(agent, seed):
    random = np.random.default_rng(seed)
    seen = np.float32(random.normal(size=(9, 2, 3)))
    ends = random.random((8, 2)) < 0.2
    step = seen[:-1], random.integers(2, size=(8, 2)), seen[1:, :, 0], seen[1:], ends, ends & False
    batch = Transition(*step, seen[1:, :, 1:])
    return batch if hasattr(agent, "policy") else jax.tree.map(lambda x: x[:, 0], batch)


@pytest.mark.parametrize("name", AGENTS)
def test_a_format_1_state_goes_on_as_it_would_have(name):
    with np.load(Path(__file__).parents[1] / "fixtures" / "format-1-states.npz") as stored:
        own = (path for path in stored if path.startswith(f"{name}/"))
        arrays = {path.partition("/")[2]: stored[path] for path in own}
        expected = stored[f"{name} after an update"]
    agent = AGENTS[name]()
    like = jax.eval_shape(lambda: agent.init(jax.random.key(0), SPEC))

    @jax.jit
    def values(state):
        after, seen = agent.update(state, batch_for(agent, 3))[0], batch_for(agent, 4).observation
        return agent.value(after, seen) if hasattr(agent, "policy") else agent.q_values(after, seen)

    np.testing.assert_allclose(values(from_arrays(arrays, like)), expected, rtol=1e-4, atol=1e-5)

    two = {path: np.stack([0 * array, array]) for path, array in arrays.items()}
    stacked = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((2, *leaf.shape), leaf.dtype), like)
    second = jax.tree.map(lambda array: array[1], from_arrays(two, stacked))
    np.testing.assert_allclose(values(second), expected, rtol=1e-4, atol=1e-5)
