"""Turn results/speed_cpu.csv, from speed.py, into its table and its plot."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

source = Path(sys.argv[1] if sys.argv[1:] else "results/speed_cpu.csv")
rows = pd.read_csv(source)
CASE = ["algorithm", "env", "seeds"]
COLOURS = {"espjax": "#0072B2", "rejax": "#E69F00", "PureJaxRL": "#999999"}

print(
    "| Case | Steps | Library | Steps/s | espjax is | Compile, s | Process, s | Peak MiB | Return |"
)
print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
for (algorithm, env, seeds), case in rows.groupby(CASE):
    ours = case.set_index("library").loc["espjax", "steps_per_second"]
    for row in case.itertuples():
        first = row.library == "espjax"
        cells = [
            f"{algorithm.upper()}, {env}, {seeds}" * first,
            f"{row.steps:,}" * first,
            f"**{row.library}**" if first else row.library,
            f"{row.steps_per_second:,}",
            "" if first else f"{ours / row.steps_per_second:.2f}×",
            *map(str, (row.compile_seconds, row.process_seconds, row.peak_mib, row.final_return)),
        ]
        print("| " + " | ".join(cells) + " |")

speeds = rows.pivot_table("steps_per_second", CASE, "library").filter(items=COLOURS)
ratios = speeds.div(speeds.drop(columns="espjax").max(axis=1), axis=0)[::-1]
ratios.index = [f"{a.upper()}, {env}, {n} seed{'s' * (n > 1)}" for a, env, n in ratios.index]
axes = ratios.iloc[:, ::-1].plot.barh(color=COLOURS, width=0.8, figsize=(7, 0.45 * len(ratios) + 1))
axes.bar_label(axes.containers[-1], fmt="%.1f×", padding=2, fontsize=8)
axes.axvline(2, color="black", linewidth=0.7, linestyle=":")
axes.set_xlabel("Steady steps per second, relative to the faster peer at its best")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(reverse=True, frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
plt.savefig(source.with_suffix(".png"), dpi=110, bbox_inches="tight")
