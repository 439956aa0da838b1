"""Train the reference runs with the command line, and write their table to results/scores.md.

Repeat the command to resume it. The table covers every finished row in --runs.
"""

import argparse
import fnmatch
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from espjax import analysis
from espjax.store.folder import Folder

ROOT = Path(__file__).parents[2]
GAMES = "Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"


class Row(NamedTuple):
    algorithm: str
    env: str
    seeds: int
    steps: int | None = None  # None: the preset's own budget

    @property
    def name(self) -> str:
        return "-".join(map(str, filter(None, (self.algorithm, self.env, self.steps))))

    @property
    def arguments(self) -> list[str]:
        steps = ["--steps", str(self.steps)] if self.steps else []
        return ["train", self.algorithm, self.env, "--seeds", str(self.seeds), *steps]


CLASSIC = "dqn", "esp_dqn", "dqn_full", "pqn", "esp_pqn", "ppo", "ppo_kl", "trpo", "reinforce"
ROWS = (
    *(Row(algorithm, "CartPole-v1", 8) for algorithm in (*CLASSIC, "actor_critic")),
    *(Row(algorithm, "Acrobot-v1", 4) for algorithm in ("dqn", "esp_dqn", "ppo")),
    *(Row(algorithm, "Pendulum-v1", 8) for algorithm in ("ppo", "trpo", "sac")),
    *(Row(algorithm, "MemoryChain-bsuite", 8, 50_000) for algorithm in ("ppo_rnn", "ppo")),
    *(Row(a, "GridWorld-v0", 8) for a in ("q_learning", "sarsa", "monte_carlo", "esp_table")),
    *(Row(algorithm, "TugOfWar-v0", 1) for algorithm in ("esp_dqn", "esp_vine")),
    Row("esp_pqn", "Breakout-MinAtar", 1),
    *(
        Row(algorithm, f"{game}-MinAtar", 1)
        for game in GAMES
        for algorithm in ("dqn", "pqn", "ppo")
    ),
)


def scored(row: Row, folder: Path) -> dict | None:
    """A line of the table, if every seed has finished."""
    if not (folder / "curves.csv").exists():
        return None
    summary = analysis.summary(results := analysis.collect(folder)).iloc[0]
    if summary["unfinished"]:
        return None
    return {
        "algorithm": row.algorithm,
        "env": row.env,
        **summary[["steps", "seeds", "iqm", "low", "high"]],
        "median": results.runs["score"].median(),
        "lowest": results.runs["score"].min(),
        "device": Folder(folder).plan().device,
        "command": " ".join(["espjax", *row.arguments]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="patterns, such as 'ppo-*'")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "scores")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "scores.md")
    options = parser.parse_args()
    for row in ROWS:
        if any(fnmatch.fnmatch(row.name, pattern) for pattern in options.rows):
            command = [sys.executable, "-m", "espjax", *row.arguments]
            subprocess.run([*command, "--out", options.runs / row.name], check=True)
    lines = filter(None, (scored(row, options.runs / row.name) for row in ROWS))
    # The text above the table is written by hand.
    introduction = options.out.read_text("utf-8").partition("\n|")[0]
    table = analysis.to_markdown(pd.DataFrame(lines))
    options.out.write_text(f"{introduction}\n{table}", "utf-8")


if __name__ == "__main__":
    main()
