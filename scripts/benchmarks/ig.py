"""Measure exact integrated gradients beside Captum's, and write results/integrated_gradients.md.

    python scripts/benchmarks/ig.py --peer PYTHON_WITH_TORCH_AND_CAPTUM [--combiner FILE.npz]...

Both sides get the same pairs and the same cores (Linux; choose them with `taskset`).
"""

import argparse
import os
import re
import resource
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import ig_reference as ig
import jax
import numpy as np

from espjax.ops.attribution import integrated_gradients
from espjax.ops.piecewise import relu_integrated_gradients

PAIRS, MANY_PAIRS, FEATURES, STEPS = 200, 100_000, 8, 50
PAPER = (512, 256)
RANDOM = {  # hidden sizes: path lengths
    (64,): [1.0],
    (64, 64): [0.1, 1.0],
    PAPER: [0.1, 1.0],
    (64, 64, 64, 64): [0.001, 1.0],
}

REPORT = """\
# Integrated gradients: accuracy and speed

Written by `{command}` on {hardware}; jax {jax}, {versions}.

A random combiner has {features} inputs and He-scaled weights. Its pairs are standard normal points
and others about the given length away in each feature. A named combiner was read from a file with
its pairs. Each row is {pairs} pairs, or those of the file, in one call.

## Error

The total absolute error of a pair's float32 contributions, over their total magnitude, against
exact integration in float64: 95th percentile / worst.

| Combiner | Pieces, median / most | Exact | Captum, {steps} steps |
|---|---|---|---|
{errors}

## Pairs per {second}

The fastest of several calls, after compilation. Captum runs at the best of six internal batch
sizes, with one thread or one per core. Much of its time is a fixed cost per pair and step, so the
last column shows the same quadrature compiled, as `espjax.ops.integrated_gradients`.

| Combiner | Exact | Captum (internal batch) | Exact / Captum | Quadrature, {steps} steps |
|---|---|---|---|---|
{speeds}

## Memory

{memory}
"""

exact = jax.jit(relu_integrated_gradients)


@jax.jit
def quadrature(layers: ig.Layers, preferred: jax.Array, other: jax.Array) -> jax.Array:
    def combine(values: jax.Array) -> jax.Array:
        for weights, bias in layers[:-1]:
            values = jax.nn.relu(values @ weights + bias)
        return (values @ layers[-1][0] + layers[-1][1])[0]

    return integrated_gradients(combine, preferred, other, STEPS)


def random_problem(hidden: tuple[int, ...], length: float, pairs: int = PAIRS) -> ig.Problem:
    rng = np.random.default_rng(0)
    layers = ig.random_layers(rng, (FEATURES, *hidden, 1))
    return layers, *ig.random_pairs(rng, pairs, FEATURES, length)


def sizes(layers: ig.Layers) -> str:
    return "-".join(str(len(bias)) for _, bias in layers[:-1]) or "linear"


def measure_memory() -> str:
    """Call this first: it reads the peak of the whole process."""
    problem = random_problem(PAPER, 0.01, MANY_PAIRS)
    exact(*problem).block_until_ready()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{MANY_PAIRS:,} pairs through a {sizes(problem[0])} combiner in one call: the process "
        f"peaks at {peak:.2f} GiB, Python, JAX and compilation included."
    )


def seconds(fn: Callable[..., jax.Array], problem: ig.Problem, clock: str) -> float:
    arguments = jax.device_put(problem)
    fn(*arguments).block_until_ready()
    timer = timeit.Timer(lambda: fn(*arguments).block_until_ready(), timer=getattr(time, clock))
    return min(timer.repeat(repeat=4, number=1))


def run_captum(peer: str, problem: ig.Problem, clock: str) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "problem.npz"), Path(folder, "result.npz")
        ig.save_problem(source, *problem)
        script = Path(__file__).with_name("ig_captum.py")
        subprocess.run([peer, script, source, target, clock], check=True)
        with np.load(target) as result:
            return dict(result)


def error_row(problem: ig.Problem, captum: dict[str, np.ndarray]) -> list[str]:
    _, preferred, other = problem
    theta, pieces = ig.reference(*problem)
    row = [f"{np.median(pieces):.0f} / {pieces.max()}"]
    for contributions in exact(*problem) * (preferred - other), captum["contributions"]:
        errors = ig.relative_errors(contributions, theta, preferred, other)
        row.append(f"{np.quantile(errors, 0.95):.1e} / {errors.max():.1e}")
    return row


def speed_row(problem: ig.Problem, captum: dict[str, np.ndarray], clock: str) -> list[str]:
    pairs = len(problem[1])
    ours, compiled = (pairs / seconds(fn, problem, clock) for fn in (exact, quadrature))
    theirs = pairs / captum["seconds"]
    return [
        f"{ours:,.0f}",
        f"{theirs:,.0f} ({captum['batch']:,})",
        f"{ours / theirs:,.1f}×",
        f"{compiled:,.0f}",
    ]


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} core{'s' * (cores > 1)} of {model[1] if model else 'a CPU'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", required=True, help="a Python that has torch and captum")
    parser.add_argument(
        "--combiner", type=Path, action="append", default=[], help=ig.load_problem.__doc__
    )
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    default = Path(__file__).parents[2] / "results" / "integrated_gradients.md"
    parser.add_argument("--out", type=Path, default=default)
    options = parser.parse_args()
    clock = "process_time" if options.cpu_time else "perf_counter"

    problems = [(path.stem, ig.load_problem(path)) for path in options.combiner]
    for hidden, lengths in RANDOM.items():
        problems += [(f"random, length {each:g}", random_problem(hidden, each)) for each in lengths]
    memory, errors, speeds = measure_memory(), [], []
    for origin, problem in problems:
        name, captum = f"{sizes(problem[0])}, {origin}", run_captum(options.peer, problem, clock)
        errors.append(" | ".join(["", name, *error_row(problem, captum), ""]).strip())
        speeds.append(" | ".join(["", name, *speed_row(problem, captum, clock), ""]).strip())
        print(errors[-1], speeds[-1], sep="\n", flush=True)

    flags = [f"--combiner {path.name}" for path in options.combiner]
    flags += ["--cpu-time"] * options.cpu_time
    report = REPORT.format(
        command=" ".join(["python scripts/benchmarks/ig.py --peer PYTHON", *flags]),
        hardware=hardware(),
        jax=jax.__version__,
        versions=captum["versions"],
        features=FEATURES,
        pairs=PAIRS,
        steps=STEPS,
        second="CPU second" if options.cpu_time else "second",
        errors="\n".join(errors),
        speeds="\n".join(speeds),
        memory=memory,
    )
    options.out.write_text(report, encoding="utf-8")


if __name__ == "__main__":
    main()
