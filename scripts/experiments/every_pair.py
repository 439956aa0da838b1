"""Train algorithms briefly on every environment. Each pair must train, or be refused at once.

python scripts/experiments/every_pair.py [--algorithm NAME ...] [--env NAME ...]

Compiling is nearly all of the time, so it is set to be quick, as in the tests.
"""

import argparse
import os
import sys

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax

import espjax
from espjax.errors import InputError

SMALL = {
    "agent.hidden": [8],
    "agent.minibatches": 2,
    "loop.num_envs": 2,
    "loop.evaluations": 1,
    "loop.eval_episodes": 1,
    "loop.batch_size": 8,
    "loop.buffer_size": 64,
    "loop.warmup_steps": 8,
}

OFFLINE = [name for name in espjax.envs.names() if name != "MNISTBandit-bsuite"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algorithm", nargs="+", default=espjax.presets.ALGORITHMS)
parser.add_argument("--env", nargs="+", default=OFFLINE)
options = parser.parse_args()
failures = 0
for algorithm in options.algorithm:
    for env in options.env:
        try:
            experiment = espjax.preset(algorithm, env)
        except InputError as error:
            print(f"{algorithm} on {env}: refused. {error}", flush=True)
            continue
        experiment = experiment.set({k: v for k, v in SMALL.items() if k in experiment.settings})
        runs = espjax.train(
            experiment, steps=max(64, experiment.loop.iteration_steps), progress=False
        )
        learned = runs[0].state.updates > 0 and not runs.diverged
        failures += not learned
        print(f"{algorithm} on {env}: {'trains' if learned else 'FAILS'}", flush=True)
        jax.clear_caches()
sys.exit(failures)
