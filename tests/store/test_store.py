import contextlib
import errno
import hashlib
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sweeping import assert_same_bits, contents, interrupt, weights, write_sweep

import espjax
from espjax.errors import EspjaxError, StoreError
from espjax.store import checkpoints, files
from espjax.store.checkpoints import Rows
from espjax.store.folder import Folder
from espjax.store.status import run_states
from espjax.store.values import to_data
from espjax.training.continuation import continued
from espjax.training.request import Request

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def originals(tiny, tmp_path_factory):
    """A finished folder, and one that stopped with two checkpoints."""

    def stop(rows):
        if rows["step"][0] == 400:
            raise KeyboardInterrupt

    folder = tmp_path_factory.mktemp("originals")
    espjax.train(tiny(), 8, out=folder / "finished")
    with pytest.raises(KeyboardInterrupt):
        espjax.train(tiny(), 8, out=folder / "stopped", checkpoint_seconds=0, callback=stop)
    return folder


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "finished")


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "stopped")


def edit_plan(folder, change):
    plan = json.loads((folder / "plan.json").read_text())
    change(plan)
    (folder / "plan.json").write_text(json.dumps(plan))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    with np.load(path) as stored:
        kernel = next(stored[name] for name in stored if name.endswith("kernel"))
    data = bytearray(path.read_bytes())
    data[data.index(kernel.tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("damage", "count"), [(cut_short, 1), (flip_a_bit, 1), (cut_short, 2)])
def test_a_damaged_checkpoint_is_set_aside(tiny, stopped, finished, caplog, damage, count):
    (wave,) = Folder(stopped).waves()
    for step in wave.checkpoint_steps()[-count:]:
        damage(wave.path / f"checkpoint-{step}.npz")

    espjax.train(tiny(), 8, out=stopped)

    assert caplog.text.count("is damaged") == count == len(list(wave.path.glob("damaged-*")))
    assert_same_bits(stopped, finished)


def test_a_damaged_policy_is_refused_with_a_way_out(tiny, finished, originals, tmp_path):
    flip_a_bit(finished / "waves/000000/policy-400.npz")
    with pytest.raises(StoreError, match=r"fails its checksum. Restore .* move .*000000 and"):
        espjax.load(finished)[0]

    (finished / "curves.csv").unlink()
    (finished / "waves/000000").rename(tmp_path / "away")
    espjax.train(tiny(), 8, out=finished)
    assert_same_bits(finished, originals / "finished")


def test_curves_that_are_cut_short_do_not_replace_the_merged_ones(tiny, finished):
    path, merged = finished / "waves/000000/curves.csv", (finished / "curves.csv").read_bytes()
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-3]))
    with pytest.raises(StoreError, match="cut short"):
        espjax.train(tiny(), 8, out=finished)
    assert (finished / "curves.csv").read_bytes() == merged


def test_arrays_come_back_as_saved_and_numpy_reads_them(tmp_path):
    arrays = {
        "halves": np.arange(6).reshape(3, 2).astype(jnp.bfloat16),
        "flags": np.array([True, False, True]),
        "nothing": np.zeros((3, 0, 2), np.int32),
        "turned": np.arange(12, dtype=np.float32).reshape(4, 3).T,
    }
    checkpoints.save(tmp_path / "a.npz", {k: Rows(3, [v[:1], v[1:]]) for k, v in arrays.items()})

    loaded = checkpoints.load(tmp_path / "a.npz")

    assert [(k, v.dtype, v.shape, v.tolist()) for k, v in loaded.items()] == [
        (k, v.dtype, v.shape, v.tolist()) for k, v in arrays.items()
    ]
    with np.load(tmp_path / "a.npz") as stored:
        np.testing.assert_array_equal(stored["turned"], arrays["turned"])


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    path, array = tmp_path / "a.npz", np.arange(12, dtype=np.int16).reshape(6, 2)
    checkpoints.save(path, {"a": Rows(6, [array]), "b": Rows(6, [-array])})
    sound = path.read_bytes()
    for place, bit in itertools.product(range(len(sound)), (1, 4)):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ bit]) + sound[place + 1 :])
        with contextlib.suppress(StoreError):
            np.testing.assert_equal(checkpoints.load(path), {"a": array, "b": -array})


def test_a_large_array_leaves_its_device_in_pieces(tiny, finished, tmp_path, monkeypatch):
    def noting(member, rows):
        pieces = list(rows.pieces)
        sizes.extend(piece.nbytes // len(piece) * (len(piece) - 1) for piece in pieces)
        return write(member, rows._replace(pieces=pieces))

    sizes, write, limit = [], checkpoints._write, 256 * 4 * 4  # a run's observations in replay
    monkeypatch.setattr("espjax.training.wave._PIECE_BYTES", limit)
    monkeypatch.setattr(checkpoints, "_write", noting)
    with pytest.raises(KeyboardInterrupt):
        espjax.train(tiny(), 8, out=tmp_path / "out", callback=interrupt)
    espjax.train(tiny(), 8, out=tmp_path / "out")

    assert max(sizes) < limit  # without the last row, which may be larger alone
    assert_same_bits(tmp_path / "out", finished)


@pytest.mark.parametrize(("owner", "name"), [(checkpoints, "_write"), (os, "fsync")])
def test_a_full_disk_loses_nothing(tiny, stopped, finished, monkeypatch, owner, name):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(stopped)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space left"):
        patch.setattr(owner, name, no_space)
        espjax.train(tiny(), 8, out=stopped)

    assert contents(stopped) == before
    espjax.train(tiny(), 8, out=stopped)
    assert_same_bits(stopped, finished)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("100/thesis.tex", "Chapter 1", "not espjax's, such as 100"),
        ("curves.csv", "a,b", "not espjax's, such as curves.csv"),
        ("plan.json", '{"holiday": "Rome"}', "is not espjax's"),
        ("plan.json", '{"format": 99}', "upgrade espjax"),
    ],
)
def test_someone_elses_folder_is_refused_untouched(cli, tmp_path, name, text, message):
    out = tmp_path / "out"
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text(text)
    before = contents(out), sorted(out.rglob("*"))

    result = cli("sweep", write_sweep(tmp_path / "s.toml"), "--out", out)

    assert result.code == 1 and message in result.text and cli("status", out).code == 1
    assert (contents(out), sorted(out.rglob("*"))) == before


def test_a_place_that_cannot_hold_a_folder_is_refused(tiny, tmp_path, monkeypatch):
    def denied(*_, **__):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Not a directory"):
        espjax.train(tiny(), 8, out=tmp_path / "file/out")
    monkeypatch.setattr(os, "mkdir", denied)  # as root, no mode would deny it
    with pytest.raises(StoreError, match=r"Cannot write .*Permission denied"):
        espjax.train(tiny(), 8, out=tmp_path / "out")


def test_changed_settings_are_refused_with_the_difference(tiny, stopped):
    before, usual = contents(stopped), tiny().agent.discount
    with pytest.raises(StoreError, match=f"agent.discount: stored {usual}, asked 0.5"):
        espjax.train(tiny().set({"agent.discount": 0.5}), 8, out=stopped)
    with pytest.raises(StoreError, match="holds dqn on CartPole-v1, not ppo on CartPole-v1"):
        espjax.train(tiny("ppo"), 8, out=stopped)
    assert contents(stopped) == before


def test_a_setting_newer_than_the_folder_had_its_default(tiny, stopped, finished):
    edit_plan(stopped, lambda plan: plan["experiments"][0]["settings"].pop("loop.snapshots"))

    assert espjax.load(stopped)[0].experiment.loop.snapshots == 0
    assert espjax.load(stopped, tiny().set({"loop.snapshots": 3}))[0].experiment.loop.snapshots == 0
    with pytest.raises(StoreError, match=r"loop.snapshots: stored 0, asked 3"):
        espjax.train(tiny().set({"loop.snapshots": 3}), 8, out=stopped)
    espjax.train(tiny(), 8, out=stopped)
    assert_same_bits(stopped, finished)


def test_a_folder_never_imports_the_code_that_it_names(cli, tmp_path, monkeypatch):
    finished = shutil.copytree(FIXTURES / "format-1", tmp_path / "old")  # it has no digests
    (tmp_path / "named_by_folder.py").write_text("from espjax.envs import make\n")
    monkeypatch.syspath_prepend(tmp_path)
    edit_plan(finished, lambda plan: plan["experiments"][0].update(env="named_by_folder:make"))

    runs = espjax.load(finished)

    assert len(runs.curves) == 4 and cli("status", finished).code == 0
    with pytest.raises(EspjaxError, match="--import named_by_folder"):
        runs[0]
    assert "named_by_folder" not in sys.modules


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.sampled_from(["plan.json", "runs.json", "finished.json", "000000/curves.csv"]),
    st.integers(1, 300),
    st.sampled_from([b"", b"9", b"-", b",", b"x", b"\xff"]),
)
def test_a_damaged_file_is_read_or_refused(originals, name, from_end, replacement):
    path = next((originals / "finished").rglob(name))
    sound = path.read_bytes()
    place = -from_end % len(sound)
    path.write_bytes(sound[:place] + replacement + sound[place + 1 :])
    try:
        with contextlib.suppress(StoreError):
            assert len(run_states(Folder(originals / "finished"))) == 8
            assert len(espjax.load(originals / "finished").final) == 8
    finally:
        path.write_bytes(sound)


def test_numbers_come_back_from_a_table_with_the_same_bits():
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    table = pd.DataFrame({"run": 0, "value": bits.astype(str).astype(float)})
    pd.testing.assert_frame_equal(files.from_csv(files.to_csv(table)), table, check_exact=True)


def test_text_in_a_table_is_never_a_formula():
    table = pd.DataFrame({"env": ["=1+1", "plain"], "value": [-1.5, 2.0]})
    assert files.to_csv(table) == "env,value\n'=1+1,-1.5\nplain,2.0\n"


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.glob("format-*/")))
def test_a_folder_of_an_earlier_version_opens_and_goes_on(tmp_path, version):
    folder = shutil.copytree(FIXTURES / version, tmp_path / version)
    expected = json.loads((FIXTURES / f"{version}.json").read_text())
    runs = espjax.load(folder)

    pd.testing.assert_frame_equal(runs.curves, pd.read_csv(folder / "curves.csv"))
    found = [run.q_values(np.float32(expected["observation"])) for run in runs]
    np.testing.assert_allclose(found, expected["q_values"], atol=1e-5)
    assert set(run_states(Folder(folder))["state"]) == {"done"}

    first = runs[0]
    longer = espjax.train(first.experiment, len(runs), steps=2 * first.step, out=folder)
    assert longer.snapshot_steps(0) == [first.step, 2 * first.step] and not longer.diverged
    assert not list(folder.rglob("damaged-*"))


@pytest.mark.cpu_only
def test_every_vmap_of_a_format_1_wave_counts_as_lengthened(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "runs")
    edit_plan(folder, lambda plan: plan.update(packs=[[1, [0]], [1, [1]]]))
    longer = espjax.load(folder)[0].experiment.set({"loop.steps": 400})
    since = continued(Folder(folder), Request([longer], [(0, {})], [0, 1]))
    assert [*map(since.plan.lengthened, (0, 1))] == [(200,), (200,)]


def test_steps_that_were_lowered_by_hand_are_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "runs")
    edit_plan(folder, lambda plan: plan["experiments"][0]["settings"].update({"loop.steps": 100}))
    with pytest.raises(StoreError, match=r"edited plan\.json, undo that: it needs at least 200"):
        espjax.load(folder)


def test_a_sharded_and_part_trained_folder_of_format_1_goes_on(tmp_path):
    whole, folder = (shutil.copytree(FIXTURES / "format-1", tmp_path / name) for name in "ab")
    experiment = espjax.load(whole)[0].experiment
    before = contents(whole)
    espjax.train(experiment, 2, out=whole)
    assert contents(whole) == before
    espjax.train(experiment, 2, steps=400, out=whole)

    # As a second host left it: half way, in `arrays.npz`, with two more seeds in the plan.
    def lengthen_and_add_seeds(plan):
        plan["experiments"][0]["settings"]["loop.steps"] = 400
        plan["runs"] += [[0, 2], [0, 3]]
        plan["packs"] += [[1, [2]], [1, [3]]]

    edit_plan(folder, lengthen_and_add_seeds)
    (wave,) = Folder(folder).waves()
    old, arrays = wave.path / "checkpoint-200", wave.checkpoint(200)
    (wave.path / "finished.json").unlink()
    for path in old / "arrays", wave.path / "policy-200":
        shutil.rmtree(path)
    np.savez(old / "arrays.npz", **arrays)
    sums = {"arrays.npz": hashlib.sha256((old / "arrays.npz").read_bytes()).hexdigest()}
    manifest = json.loads((old / "manifest.json").read_text()) | {"sha256": sums}
    (old / "manifest.json").write_text(json.dumps(manifest))
    assert espjax.load(folder)[1].step == 200
    assert list(run_states(Folder(folder))["state"]) == ["interrupted"] * 2 + ["waiting"] * 2

    assert espjax.train(experiment, 4, steps=400, out=folder, shard="1/2").unfinished == [0, 1, 2]
    runs = espjax.train(experiment, 4, steps=400, out=folder, shard="0/2")

    assert not runs.unfinished and not [*folder.rglob("checkpoint-*"), *folder.rglob("damaged-*")]
    np.testing.assert_equal(weights(runs[:2]), weights(espjax.load(whole)))


def test_optimisers_and_schedules_are_named_by_their_arguments():
    def values(rate):
        schedule = optax.piecewise_constant_schedule(1e-3, {10: rate})
        return [
            optax.adam(rate),
            optax.sgd(rate),
            optax.chain(optax.clip(rate), optax.adam(1e-3)),
            optax.adam(schedule),
            optax.inject_hyperparams(optax.sgd)(rate),
            optax.MultiSteps(optax.sgd(rate), 2).gradient_transformation(),
            jax.tree_util.Partial(lambda count: rate / count),
            schedule,
        ]

    names = [to_data(value)["object"] for value in values(0.1) + values(0.2)]
    assert len(set(names)) == 16 and names[:8] == [to_data(v)["object"] for v in values(0.1)]
