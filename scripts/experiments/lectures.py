"""The lectures' experiments. Draws results/lectures/, and prints the figures of its README.

python scripts/experiments/lectures.py [EXPERIMENT]... [--runs DIR]

Training is stored in DIR, so repeating the command resumes it.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import espjax
from espjax import ops, rollout
from espjax.envs import Env
from espjax.envs.shaping import PotentialShaping
from espjax.figures import paper
from espjax.figures.drawings.grid_world import draw_policy, draw_values
from espjax.loops import Demonstrations

DISCOUNT = 0.9
EPISODE_STEPS = 200
BEST_RETURN = 5 * len(range(28, EPISODE_STEPS, 2))  # 28 steps to the corner, then out and back


@dataclasses.dataclass(frozen=True)
class Lab:
    runs: Path
    seeds: range

    def curves(self, name: str, experiment: espjax.Experiment, column: str) -> pd.DataFrame:
        """[evaluations, seeds]."""
        runs = espjax.train(experiment, self.seeds, out=self.runs / name, progress=False)
        return runs.curves.query("step > 0").pivot(index="step", columns="seed", values=column)


def q_learning(changes: dict | None = None, variant: str | None = None) -> espjax.Experiment:
    """1,000 episodes' worth of steps, with a greedy episode after every 1,000 steps."""
    common = {"loop.steps": 1000 * EPISODE_STEPS, "loop.evaluations": 200, "loop.eval_episodes": 1}
    return espjax.preset("q_learning", "GridWorld-v0", variant=variant).set(
        common | (changes or {})
    )


def guess(observation: jax.Array) -> jax.Array:
    """A rough value of a cell: it falls from 10 to 0 with the straight line to the goal."""
    return 10 * (1 - jnp.linalg.norm(observation - 1, axis=-1) / 8**0.5)


def shaped(experiment: espjax.Experiment, scale: float = 1.0) -> espjax.Experiment:
    env = experiment.env.wrapped(PotentialShaping, lambda seen: scale * guess(seen), DISCOUNT)
    return experiment.replace(env=env)


def draw_curves(ax: Axes, curves: dict[str, pd.DataFrame], label: str, band: bool = True) -> None:
    """The mean of the seeds, and their middle half."""
    for (name, table), color in zip(curves.items(), paper.COLORS, strict=False):
        low, high = table.quantile([0.25, 0.75], axis=1).to_numpy()
        ax.plot(table.index, table.mean(axis=1), color=color, label=name)
        if band:
            ax.fill_between(table.index, low, high, color=color, **paper.BAND)
    paper.step_axis(ax)
    ax.set(xlabel="environment steps", ylabel=label)
    paper.legend(ax.figure, list(curves), paper.COLORS[: len(curves)])


def print_steps(name: str, good: pd.DataFrame, table: pd.DataFrame) -> pd.Series:
    """When each seed's greedy policy is first good, and from when it stays so."""
    lasting = good[::-1].cummin()[::-1]
    first, kept = (each.idxmax().where(each.any(), np.inf) for each in (good, lasting))
    print(
        f"  {name}: first good at {first.median():,.0f} steps ({first.min():,.0f} to "
        f"{first.max():,.0f}), stays good from {kept.median():,.0f}; {good.iloc[-1].sum()} of "
        f"{len(first)} seeds end good, median {table.iloc[-1].median():.0f}"
    )
    return first


def values(_: Lab) -> paper.PaperFigure:
    env, params = espjax.envs.make("GridWorld-v0")
    best = ops.value_iteration(env.model(params), DISCOUNT)
    printed = 26.24 * DISCOUNT ** (28 - np.indices((15, 15)).sum(axis=0).ravel())
    print(f"  at most {np.abs(best.values / printed - 1).max():.2%} from 26.24 · 0.9^distance")
    figure, (left, right) = paper.panels(2, 2, 3.3)
    draw_values(left, best.values, params)
    tied = best.q_values >= best.values[:, None] * (1 - 1e-5)
    draw_policy(right, tied, params)
    left.set_title("Optimal values")
    right.set_title("Optimal actions")
    return figure


def replay(lab: Lab) -> paper.PaperFigure:
    half = {"loop.steps": 500 * EPISODE_STEPS, "loop.evaluations": 100}
    arms = {
        "decaying ε-greedy, 1,000 episodes": ("online", q_learning()),
        "with replay, 500 episodes": ("replay", q_learning(half, "replay")),
    }
    curves = {name: lab.curves(*arm, "eval_return") for name, arm in arms.items()}
    for name, table in curves.items():
        print_steps(name, table >= 0.9 * BEST_RETURN, table)
    figure, (ax,) = paper.panels(1, 1, 2.6)
    draw_curves(ax, curves, "greedy return")
    return figure


def rewards(lab: Lab) -> paper.PaperFigure:
    arms = {name: q_learning({"env.map": name}) for name in ("sparse", "shaped", "misleading")}
    arms["potential"] = shaped(arms["sparse"], scale=0.5)  # this goal is worth 5
    arms["inflated potential"] = shaped(arms["sparse"])
    # The maps pay differently, so they are compared by what the rewards were meant to ask for.
    curves = {
        name: lab.curves(f"map-{name.split()[0]}", arm, "eval_length") for name, arm in arms.items()
    }
    for name, table in curves.items():
        print_steps(name, table <= 28 / 0.9, table)
    figure, (ax,) = paper.panels(1, 1, 2.6)
    draw_curves(ax, curves, "steps to the goal (200: never)", band=False)
    return figure


def goals(lab: Lab) -> paper.PaperFigure:
    plain = q_learning()
    env = plain.env
    best = ops.value_iteration(env.gymnax.model(env.params), DISCOUNT).greedy
    index = jax.vmap(env.spec.state_index)
    shown = Demonstrations.record(env, lambda _, seen: best[index(seen)], EPISODE_STEPS)
    cells = np.indices((15, 15)).reshape(2, -1).T / 7 - 1
    cloned = {"loop.cloning_updates": 1000, "loop.demonstration_ratio": 0}
    arms = {
        "reward alone": ("online", plain),
        "initial values": ("initial", plain.set({"agent.initial_table": guess(cells).round(4)})),
        "potential": ("potential", shaped(plain)),
        "replayed demonstration": ("shown", plain.set({"loop.demonstrations": shown})),
        "cloned demonstration": ("cloned", plain.set({"loop.demonstrations": shown, **cloned})),
        "preferences alone": ("preferences", q_learning(variant="preferences")),
    }
    curves = {name: lab.curves(*arm, "eval_return") for name, arm in arms.items()}
    figure, (left, right) = paper.panels(2, 2, 2.9)
    draw_curves(left, curves, "greedy return", band=False)
    left.set_xlim(left=1000)
    left.set_xscale("log")
    for row, ((name, table), color) in enumerate(zip(curves.items(), paper.COLORS, strict=False)):
        first = print_steps(name, table >= 0.9 * BEST_RETURN, table)
        right.plot(first, row + np.linspace(-0.2, 0.2, len(first)), ".", color=color)
        right.plot(first.median(), row, "|", color="black", markersize=14)
    right.set(xscale="log", xlabel="steps to 90% of the best return")
    right.set_yticks(range(len(arms)), list(arms))
    right.invert_yaxis()
    return figure


def critics(_: Lab) -> paper.PaperFigure:
    """A fair walk from the middle of a corridor, of which one end pays 1: the value is 1/2."""
    env = Env.create("GridWorld-v0").set({"map": "T..S..G\nT = 0"})
    counts, index = 2 ** np.arange(6), jax.vmap(jax.vmap(env.spec.state_index))

    def estimates(key: jax.Array) -> jax.Array:
        def walk(key: jax.Array, seen: jax.Array) -> jax.Array:
            return 1 + 2 * jax.random.randint(key, seen.shape[:1], 0, 2)

        _, steps = rollout.unroll(env, walk, key, env.reset(key, int(counts[-1])), 64)
        here, there = index(steps.observation), index(steps.next_observation)

        def from_episodes(count: jax.Array) -> jax.Array:
            weight = (ops.episode_starts(steps.done) == 0) * (jnp.arange(counts[-1]) < count) * 1.0
            td = functools.partial(
                ops.td_estimate, here, steps.reward, there, steps.terminated, 1.0
            )
            mc = ops.monte_carlo_estimate(here, steps.reward, steps.done, 1.0, 7, weight)
            return jnp.stack([mc, td(jnp.zeros(7), 10, weight), td(jnp.zeros(7), 50, weight)])[:, 3]

        return jax.lax.map(from_episodes, counts)

    found = np.asarray(jax.lax.map(estimates, jax.random.split(jax.random.key(0), 500)))
    names = ["Monte Carlo", "TD, 10 sweeps", "TD, 50 sweeps"]
    bias, variance = found.mean(axis=0) - 0.5, found.var(axis=0)
    figure, (left, right) = paper.panels(2, 2, 2.5)
    for column, (name, color) in enumerate(zip(names, paper.COLORS, strict=False)):
        print(
            f"  {name}, 8 episodes: bias {bias[3, column]:+.3f}, variance {variance[3, column]:.4f}"
        )
        left.semilogx(counts, bias[:, column], ".-", color=color)
        right.loglog(counts, variance[:, column], ".-", color=color)
    for ax, label in ((left, "bias"), (right, "variance")):
        ax.set(xlabel="episodes", ylabel=label, xticks=counts, xticklabels=counts)
    paper.legend(figure, names, paper.COLORS[:3])
    return figure


def importance(_: Lab) -> paper.PaperFigure:
    """The mean of N(0, 1) from samples of N(μ, 1). One term's variance is (1 + μ²) exp μ²."""
    shifts, size = np.linspace(0, 3, 13), 100

    @jax.jit
    def measure(shift: jax.Array) -> jax.Array:
        x = shift + jax.random.normal(jax.random.key(0), (10_000, size))
        log_ratios = shift**2 / 2 - shift * x
        spreads = [ops.importance_estimate(x, log_ratios, own).var() for own in (False, True)]
        return jnp.array([*spreads, ops.effective_sample_size(log_ratios).mean()])

    plain, normalized, effective = np.transpose([measure(shift) for shift in shifts])
    exact = (1 + shifts**2) * np.exp(shifts**2) / size
    for at in range(0, len(shifts), 4):
        print(
            f"  μ = {shifts[at]:g}: variance {plain[at]:.3g} (exact {exact[at]:.3g}), "
            f"effective size {effective[at]:.3g}"
        )
    lines = {"exact": exact, "measured": plain, "self-normalised": normalized}
    figure, (left, right) = paper.panels(2, 2, 2.5)
    for line, color in zip(lines.values(), paper.COLORS, strict=False):
        left.semilogy(shifts, line, color=color)
    right.plot(shifts, effective, color="black")
    left.set(xlabel="μ, the distance between the means", ylabel="variance of the estimate")
    right.set(xlabel="μ", ylabel=f"effective sample size, of {size}", ylim=(0, None))
    paper.legend(figure, list(lines), paper.COLORS[:3])
    return figure


def trust_regions(lab: Lab) -> paper.PaperFigure:
    names = {"PPO-clip": "ppo", "PPO-KL": "ppo_kl", "TRPO": "trpo"}
    arms = {name: (own, espjax.preset(own, "CartPole-v1")) for name, own in names.items()}
    figure, axes = paper.panels(2, 2, 2.6)
    labels = {"eval_return": "greedy return", "kl": "KL of an update"}
    for ax, (column, label) in zip(axes, labels.items(), strict=True):
        curves = {name: lab.curves(*arm, column) for name, arm in arms.items()}
        draw_curves(ax, curves, label)
        for name, table in curves.items():
            if column == "kl":
                print(f"  {name}: mean KL {table.mean(axis=None):.4f}")
            else:
                print_steps(name, table >= 475, table)
    figure.legends.pop()
    return figure


EXPERIMENTS = {
    f.__name__: f for f in (values, replay, rewards, goals, critics, importance, trust_regions)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="EXPERIMENT", help=", ".join(EXPERIMENTS))
    parser.add_argument("--runs", type=Path, default=Path("runs/lectures"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "results/lectures")
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_args()
    for name in set(options.names) - set(EXPERIMENTS):
        parser.error(f"There is no experiment {name}; choose from {', '.join(EXPERIMENTS)}.")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or EXPERIMENTS:
        print(name, flush=True)
        with paper.styled():
            figure = EXPERIMENTS[name](Lab(options.runs, range(options.seeds)))
        figure.savefig(options.out / f"{name}.png", dpi=120, pil_kwargs={"optimize": True})


if __name__ == "__main__":
    main()
