"""Weights & Biases, read back from the files of its offline mode."""

import collections
import json
import struct

import pytest
from sweeping import write_sweep

import espjax
from espjax.sweeps import tracking


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr(tracking, "_MOST_LIVE", 3)
    import wandb

    yield
    wandb.teardown()


def logged(folder):
    """By W&B's id: the run's record, and its rows over all sessions."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs, rows = {}, collections.defaultdict(list)
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data = path.read_bytes()[7:]
        while data:  # a record is a checksum, its length, a kind and its bytes
            (length,) = struct.unpack("<H", data[4:6])
            record, data = Record.FromString(data[7 : 7 + length]), data[7 + length :]
            if record.HasField("run"):
                runs[name := record.run.run_id] = record.run
            if record.HasField("history"):
                items = record.history.item
                rows[name].append(
                    {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}
                )
    return runs, rows


def assert_every_row_once(folder):
    (runs, rows), curves = logged(folder), espjax.load(folder).curves
    assert len(runs) == curves["run"].nunique()
    for name, run in runs.items():
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        own = curves[curves["run"] == int(name.rpartition("-")[2])]
        assert config["seed"] == own["seed"].iloc[0]
        assert config["agent"]["hidden"] == [16]
        pairs = [[row["_step"], row["eval_return"]] for row in rows[name]]
        assert pairs == own[["step", "eval_return"]].to_numpy().tolist()
    return runs


def test_each_seed_is_a_run_that_a_longer_training_continues(cli, tmp_path):
    out, grid = tmp_path / "out", "[grid]\nagent.discount = [0.5, 0.75]"
    for steps in (400, 800, 800):
        file = write_sweep(tmp_path / "s.toml", top="seeds = 4", tables=grid, steps=steps)
        assert not cli("sweep", file, "--out", out, "--keep-buffer", "--wandb", "my project").code
    runs = assert_every_row_once(out).values()
    assert {run.project for run in runs} == {"my project"}
    assert "dqn-CartPole-v1-discount=0.75-run5-seed1" in {run.display_name for run in runs}
    assert list(collections.Counter(run.run_group for run in runs).values()) == [4, 4]


def test_training_outlives_a_failure_of_wandb(tiny, tmp_path, monkeypatch, caplog):
    import wandb

    def fail(**_):
        raise wandb.errors.CommError("no answer")

    with tracking.WandB(tmp_path / "out", "p") as log, monkeypatch.context() as patch:
        patch.setattr(wandb, "init", fail)
        espjax.train(tiny(), 8, out=tmp_path / "out", callback=log, progress=False)
    assert "no answer. Training goes on" in caplog.text
    assert_every_row_once(tmp_path / "out")


def test_what_a_disabled_wandb_dropped_is_sent_later(cli, tmp_path, monkeypatch):
    import wandb

    command = "sweep", write_sweep(tmp_path / "s.toml"), "--out", tmp_path / "out", "--wandb", "p"
    for mode in ("disabled", "offline"):
        monkeypatch.setenv("WANDB_MODE", mode)
        assert not cli(*command).code
        wandb.teardown()
    assert_every_row_once(tmp_path / "out")
