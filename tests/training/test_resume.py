import signal
import subprocess
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
from sweeping import assert_same_bits, contents, interrupt, weights, write_sweep

import espjax
from espjax.errors import StoreError
from espjax.store import checkpoints, files
from espjax.store.folder import curves
from espjax.store.waves import WaveFolder
from espjax.training.wave import LiveWave

# The command line, but for good stuck in the middle of writing its fourth checkpoint.
STUCK = """
import itertools, sys
from espjax.cli import main
from espjax.store import checkpoints

save, count = checkpoints.save, itertools.count(1)

def never():
    print("stuck", flush=True)
    yield sys.stdin.read()

def stick(path, arrays, label):
    last = {"last": checkpoints.Rows(1, never())} if next(count) == 4 else {}
    save(path, arrays | last, label)

checkpoints.save = stick
main()
"""


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def experiment(tiny):
    return tiny().set({"loop.evaluations": 4, "loop.snapshots": 1})


@pytest.fixture(scope="module")
def unbroken(experiment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    espjax.train(experiment, 8, out=folder)
    return folder


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_process_holds_its_shard_until_it_is_killed(cli, tmp_path, algorithm):
    command = ["sweep", write_sweep(tmp_path / "s.toml", algorithm, evaluations=5), "--out"]
    out = tmp_path / "killed"
    cli(*command, tmp_path / "unbroken")
    stuck = [sys.executable, "-c", STUCK, *command, out, "--checkpoint-seconds", "0"]

    with subprocess.Popen(stuck, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"stuck\n"
        second = cli(*command, out)
        assert second.code == 1 and "Another process is training" in second.text
        assert cli(*command, out, "--shard", "1/2").code == 1
        assert "8 runs: 8 running" in cli("status", out).text
        partial = espjax.load(out)
        assert 0 < partial.curves["step"].max() < 400 and 0 < partial[0].step < 400
        process.kill()

    assert list(out.rglob("*.partial")) and "8 runs: 8 interrupted" in cli("status", out).text
    assert cli(*command, out).code == 0
    assert_same_bits(out, tmp_path / "unbroken")
    assert not [*out.rglob("*.partial"), *out.rglob("checkpoint-*")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_saves_and_is_then_passed_on(experiment, unbroken, tmp_path, number):
    def send(rows):
        if rows["step"][0] == 100:
            signal.raise_signal(number)

    seen, steps = [], []
    before = signal.signal(number, lambda *_: seen.append(espjax.load(tmp_path)[0].step))
    try:
        with pytest.raises(KeyboardInterrupt):
            espjax.train(experiment, 8, out=tmp_path, callback=send)
    finally:
        signal.signal(number, before)

    espjax.train(experiment, 8, out=tmp_path, callback=lambda rows: steps.append(rows["step"][0]))

    assert seen == [100] and steps == [200, 300, 400]
    assert_same_bits(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (WaveFolder, "save_curves"),
        (WaveFolder, "save_policy"),
        (WaveFolder, "finish"),
        (WaveFolder, "tidy"),
        (checkpoints, "save"),
        (files, "write"),
    ],
)
def test_a_death_between_any_two_writes_is_made_good(
    experiment, unbroken, tmp_path, monkeypatch, owner, name
):
    real = getattr(owner, name)

    def die_after(*arguments):
        real(*arguments)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, die_after)
        espjax.train(experiment, 8, out=tmp_path, checkpoint_seconds=0)

    espjax.train(experiment, 8, out=tmp_path)

    assert_same_bits(tmp_path, unbroken)
    assert not list(tmp_path.rglob("checkpoint-*"))


def test_seconds_count_only_training_and_stay_out_of_the_merged_curves(
    experiment, tmp_path, monkeypatch
):
    def tick(rows):
        clock.now += 1000  # what happens between chunks does not count
        if rows["step"][0] == 100:
            interrupt(rows)

    def advance(wave, stop, real=LiveWave.advance):
        clock.now += (stop - wave.iteration) * wave.loop.iteration_steps  # a second for each step
        return real(wave, stop)

    clock = types.SimpleNamespace(now=0, monotonic=time.monotonic, perf_counter=lambda: clock.now)
    monkeypatch.setattr("espjax.training.trainer.time", clock)
    monkeypatch.setattr(LiveWave, "advance", advance)
    with pytest.raises(KeyboardInterrupt):
        espjax.train(experiment, 8, out=tmp_path, callback=tick)
    runs = espjax.train(experiment, 8, out=tmp_path, callback=tick)

    timed = curves(runs.plan, runs.waves, seconds=True)
    assert timed["seconds"].tolist() == timed["step"].tolist()
    assert "seconds" not in pd.read_csv(tmp_path / "curves.csv")


def test_a_finished_folder_is_left_alone(experiment, unbroken):
    before, evaluations = contents(unbroken), []
    runs = espjax.train(experiment, 8, out=unbroken, callback=evaluations.append)
    assert contents(unbroken) == before and not evaluations and not runs.unfinished


def test_a_snapshot_is_the_policy_at_its_step(experiment, unbroken, tmp_path):
    def stop_half_way(rows):
        if rows["step"][0] == 300:
            raise Killed

    plain = experiment.set({"loop.snapshots": 0})
    with pytest.raises(Killed):
        espjax.train(plain, 8, out=tmp_path, checkpoint_seconds=0, callback=stop_half_way)
    runs, stopped = espjax.load(unbroken), espjax.load(tmp_path)

    assert runs.snapshot_steps(5) == [200, 400]
    np.testing.assert_equal(weights([runs.at(5, 200)]), weights([stopped.at(5, 200)]))
    observation = np.ones(4, np.float32)
    assert (runs.at(5, 200).q_values(observation) != runs[5].q_values(observation)).all()


def test_only_runs_that_kept_their_buffer_can_be_made_longer(experiment, unbroken, tmp_path):
    with pytest.raises(StoreError, match=r"(?s)stored 400, asked 800.*--keep-buffer"):
        espjax.train(experiment, 8, steps=800, out=unbroken)
    short, steps = espjax.train(experiment, 8, out=tmp_path, keep_buffer=True).curves, []

    runs = espjax.train(
        experiment, 8, steps=800, out=tmp_path, callback=lambda rows: steps.append(rows["step"][0])
    )

    assert steps == [600, 800] and runs[0].step == 800
    early = runs.curves[runs.curves["step"] <= 400].reset_index(drop=True)
    pd.testing.assert_frame_equal(early.drop(columns="lengthened_from"), short)
    assert not list(tmp_path.rglob("checkpoint-*"))
