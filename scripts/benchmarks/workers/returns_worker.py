"""Print the returns of a preset, with the fused kernel or without; see ../gpu.py."""

import json
import sys

import switches

import espjax

case = json.loads(sys.argv[1])
switches.all_on_but(case["off"])
experiment = espjax.preset(case["algorithm"], "CartPole-v1", changes=case["changes"])
runs = espjax.train(experiment, case["seeds"], progress=False)

# The mean over a curve tells two ways of learning apart even where both end at the top score.
curves = runs.curves.query("step > 0").groupby("run")["eval_return"]
found = {"final": curves.last().tolist(), "mean": curves.mean().tolist()}
networks = sorted({wave.network for wave in runs.plan.waves})
print(json.dumps(found | {"networks": networks, "diverged": len(runs.diverged)}))
