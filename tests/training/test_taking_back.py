"""Steps and seeds that were planned but never run can be taken back, and no result is lost."""

import contextlib
import shutil

import pandas as pd
import pytest
from sweeping import assert_same_bits

import espjax
from espjax.errors import StoreError
from espjax.store.folder import Folder, Shard
from espjax.store.status import run_states


class Stopped(BaseException):
    pass


@pytest.fixture(scope="module")
def train(tiny):
    def call(out, seeds=8, steps=400, stop_after=None, **options):
        def stop(rows):
            if stop_after is not None and rows["step"][0] > stop_after:
                raise Stopped

        options |= {"callback": stop, "checkpoint_seconds": 0, "progress": False}
        with contextlib.nullcontext() if stop_after is None else pytest.raises(Stopped):
            return espjax.train(tiny(), seeds, steps, out, **options)

    return call


@pytest.fixture(scope="module")
def original(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder, keep_buffer=True)
    return folder


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "finished")


def states(folder):
    return run_states(Folder(folder))["state"].value_counts().to_dict()


def test_a_mistyped_budget_is_taken_back_with_its_seeds(train, original, finished):
    train(finished, 16, 4000, stop_after=1000)

    runs = train(finished)

    assert states(finished) == {"done": 8} and runs.plan.lengthened(0) == ()
    assert espjax.load(finished)[7].step == 400
    assert_same_bits(finished, original)


def test_a_mistyped_budget_leaves_no_trace_in_the_right_one(train, finished, tmp_path):
    direct = shutil.copytree(finished, tmp_path / "direct")
    train(direct, steps=800)
    train(finished, steps=4000, stop_after=1000)

    assert train(finished, steps=800).plan.lengthened(0) == (400,)
    assert_same_bits(finished, direct)
    with pytest.raises(StoreError, match="have finished 800 steps"):
        train(finished)


def test_steps_that_were_taken_back_are_not_run_twice(tiny, train, finished):
    train(finished, steps=4000, stop_after=2000)
    train(finished)
    evaluated = []

    espjax.train(tiny(), 8, 4000, finished, callback=lambda rows: evaluated.append(rows["step"][0]))

    assert evaluated == [4000]


def test_a_first_budget_is_lowered_only_if_little_is_lost(train, original, tmp_path):
    train(tmp_path / "early", steps=4000, stop_after=0)
    train(tmp_path / "early")
    assert_same_bits(tmp_path / "early", original)

    train(tmp_path / "late", steps=4000, stop_after=1000)
    with pytest.raises(StoreError, match=r"stored 4000, asked 400\nIts runs have had"):
        train(tmp_path / "late")


def test_no_budget_changes_under_a_shard_that_is_training(train, finished):
    train(finished, steps=4000, stop_after=0)
    folder = Folder(finished)
    with folder.claim(Shard(1, 2)), pytest.raises(StoreError, match="Another shard is training"):
        train(finished, shard="0/2")
    assert folder.plan().budget(0) == 4000


def test_mistyped_seeds_are_taken_back_and_can_return(train, original, finished):
    train(finished, 1200, stop_after=100)
    assert sum(states(finished).values()) == 1200

    train(finished)

    assert states(finished) == {"done": 8} and len(espjax.load(finished)) == 8
    assert_same_bits(finished, original)
    begun = Folder(finished).waves()[1].runs
    train(finished, 9, stop_after=100)
    assert states(finished) == {"done": 8, "interrupted": len(begun)}


def test_finished_runs_are_never_taken_back(train, original, finished):
    train(finished, [8, 9, 10, 11, 12, 13, 14, 15], stop_after=0)
    train(finished, range(16, 24))
    assert states(finished) == {"done": 16, "interrupted": 8}  # other seeds take nothing back

    train(finished, 2)

    runs = espjax.load(finished)
    assert runs.ids == [*range(8), *range(16, 24)] and runs[8].seed == 16
    pd.testing.assert_frame_equal(runs[:8].curves, espjax.load(original).curves)


def test_lengthened_and_unbroken_runs_are_told_apart(tiny, finished, capsys):
    runs = espjax.train(tiny(), 16, 800, finished)

    plan = Folder(finished).plan()
    assert [plan.lengthened(run) for run in runs.ids] == [(400,)] * 8 + [()] * 8
    assert runs.final["lengthened_from"].tolist() == ["[400]"] * 8 + ["[]"] * 8
    assert "keep the two apart" in capsys.readouterr().err


def test_a_folder_in_which_nothing_has_begun_takes_any_setting(tiny, finished):
    shutil.rmtree(finished / "waves")
    (finished / "curves.csv").unlink()
    espjax.train(tiny().set({"agent.discount": 0.5}), 8, out=finished)
    assert Folder(finished).plan().settings(0)["agent.discount"] == 0.5


def test_a_finished_folder_that_is_read_only_gives_its_runs(tiny, finished, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("os.access", lambda *_: False)  # modes would not stop root
    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    assert len(espjax.train(tiny(), 8, out=finished).final) == 8
    with pytest.raises(StoreError, match="Permission denied"):
        espjax.train(tiny(), 9, out=finished)
