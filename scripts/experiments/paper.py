"""The experiments of the ESP paper (Lin, Lam and Fern, 2021). docs/paper.md describes them.

Repeat the command to resume it. The tables and figures cover every finished run in the folder.
"""

import argparse
import fnmatch
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import pandas as pd
import paper_measures as measures
from PIL import Image

import espjax
from espjax import analysis, figures
from espjax.explanations.episode import play
from espjax.explanations.review import Review
from espjax.figures import paper
from espjax.figures.decision import decision_figure, picture
from espjax.store import files

Measure = Callable[[espjax.Runs, int], measures.Rows]

ROOT = Path(__file__).parents[2]
ENVS = {"cart_pole": "CartPole-v1", "lunar_lander": "LunarLander-v3", "tug_of_war": "TugOfWar-v0"}
SNAPSHOTS = 4
# Cart Pole's preset is tuned for speed, which is too little training for the paper's indicators.
LONGER = {
    "agent.level_weight": 0.01,
    "agent.exploration_fraction": 0.2,
    "agent.learning_rate": 7e-3,
    "agent.combiner_learning_rate": 2e-3,
    "agent.target_period": 15,
    "loop.steps": 160_000,
    "loop.buffer_size": 100_000,
    "loop.evaluations": 8,
}


class Study(NamedTuple):
    """One algorithm in one domain: a run folder, and what is measured on its runs."""

    domain: str
    algorithm: str
    measures: tuple[Measure, ...] = ()
    features: str | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.domain, self.algorithm, self.features)))


_TUG_ESP = measures.wins, measures.msx_size, measures.gvf_error
STUDIES = (
    Study("cart_pole", "esp_dqn", (measures.gvf_error,), "delta"),
    Study("cart_pole", "esp_dqn", (measures.gvf_error,), "indicator"),
    Study("cart_pole", "dqn_full"),
    Study("cart_pole", "dqn"),
    Study("lunar_lander", "esp_dqn", (measures.gvf_error, measures.transfer, measures.audit)),
    Study("lunar_lander", "dqn_full"),
    Study("lunar_lander", "dqn", (measures.transfer,)),
    Study("lunar_lander", "ppo", (measures.transfer,)),
    Study("tug_of_war", "esp_dqn", _TUG_ESP, "outcome"),
    Study("tug_of_war", "esp_dqn", _TUG_ESP, "detailed"),
    Study("tug_of_war", "dqn_full", (measures.wins,)),
    Study("tug_of_war", "dqn", (measures.wins,)),
    Study("tug_of_war", "ppo", (measures.wins,)),
)


def train(study: Study, options: argparse.Namespace) -> None:
    variant = None if study.algorithm == "ppo" else options.variant  # the paper has no PPO
    env, changes = ENVS[study.domain], {"loop.snapshots": SNAPSHOTS}
    if study.domain == "cart_pole" and study.algorithm != "dqn" and not variant:
        changes |= LONGER
    experiment = espjax.preset(
        study.algorithm, env, variant=variant, features=study.features, changes=changes
    )
    seeds = list(range(options.seeds))
    # Under vmap, every Tug-of-War seed would pay for the one with the most legal purchases.
    apart = study.domain == "tug_of_war" and jax.default_backend() == "cpu"
    for group in [[seed] for seed in seeds] if apart else [seeds]:
        espjax.train(experiment, group, options.steps, options.runs / study.name)


def measure(study: Study, folder: Path) -> None:
    """Store what is still missing of each finished run's measures, and one worked explanation."""
    runs, notes = espjax.load(folder / study.name), folder / "measured" / study.name
    sound = [run for run in runs.ids if run not in runs.unfinished + runs.diverged]
    for run in sound:
        seed = runs.plan.runs[run][1]
        for fn in study.measures:
            if not (path := notes / f"{fn.__name__}-{seed}.json").exists():
                labels = {"study": study.name, "seed": seed, "step": runs.plan.budget(run)}
                files.write(path, json.dumps([labels | row for row in fn(runs, run)]))
    if study.algorithm == "esp_dqn" and sound and not (notes / "explanation.png").exists():
        files.write(notes / "explanation.png", explanation(study, runs[sound[0]]))


def explanation(study: Study, run: espjax.Run) -> bytes:
    """The best action against the worst, where they are furthest apart in one episode."""
    review = Review(run, play(run, measures.EPSILON))
    questions = review.against_worst()
    time, why = review.answers(questions.take(questions.widest(1))).take(0)
    title = f"{study.name}, seed {run.seed}, step {time} of an episode"
    return picture(decision_figure(why, run.experiment.env, review.episode.at(time), title), "png")


def report(folder: Path, out: Path) -> None:
    stored = [study for study in STUDIES if (folder / study.name / "curves.csv").exists()]
    rows = []
    for study in stored:
        final = analysis.collect(folder / study.name).runs.dropna(subset="score")
        scores = final[["seed", "step", "score"]].rename(columns={"score": "return"})
        rows += scores.assign(study=study.name).to_dict("records")
        for path in sorted((folder / "measured" / study.name).glob("*.json")):
            rows += files.read(path, json.loads)
        for path in (folder / "measured" / study.name).glob("explanation.png"):
            files.write(out / f"explanation-{study.name}.png", with_few_colors(path))
    for domain in dict.fromkeys(study.domain for study in stored):
        figure = figures.learning_curves([folder / s.name for s in stored if s.domain == domain])
        files.write(out / f"curves-{domain}.png", figure.to_bytes("png"))
    if not rows:
        raise SystemExit(f"{folder} holds no finished run; train some first.")
    table = pd.DataFrame(rows).melt(["study", "seed", "step"], var_name="measure").dropna()
    table = table.sort_values(["study", "measure", "seed", "step"])
    files.write(out / "seeds.csv", analysis.to_csv(table.round(5)))
    last = table.drop_duplicates(["study", "measure", "seed"], keep="last")
    files.write(out / "summary.md", analysis.to_markdown(over_seeds(last)))
    if len(errors := table[table["measure"].isin(["gvf_error", "constant_error"])]):
        files.write(out / "gvf-error.png", error_figure(over_seeds(errors)).to_bytes("png"))


def with_few_colors(path: Path) -> bytes:
    """The picture at about a third of its size on disk."""
    file = io.BytesIO()
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(file, "png")
    return file.getvalue()


def over_seeds(table: pd.DataFrame) -> pd.DataFrame:
    rows = [
        [*labels, len(values), values.median(), *analysis.iqm_interval(values)]
        for labels, values in table.groupby(["study", "measure", "step"])["value"]
    ]
    columns = ["study", "measure", "step", "seeds", "median", "iqm", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


@paper.styled()
def error_figure(errors: pd.DataFrame) -> paper.PaperFigure:
    names = {"gvf_error": "ESP-DQN", "constant_error": "The best constant"}
    figure, axes = paper.panels(errors["study"].nunique(), columns=3, height=2.1)
    for ax, (study, rows) in zip(axes, errors.groupby("study"), strict=True):
        for name, color in zip(names, paper.COLORS, strict=False):
            own = rows[rows["measure"] == name]
            ax.plot(own["step"], own["iqm"], color=color, marker="o", markersize=3)
            ax.fill_between(own["step"], own["low"], own["high"], color=color, **paper.BAND)
        ax.set(title=study, xlabel="Environment steps", yscale="log")
        ax.set_ylim(bottom=max(ax.get_ylim()[0], 1e-5))  # a constant can be exactly right
        paper.step_axis(ax)
    figure.supylabel("GVF error (IQM)", fontsize=8)
    paper.legend(figure, list(names.values()), paper.COLORS[: len(names)])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=["*"], help="patterns, such as '*-dqn'")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, help="in place of each preset's budget")
    parser.add_argument("--variant", choices=["paper"], help="the authors' settings")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "paper")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "paper")
    parser.add_argument("--no-training", action="store_true", help="use the stored runs alone")
    options = parser.parse_args()
    names = [study.name for study in STUDIES]
    if options.seeds < 1:
        parser.error(f"--seeds {options.seeds} is too few; give at least 1.")
    for pattern in options.studies:
        if not fnmatch.filter(names, pattern):
            parser.error(f"{pattern} matches none of {', '.join(names)}.")
    for study in STUDIES:
        if any(fnmatch.fnmatch(study.name, pattern) for pattern in options.studies):
            print(study.name, flush=True)
            if not options.no_training:
                train(study, options)
            if (options.runs / study.name).exists():
                measure(study, options.runs)
    report(options.runs, options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    try:
        main()
    except espjax.EspjaxError as error:
        raise SystemExit(str(error)) from error
