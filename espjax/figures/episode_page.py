"""One self-contained page on which to scrub through an episode and question each decision."""

import base64
import gzip
import json
from typing import Any

import jinja2
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.explanations import sentences
from espjax.explanations.episode import observed, underlying
from espjax.explanations.review import ActionPairs, Decisions, Review
from espjax.explanations.table import MOST_ROWS, Table, number
from espjax.figures import drawings, frames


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
    env, episode = review.explainer.env, review.episode
    questions = review.questions() if questions is None else questions
    opening = questions.widest(1)[0] if opening is None else opening
    pairs, decisions = review.answers(review.pairs(questions)), review.answers(questions)
    steps = _steps(review, decisions, pairs)
    used = {action for step in steps for action in (*step["actions"], step["played"])} - {None}
    times, why = decisions

    def jumps(indices: list[int], sizes: np.ndarray) -> list[tuple]:
        return [(times[i], number(sizes[i]), episode.follows_chance(times[i])) for i in indices]

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("espjax.figures"), autoescape=True, trim_blocks=True
    )
    return templates.get_template("episode.html").render(
        env=env.name,
        title=title,
        audit=audit,
        summary=episode.summary,
        length=len(episode),
        epsilon=episode.epsilon,
        post_hoc=why.post_hoc,
        measured=why.verdicts is not None,
        gvf_note=why[opening].table.gvf_note(),
        weight_note=why[opening].table.weight_note() * why.post_hoc,
        sentence=why[opening].sentence,
        widest=jumps(decisions.widest(), np.abs(why.q_gap)),
        doubtful=jumps(decisions.most_doubtful(), why.doubt),
        names={
            "features": why.feature_names,
            "units": why.terms.units,
            "actions": {action: env.action_name(action) for action in used},
            "values": list(_values(env, episode.at(0))),
            "postHoc": why.post_hoc,
            "measured": why.verdicts is not None,
            "opening": int(times[opening]),
            "mostRows": MOST_ROWS,
            "frameRate": frames.frame_rate(len(episode)),
        },
        packed=_packed(
            {"steps": steps, "frames": frames.svg_frames(env, episode, review.progress)}
        ),
    )


def _steps(review: Review, decisions: Decisions, pairs: Decisions) -> list[dict[str, Any]]:
    """Numbers go as text, so the page shows the very digits that its sentences quote."""
    env, episode = review.explainer.env, review.episode
    steps: list[dict[str, Any]] = [
        {
            "played": None if episode.action is None else int(episode.action[time]),
            "explored": episode.follows_chance(time + 1),
            "values": list(_values(env, episode.at(time)).values()),
            "legal": int(np.sum(review.scores[time] != -np.inf)),
            "actions": {},  # the rank of each, from 1
            "pairs": {},
        }
        for time in range(len(episode))
    ]
    for done, (time, why) in enumerate(zip(*pairs, strict=True)):
        review.progress("comparisons written", done, len(pairs.times))
        steps[time]["pairs"][f"{why.preferred},{why.other}"] = _pair(why.table, why.swapped().table)
        scores = review.scores[time]
        for action in int(why.preferred), int(why.other):
            steps[time]["actions"][action] = 1 + int(np.sum(scores > scores[action]))
    times, why = decisions
    for time, one, two, gap in zip(times, why.preferred, why.other, why.q_gap, strict=True):
        steps[time] |= {"usual": [int(one), int(two)], "gap": number(abs(gap))}
    return steps


def _values(env: Env, position: EnvBatch) -> dict[str, str]:
    """The numbers under the picture: the observation, unless that is already the picture."""
    drawn = position.state is not None and drawings.lookup(env)
    return observed(env, position) if drawn else underlying(env, position)


def _pair(table: Table, reverse: Table) -> dict[str, Any]:
    both, rows = (table, reverse), table.rows
    method = [table.rollout_note()] if table.rollouts else []
    pair = {
        "sentences": [sentences.of(table, reverse), sentences.of(reverse, table)],
        "methods": [" ".join([*method, *each.group_notes()]) for each in both],
        "q": [number(value, digits=4) for value in table.values],
        "gvfs": [[number(row.gvfs[side], digits=4) for row in rows] for side in (0, 1)],
        "gap": number(table.gap, signed=True),
        "residual": number(abs(table.residual), digits=2),
        "delta": [number(row.difference, signed=True) for row in rows],
        "theta": [number(row.weight, signed=True) for row in rows],
        "worth": [number(row.contribution, signed=True) for row in rows],
        "roles": [row.role for row in rows],
    }
    if not (measured := [row.measured for row in rows if row.measured]):
        return pair
    return pair | {
        "measured": [number(each.value, signed=True) for each in measured],
        "errors": [number(each.error, digits=1) for each in measured],
        "verdicts": [row.verdict for row in rows],
    }


def _packed(data: Any) -> str:
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
