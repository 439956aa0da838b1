"""Time espjax on one case, through `espjax.train` as a user calls it; see ../speed.py."""

import json
import sys
import time

import switches

import espjax
from espjax import presets

case = json.loads(sys.argv[1])
if "off" in case:
    switches.all_on_but(case["off"])
changes = case["work"] | {"loop.steps": case["steps"], "loop.evaluations": 1}
experiment = presets.blank(case["algorithm"], case["env"]).checked(changes)

for _ in sys.stdin:
    began = time.perf_counter()
    runs = espjax.train(experiment, case["seeds"], progress=False)
    score = runs.final["eval_return"].mean()
    seconds, network = time.perf_counter() - began, runs.plan.waves[0].network
    print(json.dumps({"seconds": seconds, "return": score, "network": network}), flush=True)
