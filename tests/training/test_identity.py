"""A folder knows the code and data that made its runs. Most tests only plan, and train nothing."""

import contextlib
import importlib
import json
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
import pytest
from edits import HARMLESS, REAL, write
from gymnax import wrappers

import espjax
from espjax import presets
from espjax.analysis.code import corrections
from espjax.envs.shaping import PotentialShaping, ShapedReward
from espjax.errors import InputError, StoreError
from espjax.store.folder import Folder, Shard
from espjax.store.settings_data import RETIRED, same
from espjax.store.tuning import Record
from espjax.store.values import to_data
from espjax.sweeps.api import Subject
from espjax.training import tracing
from espjax.training.machine import Machine
from espjax.training.request import Request
from espjax.training.schedule import Schedule
from espjax.tuning.search import Search
from espjax.tuning.study import Study

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def imported(monkeypatch):
    def forget():
        for name in [name for name in sys.modules if name.startswith("study")]:
            del sys.modules[name]

    def load(home, name="study"):
        forget()
        monkeypatch.setenv("STUDY_TIP", "0.5")
        monkeypatch.syspath_prepend(home)
        return importlib.import_module(name)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load
    forget()


def begin(path, experiment, changes=({},), probed=False):
    """Plan two seeds in a folder, as if their training had begun."""
    tracing.begin_job()
    request = Request([experiment], [(0, each) for each in changes], [0, 1])
    schedule, folder = Schedule(request, Folder(path), Machine.local(), Shard()), Folder(path)
    for wave in schedule.plan.waves:
        schedule.plan = schedule.with_code(schedule.plan, wave, probed)
    folder.save_plan(schedule.plan)
    if not folder.waves():
        folder.new_wave(schedule.plan.waves[0].runs)
    return schedule


@pytest.fixture(autouse=True)
def without_tracing(monkeypatch):
    monkeypatch.setattr(Schedule, "_capacity", lambda *_: 128)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """The study's folder, begun by another process that ran it as a script."""
    home = tmp_path_factory.mktemp("begun")
    with (write(home / "code") / "study.py").open("a") as script:
        script.write(f"espjax.train(make(), 2, 1000, out={str(home / 'runs')!r})\n")
    env = os.environ | {"PYTHONHASHSEED": "17"}
    subprocess.run([sys.executable, home / "code/study.py"], cwd="/", env=env, check=True)
    return home / "runs"


def resume(begun, experiment):
    tracing.begin_job()
    request = Request([experiment.set({"loop.steps": 1000})], [(0, {})], [0, 1])
    return Schedule(request, Folder(begun), Machine.local(), Shard())


@pytest.mark.parametrize("edit", REAL)
def test_a_real_edit_is_refused_by_name(begun, imported, tmp_path, edit):
    *change, name = REAL[edit]
    edited = imported(write(tmp_path / "code", *change)).make()
    named = name if "." in name else f"`{name}`"
    with pytest.raises(StoreError, match=f"(?s){named}.*choose another folder"):
        resume(begun, edited)


@pytest.mark.parametrize("edit", HARMLESS)
def test_a_harmless_edit_in_another_place_resumes(begun, imported, tmp_path, edit):
    assert not resume(begun, imported(write(tmp_path / "code", *HARMLESS[edit])).make()).unfinished


def test_weights_are_loaded_unless_they_would_act_otherwise(begun, imported, tmp_path):
    def edited(name):
        return imported(write(tmp_path / "code", *(REAL | HARMLESS)[name][:2])).make()

    for name in "network", "input file":
        with pytest.raises(StoreError, match="check_code=False"):
            espjax.load(begun, edited(name))
    for name, check in ("other module", True), ("network's name", True), ("input file", False):
        assert espjax.load(begun, edited(name), check_code=check)[0].step == 1000


@pytest.mark.parametrize(
    ("edit", "named"), [("nothing", None), ("input file", "step"), ("its constant", "update")]
)
def test_after_an_upgrade_the_probes_decide(begun, imported, tmp_path, edit, named):
    folder = shutil.copytree(begun, tmp_path / "runs")
    plan = json.loads((folder / "plan.json").read_text())
    (digests,) = plan["code"][0]["digests"].values()
    plan["code"][0]["digests"] = {"jax 0.1": dict.fromkeys(digests, "traced otherwise")}
    (folder / "plan.json").write_text(json.dumps(plan))
    change = ("0.5, 7", "0.005, 7") if named == "update" else (REAL | HARMLESS)[edit][:2]
    experiment = imported(write(tmp_path / "code", *change)).make()

    with pytest.raises(StoreError, match=f"`{named}`") if named else contextlib.nullcontext():
        assert not resume(folder, experiment).unfinished


def test_an_edit_of_a_built_in_agent_is_refused_and_not_pooled(tiny, tmp_path, monkeypatch):
    experiment = tiny()
    begin(tmp_path / "before", experiment)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # It would slow the other tests.
    with monkeypatch.context() as edit:
        edit.setattr(espjax.ops, "td_loss", lambda errors, *_: jnp.abs(errors).mean())
        with pytest.raises(StoreError, match="`update`"):
            begin(tmp_path / "before", experiment)
        begin(tmp_path / "after", experiment)
    begin(tmp_path / "before", experiment)
    found = corrections([Folder(tmp_path / name).plan() for name in ("before", "after", "before")])
    marks = [found[number, 0]["code"] for number in range(3)]
    assert marks[0] == marks[2] != marks[1] and "env.code" not in found[0, 0]


def test_a_value_that_is_new_to_a_sweep_does_not_hide_an_edit(imported, tmp_path):
    def sweep(size, *change):
        experiment = imported(write(tmp_path / "code", *change)).make()
        begin(tmp_path / "runs", experiment, [{"loop.batch_size": size}])

    sweep(8)
    with pytest.raises(StoreError, match="`update`"):
        sweep(16, *REAL["other module"][:2])


def test_python_behind_a_callback_is_known_by_its_results(tmp_path):
    def paid(wage):
        def bonus(step):
            return jax.pure_callback(
                lambda _: np.float32(wage), step.reward, step.reward, vmap_method="sequential"
            )

        return espjax.preset("q_learning", ShapedReward(espjax.envs.make("GridWorld-v0")[0], bonus))

    for _ in range(2):
        begin(tmp_path, paid(1), probed=True)
    with pytest.raises(StoreError, match="`shaping`"):
        begin(tmp_path, paid(2), probed=True)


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


def test_a_librarys_environment_counts_by_its_arguments(tmp_path):
    def sticky(chance):
        env = wrappers.StickyActionWrapper(gymnax.make("Catch-bsuite")[0], chance)
        return espjax.preset("dqn", env)

    begin(tmp_path, sticky(0.25))
    begin(tmp_path, sticky(0.25))
    with pytest.raises(StoreError, match="`step`"):
        begin(tmp_path, sticky(0.5))


def test_an_edited_swept_object_does_not_join_its_old_self(imported, tmp_path):
    def sweep(*change):
        networks = imported(write(tmp_path / "code", *change)).Block
        changes = [{"agent.network": networks(width)} for width in (4, 16)]
        return begin(tmp_path / "runs", espjax.preset("dqn", "CartPole-v1"), changes)

    assert sweep().ids == sweep("# so far", "").ids
    with pytest.raises(StoreError, match="`act`"):
        sweep("nn.tanh(", "nn.relu(")


def test_a_factory_may_move_but_not_give_another_environment(imported, tmp_path):
    def by_name(module, wage):
        text = f"from study import Toy\ndef make():\n    return Toy({wage})\n"
        (write(tmp_path / "code") / f"{module}.py").write_text(text)
        imported(tmp_path / "code", module)
        return begin(tmp_path / "runs", espjax.preset("dqn", f"{module}:make")).plan

    by_name("study_old", 1)
    assert [base.env for base in by_name("study_new", 1).bases] == ["study_new:make"]
    with pytest.raises(StoreError, match="`step`"):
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
    assert refused.code == 1 and "`shaping`" in refused.text
    assert "--changed-code" in refused.text and cli("status", out).code == 0
    assert cli("evaluate", out, "--import", "study_grid", "--changed-code").code == 0


def test_a_tuning_keeps_its_preset(imported, tmp_path, retune):
    def study(*change):
        experiment = imported(write(tmp_path, *change)).make()
        search = Search.read({"agent.epsilon_end": [0.1, 0.2]}, {})
        return Study(Subject(experiment, experiment.set), {}, search, [0])

    stored = Record.from_json(study().record.to_json())
    retune({"loop.batch_size": 7})

    (again := study("# so far", "")).continued(stored)
    assert again.experiment.loop.batch_size == stored.settings["loop.batch_size"] != 7


def test_a_frozen_opponent_counts_by_its_policy_and_weights(tmp_path):
    def against(policy, weight):
        experiment = espjax.preset("dqn", "TugOfWar-v0")
        params = experiment.env.params.against(policy, {"bias": jnp.full((1, 2), weight)})
        return experiment.replace(env=experiment.env.replace(params=params))

    begin(tmp_path, against(lambda member, key, seen: 0, 1.0))
    begin(tmp_path, against(lambda member, key, observation: 0, 1.0))
    with pytest.raises(StoreError, match="`step`"):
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
    with pytest.raises(StoreError, match="`shaping`"):
        espjax.train(shaped(away), 2, out=tmp_path)

    old = espjax.load(tmp_path, shaped(away), check_code=False)
    np.testing.assert_array_equal(old[0].q_values(-np.ones(2)), trained[0].q_values(-np.ones(2)))
    assert len(espjax.load(tmp_path).final) == 1

    unshaped = shaped(away).replace(env=espjax.envs.Env.create("GridWorld-v0"))
    met = espjax.analysis.improvement([tmp_path, espjax.train(unshaped)])
    assert met[["task", "method"]].to_numpy().tolist() == [["GridWorld-v0", "q_learning"]]


@pytest.mark.parametrize("version", [1, 3])
def test_an_old_folder_has_the_identity_of_a_new_one_with_its_settings(tmp_path, version):
    home = FIXTURES / f"format-{version}"
    (stored,) = json.loads((home / "plan.json").read_text())["experiments"]
    given = Folder(home).plan().settings(0)
    assert given["agent.bound_values"] == stored["settings"].get("agent.bound_values", False)
    given = {path: given[path] for path in given.keys() - {"jax.enable_x64", *RETIRED}}
    again = presets.blank("esp_dqn", "CartPole-v1").checked(given)
    assert begin(tmp_path, again).plan.identity(0) == Folder(home).plan().identity(0)


def test_64_bit_mode_is_part_of_the_identity(tmp_path):
    experiment = espjax.preset("dqn", "CartPole-v1")
    narrow = begin(tmp_path / "32", experiment).plan
    with jax.enable_x64(True):
        wide = begin(tmp_path / "64", experiment).plan
        with pytest.raises(StoreError, match="enable_x64: stored false, asked true"):
            begin(tmp_path / "32", experiment)
        as_format_1(tmp_path / "32")
        with pytest.raises(StoreError, match="enable_x64: stored false, asked true"):
            begin(tmp_path / "32", experiment)
    with pytest.raises(StoreError, match="enable_x64: stored true, asked false"):
        begin(tmp_path / "64", experiment)
    assert wide.identity(0) == narrow.identity(0) | {"jax.enable_x64": True}
    assert espjax.load(tmp_path / "64", experiment)._experiment(0).settings == experiment.settings


def as_format_1(path, change=lambda text: text):
    plan = json.loads(change((path / "plan.json").read_text())) | {"format": 1}
    plan["packs"] = [(wave["width"], wave["runs"]) for wave in plan.pop("waves")]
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
    as_format_1(tmp_path, lambda text: text.replace('"S.G"', json.dumps(lossy)))
    grid = espjax.load(tmp_path)._experiment(0).env.params.grid
    assert grid.rewards.tolist() == [[0, 0, 1]]
    with pytest.raises(InputError, match="Map line"):
        train(lossy)
    if not swept:
        with pytest.raises(StoreError, match=r"env\.map: stored"):
            train("S.G\nG = 10")
    assert train("S . G  ; the goal is on the right").ids == [[0, 1]]


def test_a_folder_records_the_version_of_a_suite_that_it_trains_on(tmp_path, monkeypatch):
    monkeypatch.setattr("espjax.training.machine._version", lambda name: f"{name} 1")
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


def test_a_folder_of_format_1_keeps_whatever_a_command_leaves_to_the_preset(tmp_path):
    then = {"env.features": "generic", "agent.hidden": (5,), "agent.discount": 0.75}
    begin(tmp_path, presets.blank("esp_dqn", "Breakout-MinAtar").checked(then))
    as_format_1(tmp_path)
    today = espjax.preset("esp_dqn", "Breakout-MinAtar")

    with pytest.raises(StoreError, match=r"agent\.discount: stored"):
        begin(tmp_path, today.set({"agent.discount": 0.5}))
    for _ in "old format", "new format":
        kept = begin(tmp_path, today).experiment(0)
        assert {path: kept.setting(path) for path in then} == then
