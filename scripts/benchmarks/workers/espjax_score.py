"""Train a preset as a user does, and print each evaluation; see ../score.py."""

import json
import sys

import espjax

algorithm, case = sys.argv[1], json.loads(sys.argv[2])


def report(rows):
    for step, score in zip(rows["step"], rows["eval_return"], strict=True):
        print(json.dumps({"step": step, "score": score}), flush=True)


experiment = espjax.preset(algorithm, case["env"], changes={"loop.eval_episodes": case["episodes"]})
espjax.train(experiment, case["seeds"], progress=False, callback=report)
