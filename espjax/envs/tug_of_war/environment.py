"""The game as a gymnax environment: the agent is side 0, and `Params` says who is side 1."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, ClassVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from espjax import errors
from espjax._jax.bit_width import in_32_bits
from espjax.envs.features import FeatureSets
from espjax.envs.tug_of_war import features, game, opponents, purchases, rules
from espjax.envs.tug_of_war.game import State
from espjax.types import PyTree, Scalar

Policy = Callable[[PyTree, jax.Array, jax.Array], jax.Array]  # weights, key, observation -> action
_OPPONENTS = (*opponents.PLAYERS, "mixed", "pool")


@flax.struct.dataclass
class Pool:
    """The weights of several opponents that share one policy function."""

    weights: PyTree  # each leaf [members, ...]
    checksum: int  # a run folder records it, so that it never resumes against other weights


@flax.struct.dataclass
class Params(environment.EnvParams):
    """Who the opponent is, and how much chance there is in a fight."""

    max_steps_in_episode: int = rules.WAVES  # the game ends after this wave at the latest
    luck: Scalar = 0.1  # [], each wave draws a side's strength against units from 1 ± luck
    opponent: str = flax.struct.field(pytree_node=False, default="random")  # a player's name
    policy: Policy | None = flax.struct.field(pytree_node=False, default=None)  # see `against`
    pool: Pool | None = None  # the weights of `policy`

    def __post_init__(self) -> None:
        if self.opponent not in _OPPONENTS:
            raise errors.unknown("env.opponent", self.opponent, _OPPONENTS)
        if self.opponent == "pool" and self.policy is None:
            raise errors.InputError(
                "env.opponent='pool' needs a policy and its weights; "
                "make the parameters with params.against(policy, pool)."
            )

    def against(self, policy: Policy, pool: PyTree) -> "Params":
        """Play `policy`, with one member of `pool` drawn for each game.

        A frozen agent is a pool of one. New weights of the same shapes do not recompile.

        Args:
            policy: `policy(weights, key, observation)` gives the action for one observation.
            pool: the members' weights, with every leaf [members, ...].
        """
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(pool)]
        sizes = {shape[0] if shape else 0 for shape in shapes}
        if len(sizes) != 1 or 0 in sizes:
            raise errors.InputError(
                f"The pool's leaves have shapes {shapes}; give all one leading axis of members, "
                "as jax.tree.map(lambda *leaves: jnp.stack(leaves), *members) does."
            )
        held = Pool(jax.tree.map(jnp.asarray, pool), _checksum(pool))
        return dataclasses.replace(self, opponent="pool", policy=policy, pool=held)

    @property
    def members(self) -> int:
        """How many opponents a new game draws from."""
        if self.opponent == "mixed":
            return len(opponents.PLAYERS)
        return len(jax.tree.leaves(self.pool)[0]) if self.opponent == "pool" else 1


class TugOfWar(environment.Environment[State, Params]):
    """Buy buildings whose units march down two lanes, and break a base before the enemy does."""

    action_names = purchases.ACTION_NAMES
    observation_names = rules.OBSERVATION_NAMES
    feature_sets: ClassVar[FeatureSets] = {
        "outcome": features.OUTCOME,
        "detailed": features.DETAILED,
    }
    legal_actions = staticmethod(purchases.legal_actions)
    afterstate = staticmethod(purchases.afterstate)

    @property
    def name(self) -> str:
        return "TugOfWar-v0"

    @property
    def default_params(self) -> Params:
        return Params()

    @property
    def num_actions(self) -> int:
        return len(self.action_names)

    def action_space(self, params: Params | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: Params | None = None) -> spaces.Box:
        return spaces.Box(0.0, jnp.inf, (len(self.observation_names),))

    @in_32_bits
    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        member = jax.random.randint(key, (), 0, params.members) if params.members > 1 else 0
        state = game.new_game(jnp.int32(member))
        return self.get_obs(state), state

    @in_32_bits
    def step_env(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[jax.Array, State, jax.Array, jax.Array, dict[str, jax.Array]]:
        opponent_key, luck_key = jax.random.split(key)
        actions = jnp.array([action, _opponent_action(opponent_key, state, params)], jnp.int32)
        luck = 1 + params.luck * jax.random.uniform(luck_key, (2, 2), jnp.float32, -1, 1)
        state = game.advance(state, actions, luck)
        return self.get_obs(state), state, state.reward, state.over, {}

    def get_obs(self, state: State, params: Params | None = None, key: Any = None) -> jax.Array:
        return state.observation(side=0)

    def is_terminated(self, state: State, params: Params) -> jax.Array:
        return state.over


def _opponent_action(key: jax.Array, state: State, params: Params) -> jax.Array:
    observation = state.observation(side=1)
    if params.opponent == "mixed":
        return jax.lax.switch(state.member, list(opponents.PLAYERS.values()), key, observation)
    if params.policy is None or params.pool is None or params.opponent != "pool":
        return opponents.PLAYERS[params.opponent](key, observation)
    # A constant index lets a batch of games share a lone member's weights instead of copying them.
    member = state.member if params.members > 1 else 0
    weights = jax.tree.map(lambda leaf: leaf[member], params.pool.weights)
    return params.policy(weights, key, observation)


def _checksum(weights: PyTree) -> int:
    """A checksum of 31 bits, which fits a traced int32.

    Traced weights are left out. They come from self-play, and no folder records them.
    """
    known = (leaf for leaf in jax.tree.leaves(weights) if not isinstance(leaf, jax.core.Tracer))
    return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in known)) >> 1
