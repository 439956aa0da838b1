"""One self-contained page on which to question decisions: of an episode, or under a report."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.explanations import sentences
from espjax.explanations.episode import observed, underlying
from espjax.explanations.review import ActionPairs, Decisions, Review
from espjax.explanations.situations import Situations
from espjax.explanations.table import Row, Table, total
from espjax.explanations.text import Section, action_names, name_actions, number
from espjax.figures import drawings, frames

_BAR_LEVELS = 9  # of a timeline's bars, above zero and below


def episode_page(
    review: Review,
    questions: ActionPairs | None = None,
    opening: int | None = None,
    *,
    title: str = "",
    audit: str = "",
) -> str:
    """The page, as HTML.

    Args:
        review: the run and its episode.
        questions: what each step compares until the reader picks. By default,
            `review.questions()`.
        opening: the index of the one shown first. By default, that with the widest gap.
        title: says which run this is.
        audit: says how its audit went.
    """
    questions = review.questions() if questions is None else questions
    opening = questions.widest(1)[0] if opening is None else opening
    return _render(
        heading=review.explainer.env.name,
        topic="why this action?",
        title=" · ".join(filter(None, [title, review.episode.summary])),
        audit=audit,
        decisions=_decisions(review, questions, opening, "step"),
    )


def report_page(
    heading: str,
    title: str,
    sections: Sequence[Section],
    situations: Situations | None,
    pictures: Mapping[str, tuple[str, str]],
) -> str:
    """A report as HTML, with its situations to question below it.

    Args:
        pictures: by the title of a section, an SVG to show in it and its caption.
    """
    return _render(
        heading=heading,
        topic=title,
        title=title,
        sections=[(section, _bar_places(section.bars)) for section in sections],
        pictures={
            name: (base64.b64encode(svg.encode()).decode(), caption)
            for name, (svg, caption) in pictures.items()
        },
        decisions=situations and _decisions(situations.review, situations.questions, 0, "state"),
    )


def _render(**content: Any) -> str:
    loader = jinja2.PackageLoader("espjax.figures")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return templates.get_template("episode.html").render(content)


def _bar_places(values: Sequence[float]) -> list[tuple[float, float, float]]:
    """For each value, where its bar starts, its length, and where zero is, all in percent."""
    low, high = min([0, *values]), max([0, *values])
    unit = (high - low or 1) / 100
    return [((min(value, 0) - low) / unit, abs(value) / unit, -low / unit) for value in values]


def _decisions(review: Review, questions: ActionPairs, opening: int, noun: str) -> dict[str, Any]:
    """What the template needs to show decisions. `noun` is what it calls each of their states."""
    env, episode = review.explainer.env, review.episode
    pairs, decisions = review.answers(review.pairs(questions)), review.answers(questions)
    steps, (times, why) = _steps(review, questions, decisions, pairs), decisions
    first = why[opening]

    def jumps(indices: list[int], sizes: np.ndarray) -> list[tuple]:
        return [(times[i], number(sizes[i]), episode.follows_chance(times[i])) for i in indices]

    return {
        "length": len(episode),
        "noun": noun,
        "epsilon": episode.epsilon,
        "post_hoc": why.post_hoc,
        "shows_state": not drawings.lookup(env),
        "measured": why.verdicts is not None,
        "gvf_note": first.table.gvf_note(),
        "weight_note": first.table.weight_note() if why.post_hoc else "",
        "sentence": first.sentence,
        "widest": jumps(decisions.widest(), np.abs(why.q_gap)),
        "doubtful": jumps(decisions.most_doubtful(), why.doubt),
        "names": {
            "features": why.feature_names,
            "units": why.terms.units,
            "values": list(_values(env, episode.at(0))),
            "noun": noun,
            "postHoc": why.post_hoc,
            "measured": why.verdicts is not None,
            "opening": int(times[opening]),
            "frameRate": frames.frame_rate(len(episode)),
        },
        "packed": _packed(
            {"steps": steps, "frames": frames.svg_frames(env, episode, review.progress)}
        ),
    }


def _steps(
    review: Review, questions: ActionPairs, decisions: Decisions, pairs: Decisions
) -> list[dict[str, Any]]:
    """Numbers go as text, so the page shows the very digits that its sentences quote."""
    env, episode, offers = review.explainer.env, review.episode, review.offers(questions)
    names, steps = action_names(env), []

    def key(time: int, action: Any) -> int:
        """A discrete action keeps its number. A continuous one goes by its place in the offer."""
        return int(action) if env.spec.discrete else offers[time].index(action.tolist())

    for time, offer in enumerate(offers):
        order, actions = review.ranking.order(time), {}
        for action, name in zip(np.array(offer), name_actions(names, offer), strict=True):
            rank = 1 + order.index(action) if env.spec.discrete else 0
            actions[key(time, action)] = {"name": name, "rank": rank}
        played = None if episode.action is None else name_actions(names, [episode.action[time]])[0]
        step: dict[str, Any] = {
            "played": played,
            "explored": episode.follows_chance(time + 1),
            "values": list(_values(env, episode.at(time)).values()),
            "legal": len(order),
            "actions": actions,
            "pairs": {},
        }
        steps.append(step)
    for done, (time, why) in enumerate(zip(*pairs, strict=True)):
        review.progress("comparisons written", done, len(pairs.times))
        pair = f"{key(time, why.preferred)},{key(time, why.other)}"
        steps[time]["pairs"][pair] = _pair(why.table, why.swapped().table)
    times, why = decisions
    for time, one, two, gap in zip(times, why.preferred, why.other, why.q_gap, strict=True):
        steps[time] |= {"usual": [key(time, one), key(time, two)], "gap": number(abs(gap))}
    return steps


def _values(env: Env, position: EnvBatch) -> dict[str, str]:
    """The numbers under the picture: the observation, unless that is already the picture."""
    drawn = position.state is not None and drawings.lookup(env)
    return observed(env, position) if drawn else underlying(env, position)


def _pair(table: Table, reverse: Table) -> dict[str, Any]:
    rows, (shown, rest), timelines = table.rows, table.shown_rows(), table.timelines()
    when = [f"The plots under When show {timelines.note}."] if timelines else []
    pair = {
        "sentences": [sentences.of(table, reverse), sentences.of(reverse, table)],
        "methods": [" ".join([*each.method_notes(), *when]) for each in (table, reverse)],
        "q": [number(value, digits=4) for value in table.values],
        "gvfs": [[number(row.gvfs[side], digits=4) for row in rows] for side in (0, 1)],
        "gap": number(table.gap, signed=True),
        "residual": number(abs(table.residual), digits=2),
        "unexplained": table.worth(table.unexplained),
        "delta": [number(row.difference, signed=True) for row in rows],
        "theta": [number(row.weight, signed=True) for row in rows],
        "worth": [table.worth(row.contribution) for row in rows],
        "roles": [row.role for row in rows],
    }
    if rest:
        places = {row.name: index for index, row in enumerate(rows)}
        pair |= {"shown": [places[row.name] for row in shown], "others": table.worth(total(rest))}
    if not (measured := [row.measured for row in rows if row.measured]):
        return pair

    def played(row: Row) -> dict[str, Any] | None:
        if not row.is_sure:
            return None
        bars = timelines.bars.get(row.name, np.zeros(0)) if timelines else np.zeros(0)
        return {
            "worth": table.measured_worth(row),
            "total": str(row.undiscounted or ""),
            "bars": np.round(_BAR_LEVELS * bars / (np.abs(bars).max(initial=0) or 1))
            .astype(int)
            .tolist(),
        }

    return pair | {
        "measured": [number(each.value, signed=True) for each in measured],
        "errors": [number(each.error, digits=1) for each in measured],
        "verdicts": [row.verdict for row in rows],
        "played": list(map(played, rows)),
        "returned": str(table.measured_gap or ""),
    }


def _packed(data: Any) -> str:
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
