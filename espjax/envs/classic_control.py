"""Names and features for gymnax's classic control tasks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from espjax.envs.features import Feature, OfState, Step, delta, indicator, regions, terminal

_GRAVITY = 9.8


class _Variable(NamedTuple):
    """One of CartPole's four state variables, with the names of its features."""

    field: str
    name: str
    unit: str
    threshold: float  # from the ESP paper
    amount: str  # the name of its change, with {} for the side
    safety: str  # the name of its indicator, with {} for the side

    def changes(self) -> list[Feature]:
        """The change in how far it lies to each side of zero."""
        return [
            delta(self.amount.format(side), self._towards(sign), unit=self.unit)
            for side, sign in _SIDES.items()
        ]

    def safe_sides(self) -> list[Feature]:
        """The paper's indicators: +1 within the threshold on that side, -1 past it."""

        def safe(sign: int) -> OfState:
            return lambda state: self._towards(sign)(state) <= self.threshold

        return [
            indicator(self.safety.format(side), safe(sign), otherwise=-1.0)
            for side, sign in _SIDES.items()
        ]

    def _towards(self, sign: int) -> OfState:
        return lambda state: jnp.maximum(sign * getattr(state, self.field), 0)


_SIDES = {"right": 1, "left": -1}
_CART_POLE_VARIABLES = (
    _Variable("x", "cart position", "m", 1.0, "cart distance {} of centre", "cart not far {}"),
    _Variable("x_dot", "cart velocity", "m/s", 1.0, "cart speed to the {}", "cart not rushing {}"),
    _Variable("theta", "pole angle", "rad", 0.07, "pole lean to the {}", "pole not leaning far {}"),
    _Variable(
        "theta_dot", "pole spin", "rad/s", 0.7, "pole tipping to the {}", "pole not tipping fast {}"
    ),
)

# The deltas are the default, as good play keeps every indicator at +1 whichever action is taken.
_CART_POLE = {
    "delta": tuple(f for variable in _CART_POLE_VARIABLES for f in variable.changes()),
    "indicator": tuple(f for variable in _CART_POLE_VARIABLES for f in variable.safe_sides()),
}
# The other sets do not carry the reward. An ending does, since it costs all later steps.
_CART_POLE["falls"] = (terminal("falls"), *_CART_POLE["delta"])

_GOAL_DISCOUNT = 0.99  # so that a goal about a hundred steps away still counts


def _tip_height(state: Any) -> jax.Array:
    return -jnp.cos(state.joint_angle1) - jnp.cos(state.joint_angle1 + state.joint_angle2)


def _energy(state: Any, params: Any) -> jax.Array:
    """Acrobot's kinetic and potential energy, in joules."""
    length, upper, lower = params.link_length_1, params.link_com_pos_1, params.link_com_pos_2
    spins = state.velocity_1, state.velocity_1 + state.velocity_2
    rotation = params.link_moi * (spins[0] ** 2 + spins[1] ** 2) / 2
    elbow_speed, relative_speed = length * spins[0], lower * spins[1]
    coupling = elbow_speed * relative_speed * jnp.cos(state.joint_angle2)
    drops = jnp.cos(state.joint_angle1), jnp.cos(state.joint_angle1 + state.joint_angle2)
    upper_link = (upper * spins[0]) ** 2 / 2 - _GRAVITY * upper * drops[0]
    lower_link = (elbow_speed**2 + relative_speed**2) / 2 + coupling
    lower_link -= _GRAVITY * (length * drops[0] + lower * drops[1])
    return rotation + params.link_mass_1 * upper_link + params.link_mass_2 * lower_link


def _energy_gain(step: Step) -> jax.Array:
    return _energy(step.next_state, step.params) - _energy(step.state, step.params)


# The motor is too weak to lift the tip. All that it can do is pump energy in, or take it out.
_ACROBOT = (
    terminal("tip reaches the bar", discount=_GOAL_DISCOUNT),
    Feature("energy gained", lambda step: jnp.maximum(_energy_gain(step), 0), unit="J"),
    Feature("energy lost", lambda step: jnp.maximum(-_energy_gain(step), 0), unit="J"),
    delta("tip height", _tip_height, unit="m"),
    delta("shoulder speed", lambda state: jnp.abs(state.velocity_1), unit="rad/s"),
    delta("elbow speed", lambda state: jnp.abs(state.velocity_2), unit="rad/s"),
)

_MOUNTAIN_CAR = (
    terminal("reaches the flag", discount=_GOAL_DISCOUNT),
    *regions(
        ["on the left slope", "in the valley", "on the right slope"],
        lambda state: state.position,
        [-0.75, -0.25],
    ),
    delta("height", lambda state: 0.45 * jnp.sin(3 * state.position)),
    delta("speed", lambda state: jnp.abs(state.velocity) / 0.07),
)

TRAITS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "feature_sets": _CART_POLE,
        "action_names": ("push left", "push right"),
        "observation_names": tuple(variable.name for variable in _CART_POLE_VARIABLES),
        "derived_params": lambda params: {
            "total_mass": params.masscart + params.masspole,
            "polemass_length": params.masspole * params.length,
        },
    },
    "Acrobot-v1": {
        "feature_sets": {"swing": _ACROBOT},
        "action_names": ("torque -1", "no torque", "torque +1"),
        "observation_names": (
            *("cos shoulder", "sin shoulder", "cos elbow", "sin elbow"),
            *("shoulder spin", "elbow spin"),
        ),
    },
    "MountainCar-v0": {
        "feature_sets": {"climb": _MOUNTAIN_CAR},
        "action_names": ("push left", "coast", "push right"),
        "observation_names": ("position", "velocity"),
    },
}
