"""Helpers of the tests of sweeps and folders.

Those tests train groups of eight `tiny` runs wherever they can, so that they share one program.
"""

import json
import shutil
import signal

import jax
import numpy as np
from conftest import TINY

import espjax
from espjax.store.trees import to_arrays


def write_sweep(path, algorithm="dqn", top="seeds = 8", tables="", **changes):
    """A sweep file of the `tiny` experiment. `changes` are to its loop."""
    known = espjax.preset(algorithm, "CartPole-v1").settings
    fixed = TINY | {f"loop.{name}": value for name, value in changes.items()}
    lines = [f"{key} = {json.dumps(value)}" for key, value in fixed.items() if key in known]
    head = f'algorithm = "{algorithm}"\nenv = "CartPole-v1"\n{top}\n[set]\n'
    path.write_text(head + "\n".join(lines) + f"\n{tables}\n")
    return path


def interrupt(rows):
    """A callback that presses Ctrl-C at the first evaluation after step 0."""
    if rows["step"][0]:
        signal.raise_signal(signal.SIGINT)


def contents(folder):
    """Every file's bytes and time of change, apart from the locks."""
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


def weights(runs):
    """Each array of the agents' states, with a row per run."""
    return jax.tree.map(lambda *rows: np.stack(rows), *(to_arrays(run.state) for run in runs))


def assert_same_bits(folder, other):
    assert (folder / "curves.csv").read_bytes() == (other / "curves.csv").read_bytes()
    np.testing.assert_equal(weights(espjax.load(folder)), weights(espjax.load(other)))


def remove(path, _):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def empty(path, _):
    path.write_bytes(b"")


def cut(path, _):
    """Curves then end with a whole evaluation."""
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(
        b"".join(lines[:-8] or lines[:1]) if path.suffix == ".csv" else b"".join(lines)[:-9]
    )


def swap(path, foreign):
    foreign.stat()  # before anything is removed
    remove(path, None)
    (shutil.copytree if foreign.is_dir() else shutil.copy)(foreign, path)


HARMS = remove, empty, cut, swap  # each takes a path, and its like in another folder
