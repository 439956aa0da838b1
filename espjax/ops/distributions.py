"""The two action distributions of a stochastic policy. Leading axes are a batch."""

import math

import flax.struct
import jax
import jax.numpy as jnp

_ILLEGAL = -1e9  # finite, so that 0 * log 0 is 0 and so is its gradient
_LOG_TAU = math.log(2 * math.pi)


@flax.struct.dataclass
class Categorical:
    logits: jax.Array  # [..., actions]

    @classmethod
    def masked(cls, logits: jax.Array, mask: jax.Array | None) -> "Categorical":
        return cls(logits if mask is None else jnp.where(mask, logits, _ILLEGAL))

    @property
    def log_probs(self) -> jax.Array:
        return jax.nn.log_softmax(self.logits)

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        taken = jnp.arange(self.logits.shape[-1]) == action[..., None]
        return jnp.where(taken, jax.nn.log_softmax(self.logits), 0).sum(axis=-1)

    def entropy(self) -> jax.Array:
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
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        score = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * (score**2 + _LOG_TAU) + self.log_std, axis=-1)

    def entropy(self) -> jax.Array:
        return jnp.sum(self.log_std + 0.5 * (1 + _LOG_TAU), axis=-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        score = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_ratio) + score**2) - log_ratio, axis=-1)


Distribution = Categorical | Gaussian
