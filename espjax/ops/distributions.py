"""The action distributions of a stochastic policy. Leading axes are a batch.

Args:
    key: a JAX random key.
    action: [...] if discrete, else [..., dimensions].
    other: a distribution of the same kind and shape.
"""

import math

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

_ILLEGAL = -1e9  # finite, so that 0 * log 0 is 0 and so is its gradient
_INSIDE = 1 - 1e-4
_LOG_TAU = math.log(2 * math.pi)


@flax.struct.dataclass
class Categorical:
    """A distribution over discrete actions."""

    logits: jax.Array  # [..., actions]

    @classmethod
    def masked(cls, logits: jax.Array, mask: jax.Array | None) -> "Categorical":
        """One that never takes an illegal action.

        Args:
            logits: [..., actions].
            mask: [..., actions], true where legal; or None.
        """
        return cls(logits if mask is None else jnp.where(mask, logits, _ILLEGAL))

    @property
    def log_probs(self) -> jax.Array:
        return jax.nn.log_softmax(self.logits)

    def sample(self, key: jax.Array) -> jax.Array:
        """A random action: [...]."""
        return jax.random.categorical(key, self.logits)

    def mode(self) -> jax.Array:
        """The likeliest action: [...]."""
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        """The log of an action's probability: [...]."""
        taken = jnp.arange(self.logits.shape[-1]) == action[..., None]
        return jnp.where(taken, jax.nn.log_softmax(self.logits), 0).sum(axis=-1)

    def entropy(self) -> jax.Array:
        """In nats: [...]."""
        logs = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(logs) * logs, axis=-1)

    def kl(self, other: "Categorical") -> jax.Array:
        """KL(self ‖ other)."""
        logs = jax.nn.log_softmax(self.logits)
        return jnp.sum(jnp.exp(logs) * (logs - jax.nn.log_softmax(other.logits)), axis=-1)


@flax.struct.dataclass
class Gaussian:
    """Independent normal dimensions."""

    mean: jax.Array  # [..., dimensions]
    log_std: jax.Array  # [..., dimensions]

    def sample(self, key: jax.Array) -> jax.Array:
        """A random action: [..., dimensions]."""
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        """The mean."""
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        """The log of an action's density: [...]."""
        score = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * (score**2 + _LOG_TAU) + self.log_std, axis=-1)

    def entropy(self) -> jax.Array:
        """In nats: [...]."""
        return jnp.sum(self.log_std + 0.5 * (1 + _LOG_TAU), axis=-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        score = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_ratio) + score**2) - log_ratio, axis=-1)


@flax.struct.dataclass
class Squashed:
    """tanh of a Gaussian, stretched from the unit range, -1 to 1, over that of the actions."""

    gaussian: Gaussian  # before the tanh
    low: tuple[float, ...] = flax.struct.field(pytree_node=False)  # each dimension's least action
    high: tuple[float, ...] = flax.struct.field(pytree_node=False)  # and its greatest

    def draw(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A differentiable sample in the unit range, and its log density there."""
        noise, log_std = jax.random.normal(key, self.gaussian.mean.shape), self.gaussian.log_std
        raw = self.gaussian.mean + jnp.exp(log_std) * noise
        log_prob = -jnp.sum(self._if_free(0.5 * (noise**2 + _LOG_TAU) + log_std), axis=-1)
        return self._if_free(jnp.tanh(raw)), log_prob - self._log_slope(raw)

    def sample(self, key: jax.Array) -> jax.Array:
        """A random action, in its own units: [..., dimensions]."""
        return self.from_unit(self.draw(key)[0])

    def mode(self) -> jax.Array:
        """The squashed mean, which is each dimension's median."""
        return self.from_unit(jnp.tanh(self.gaussian.mean))

    def log_prob(self, action: jax.Array) -> jax.Array:
        """In the actions' own units. One at a bound counts as just inside it."""
        raw = jnp.arctanh(jnp.clip(self.to_unit(action), -_INSIDE, _INSIDE))
        log_std = self.gaussian.log_std
        score = (raw - self.gaussian.mean) * jnp.exp(-log_std)
        each = 0.5 * (score**2 + _LOG_TAU) + log_std + jnp.log(self._reach)
        return -self._if_free(each).sum(axis=-1) - self._log_slope(raw)

    def to_unit(self, action: jax.Array) -> jax.Array:
        return self._if_free(jnp.clip((action - np.array(self.low, "f")) / self._reach - 1, -1, 1))

    def from_unit(self, unit: jax.Array) -> jax.Array:
        return jnp.minimum(
            np.array(self.low, "f") + self._reach * (unit + 1), np.array(self.high, "f")
        )

    @property
    def free(self) -> np.ndarray:
        """[dimensions], false where the bounds meet. Such a one is 0 in the unit range."""
        return np.less(self.low, self.high)

    @property
    def _reach(self) -> np.ndarray:
        return np.where(
            self.free, (np.array(self.high, "f") - np.array(self.low, "f")) / 2, np.float32(1)
        )

    def _if_free(self, values: jax.Array) -> jax.Array:
        return values if self.free.all() else jnp.where(self.free, values, 0)

    def _log_slope(self, raw: jax.Array) -> jax.Array:
        """Σ log(1 - tanh²), in a form that stays finite where tanh rounds to 1."""
        return 2 * jnp.sum(self._if_free(math.log(2) - raw - jax.nn.softplus(-2 * raw)), axis=-1)


Distribution = Categorical | Gaussian
"""The policy of a policy-gradient agent."""
