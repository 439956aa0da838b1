"""The state of a game, and what follows from it: each player's view, and the result."""

import flax.struct
import jax
import jax.numpy as jnp
from gymnax.environments import environment

from espjax.envs.tug_of_war import combat, purchases, rules


@flax.struct.dataclass
class State(environment.EnvState):
    """A game between two waves. `time` counts the waves played."""

    minerals: jax.Array  # [sides]
    buildings: jax.Array  # [sides, lanes, kinds]
    pylons: jax.Array  # [sides]
    battle: combat.Battle  # the units, and the bases' health
    member: jax.Array  # [], which of several opponents plays this game

    def observation(self, side: int) -> jax.Array:
        """What a player sees: [68]. Both views have one layout, so a policy can play either side.

        Args:
            side: 0 for the agent, and 1 for its opponent.
        """
        order = slice(None, None, -1 if side else 1)
        own, enemy = combat.units_by_zone(self.battle.army)[order]
        view = rules.View(
            minerals=self.minerals[side],
            buildings=self.buildings[order],
            pylons=self.pylons[order],
            units=jnp.stack([own, enemy[:, ::-1]]),
            base_health=self.battle.base_health[order],
            wave=jnp.asarray(self.time + 1),
        )
        return rules.encode(view)

    @property
    def base_fell(self) -> jax.Array:
        return jnp.any(self.battle.base_health <= 0)

    @property
    def over(self) -> jax.Array:
        return self.base_fell | (self.time >= rules.WAVES)

    @property
    def losing_base(self) -> jax.Array:
        """[sides, lanes]: 1 at the base that fell first, or else the weakest. Ties share the 1."""
        # Health ranks the standing bases. Fallen ones have none, and rank by how long they stood.
        strength = self.battle.base_health + self.battle.base_seconds
        weakest = strength == strength.min()
        return weakest / weakest.sum()

    @property
    def reward(self) -> jax.Array:
        """1 for a win, 0.5 for a draw, 0 for a loss or a game that goes on."""
        own, enemy = self.losing_base.max(axis=1) > 0
        return jnp.where(self.over & enemy, jnp.where(own, 0.5, 1.0), 0.0).astype(jnp.float32)


def new_game(member: jax.Array) -> State:
    """An empty board."""
    kinds = len(rules.KINDS)
    army = combat.recruits(jnp.zeros((kinds, combat.AGES, 2, 2)))
    return State(
        time=jnp.int32(0),
        minerals=jnp.full(2, rules.STARTING_MINERALS, jnp.int32),
        buildings=jnp.zeros((2, 2, kinds), jnp.int32),
        pylons=jnp.zeros(2, jnp.int32),
        battle=combat.begin(army, jnp.full((2, 2), rules.BASE_HEALTH, jnp.float32)),
        member=member,
    )


def advance(state: State, actions: jax.Array, luck: jax.Array) -> State:
    """Both sides buy at once (`actions` is [sides]), are paid, and fight a wave."""
    bought = jax.vmap(purchases.purchase)(state.minerals, state.pylons, actions)
    buildings, pylons = state.buildings + bought.buildings, state.pylons + bought.pylons
    minerals = state.minerals - bought.cost + rules.income(pylons)
    return State(
        time=state.time + 1,
        minerals=jnp.minimum(minerals, rules.MAX_MINERALS),
        buildings=buildings,
        pylons=pylons,
        battle=combat.play_wave(state.battle, buildings, luck),
        member=state.member,
    )
