"""`espjax ask`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from espjax.cli import cache, choosing, common, output
from espjax.errors import InputError


def ask(
    source: Annotated[
        str,
        typer.Argument(
            metavar="DIR|ENV", help="A run folder, or an environment to play at random."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Questions. Each call adds a round.")],
    pairs: Annotated[int, typer.Option(min=1, max=1000, help="Pairs to ask about.")] = 20,
    length: Annotated[int, typer.Option(min=1, max=100, help="Steps in a segment.")] = 10,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Change a setting.")
    ] = None,
    seed: choosing.Seed = None,
    run_id: choosing.RunId = None,
    imports: common.Imports = None,
) -> None:
    """Draw pairs of segments for a person to compare, and a file for the answers."""
    changes = common.parse_settings(assignments)
    cache.use_compilation_cache()
    import jax

    from espjax import api, presets
    from espjax.figures.pairs import pair_picture
    from espjax.goals.segment_pairs import propose
    from espjax.store.answers import Questions

    questions = Questions.read(out)
    api.import_modules(imports or ())
    if Path(source).expanduser().is_dir():
        run, _ = choosing.choose(api.load(source, imports=imports or ()), seed, run_id, None)
        experiment, state = run.experiment.set(changes), run.state
        if experiment.env.spec != state.spec:
            raise InputError("--set changes what this run's agent observes or does; leave it out.")
    else:
        experiment, state = presets.blank("ppo", source).set(changes), None
    env, answers = experiment.env, questions.answers
    if answers:
        answers.check(env)
    playing = experiment.agent, state, env, experiment.loop.goals.feedback
    proposed = jax.device_get(propose(*playing, questions.rounds, pairs, length, answers))

    def picture(index: int) -> bytes:
        pair, positions = jax.tree.map(lambda array: array[index], proposed)
        return pair_picture(env, pair, positions, f"Pair {len(questions.labels) + index + 1}")

    sheet = questions.add(proposed[0], map(picture, range(pairs)))
    print(
        f"Drew {output.counted(pairs, 'pair')} in {out}. In {sheet}, answer A, B or same for the "
        f"better of each.\nThen train with --set {shlex.quote(f'loop.answers={out}')}"
    )
