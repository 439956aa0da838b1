"""A user's study in several files, with edits that change what it computes and others."""

import textwrap

import numpy as np

FILES = {
    "study.py": '''\
        """A study."""
        import functools
        import json
        import os
        import random
        import sys
        import time
        from importlib import import_module
        from os import getenv
        from pathlib import Path
        from typing import NamedTuple

        import flax.linen as nn
        import flax.struct
        import jax
        import jax.numpy as jnp
        import numpy as np
        import optax
        import pandas as pd
        from jax.numpy import sin as wave
        from gymnax.environments import environment, spaces

        import espjax
        import study_tools
        from espjax.envs import features
        from espjax.envs.shaping import PotentialShaping

        CONFIG = {"gain": 2.0, "seeds": 8}
        TABLE = np.arange(20_000.0)
        SIDES = {"left", "right", "up", "down"}
        HERE = Path(__file__).parent
        TRACES = []
        PRICES = json.loads((HERE / "d" / "c.json").read_text())
        ARCHIVE = np.load(HERE.parent / "z.npz")
        WAGES = pd.Series([1.0, 2.0], index=["day", "night"])
        RANDOM = random.Random(5)
        LUCK = RANDOM.random()
        LOG = "first.txt"
        level = 0.0

        def configure():
            global level
            level = 0.75
        configure()

        class Physics(NamedTuple):
            drag: float = 0.25

        @flax.struct.dataclass
        class State(environment.EnvState):
            x: jax.Array

        @flax.struct.dataclass
        class Params(environment.EnvParams):
            physics: Physics = Physics()
            wind: jax.Array = flax.struct.field(default_factory=lambda: jnp.zeros((3, 4000)))

        @jax.jit
        def moved(x, push, limit=4.0):
            total = x + CONFIG["gain"] * push  # so far
            return jnp.clip(total, -limit, limit)

        def gap(high, low):
            return high - low

        class Base(environment.Environment):
            COST = 0.125

            def pay(self, state):
                """What a step pays."""
                from study_late import bonus
                prices = np.loadtxt(HERE / "prices.txt")
                pay = bonus(state.x) * self.wage - self.COST * len(SIDES) + prices[0]
                pay += jnp.asarray(TABLE)[-1] / 1e4 + PRICES["hour"] + ARCHIVE["z"][0] * level
                pay += float(Path(os.path.join(HERE, "tax")).read_text()) * WAGES["day"]
                pay += float(getenv("STUDY_TIP", "0.5")) + wave(state.x) + LUCK * len(sys.argv[:1])
                pay += import_module("study_late").FEE
                return jnp.where(state.time > 400, 9.0, pay)

        class Toy(Base):
            def __init__(self, wage):
                super().__init__()
                self.wage = wage
                self.created = time.time()

            @property
            def default_params(self):
                return Params()

            def action_space(self, params=None):
                return spaces.Discrete(2)

            def reset_env(self, key, params):
                TRACES.append(LOG)
                return jnp.zeros(1), State(0, jnp.float32(0))

            def step_env(self, key, state, action, params):
                after = State(state.time + 1, moved(state.x, gap(high=action, low=0.5)))
                return after.x[None], after, self.pay(after), False, {}

            def render(self, state, params):
                return "a picture"

        class Block(nn.Module):
            width: int = 8

            @nn.compact
            def __call__(self, x):
                return nn.tanh(nn.Dense(self.width)(x))

        class Torso(nn.Module):
            def setup(self):
                self.block = Block()

            def __call__(self, x):
                return self.block(x)

        class Agent(espjax.agents.DQN):
            def update(self, state, batch):
                reward = study_tools.squash(batch.reward)
                return super().update(state, batch.replace(reward=reward))

        def scaled(weight):
            return lambda observation: weight * observation[0]

        def power(exponent, state):
            return state.x**exponent

        def plot(curves):
            return curves.plot(title="Returns")

        def make():
            env = PotentialShaping(Toy(1.0), scaled(3.0), 0.99)
            own = [features.delta("x", functools.partial(power, 2)), features.reward()]
            optimizer = optax.chain(optax.clip(1.5), optax.adam(optax.linear_schedule(1, 0, 99)))
            agent = Agent(network=Torso(), optimizer=optimizer)
            experiment = espjax.Experiment(agent, espjax.loops.OffPolicy(), env)
            return experiment.checked({"env.features": own})
        ''',
    "study_tools.py": """\
        import jax.numpy as jnp
        SLOPE, UNUSED = 0.5, 7
        def squash(x):
            return jnp.tanh(SLOPE * x)
        """,
    "study_late.py": "FEE = 0.375\ndef bonus(x):\n    return x + 11\n",
    "d/c.json": '{"hour": 10.5, "unread": 1}',
    "tax": "0.0625",
    "prices.txt": "1.25\n2.5\n",
}
# What is replaced, by what, and the program or the setting that the refusal must name.
REAL = {
    "agent": ("super().update(state, b", "super().update(self.follow(state), b", "update"),
    "network": ("nn.tanh(", "nn.relu(", "act"),
    "a layer's default": ("width: int = 8", "width: int = 9", "init"),
    "optimiser": ("optax.clip(1.5)", "optax.clip(2.5)", "update"),
    "schedule": ("(1, 0, 99)", "(1, 0, 98)", "update"),
    "reset": ("jnp.float32(0))", "jnp.float32(1))", "step"),
    "first observation": ("return jnp.zeros(1)", "return jnp.ones(1)", "reset"),
    "environment": ("state.time + 1", "state.time + 2", "step"),
    "rare branch": ("400, 9.0", "400, 8.0", "step"),
    "constructor argument": ("Toy(1.0)", "Toy(3.0)", "step"),
    "closure": ("scaled(3.0)", "scaled(4.0)", "shaping"),
    "shaping": ("weight * obs", "-weight * obs", "shaping"),
    "feature": ("state.x**exponent", "state.x*exponent", "features"),
    "partial": ("partial(power, 2)", "partial(power, 3)", "features"),
    "jitted helper": ("x + CONFIG", "x - CONFIG", "step"),
    "default": ("limit=4.0", "limit=5.0", "step"),
    "entry of a constant": ('"gain": 2.0', '"gain": 2.5', "step"),
    "array": ("arange(20_000.0)", "arange(20_000.0).clip(0, 19_998)", "step"),
    "set": (', "down"}', "}", "step"),
    "base class": ("* self.wage -", "* self.wage +", "step"),
    "class constant": ("COST = 0.125", "COST = 0.25", "step"),
    "nested parameter": ("Physics = Physics()", "Physics = Physics(0.5)", "env.physics"),
    "array parameter": ("(3, 4000))", "(3, 4000)).at[1, 2000].set(1)", "env.wind"),
    "swapped keywords": ("high, low):\n    return high - low", "low, high):\n    return low - high",
                         "step"),
    "other module": ("jnp.tanh(SLOPE", "jnp.sin(SLOPE", "update"),
    "its constant": ("0.5, 7", "0.6, 7", "update"),
    "late import": ("x + 11", "x + 12", "step"),
    "import by name": ("FEE = 0.375", "FEE = 0.5", "step"),
    "input file": ("1.25\n", "1.75\n", "step"),
    "joined path": ('"hour": 10.5', '"hour": 1050', "step"),
    "file with no extension": ("0.0625", "0.03125", "step"),
    "archive": ('ARCHIVE["z"][0]', 'ARCHIVE["z"][1]', "step"),
    "variable of the environment": ("LOG =", 'os.environ["STUDY_TIP"] = "2"\nLOG =', "step"),
    "command line": ("argv[:1]", "argv[:0]", "step"),
    "global that is written": ("level = 0.75", "level = 0.25", "step"),
    "another function by one name": ("import sin as", "import cos as", "step"),
    "index of a table": ('["day", "night"]', '["night", "day"]', "step"),
    "seed of a generator": ("Random(5)", "Random(6)", "step"),
    "new method": ("class Agent(espjax.agents.DQN):\n", "class Agent(espjax.agents.DQN):\n"
                   "    def target(self, *given):\n        return 2 * super().target(*given)\n",
                   "update"),
    "loop": ("espjax.loops.OffPolicy()", 'type("Lazy", (espjax.loops.OffPolicy,), '
             '{"updates_before": lambda self, iteration: iteration // 2})()', "loop"),
}  # fmt: skip
HARMLESS = {
    "nothing": ("A study", "A study"),
    "comment": ("# so far", "# before the limit"),
    "docstring": ('"""What a step pays."""', ""),
    "blank lines": ("\ndef ", "\n\n\n\ndef "),
    "layout": ("jnp.clip(total, -limit, limit)", "jnp.clip(\n total,\n -(limit),\n limit,\n)"),
    "spelling of a number": ("COST = 0.125", "COST = 1.25e-1"),
    "annotations": ("def power(exponent, state):", "def power(exponent: int, state) -> float:"),
    "annotated local": ("total = x", "total: jax.Array = x"),
    "local's name": ("after", "following"),
    "parameter's name": ("observation: weight * observation", "seen: weight * seen"),
    "closure's name": ("weight", "scale"),
    "helper's name": ("moved", "pushed"),
    "import's name": ("jnp", "xp"),
    "plotting": ('"Returns"', '"Scores"'),
    "rendering": ("a picture", "a sketch"),
    "new function": ("def make():", "def spare():\n    return 1\ndef make():"),
    "unread entry": ('"seeds": 8', '"seeds": 16'),
    "unread constant": ("0.5, 7", "0.5, 8"),
    "printing": ("    total = x", "    jax.debug.print('{}', x)\n    total = x"),
    "assertion": ("    total = x", "    np.testing.assert_equal(x.shape, ())\n    total = x"),
    "unread entry of a file": ('"unread": 1', '"unread": 2'),
    "path that is only written": ("first.txt", "second.txt"),
    "unused method": ("    def render(", "    def spare(self):\n        return 1\n    def render("),
    "unused value": ("    total = x", "    unused = jnp.exp(x)\n    total = x"),
    "order of factors": ("weight * observation[0]", "observation[0] * weight"),
    "helper written out": ("gap(high=action, low=0.5)", "action - 0.5"),
    "no jit": ("@jax.jit\n", ""),
    "network's name": ("Torso", "Trunk"),
    "module's name": ("study_tools", "study_helpers"),
}


def write(home, old="", new=""):
    """Write the study into a folder, with one edit."""
    (home / "d").mkdir(parents=True, exist_ok=True)
    if not (archive := home.parent / "z.npz").exists():
        np.savez(archive, z=[1.0, 2.0])
    texts = {name: textwrap.dedent(text) for name, text in FILES.items()}
    assert any(old in text for text in texts.values())
    for name, text in texts.items():
        path = home / (name.replace(old, new) if old == "study_tools" else name)
        path.write_text(text.replace(old, new))
    return home
