"""A folder is written only by the job that owns it, and damage to it is named."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sweeping import HARMS, assert_same_bits, contents, cut, empty, remove, swap, write_sweep

import espjax
from espjax.errors import StoreError
from espjax.store import checkpoints
from espjax.sweeps.tracking import TensorBoard

WAVE = "waves/000000"
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def experiment(tiny):
    return tiny().set({"loop.snapshots": 1})


@pytest.fixture(scope="module")
def other(experiment):
    return experiment.set({"agent.learning_rate": 0})


@pytest.fixture(scope="module")
def originals(experiment, other, tmp_path_factory):
    path = tmp_path_factory.mktemp("originals")
    espjax.train(experiment, 8, out=path / "own", keep_buffer=True)
    espjax.train(other, 8, out=path / "other", keep_buffer=True)
    return path


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals / "own", tmp_path / "r")


def at(step, action):
    return lambda rows: rows["step"][0] == step and action()


@pytest.mark.parametrize("step", [0, 200, 400])
def test_a_job_whose_folder_was_replaced_stops_and_harms_nothing(experiment, other, tmp_path, step):
    def replace():
        shutil.rmtree(out)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(espjax.train, other, 8, out=out).result()
        after.update(contents(out))

    out, after = tmp_path / "r", {}
    with pytest.raises(StoreError, match="removed, renamed or replaced"):
        espjax.train(experiment, 8, out=out, callback=at(step, replace))
    assert contents(out) == after


def test_a_folder_replaced_in_the_middle_of_a_write_is_unharmed(
    experiment, originals, tmp_path, monkeypatch
):
    def replace_then_write(member, rows):
        if not after:
            shutil.rmtree(out)
            shutil.copytree(originals / "other", out)
            (out / WAVE / "policy-200.npz.partial").write_text("the new job's")
            after.update(contents(out))
        return write(member, rows)

    out, after, write = tmp_path / "r", {}, checkpoints._write
    monkeypatch.setattr(checkpoints, "_write", replace_then_write)
    with pytest.raises(StoreError, match="removed, renamed or replaced"):
        espjax.train(experiment, 8, out=out)
    assert contents(out) == after


def test_a_renamed_folder_leaves_no_stub_and_goes_on(experiment, originals, tmp_path):
    def rename_then_log(rows):
        at(200, lambda: old.rename(new))(rows)
        log(rows)

    old, new, log = tmp_path / "r", tmp_path / "r2", TensorBoard(tmp_path / "r/tensorboard")
    with pytest.raises(StoreError, match="repeat the command with its new name"):
        espjax.train(experiment, 8, out=old, callback=rename_then_log, checkpoint_seconds=0)
    assert not old.exists()
    espjax.train(experiment, 8, out=new)
    assert_same_bits(new, originals / "own")


def test_a_job_whose_wave_was_removed_stops(experiment, originals, tmp_path):
    remove = at(200, lambda: shutil.rmtree(tmp_path / WAVE))
    with pytest.raises(StoreError, match="000000 was removed"):
        espjax.train(experiment, 8, out=tmp_path, callback=remove)
    assert not (tmp_path / WAVE).exists()


def test_a_tuning_stops_when_its_folder_is_removed(tiny, tmp_path):
    out, ranges = tmp_path / "t", {"agent.learning_rate": [1e-3, 1e-2]}
    with pytest.raises(StoreError, match="removed, renamed or replaced"):
        espjax.tune(tiny(), ranges, 4, out=out, callback=lambda _: shutil.rmtree(out))
    assert not out.exists()


FILES = [
    f"{WAVE}/{name}" for name in ("runs.json", "curves.csv", "policy-200.npz", "policy-400.npz")
]
DAMAGE = [
    *((name, harm) for name in [*FILES, "plan.json"] for harm in HARMS),
    *((f"{WAVE}/finished.json", harm) for harm in (empty, cut)),
    *((WAVE, harm) for harm in (remove, swap)),
]


@pytest.mark.parametrize(("name", "harm"), DAMAGE)
def test_every_command_names_damage_and_changes_nothing(cli, originals, folder, name, harm):
    harm(folder / name, originals / "other" / name)
    before, sweep = contents(folder), write_sweep(folder.parent / "s.toml", snapshots=1)

    with pytest.raises(StoreError) as refusal:
        espjax.load(folder)
    for command in (["sweep", sweep, "--out"], ["status"], ["report"], ["watch"]):
        result = cli(*command, folder)
        assert result.code == 1 and str(refusal.value) in result.text

    named = WAVE if harm is swap and name.endswith(".json") else Path(name).name
    assert named in str(refusal.value) and contents(folder) == before


def test_the_repair_that_is_advised_gives_the_same_bits(experiment, originals, folder):
    (folder / WAVE / "curves.csv").unlink()
    with pytest.raises(StoreError, match=r"curves.csv is missing. .* move .*000000 and curves.csv"):
        espjax.train(experiment, 8, out=folder)
    for name in (WAVE, "curves.csv"):
        remove(folder / name, None)
    espjax.train(experiment, 8, out=folder)
    assert_same_bits(folder, originals / "own")


@pytest.mark.parametrize("name", ["curves.csv", f"{WAVE}/finished.json"])
def test_what_follows_from_the_rest_is_made_again(experiment, originals, folder, name):
    def note(_):
        lengths.append(len(espjax.load(folder).curves))

    lengths = []
    for path in (folder / name, folder / WAVE / "checkpoint-400.npz"):
        path.unlink()
    espjax.train(experiment, 8, out=folder, callback=note, checkpoint_seconds=0)
    assert set(lengths) <= {32}
    assert_same_bits(folder, originals / "own")


def test_a_wave_of_a_larger_folder_is_refused(experiment, folder, tmp_path):
    espjax.train(experiment, 16, out=shutil.copytree(folder, tmp_path / "larger"))
    shutil.copytree(tmp_path / "larger/waves/000008", folder / "waves/000008")
    with pytest.raises(StoreError, match="000008 holds other runs"):
        espjax.train(experiment, 8, out=folder)


@pytest.mark.parametrize("harm", [cut, swap])
def test_a_damaged_end_is_not_trained_over(experiment, originals, folder, harm):
    name = f"{WAVE}/checkpoint-400.npz"
    harm(folder / name, originals / "other" / name)
    before = contents(folder)
    with pytest.raises(StoreError, match=r"checkpoint-400.npz is damaged"):
        espjax.train(experiment, 8, steps=800, out=folder)
    assert contents(folder) == before and not espjax.load(folder).unfinished


def test_loaded_runs_do_not_read_a_folder_that_took_their_place(originals, folder):
    runs = espjax.load(folder)
    swap(folder, originals / "other")
    for read in (lambda: runs.curves, lambda: runs[0]):
        with pytest.raises(StoreError, match="is damaged"):
            read()


@pytest.mark.parametrize("version", ["format-1", "format-3"])
@pytest.mark.parametrize("pattern", ["curves.csv", "policy-*", None])
def test_damage_to_an_earlier_format_is_named(tmp_path, version, pattern):
    folder = shutil.copytree(FIXTURES / version, tmp_path / version)
    if pattern:
        remove(next((folder / WAVE).glob(pattern)), None)
    else:  # the header, and the first evaluation of two runs
        path = folder / WAVE / "curves.csv"
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    with pytest.raises(StoreError, match="is missing" if pattern else "is cut short"):
        espjax.load(folder)
