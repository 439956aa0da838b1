"""Check the fused kernel against the plain network and time both, and time two convolutions.

    python scripts/benchmarks/networks.py --out results/networks_gpu.csv
    python scripts/benchmarks/networks.py --rehearse    # small and quick, for a CPU

The kernel runs only on a Hopper card; elsewhere it is just lowered. The exit code is 1 if it is
further from exact than the tolerance.
"""

import argparse
import functools
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from espjax import repeatable
from espjax.networks import fused
from espjax.networks.fused import Use, comparison
from espjax.networks.layers import convolve

STACKS = [
    Use("relu", (4, 64, 64, 2), 128),  # the benchmark's DQN on CartPole
    Use("tanh", (6, 64, 64, 3), 128),  # its PPO on Acrobot
    Use("relu", (400, 64, 64, 3), 128, binary=True),  # its DQN on Breakout
    Use("relu", (8, 32, 1), 128, of_inputs=True),  # a combiner
    Use("relu", (4, 64, 64, 3), 64, layer_norm=True),  # PQN on CartPole
    Use("swish", (8, 128, 128, 45), 64),
    Use("relu", (8, 256, 256, 4), 128),
]
# Images, output channels and stride: MinAtar, and the first two layers on Atari-sized frames.
CONVOLUTIONS = [((32, 10, 10, 4), 16, 1), ((4, 84, 84, 4), 16, 2), ((4, 41, 41, 16), 32, 2)]
CALLS = 20  # in one program, so that the time to start it does not count


def repeated(fn):
    """A program that calls `fn` for every seed, `CALLS` times."""

    def program(*arguments):
        def call(carry, _):
            # The barrier keeps XLA from moving the call out of the loop.
            arguments, _ = jax.lax.optimization_barrier(carry)
            return (arguments, jax.vmap(fn)(*arguments)), None

        shapes = jax.eval_shape(jax.vmap(fn), *arguments)
        blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape), shapes)
        return jax.lax.scan(call, (arguments, blank), length=CALLS)[0][1]

    return jax.jit(program)


def stack_entries(use, seeds, pool):
    case = comparison.draw(use, 1)
    for each in use._replace(of_inputs=False), use._replace(backward=True):
        label = f"{use.activation} {'-'.join(map(str, use.sizes))} × {use.batch}"
        row = {"case": label, "work": "gradients" if each.backward else "outputs"}
        for path in "plain", "fused":
            with fused.using_kernel(path == "fused"):
                traced = trace(functools.partial(comparison.results, each), case, seeds)
            if path == "fused" and not fused.runs_on(jax.devices()[0]):
                traced.lower(lowering_platforms=("cuda",))
            else:
                yield row | {"path": path, "use": each}, compiling(traced, pool), case


def convolution_entries(shape, channels, stride, seeds, pool):
    def library(images, kernel, bias, stride):
        params = {"kernel": kernel.reshape(3, 3, -1, channels), "bias": bias}
        return nn.Conv(channels, (3, 3), stride, "VALID").apply({"params": params}, images)

    def gradients(layer, *case):
        wanted = (0, 1, 2) if shape[-1] > 4 else (1, 2)  # observations need none
        return jax.grad(lambda *case: jnp.square(nn.relu(layer(*case, stride))).sum(), wanted)(
            *case
        )

    random = np.random.default_rng(0)
    case = [
        random.random((1, *s), np.float32) for s in (shape, (9 * shape[-1], channels), [channels])
    ]
    label = f"{'×'.join(map(str, shape))} to {channels} channels, stride {stride}"
    for path, layer in ("patches", convolve), ("nn.Conv", library):
        traced = trace(functools.partial(gradients, layer), case, seeds)
        yield {"case": label, "work": "gradients", "path": path}, compiling(traced, pool), case


def trace(fn, case, seeds):
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((seeds, *x.shape[1:]), x.dtype), case)
    return repeated(fn).trace(*stacked)


def compiling(traced, pool):
    """With the options that training uses."""
    options = repeatable.options(traced.jaxpr, jax.default_backend())
    return pool.submit(traced.lower().compile, options)


def microseconds(program, case, seeds):
    """The best of three, for one call over all seeds."""
    arguments = jax.tree.map(lambda array: jnp.repeat(array, seeds, axis=0), case)
    jax.block_until_ready(program(*arguments))
    best = math.inf
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        best = min(best, time.perf_counter() - began)
    return round(best / CALLS * 1e6, 1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=256)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    seeds, count = (2, 1) if options.rehearse else (options.seeds, None)
    device = jax.devices()[0]

    with ThreadPoolExecutor() as pool:
        entries = [e for use in STACKS[:count] for e in stack_entries(use, seeds, pool)]
        entries += [e for c in CONVOLUTIONS[:count] for e in convolution_entries(*c, seeds, pool)]
        errors = comparison.errors([r["use"] for r, *_ in entries if r["path"] == "fused"], device)
    rows = []
    for row, program, case in entries:
        use = row.pop("use", None)
        row["microseconds"] = microseconds(program.result(), case, seeds)
        row["error"] = errors[use] if row["path"] == "fused" else None
        rows.append(row | {"seeds": seeds, "device": device.device_kind, "jax": jax.__version__})
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, na_rep=""))
    if options.out:
        table.to_csv(options.out, index=False)
    if not all(map(comparison.is_tolerable, errors, errors.values())):
        sys.exit("The fused kernel disagrees with the plain network.")


if __name__ == "__main__":
    main()
