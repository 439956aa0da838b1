"""`espjax explain`."""

import dataclasses
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from espjax.cli import cache, choosing, common, output
from espjax.errors import InputError, StoreError

if TYPE_CHECKING:
    from espjax.explanations.explanation import Explanation
    from espjax.explanations.review import ActionPairs, Decisions, Review
    from espjax.policies.audit_file import Record
    from espjax.runs import Run

_KINDS = (".html", ".png", ".svg", ".pdf", ".json", ".csv")
_MORE = 8  # times the rollouts, for --measure


def explain(
    folder: common.RunFolder,
    seed: choosing.Seed = None,
    run_id: choosing.RunId = None,
    step: choosing.Snapshot = None,
    preferred: Annotated[
        str | None,
        typer.Option(metavar="A", help="The action to explain: a name, a number or X,Y,..."),
    ] = None,
    other: Annotated[
        str | None, typer.Option(metavar="B", help="The action to compare it with.")
    ] = None,
    what_if: Annotated[
        str | None,
        typer.Option(metavar="ACTION", help="Also find the smallest change that makes it do this."),
    ] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="ENTRY", help="An entry that --what-if may change.")
    ] = None,
    observation: Annotated[
        str | None,
        typer.Option(metavar="X,Y,...", help="An observation to explain: numbers, JSON or @FILE."),
    ] = None,
    episode_number: choosing.EpisodeNumber = 0,
    at: Annotated[
        int | None, typer.Option(metavar="T", help="This step of the episode, not the widest gap.")
    ] = None,
    worst: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="The audit's K-th worst state.")
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help=f"Measure with {_MORE} times the rollouts.")
    ] = False,
    rollouts: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=16,
            max=10**6,
            help="The most rollouts of each action: 1024, or fewer in a Python simulator.",
        ),
    ] = None,
    every_step: Annotated[
        bool, typer.Option("--every-step", help="Put the whole episode in a JSON or CSV file.")
    ] = False,
    features: choosing.FeatureSet = None,
    opponents: choosing.Opponents = None,
    imports: common.Imports = None,
    changed_code: choosing.ChangedCode = False,
    outs: Annotated[
        list[Path] | None,
        typer.Option("--out", metavar="FILE", help=f"Also write a file: {', '.join(_KINDS)}."),
    ] = None,
) -> None:
    """Say why a trained agent prefers one action to another, and check it by playing both."""
    outs = [out.expanduser() for out in outs or ()]
    check_outs(outs, _KINDS)
    if every_step and not any(out.suffix.lower() in (".json", ".csv") for out in outs):
        raise InputError("--every-step is for an export; add --out FILE.json or FILE.csv.")
    values = None if observation is None else choosing.read_observation(observation)
    if values is not None and (measure or worst):
        raise InputError(
            f"{'--measure' if measure else '--worst'} needs the environment's state, which an "
            "observation alone does not give; leave out --observation."
        )
    if vary and what_if is None:
        raise InputError("--vary says what a counterfactual may change; add --what-if ACTION.")
    cache.use_compilation_cache()
    import numpy as np

    from espjax.explanations.episode import EPSILON, Episode, observed, play_to_explain, underlying
    from espjax.explanations.explainer import Explainer
    from espjax.explanations.review import Decisions, Review
    from espjax.explanations.text import paragraph
    from espjax.policies import audit_file
    from espjax.store import files

    source = choosing.Source(folder, imports or (), step, features, opponents or (), changed_code)
    run, label = choosing.choose(source.runs, seed, run_id, step, "esp")
    explainer, audited = Explainer.of(run, source.features), _stored_audit(source, run)
    if worst:
        if worst > len(audited.get("worst", ())):
            raise InputError(
                f"--worst {worst} is not in a stored audit. {_audit_note(source, run, audited)}"
            )
        state = audited["worst"][worst - 1]
        episode = audit_file.worst_state(explainer, state)
        if preferred is None and other is None:
            preferred, other = state["preferred"], state["other"]
    elif values is None:
        episode = play_to_explain(explainer, episode_number)
    else:
        episode = Episode.of_observation(explainer.env, values)
    counter = output.Counter()
    rollouts = (rollouts or explainer.budget.rollouts) * _MORE if measure else rollouts
    review = Review(run, episode, source.features, rollouts, counter, at or 0)
    questions = _questions(review, preferred, other, what_if)
    index = questions.widest(1)[0] if at is None else _index_at(review, questions, at)
    time, why = int(questions.times[index]), review.answer(questions, index)
    change = {} if what_if is None else _what_if(review, time, what_if, vary)
    verdict = _audit_note(source, run, audited)
    moment = f"State {worst} of the audit's worst" if worst else _moment(review, time, at)

    scene = explainer.env, episode.at(time)
    counter.clear()
    print(label)
    if episode.action is not None:
        print(f"An episode with {EPSILON:.0%} of its actions at random: {episode.summary}.")
    if values is None:
        print(_with_values(moment, observed(*scene)))
    if worst and (hidden := underlying(*scene)):
        print(_with_values("Behind that observation, the environment holds", hidden))
    print(f"\n{why!r}\n")
    if change:
        print(f"{paragraph(change['sentence'])}\n")
    print(f"{paragraph(verdict) if audited else verdict}\n", flush=True)

    for out in outs:
        kind = out.suffix.lower()[1:]
        content: str | bytes
        if kind == "html":
            from espjax.figures.episode_page import episode_page

            content = episode_page(
                review, questions, index, title=label, audit=verdict * bool(audited)
            )
        elif kind in ("json", "csv"):
            listed = review.answers(questions) if every_step else Decisions(np.array(time), why)
            notes = {"audit_verdict": audited.get("verdict"), "what_if": change or None}
            content = _export(kind, review, listed, notes)
        else:
            from espjax.figures.decision import decision_figure, picture

            title = f"{label}. {moment}." if values is None else label
            content = picture(decision_figure(why, *scene, title), kind)
        files.write(out, content)
        counter.clear()
        print(f"Wrote {out}.")
    if not outs:
        print("Add --out why.html for a page to explore, or --out why.png for a figure.")


def check_outs(outs: list[Path], kinds: tuple[str, ...]) -> None:
    for out in outs:
        if out.suffix.lower() not in kinds:
            raise InputError(f"--out {out} has no known format; end it in {', '.join(kinds)}.")


def _questions(review: "Review", preferred: Any, other: Any, what_if: str | None) -> "ActionPairs":
    """Unless told otherwise, --what-if compares the agent's choice with the wanted action."""
    if what_if is None or preferred is not None or other is not None:
        return review.questions(preferred, other)
    questions, ranking = review.questions(other=what_if), review.ranking
    own = ranking.actions[questions.times, ranking.own[questions.times]]
    elsewhere = (questions.actions[:, 0] == own).reshape(len(own), -1).all(axis=1)
    return questions._replace(gaps=questions.gaps * elsewhere)  # so that no other step is picked


def _what_if(review: "Review", time: int, action: str, vary: list[str] | None) -> "Record":
    import numpy as np

    from espjax.explanations import counterfactual, requests

    wanted = requests.read_actions(review.explainer.env, "--what-if", action, ())[0]
    found = counterfactual.find(review.explainer, review.episode.at(np.array([time])), wanted, vary)
    if found is None:
        limit = " of these entries" if vary else " within the observation space"
        return {"sentence": f'No change{limit} was found that makes the agent choose "{action}".'}
    return dataclasses.asdict(found)


def _stored_audit(source: choosing.Source, run: "Run") -> "Record":
    """The run's audit. It is empty unless it was of this policy, features and opponent."""
    from espjax.policies import audit_file

    try:
        record = audit_file.read(source.folder).get(run.id, {})
    except StoreError as error:
        print(error, file=sys.stderr)
        return {}
    same = record.get("step") == run.step and record.get("options") == source.options
    return record if same and "verdict" in record else {}


def _audit_note(source: choosing.Source, run: "Run", audited: "Record") -> str:
    if audited:
        return f"Audit: {audited['verdict']}. {audited['cause']} {audited['advice']}".strip()
    return f"This run has no audit yet: {source.command('audit', '--run', run.id)}"


def _index_at(review: "Review", questions: "ActionPairs", time: int) -> int:
    if not 0 <= time < len(review.episode):
        raise InputError(f"--at {time} is outside steps 0 to {len(review.episode) - 1}.")
    if time not in questions.times:
        raise InputError(f"--at {time}: one of the two actions is illegal there; choose others.")
    return questions.times.tolist().index(time)


def _moment(review: "Review", time: Any, at: int | None) -> str:
    widest = (
        ", where the choice is clearest"
        if review.explainer.post_hoc
        else ", where the Q gap is widest"
    )
    chance = ", after a random action" * review.episode.follows_chance(time)
    return f"Step {time}{widest * (at is None)}{chance}"


def _with_values(lead: str, values: dict[str, str]) -> str:
    named = ", ".join(map(" ".join, values.items()))
    return textwrap.fill(f"{lead}{': ' * bool(named)}{named}.", 100)


def _export(kind: str, review: "Review", listed: "Decisions", notes: "Record") -> str:
    """One decision, or all of an episode's."""
    from espjax.analysis import decisions
    from espjax.explanations.text import to_json
    from espjax.store import files

    if kind == "csv":
        return files.to_csv(decisions.table(listed.why, listed.times))
    run, observations = review.run, review.episode.position.observation
    source = {
        "run": run.id,
        "algorithm": run.experiment.name,
        "env": run.experiment.env.name,
        "seed": run.seed,
        "step": run.step,
        **notes,
    }

    def record(time: int, why: "Explanation") -> "Record":
        return source | {"time": time, "observation": observations[time]} | decisions.record(why)

    if listed.why.shape:
        return to_json(list(map(record, *listed)), indent=None)
    return to_json(record(int(listed.times), listed.why))
