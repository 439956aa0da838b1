"""One self-contained page on which to scrub through an episode and question each decision."""

import base64
import gzip
import json
from typing import Any

import jinja2
import numpy as np

from espjax.envs import Env, EnvBatch
from espjax.explanations import tables
from espjax.explanations.explanation import Explanation
from espjax.explanations.review import Comparisons, Questions, Review
from espjax.explanations.wording import number
from espjax.figures import drawings, frames


def episode_page(
    review: Review,
    questions: Questions | None = None,
    opening: int | None = None,
    *,
    title: str = "",
    audit: str = "",
) -> str:
    """The page, as HTML.

    Args:
        review: the run and its episode.
        questions: what each step compares until the reader picks; `review.questions()`.
        opening: the index of the one shown first; the one with the widest gap.
        title: says which run this is.
        audit: says how its audit went.
    """
    env, episode = review.subject.env, review.episode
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
        gvf_note=tables.gvf_note(why),
        weight_note=tables.weight_note(why) * why.post_hoc,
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
            "mostRows": tables.MOST_ROWS,
            "frameRate": frames.frame_rate(len(episode)),
        },
        packed=_packed(
            {"steps": steps, "frames": frames.svg_frames(env, episode, review.progress)}
        ),
    )


def _steps(review: Review, decisions: Comparisons, pairs: Comparisons) -> list[dict[str, Any]]:
    """Numbers go as text, so the page shows the very digits that its sentences quote."""
    env, episode = review.subject.env, review.episode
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
        steps[time]["pairs"][f"{why.preferred},{why.other}"] = _pair(why)
        scores = review.scores[time]
        for action in int(why.preferred), int(why.other):
            steps[time]["actions"][action] = 1 + int(np.sum(scores > scores[action]))
    times, why = decisions
    for time, one, two, gap in zip(times, why.preferred, why.other, why.q_gap, strict=True):
        steps[time] |= {"usual": [int(one), int(two)], "gap": number(abs(gap))}
    return steps


def _values(env: Env, position: EnvBatch) -> dict[str, str]:
    """Without a drawing, the picture is already of the observation."""
    drawn = position.state is not None and drawings.lookup(env)
    return tables.observed(env, position) if drawn else tables.underlying(env, position)


def _pair(why: Explanation) -> dict[str, Any]:
    both = why, why.swapped()
    pair = {
        "sentences": [each.sentence for each in both],
        "methods": [
            " ".join([*tables.rollout_notes(why), *tables.group_notes(each)]) for each in both
        ],
        "q": _texts(np.array([why.preferred_q, why.other_q]), digits=4),
        "gvfs": [_texts(gvfs, digits=4) for gvfs in (why.preferred_gvfs, why.other_gvfs)],
        "gap": number(why.q_gap, signed=True),
        "residual": number(abs(why.residual), digits=2),
        "delta": _texts(why.delta, signed=True),
        "theta": _texts(why.theta, signed=True),
        "worth": _texts(why.contributions, signed=True),
        "roles": tables.roles(why).tolist(),
    }
    if why.measured_delta is None or why.measured_error is None or why.verdicts is None:
        return pair
    return pair | {
        "measured": _texts(why.measured_delta, signed=True),
        "errors": _texts(why.measured_error, digits=1),
        "verdicts": why.verdicts.tolist(),
    }


def _texts(values: np.ndarray, **style: Any) -> list[str]:
    return [number(value, **style) for value in values.tolist()]


def _packed(data: Any) -> str:
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
