"""`espjax list`."""

from typing import Annotated

import typer

from espjax.cli import output

_SUBJECT = "An algorithm, to show its settings, or a suite such as brax, to show its environments."


def show(
    algorithm: Annotated[str | None, typer.Argument(help=_SUBJECT)] = None,
    env: Annotated[
        str, typer.Argument(help="The environment for which the algorithm's settings are shown.")
    ] = "CartPole-v1",
    variant: Annotated[
        str | None, typer.Option(help="Show another set of tuned settings, such as paper.")
    ] = None,
) -> None:
    """List the algorithms and environments, or the settings of one pair."""
    from espjax.envs import suites

    if algorithm is None:
        _everything()
    elif (suite := algorithm.lower().removesuffix("/")) in suites.EXAMPLES:
        print("\n".join(suites.names(suite)))
    else:
        _settings(algorithm, env, variant)


def _settings(algorithm: str, env: str, variant: str | None) -> None:
    from espjax import presets, settings
    from espjax.store.values import to_data

    experiment = presets.preset(algorithm, env, variant=variant)
    parts = {"agent": experiment.agent, "loop": experiment.loop, "env": experiment.env.params}
    docs = {
        f"{part}.{name}": rule.doc
        for part, holder in parts.items()
        for name, rule in settings.rules(holder).items()
    }
    values = experiment.settings.items()
    rows = [(path, str(to_data(value)), docs.get(path, "")) for path, value in values]
    output.print_table(["setting", "value", "meaning"], rows)
    if presets.needs_memory(experiment.env.name) and experiment.algorithm != "ppo_rnn":
        print(f"\n{experiment.env.name} needs memory, which {algorithm} lacks; use ppo_rnn.")


def _everything() -> None:
    from espjax import envs, presets
    from espjax.envs import suites

    def variants(name: str) -> str:
        return ", ".join(dict.fromkeys(v for _, v, _ in presets.tables(name) if v))

    def tuned(name: str) -> str:
        return ", ".join(other for other in presets.ALGORITHMS if presets.is_tuned(other, name))

    def needs(name: str) -> str:
        return "memory: only ppo_rnn" if presets.needs_memory(name) else ""

    def installed(suite: str) -> str:
        return "yes" if suites.is_installed(suite) else f"no: {suites.install_command(suite)}"

    output.print_table(["algorithm", "variants"], [(a, variants(a)) for a in presets.ALGORITHMS])
    print()
    rows = [(name, needs(name), tuned(name)) for name in envs.names()]
    output.print_table(["environment", "needs", "tuned for"], rows)
    print()
    rows = [(suite, example, installed(suite)) for suite, example in suites.EXAMPLES.items()]
    output.print_table(["suite", "for example", "installed"], rows)
    print("\nEnvironments of a suite: espjax list SUITE")
    print("Settings of a pair: espjax list ALGORITHM ENV")
