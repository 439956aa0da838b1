"""Waves on machines that are not here. A stand-in accelerator computes on the CPU."""

import dataclasses
import json
import signal
import types

import jax
import pandas as pd
import pytest
from sweeping import assert_same_bits, interrupt

import espjax
from espjax.errors import InputError
from espjax.store.folder import Folder, Shard
from espjax.training import kernel, memory, programs
from espjax.training.machine import Machine
from espjax.training.request import Request
from espjax.training.schedule import Schedule

pytestmark = pytest.mark.cpu_only
GIB = 2**30
CPU = Machine((jax.devices()[0],), 2)


@dataclasses.dataclass(frozen=True)
class Cards(Machine):
    memory: int | None = 60 * GIB
    host_memory: int = 128 * GIB
    platform = "gpu"

    def __str__(self):
        return f"{len(self.devices)} × card"


def cards(count=1, **sizes):
    return Cards(CPU.devices * count, count, **sizes)


@pytest.fixture
def request_for(tiny):
    def request(seeds, groups=1):
        changes = [(0, {"loop.warmup_fraction": 0.1 + n / 100}) for n in range(groups)]
        return Request([tiny()], changes, range(seeds))

    return request


def planned(request, machine, folder=None, shard="0/1"):
    """The shard's own waves. A folder keeps the plan."""
    schedule = Schedule(request, folder, machine, Shard.parse(shard))
    if folder:
        folder.save_plan(schedule.plan)
    return schedule.own


def widths(waves):
    return [wave.width for wave in waves]


def test_a_plan_begun_on_a_cpu_does_not_hold_a_gpu_back(request_for, tmp_path):
    request, folder = request_for(1024), Folder(tmp_path)
    first, *others = planned(request, CPU, folder)
    folder.new_wave(first.runs)

    waves = planned(request, cards(), folder)

    assert (first.width, len(first.runs), len(others)) == (4, 128, 7)
    assert widths(waves) == [128, 896] and waves[0].runs == first.runs
    assert widths(planned(request, CPU, folder)) == [4] * 8


@pytest.mark.parametrize(
    ("groups", "seeds", "count", "expected"),
    [
        (8, 16, 8, [16] * 8),
        (8, 16, 2, [16] * 8),
        (1, 1024, 8, [128] * 8),
        (3, 12, 8, [4] * 6 + [6] * 2),
        (1, 3, 8, [1] * 3),
    ],
)
def test_groups_are_shared_out_before_they_are_narrowed(
    request_for, tmp_path, groups, seeds, count, expected
):
    request, folder = request_for(seeds, groups), Folder(tmp_path)
    shards = [planned(request, cards(), folder, f"{i}/{count}") for i in range(count)]

    assert widths(planned(request, cards(count))) == expected
    assert sorted(width for own in shards for width in widths(own)) == expected
    assert max(map(len, shards)) == -(-len(expected) // count)
    runs = [run for own in shards for wave in own for run in wave.runs]
    assert sorted(runs) == list(range(groups * seeds))


def test_a_shard_on_another_machine_repacks_only_its_own_runs(request_for, tmp_path):
    request, folder = request_for(64), Folder(tmp_path)
    first = planned(request, CPU, folder, "0/2")
    (second,) = planned(request, cards(), folder, "1/2")

    assert planned(request, CPU, folder, "0/2") == first and second.width == 32
    assert sorted(second.runs + first[0].runs) == list(range(64))


def test_a_resume_keeps_the_waves_that_have_not_begun(request_for, tmp_path):
    request, folder = request_for(10, groups=3), Folder(tmp_path)
    waves = planned(request, cards(2), folder)
    for wave in waves[:2]:
        record = folder.new_wave(wave.runs)
        record.save_curves(pd.DataFrame({"run": wave.runs, "step": 0, "diverged": False}))
        record.finish(folder.plan())
    assert planned(request, cards(2), folder) == waves[2:]


def test_seeds_that_are_no_longer_asked_for_are_not_trained(request_for, tmp_path):
    planned(request_for(100), cards(), Folder(tmp_path))
    assert widths(planned(request_for(10), cards(), Folder(tmp_path))) == [10]


def test_a_wave_fits_the_card_the_host_and_the_time_to_save_it(tiny):
    experiment = tiny().set({"loop.buffer_size": 2**22})
    state = memory.state_bytes(experiment)

    def held(**sizes):
        return memory.capacity(experiment, cards(**sizes)) * state / GIB

    assert 0.1 < state / GIB < 0.3
    assert 4.5 < held(memory=10 * GIB) <= 5
    assert 3.5 < held(host_memory=8 * GIB) <= 4
    assert 15.5 < held() <= 16
    assert 2.5 < held(memory=None) <= 3
    with pytest.raises(InputError, match="this host has"):
        held(host_memory=state)


@pytest.mark.parametrize(("stats", "limit"), [(None, None), ({}, None), ({"bytes_limit": 5}, 5)])
def test_an_allocator_may_keep_no_statistics(stats, limit):
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    assert Machine((device,), 1).memory == limit


def test_the_estimate_counts_a_rollout_but_not_every_array_ever_made(tiny):
    experiment = tiny("ppo").set({"loop.rollout_length": 10_000, "loop.steps": 40_000})
    steps = 10_000 * 4
    # A step has an observation of 4 numbers, and 16 hidden units in each of two networks.
    assert steps * 4 * 4 < memory.working_bytes(experiment, "gpu") < steps * 4 * (4 + 32) * 8


@pytest.mark.parametrize(("platforms", "refused"), [("", True), ("cpu", False)])
def test_a_gpu_job_does_not_fall_back_to_the_cpu(tiny, tmp_path, monkeypatch, platforms, refused):
    monkeypatch.setattr(Machine, "local", lambda: CPU)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    if refused:
        with pytest.raises(InputError, match="has a GPU, but JAX sees only the CPU"):
            espjax.train(tiny(), 8, out=tmp_path / "out")
    else:
        espjax.train(tiny(), 8, out=tmp_path / "out")
    assert (tmp_path / "out").exists() != refused


def test_two_cards_train_two_groups_at_once_and_both_resume(tiny, tmp_path, monkeypatch):
    def sweep(name, callback):
        grid = {"loop.warmup_fraction": [0.1, 0.2, 0.3]}
        return espjax.sweep(tiny(), grid, 4, out=tmp_path / name, callback=callback)

    def stop_when_two_have_begun(rows):
        if len(Folder(tmp_path / "stopped").waves()) == 2 and rows["step"][0] == 200:
            signal.raise_signal(signal.SIGINT)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second one would not wait

    monkeypatch.setattr(Machine, "local", cards)
    sweep("one", None)
    monkeypatch.setattr(Machine, "local", lambda: cards(2))
    with pytest.raises(KeyboardInterrupt):
        sweep("stopped", stop_when_two_have_begun)

    stopped = espjax.load(tmp_path / "stopped")
    assert [wave.runs[0] for wave in stopped.waves] == [0, 4] and len(stopped.unfinished) == 12
    assert max(step for wave in stopped.waves for step in wave.checkpoint_steps()) == 200
    sweep("stopped", None)
    assert_same_bits(tmp_path / "stopped", tmp_path / "one")


@pytest.mark.parametrize(
    ("first", "later", "recorded"),
    [("fused", "fused", "fused"), ("plain", "fused", "plain"), ("fused", "plain", None)],
)
def test_a_resume_takes_the_recorded_path_or_says_that_it_cannot(
    tiny, tmp_path, monkeypatch, capsys, first, later, recorded
):
    def train(path, callback=None):
        monkeypatch.setattr(kernel, "choose", lambda *_: path)
        return espjax.train(tiny(), 4, out=tmp_path, callback=callback)

    def plain_after_noting(experiment, width, device, is_fused, *rest):
        asked.append(is_fused)
        return compiled(experiment, width, device, False, *rest)

    asked, compiled = [], programs.compiled
    monkeypatch.setattr(Machine, "local", cards)
    monkeypatch.setattr(programs, "compiled", plain_after_noting)
    with pytest.raises(KeyboardInterrupt):
        train(first, interrupt)
    runs = train(later)

    assert asked == [first == "fused", recorded == "fused"]
    (wave,) = json.loads((tmp_path / "plan.json").read_text())["waves"]
    assert wave["network"] == runs.plan.waves[0].network == (recorded or "fused, then plain")
    assert ("cannot run on 1 × card" in capsys.readouterr().err) == (recorded is None)
