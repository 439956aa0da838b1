"""Write the tiny run folder that every later version must open: python tests/make_fixture.py

Run it when the folder format gets a new number. Fixtures of released formats are never rewritten.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import espjax
from espjax.store.plan import FORMAT

OBSERVATION = [0.1, -0.2, 0.05, 0.3]
SETTINGS = {
    "agent.hidden": (8,),
    "agent.combiner_hidden": (4,),
    "loop.steps": 200,
    "loop.num_envs": 2,
    "loop.batch_size": 8,
    "loop.buffer_size": 32,
    "loop.steps_per_update": 2,
    "loop.evaluations": 2,
    "loop.eval_episodes": 2,
}


def main() -> None:
    folder = Path(__file__).parent / f"fixtures/format-{FORMAT}"
    shutil.rmtree(folder, ignore_errors=True)
    experiment = espjax.preset("esp_dqn", "CartPole-v1", changes=SETTINGS)
    runs = espjax.train(experiment, seeds=2, out=folder, keep_buffer=True)
    shutil.rmtree(folder / "locks")
    q_values = [run.q_values(np.float32(OBSERVATION)).tolist() for run in runs]
    expected = {"observation": OBSERVATION, "q_values": q_values}
    folder.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
