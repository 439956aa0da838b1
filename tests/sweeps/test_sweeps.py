import collections
import concurrent.futures
import contextlib
import itertools
import struct

import flax.linen
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sweeping import assert_same_bits, contents, weights, write_sweep

import espjax
from espjax.envs.shaping import ShapedReward
from espjax.errors import InputError
from espjax.sweeps.space import Space
from espjax.training import memory, programs
from espjax.training.machine import Machine

RATES = {"agent.learning_rate": [1e-3, 1e-2]}


@pytest.mark.cpu_only
def test_a_point_of_a_grid_is_the_run_that_train_gives(tiny):
    swept = espjax.sweep(tiny(), RATES, seeds=4)
    alone = espjax.train(tiny().set({"agent.learning_rate": 1e-2}), seeds=8)

    named = swept.final[["agent.learning_rate", "seed"]].to_numpy().tolist()
    assert named == [[rate, seed] for rate in (1e-3, 1e-2) for seed in range(4)]
    assert swept[4].experiment.agent.learning_rate == 1e-2
    np.testing.assert_equal(weights(swept[4:]), weights(alone[:4]))
    assert (swept.final["loss"][:4].to_numpy() != swept.final["loss"][4:].to_numpy()).all()


@pytest.mark.cpu_only
def test_traced_settings_share_one_compilation(tiny):
    grid = RATES | {"agent.discount": [0.9, 0.99], "env.gravity": [9.8, 5.0]}
    espjax.train(tiny(), seeds=8)
    before = programs._compiled.cache_info().misses

    runs = espjax.sweep(tiny(), grid | {"loop.steps": [200, 400]}, seeds=1)

    assert programs._compiled.cache_info().misses == before
    assert sorted(runs.final["step"]) == [200] * 8 + [400] * 8


@pytest.mark.cpu_only
def test_a_list_of_experiments_may_be_an_ablation(tiny, tmp_path):
    changes = [{}, {"agent.discount": 0.5}, {"agent.epsilon_end": 0.75}, {"agent.discount": 0.25}]
    listed = [tiny().set(own) for own in changes]

    espjax.sweep(listed, RATES, seeds=1, out=tmp_path)

    runs = espjax.load(tmp_path)
    expected = [each.set({"agent.learning_rate": r}) for each in listed for r in (1e-3, 1e-2)]
    assert [run.experiment.settings for run in runs] == [each.settings for each in expected]
    alone = espjax.train(expected[2], seeds=8)
    np.testing.assert_equal(weights(runs[2:3]), weights(alone[:1]))


def test_experiments_with_one_name_must_differ_in_settings_alone(tiny):
    def shaped(bonus, discount):
        env = tiny().env.wrapped(ShapedReward, lambda _: bonus)
        return tiny().replace(env=env).set({"agent.discount": discount})

    with pytest.raises(InputError, match="listed twice with the same settings"):
        espjax.sweep([tiny(), tiny()])
    with pytest.raises(InputError, match="differ in more than their settings"):
        espjax.sweep([shaped(1.0, 0.5), shaped(2.0, 0.9)])


def test_a_dry_run_counts_groups_and_memory_and_writes_nothing(cli, tmp_path):
    tables = "[grid]\nagent.double_q = [true, false]\nagent.discount = [0.5, 0.9, 0.99]"
    file = write_sweep(tmp_path / "s.toml", tables=tables, buffer_size=2**20)

    result = cli("sweep", file, "--out", tmp_path / "out", "--dry-run")

    assert "48 runs; 48 to train here, in 2 groups with 2 compilations" in result.text
    row = next(line for line in result.text.splitlines() if "agent.double_q=False" in line)
    size, unit = row.split()[-4:-2]
    # A transition has one or two observations of 16 bytes, an action, a reward and flags.
    assert unit == "MiB" and 20 <= float(size) <= 64
    assert not (tmp_path / "out").exists()


def test_seeds_and_values_can_be_added_and_runs_keep_their_ids(tiny, tmp_path):
    first = espjax.train(tiny(), seeds=8, out=tmp_path).curves
    stored = contents(tmp_path / "waves")
    usual = tiny().agent.learning_rate

    espjax.sweep(tiny(), {"agent.learning_rate": [0.0123, usual]}, seeds=8, out=tmp_path)
    runs = espjax.sweep(tiny(), {"agent.learning_rate": [0.0123, usual]}, seeds=12, out=tmp_path)

    assert stored.items() <= contents(tmp_path / "waves").items()
    assert len(runs) == 24 and not runs.unfinished
    old = runs.curves[runs.curves["run"] < 8]
    pd.testing.assert_frame_equal(old[first.columns], first)
    assert set(old["agent.learning_rate"]) == {usual}
    pd.testing.assert_frame_equal(runs.curves, pd.read_csv(tmp_path / "curves.csv"))


@pytest.mark.cpu_only
def test_three_shards_at_once_give_the_unsharded_sweep(tiny, tmp_path):
    def sweep(name, shard=None):
        grid = {"loop.warmup_fraction": [0.1, 0.2, 0.3]}
        return espjax.sweep(tiny(), grid, 8, out=tmp_path / name, shard=shard, progress=False)

    sweep("whole")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(sweep, ["shared"] * 3, ["0/3", "1/3", "2/3"]))
    assert_same_bits(tmp_path / "shared", tmp_path / "whole")

    # Whatever one shard leaves, another number of them can finish.
    assert 0 < len(sweep("mixed", "1/3").unfinished) < 24
    sweep("mixed", "0/2")
    sweep("mixed", "1/2")
    assert_same_bits(tmp_path / "mixed", tmp_path / "whole")


@pytest.mark.cpu_only
def test_a_sweep_too_large_for_the_device_runs_in_waves(tiny, monkeypatch):
    grid = {"agent.discount": [0.9, 0.95, 0.99]}
    whole = espjax.sweep(tiny(), RATES | grid, seeds=8)
    machine = Machine.local()
    room = whole.plan.waves[0].width * machine.threads
    monkeypatch.setattr(Machine, "memory", room * memory.run_bytes(tiny(), machine))

    runs = espjax.sweep(tiny(), RATES | grid, seeds=8)

    assert len(runs.waves) == -(-48 // room) and max(len(w.runs) for w in runs.waves) <= room
    pd.testing.assert_frame_equal(runs.curves, whole.curves)


def test_a_diverging_run_is_flagged_and_the_others_finish(cli, tmp_path):
    rates = [1e-3, 2e-3, 3e-3, 1e37, 4e-3, 5e-3, 6e-3, 7e-3]
    file = write_sweep(tmp_path / "s.toml", top="", tables=f"[grid]\nagent.learning_rate = {rates}")

    result = cli("sweep", file, "--out", tmp_path / "out")

    assert result.code == 0 and "1 of 8 runs diverged: run 3 (seed 0)" in result.text
    runs = espjax.load(tmp_path / "out")
    assert runs.diverged == [3] and set(runs.final["step"]) == {400}
    assert runs.final["eval_return"].isna().tolist() == [rate > 1 for rate in rates]
    assert "8 runs: 7 done, 1 diverged" in cli("status", tmp_path / "out").text


def test_a_callback_and_tensorboard_get_every_evaluation(tiny, cli, tmp_path):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    seen = []
    runs = espjax.train(tiny(), seeds=8, callback=seen.append)
    given = pd.concat(seen).sort_values(["run", "step"], ignore_index=True)
    pd.testing.assert_frame_equal(given[runs.curves.columns], runs.curves)

    usual = tiny().agent.discount
    file = write_sweep(tmp_path / "s.toml", tables=f"[grid]\nagent.discount = [{usual}]")
    cli("sweep", file, "--out", tmp_path / "out", "--tensorboard")
    (path,) = (tmp_path / f"out/tensorboard/dqn-CartPole-v1-discount={usual}-run5-seed5").iterdir()
    data, logged = path.read_bytes(), {}
    with contextlib.closing(RecordWriter(str(tmp_path / "theirs"))) as writer:
        while data:  # a record is its length, a checksum, an event and a checksum
            (length,) = struct.unpack("<Q", data[:8])
            record, data = data[12 : 12 + length], data[16 + length :]
            writer.write(record)
            event = Event.FromString(record)
            logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    assert path.read_bytes() == (tmp_path / "theirs").read_bytes()
    for row in runs.curves[runs.curves["run"] == 5].itertuples():
        assert logged[row.step, "eval_return"] == pytest.approx(row.eval_return)


def draws(distribution, count=4000, whole=False, **more):
    space = Space.read(sample={"count": count, "agent.x": distribution, **more})
    return [point["agent.x"] for point in space.points(lambda path: whole)]


def test_a_log_uniform_range_fills_each_decade_alike():
    decades = collections.Counter(np.floor(np.log10(draws({"log_uniform": [1e-5, 1e-1]}))))
    assert sorted(decades) == [-5, -4, -3, -2]
    assert list(decades.values()) == pytest.approx([1000] * 4, abs=110)  # four deviations


@pytest.mark.parametrize("distribution", [{"uniform": [1, 4]}, {"choice": [1, 2, 3, 4]}])
def test_whole_numbers_and_choices_are_drawn_alike_with_both_ends(distribution):
    counts = collections.Counter(draws(distribution, whole=True))
    assert sorted(counts) == [1, 2, 3, 4]
    assert list(counts.values()) == pytest.approx([1000] * 4, abs=110)


def test_a_sample_keeps_its_draws_when_it_grows():
    uniform = {"uniform": [0, 1]}
    first = draws(uniform, count=5)
    assert draws(uniform, count=9, **{"agent.other": uniform})[:5] == first
    assert set(draws(uniform, count=5, seed=1)).isdisjoint(first)


def test_a_sample_is_crossed_with_the_grid(tiny):
    sample = {"count": 2, "agent": {"target_period": {"log_uniform": [10, 1000]}}}
    final = espjax.sweep(tiny(), RATES, seeds=2, sample=sample).final

    periods = final["agent.target_period"].unique()
    assert len(periods) == 2 and all(10 <= period <= 1000 for period in periods)
    rows = final[["agent.learning_rate", "agent.target_period", "seed"]].to_numpy().tolist()
    assert rows == [list(row) for row in itertools.product([1e-3, 1e-2], periods, [0, 1])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {}}, "grid is empty"),
        ({"grid": {"agent.discount": jnp.zeros(0)}}, "empty list"),
        ({"grid": [("agent.discount", [0.9])]}, "must be a table"),
        ({"grid": {"agent.discount": [0.9, 1.5]}}, "agent.discount=1.5"),
        ({"grid": {"agent.target_period": range(1, 2001)}, "seeds": 501}, "limit of 1,000,000"),
        ({"grid": {"agent.activation": [lambda x: x, lambda x: -x]}}, "distinct names"),
        ({"grid": {"agent.network": [flax.linen.Dense(2)] * 2}}, "twice"),
        ({"grid": {"loop.steps": [400, 800]}, "steps": 400}, "both set and swept"),
        ({"grid": RATES, "seeds": itertools.count()}, "limit of 1,000,000"),
        ({"grid": RATES, "shard": "3/3"}, "I from 0 to N - 1"),
        ({"grid": RATES, "checkpoint_seconds": float("nan")}, "checkpoint_seconds"),
        ({"grid": {"loop.buffer_size": [2_000_000_000]}}, "lower loop.buffer_size"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(
    tiny, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setattr(Machine, "host_memory", 2**34)
    with pytest.raises(InputError, match=message):
        espjax.sweep(tiny(), out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
