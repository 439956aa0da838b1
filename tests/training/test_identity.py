"""A folder knows the code and data that made its runs. Most tests only plan, and train nothing."""

import importlib
import json
import linecache
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax import wrappers

import espjax
from espjax import presets
from espjax.envs.shaping import PotentialShaping
from espjax.errors import InputError, StoreError
from espjax.store import format2
from espjax.store.fingerprint import edits, fingerprint
from espjax.store.folder import Folder, Shard
from espjax.store.identity import same
from espjax.store.tuning import Record
from espjax.store.values import to_data
from espjax.sweeps.api import Subject
from espjax.training.machine import Machine
from espjax.training.request import Request, settings_data
from espjax.training.schedule import Schedule
from espjax.tuning.search import Search
from espjax.tuning.study import Study

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = {
    "study.py": '''\
        """A study."""
        import functools
        from pathlib import Path
        from typing import NamedTuple

        import flax.linen as nn
        import flax.struct
        import jax
        import jax.numpy as jnp
        import numpy as np
        import optax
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
                return bonus(state.x) * self.wage - self.COST * len(SIDES) + prices[0] + TABLE[-1]

        class Toy(Base):
            def __init__(self, wage):
                super().__init__()
                self.wage = wage

            @property
            def default_params(self):
                return Params()

            def action_space(self, params=None):
                return spaces.Discrete(2)

            def reset_env(self, key, params):
                TRACES.append(key)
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
                return super().update(state, batch._replace(reward=reward))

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
            return espjax.preset("dqn", env, features=own).replace(agent=agent)
        ''',
    "study_tools.py": """\
        import jax.numpy as jnp
        SLOPE, UNUSED = 0.5, 7
        def squash(x):
            return jnp.tanh(SLOPE * x)
        """,
    "study_late.py": "def bonus(x):\n    return x + 11\n",
    "prices.txt": "1.25\n2.5\n",
}
# What is replaced, by what, and a name that the refusal must give.
REAL = {
    "agent": ("super().update(state, b", "super().update(self.follow(state), b", "Agent.update"),
    "network": ("nn.tanh(", "nn.relu(", "Block.__call__"),
    "a layer's default": ("width: int = 8", "width: int = 9", "Block.width"),
    "optimiser": ("optax.clip(1.5)", "optax.clip(2.5)", "agent.optimizer"),
    "schedule": ("(1, 0, 99)", "(1, 0, 98)", "agent.optimizer"),
    "environment": ("state.time + 1", "state.time + 2", "Toy.step_env"),
    "constructor argument": ("Toy(1.0)", "Toy(3.0)", "wage=3.0"),
    "closure": ("scaled(3.0)", "scaled(4.0)", "weight"),
    "shaping": ("weight * obs", "-weight * obs", "scaled.<locals>.<lambda>"),
    "feature": ("state.x**exponent", "state.x*exponent", "power"),
    "partial": ("partial(power, 2)", "partial(power, 3)", "env.features"),
    "jitted helper": ("x + CONFIG", "x - CONFIG", "moved"),
    "default": ("limit=4.0", "limit=5.0", "moved"),
    "entry of a constant": ('"gain": 2.0', '"gain": 2.5', r"CONFIG\['gain'\]"),
    "array": ("arange(20_000.0)", "arange(20_000.0).clip(0, 19_998)", "TABLE"),
    "set": (', "down"}', "}", "SIDES"),
    "base class": ("* self.wage -", "* self.wage +", "Base.pay"),
    "class constant": ("COST = 0.125", "COST = 0.25", "Base.COST"),
    "nested parameter": ("Physics = Physics()", "Physics = Physics(0.5)", "env.physics"),
    "array parameter": ("(3, 4000))", "(3, 4000)).at[1, 2000].set(1)", "env.wind"),
    "swapped keywords": ("high, low):\n    return high - low", "low, high):\n    return low - high",
                         "env.class"),
    "other module": ("jnp.tanh(SLOPE", "jnp.sin(SLOPE", "squash"),
    "its constant": ("0.5, 7", "0.6, 7", "SLOPE"),
    "late import": ("x + 11", "x + 12", "bonus"),
    "input file": ("1.25\n", "1.75\n", "Base.pay"),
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
    "module's name": ("study_tools", "study_helpers"),
}


def write(home, old="", new=""):
    home.mkdir(exist_ok=True)
    texts = {name: textwrap.dedent(text) for name, text in FILES.items()}
    assert any(old in text for text in texts.values())
    for name, text in texts.items():
        (home / (name.replace(old, new) if old == "study_tools" else name)).write_text(
            text.replace(old, new)
        )
    return home


@pytest.fixture
def imported(monkeypatch):
    def forget():
        for name in [name for name in sys.modules if name.startswith("study")]:
            del sys.modules[name]

    def load(home, name="study"):
        forget()
        monkeypatch.syspath_prepend(home)
        return importlib.import_module(name)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load
    forget()


def begin(path, experiment, changes=({},)):
    """Plan two seeds in a folder, as if their training had begun."""
    request = Request([experiment], [(0, each) for each in changes], [0, 1])
    schedule, folder = Schedule(request, Folder(path), Machine.local(), Shard()), Folder(path)
    folder.save_plan(schedule.plan)
    if not folder.waves():
        folder.new_wave(schedule.plan.waves[0].runs)
    return schedule


@pytest.fixture(autouse=True)
def without_tracing(monkeypatch):
    monkeypatch.setattr(Schedule, "_capacity", lambda *_: 128)


@pytest.mark.parametrize("edit", REAL)
def test_a_real_edit_is_refused_by_name(imported, tmp_path, edit):
    *change, name = REAL[edit]
    begin(tmp_path / "runs", imported(write(tmp_path / "code")).make())
    edited = imported(write(tmp_path / "code", *change)).make()

    with pytest.raises(StoreError, match=f"(?s){name}.*choose another folder"):
        begin(tmp_path / "runs", edited)
    with pytest.raises(StoreError, match=f"(?s){name}.*check_code=False"):
        espjax.load(tmp_path / "runs", edited)


@pytest.mark.parametrize("edit", HARMLESS)
def test_a_harmless_edit_in_another_place_resumes(imported, tmp_path, edit):
    first = begin(tmp_path / "runs", imported(write(tmp_path / "code")).make())
    shutil.rmtree(tmp_path / "code")
    edited = imported(write(tmp_path / "elsewhere", *HARMLESS[edit])).make()

    again = begin(tmp_path / "runs", edited)

    assert again.ids == first.ids and again.plan.identity(0) == first.plan.identity(0)


def test_a_script_in_another_process_has_the_same_identity(imported, tmp_path):
    here = settings_data(imported(write(tmp_path)).make())
    with (tmp_path / "study.py").open("a") as script:
        script.write("import json\nfrom espjax.training.request import settings_data\n")
        script.write("print(json.dumps(settings_data(make())))\n")
    env = os.environ | {"PYTHONHASHSEED": "17"}
    printed = subprocess.check_output([sys.executable, tmp_path / "study.py"], cwd="/", env=env)

    there = json.loads(printed)
    assert there.keys() == here.keys() and all(same(here[path], there[path]) for path in here)
    assert there["agent.network"]["object"] != here["agent.network"]["object"]


def test_the_digest_is_the_same_under_every_version(imported, tmp_path):
    """These were taken when format 3 began. If they change, no stored folder resumes."""
    data = settings_data(imported(write(tmp_path)).make())
    codes = {path: held["code"] for path, held in data.items() if isinstance(held, dict)}
    assert codes == json.loads((FIXTURES / "fingerprints.json").read_text())


CELL = """
import jax.numpy as jnp
RATE = 0.5
def reward(x):
    kept = [each * RATE for each in x]  # a comment
    return jnp.sum(jnp.array(kept)) if x else (lambda: RATE + 1)()
"""


@pytest.mark.parametrize("has_source", [True, False], ids=["notebook", "prompt"])
def test_code_in_no_file_is_known_too(monkeypatch, has_source):
    def run(text, count):
        name, scope = f"<cell-{has_source}-{count}>", {"__name__": "__main__"}
        if has_source:
            monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
        # As IPython does, the import is compiled apart.
        exec("import jax.numpy as jnp", scope)
        exec(compile(text.replace("import jax.numpy as jnp", ""), name, "exec"), scope)
        return fingerprint(scope["reward"]).code

    cell = CELL.replace("+ 1", f"+ {int(has_source)} + 1")  # no function is met in both cases
    harmless = [("a comment", "\n"), ("kept", "scaled"), ("each", "item")]
    real = [
        ("0.5", "0.6"),
        ("sum", "max"),
        ("* RATE", "/ RATE"),
        ("+ 1", "+ 2"),
        ("if x", "if not x"),
    ]
    codes = [run(cell.replace(*edit), n) for n, edit in enumerate([("", ""), *harmless, *real])]
    assert len({*codes[:4]}) == 1 and len({*codes}) == 1 + len(real)


def test_the_running_code_counts_and_not_a_file_edited_since(imported, tmp_path):
    def loaded(text):
        (tmp_path / "study_pair.py").write_text(text)
        return imported(tmp_path, "study_pair").PAIR

    stale = loaded("PAIR = lambda x: x + 101, lambda x: x + 102\n")
    fresh = loaded("# moved down\nPAIR = lambda x: x + 101, lambda x: x + 103\n")
    codes = [fingerprint(function).code for function in (*stale, *fresh)]
    assert codes[0] == codes[2] and len({*codes}) == 3


def test_an_edit_in_a_live_session_is_compiled_anew():
    """In a process of its own, as forgetting what was compiled would slow the other tests."""
    session = """
        import espjax
        from espjax.envs import make, shaping
        from espjax.training import programs

        def bonus(step):
            return WAGE
        def learned():
            return float(espjax.train(experiment, progress=False)[0].q_values([0.0, -1.0]).max())

        WAGE, env = 1.0, shaping.ShapedReward(make("GridWorld-v0")[0], bonus)
        changes = {"env.map": "S.G", "agent.discount": 0, "agent.learning_rate": 1}
        changes |= {"agent.final_rate_fraction": 1, "loop.steps": 50, "loop.evaluations": 1}
        experiment = espjax.preset("q_learning", env, changes=changes)
        first, _ = learned(), learned()
        compiled = programs._compiled.cache_info().misses
        WAGE = 3.0
        print(first, compiled, learned())
        """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(session)])
    assert printed.split() == [b"1.0", b"1", b"3.0"]


def test_edits_in_place_are_noticed_and_new_objects_are_none():
    def session():
        scope = {"__name__": "__main__"}
        exec("def helper(): return 1\ndef outer(): return helper()\nclass Pay: pass", scope)
        return scope, (scope["outer"], scope["Pay"]())

    def is_edited(value):
        fingerprint(value)
        return edits.noticed()

    scope, value = session()
    is_edited(value)
    assert not is_edited(value) and not is_edited(value[::-1]) and not is_edited(session()[1])
    exec("def helper(): return 2", scope)
    assert is_edited(value)
    value[1].wage = 3
    assert is_edited(value) and not is_edited(value)


def test_deep_and_circular_data_has_a_fingerprint():
    def ring(last):
        nodes = [{"value": 0} for _ in range(3000)]
        for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            node["next"] = following
        nodes[-1]["value"] = last
        return fingerprint(nodes[0]).code

    assert ring(1) == ring(1) != ring(2)


def test_transforms_and_keys_count_by_their_arguments():
    def values():
        def with_rule(slope):
            function = jax.custom_jvp(lambda x: x)
            function.defjvp(lambda x, t: (x[0], slope * t[0]))
            return function

        def product(a, b):
            return a * b

        return [
            *(product, jax.vmap(product), jax.vmap(product, (0, None)), jax.grad(product)),
            *(jax.grad(product, 1), with_rule(1), with_rule(2), jax.nn.relu, jnp.tanh, jnp.add),
            *(jax.random.key(0), jax.random.key(1), np.zeros(2), np.zeros((2, 1)), jnp.float32),
            *(jax.nn.initializers.normal(0.1), jax.nn.initializers.normal(0.2), optax.adam(0.1)),
            *(optax.adam(0.1, b1=0.5), optax.adam(0.1, b2=0.5), np.float32("nan")),
        ]

    codes = [fingerprint(value).code for value in values()]
    assert len({*codes}) == len(codes) and codes == [fingerprint(v).code for v in values()]


def test_a_librarys_environment_counts_by_its_arguments(tmp_path):
    def sticky(chance, **options):
        env = wrappers.StickyActionWrapper(gymnax.make("Catch-bsuite", **options)[0], chance)
        return espjax.preset("dqn", env)

    begin(tmp_path, sticky(0.25))
    begin(tmp_path, sticky(0.25))
    with pytest.raises(StoreError, match=r"stored .*0\.25.*asked .*0\.5"):
        begin(tmp_path, sticky(0.5))
    assert not same(*(settings_data(sticky(0.25, rows=n))["env.class"] for n in (5, 6)))
    assert not [p for p in settings_data(espjax.preset("dqn", "Catch-bsuite")) if "class" in p]


def test_an_edited_swept_object_does_not_join_its_old_self(imported, tmp_path):
    def sweep(*change):
        networks = imported(write(tmp_path / "code", *change)).Block
        changes = [{"agent.network": networks(width)} for width in (4, 16)]
        return begin(tmp_path / "runs", espjax.preset("dqn", "CartPole-v1"), changes)

    assert sweep().ids == sweep("# so far", "").ids
    with pytest.raises(StoreError, match=r"agent.network.*Block.__call__"):
        sweep("nn.tanh(", "nn.relu(")


def test_a_factory_may_move_but_not_give_another_environment(imported, tmp_path):
    def by_name(module, wage):
        text = f"from study import Toy\ndef make():\n    return Toy({wage})\n"
        (write(tmp_path / "code") / f"{module}.py").write_text(text)
        imported(tmp_path / "code", module)
        return begin(tmp_path / "runs", espjax.preset("dqn", f"{module}:make")).plan

    by_name("study_old", 1)
    assert [base.env for base in by_name("study_new", 1).bases] == ["study_new:make"]
    with pytest.raises(StoreError, match=r"Toy\(wage=1\), asked Toy\(wage=2\)"):
        by_name("study_new", 2)


def test_explain_refuses_edited_code_unless_told(cli, imported, tmp_path):
    def edit(reward):
        text = f"""
            from espjax.envs import make, shaping
            def env():
                return shaping.ShapedReward(make("GridWorld-v0")[0], lambda step: {reward})
            """
        (tmp_path / "study_grid.py").write_text(textwrap.dedent(text))
        imported(tmp_path, "study_grid")

    edit(0.5)
    out, small = tmp_path / "runs", ["--steps", 20, "--set", "loop.evaluations=1"]
    assert cli("train", "q_learning", "study_grid:env", *small, "--out", out).code == 0
    edit(0.25)

    refused = cli("explain", out, "--import", "study_grid")
    assert refused.code == 1 and "env.shaping.class" in refused.text
    assert "--changed-code" in refused.text and cli("status", out).code == 0
    assert cli("evaluate", out, "--import", "study_grid", "--changed-code").code == 0


def test_a_tuning_knows_its_code_and_keeps_its_preset(imported, tmp_path, retune):
    def study(*change):
        experiment = imported(write(tmp_path, *change)).make()
        search = Search.read({"agent.epsilon_end": [0.1, 0.2]}, {})
        return Study(Subject(experiment, experiment.set), {}, search, [0])

    stored = Record.from_json(study().record.to_json())
    retune({"loop.batch_size": 7})

    (again := study("# so far", "")).continued(stored)
    assert again.experiment.loop.batch_size == stored.settings["loop.batch_size"] != 7
    with pytest.raises(StoreError, match=r"(?s)another tuning.*squash"):
        study("jnp.tanh(SLOPE", "jnp.sin(SLOPE").continued(stored)


def test_a_frozen_opponent_counts_by_its_policy_and_weights(tmp_path):
    def against(policy, weight):
        experiment = espjax.preset("dqn", "TugOfWar-v0")
        params = experiment.env.params.against(policy, {"bias": jnp.full((1, 2), weight)})
        return experiment.replace(env=experiment.env.replace(params=params))

    begin(tmp_path, against(lambda member, key, seen: 0, 1.0))
    begin(tmp_path, against(lambda member, key, observation: 0, 1.0))
    with pytest.raises(StoreError, match=r"env\.policy"):
        begin(tmp_path, against(lambda member, key, seen: 1, 1.0))
    with pytest.raises(StoreError, match=r"env\.pool"):
        begin(tmp_path, against(lambda member, key, seen: 0, 2.0))


def test_a_data_file_counts_by_what_it_holds():
    first, moved, other = (f"{n} (sha256 {d * 16})" for n, d in ("a0", "b0", "a1"))
    assert same(first, moved) and not same(first, other)


def test_a_large_array_that_an_old_folder_lists_is_the_same():
    array = np.arange(20_000, dtype=np.float32) / 7
    assert same(array.tolist(), to_data(array)) and not same(array.tolist(), to_data(array + 1))


def test_changed_shaping_is_refused_but_its_old_runs_can_be_seen(tmp_path):
    def shaped(potential):
        env = PotentialShaping(espjax.envs.make("GridWorld-v0")[0], potential, 0.99)
        changes = {"agent.discount": 0.99, "loop.evaluations": 1, "loop.steps": 50}
        return espjax.preset("q_learning", env, changes=changes)

    def away(observation):
        return -20 * jnp.linalg.norm(observation + 1)

    trained = espjax.train(shaped(lambda o: -jnp.linalg.norm(o - 1)), out=tmp_path)
    assert not espjax.train(shaped(lambda x: -jnp.linalg.norm(x - 1)), out=tmp_path).unfinished
    with pytest.raises(StoreError, match=r"env\.shaping\.class"):
        espjax.train(shaped(away), 2, out=tmp_path)

    old = espjax.load(tmp_path, shaped(away), check_code=False)
    np.testing.assert_array_equal(old[0].q_values(-np.ones(2)), trained[0].q_values(-np.ones(2)))
    assert len(espjax.load(tmp_path).final) == 1

    unshaped = shaped(away).replace(env=espjax.envs.Env.create("GridWorld-v0"))
    met = espjax.analysis.improvement([tmp_path, espjax.train(unshaped)])
    assert met[["task", "method"]].to_numpy().tolist() == [["GridWorld-v0", "q_learning"]]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_folder_has_the_identity_of_a_new_one_with_its_settings(tmp_path, version):
    home = FIXTURES / f"format-{version}"
    (stored,) = json.loads((home / "plan.json").read_text())["experiments"]
    again = presets.blank("esp_dqn", "CartPole-v1").checked(stored["settings"])
    assert begin(tmp_path, again).plan.identity(0) == Folder(home).plan().identity(0)


def test_64_bit_mode_is_part_of_the_identity(tmp_path):
    experiment = espjax.preset("dqn", "CartPole-v1")
    narrow = begin(tmp_path / "32", experiment).plan
    with jax.enable_x64(True):
        wide = begin(tmp_path / "64", experiment).plan
        with pytest.raises(StoreError, match="enable_x64: stored false, asked true"):
            begin(tmp_path / "32", experiment)
        as_format_2(tmp_path / "32")
        with pytest.raises(StoreError, match="enable_x64: stored false, asked true"):
            begin(tmp_path / "32", experiment)
    with pytest.raises(StoreError, match="enable_x64: stored true, asked false"):
        begin(tmp_path / "64", experiment)
    assert wide.identity(0) == narrow.identity(0) | {"jax.enable_x64": True}
    assert espjax.load(tmp_path / "64", experiment)._experiment(0).settings == experiment.settings


def as_format_2(path, change=lambda text: text):
    plan = json.loads(change((path / "plan.json").read_text())) | {"format": 2}
    for experiment in plan["experiments"]:
        del experiment["preset"], experiment["settings"]["jax.enable_x64"]
    (path / "plan.json").write_text(json.dumps(plan))
    for listing in path.glob("waves/*/runs.json"):
        listing.write_text(json.dumps(json.loads(listing.read_text())["runs"]))


@pytest.mark.parametrize("swept", [False, True])
@pytest.mark.parametrize("lossy", ["S.G ; G", "S.G\ng = 10", "S\t\t.\tG"])
def test_a_stored_map_that_is_refused_today_opens_and_goes_on_once_mended(tmp_path, lossy, swept):
    def train(text):
        experiment = espjax.preset("q_learning", "GridWorld-v0").set({"env.map": text})
        return begin(tmp_path, experiment, [{"env.map": text} if swept else {}])

    train("S.G")
    as_format_2(tmp_path, lambda text: text.replace('"S.G"', json.dumps(lossy)))
    grid = espjax.load(tmp_path)._experiment(0).env.params.grid
    assert grid.rewards.tolist() == [[0, 0, 1]]
    with pytest.raises(InputError, match="Map line"):
        train(lossy)
    if not swept:
        with pytest.raises(StoreError, match=r"env\.map: stored"):
            train("S.G\nG = 10")
    assert train("S . G  ; the goal is on the right").ids == [[0, 1]]


def test_a_folder_records_the_version_of_a_suite_that_it_trains_on(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: f"{name} 1")
    monkeypatch.setattr("espjax.envs.suites.is_installed", lambda _: True)
    cartpole = espjax.preset("dqn", "CartPole-v1")
    assert "brax" not in begin(tmp_path / "ours", cartpole).plan.versions
    ant = cartpole.replace(env=espjax.envs.Env.create(cartpole.env.gymnax, None, "brax/ant"))
    assert begin(tmp_path / "theirs", ant).plan.versions["brax"] == "brax 1"


@pytest.fixture
def retune(monkeypatch):
    def change(changes):
        tuned = presets.tuned_settings
        monkeypatch.setattr(presets, "tuned_settings", lambda *names: tuned(*names) | changes)

    return change


def test_a_folder_keeps_the_preset_that_it_began_with(tmp_path, retune):
    def dqn(variant=None, **own):
        changes = {f"agent.{name}": value for name, value in own.items()}
        return espjax.preset("dqn", "CartPole-v1", variant=variant, changes=changes)

    began = begin(tmp_path, dqn(discount=0.5)).plan
    retune({"agent.learning_rate": 0.125, "agent.hidden": [3], "loop.steps": 777})

    again = begin(tmp_path, dqn(discount=0.5))
    assert again.plan == began and "keeps the preset" in again.notes[0]
    assert again.experiment(0).agent.learning_rate == began.settings(0)["agent.learning_rate"]
    espjax.load(tmp_path, dqn(discount=0.5))
    typed, by_hand = dqn(discount=0.5, learning_rate=0.125), dqn(discount=0.5)
    by_hand = by_hand.replace(agent=by_hand.agent.replace(learning_rate=0.25))
    for other in typed, by_hand, dqn(), dqn("paper", discount=0.5):
        with pytest.raises(StoreError, match=r"agent\.(learning_rate|discount): stored"):
            begin(tmp_path, other)


@pytest.mark.parametrize(
    ("version", "then"),
    [
        (1, {"agent.discount": 0.99, "agent.fit_weights": False, "loop.num_envs": 4}),
        (2, {"agent.discount": 0.97, "agent.fit_weights": True, "loop.num_envs": 16}),
    ],
)
def test_an_old_folder_keeps_the_preset_of_its_time(tmp_path, retune, version, then):
    table = [*format2.presets("esp_dqn", "Catch-bsuite", "default")][version - 1]
    begin(tmp_path, presets.blank("esp_dqn", "Catch-bsuite").checked(table | {"agent.huber": 2}))
    as_format_2(tmp_path)
    retune({"agent.discount": 0.5, "agent.hidden": [3]})
    today = espjax.preset("esp_dqn", "Catch-bsuite")

    for other in today, today.set({"agent.huber": 2, "agent.discount": 0.5}):
        with pytest.raises(StoreError, match=r"agent\.(huber|discount): stored"):
            begin(tmp_path, other)
    for _ in "old format", "new format":
        kept = begin(tmp_path, today.set({"agent.huber": 2})).experiment(0)
        assert {path: kept.setting(path) for path in then} == then


def test_an_old_folder_of_breakout_keeps_its_generic_features(tmp_path):
    table = next(format2.presets("esp_dqn", "Breakout-MinAtar", "default"))
    begin(tmp_path, presets.blank("esp_dqn", "Breakout-MinAtar").checked(table))
    as_format_2(tmp_path)
    kept = begin(tmp_path, espjax.preset("esp_dqn", "Breakout-MinAtar")).experiment(0)
    assert kept.setting("env.features") == "generic"
