"""`espjax list`."""

from typing import Annotated

import typer

from espjax.cli import output


def show(
    algorithm: Annotated[str | None, typer.Argument(help="Show this one's settings.")] = None,
    env: Annotated[str, typer.Argument(help="As tuned for this environment.")] = "CartPole-v1",
    variant: Annotated[str | None, typer.Option(help="Other settings, such as paper.")] = None,
) -> None:
    """List the algorithms and environments, or the settings of one pair."""
    from espjax import envs, presets, settings
    from espjax.store.values import to_data

    if algorithm is not None:
        experiment = presets.preset(algorithm, env, variant=variant)
        docs = {
            f"{part}.{name}": rule.doc
            for part in ("agent", "loop")
            for name, rule in settings.rules(getattr(experiment, part)).items()
        }
        values = experiment.settings.items()
        rows = [(path, str(to_data(value)), docs.get(path, "")) for path, value in values]
        output.print_table(["setting", "value", "meaning"], rows)
        if presets.needs_memory(experiment.env.name) and experiment.algorithm != "ppo_rnn":
            print(f"\n{experiment.env.name} needs memory, which {algorithm} lacks; use ppo_rnn.")
        return

    def variants(name: str) -> str:
        return ", ".join(dict.fromkeys(v for _, v, _ in presets.tables(name) if v))

    def tuned(name: str) -> str:
        return ", ".join(other for other in presets.ALGORITHMS if presets.is_tuned(other, name))

    def needs(name: str) -> str:
        return "memory: only ppo_rnn" if presets.needs_memory(name) else ""

    output.print_table(["algorithm", "variants"], [(a, variants(a)) for a in presets.ALGORITHMS])
    print()
    rows = [(name, needs(name), tuned(name)) for name in envs.names()]
    output.print_table(["environment", "needs", "tuned for"], rows)
    print("\nSettings of a pair: espjax list ALGORITHM ENV")
