import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sweeping import assert_same_bits, weights, write_sweep

import espjax
from espjax.training.machine import memory_limits

# Seven seeds on four devices: once to the end, and once half way.
FOUR_DEVICES = """
import signal, sys
import espjax

experiment = espjax.load(sys.argv[1] + "/one")[0].experiment
espjax.train(experiment, 7, out=sys.argv[1] + "/four")
stop = lambda rows: rows.step[0] == 200 and signal.raise_signal(signal.SIGTERM)
espjax.train(experiment, 7, out=sys.argv[1] + "/moved", callback=stop)
"""


@pytest.mark.cpu_only
def test_four_devices_agree_with_one_and_hand_over_to_it(tiny, tmp_path):
    one = espjax.train(tiny(), 8, out=tmp_path / "one")[:7]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}

    ended = subprocess.run([sys.executable, "-c", FOUR_DEVICES, tmp_path], env=environment)

    assert ended.returncode == -15 and espjax.load(tmp_path / "moved")[6].step == 200
    moved = espjax.train(tiny(), 7, out=tmp_path / "moved")
    for runs in (espjax.load(tmp_path / "four"), moved):
        assert runs.plan.device == "4 × cpu"
        pd.testing.assert_frame_equal(runs.curves, one.curves, rtol=1e-4)
        found = weights(runs)
        for name, expected in weights(one).items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.cpu_only
def test_two_hosts_share_a_sweep_and_the_idle_one_waits(cli, spawn, tmp_path):
    file = write_sweep(tmp_path / "s.toml", tables="[grid]\nloop.warmup_fraction = [0.1, 0.2]")
    cli("sweep", file, "--out", tmp_path / "whole")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    command = ["sweep", file, "--out", tmp_path / "hosts", "--coordinator", address]

    # Shard 0 is done already, so it has to wait for a shard that has not made its claim.
    cli("sweep", file, "--out", tmp_path / "hosts", "--shard", "0/2")

    hosts = [spawn(*command, "--shard", f"{number}/2", env=direct) for number in range(2)]

    for host, news in zip(hosts, ("Nothing is left", "Training 8 runs"), strict=True):
        text = host.communicate()[0]
        assert host.returncode == 0 and news in text, text
        assert "left to other shards" not in text
    assert_same_bits(tmp_path / "hosts", tmp_path / "whole")


def test_a_schedulers_memory_limit_is_found_above_the_process(tmp_path):
    given = {
        "proc/self/cgroup": "4:memory:/old\n1:cpu:/\n0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": "4096",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "8192",
    }
    for name, text in given.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sorted(memory_limits(tmp_path)) == [4096, 8192]
