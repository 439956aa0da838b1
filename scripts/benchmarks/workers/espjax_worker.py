"""Time espjax on one case, through `espjax.train` as a user calls it; see ../speed.py."""

import json
import sys
import time

import espjax
from espjax import presets

case = json.loads(sys.argv[1])
changes = case["work"] | {"loop.steps": case["steps"], "loop.evaluations": 1}
experiment = presets.blank(case["algorithm"], case["env"]).checked(changes)

for _ in sys.stdin:
    began = time.perf_counter()
    runs = espjax.train(experiment, case["seeds"], progress=False)
    score = runs.final["eval_return"].mean()
    print(json.dumps({"seconds": time.perf_counter() - began, "return": score}), flush=True)
