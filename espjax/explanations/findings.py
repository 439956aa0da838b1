"""What an audit's measurements add up to: faults, each with its cause and what to try."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from espjax.explanations.evidence import beyond_noise
from espjax.explanations.explanation import Explanation
from espjax.explanations.scores import Scores, known
from espjax.explanations.sentences import weight_fault
from espjax.explanations.table import listed, number

SOUND, DOUBTFUL, UNSOUND = "sound", "doubtful", "unsound"
# Where a fault becomes doubtful, and where unsound. `Finding` lists them.
_HIDDEN_SHARE = 0.004, 0.25
_WRONG_SHARE = 0.02, 0.5
_RELATIVE_ERROR = 0.5, 0.9
_REGRET = 0.25, 0.6
_GVF_MSE = 1.0, 10.0
_GROSS = 0.5  # an error above this share of the usual difference counts against a state
_MATTERS = 0.03  # a wrong weight is ignored if it moves less than this share of all worth


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault that an audit found. An agent without GVFs can have the first and the last three.

    | Finding | Doubtful above | Unsound above |
    |---|---|---|
    | States that turn out unlike others with the same observation | 0.4% of states | 25% |
    | A weight is off by half, and moves 3% of all worth | Any | The wrong sign, or all worth |
    | `reason_mse` or `q_gap_mse`, less two standard errors | 0.5 | 0.9 |
    | `gvf_mse` | 1 | 10 |
    | Contributions are off by more than their own size, and the usual one | 2% of states | 50% |
    | Another action earns more, by half the root mean square gap | 2% of states | 50% |
    | `regret`, less two standard errors, where chance plays a part | 0.25 | 0.6 |
    | No difference between the actions could be told from noise | Always | |
    """

    verdict: str  # "doubtful" or "unsound"
    cause: str  # the fault, in words
    advice: str  # what to try


@dataclasses.dataclass(frozen=True)
class Case:
    """The greedy action of some states, each against other actions. Arrays are [pairs]."""

    why: Explanation
    state: np.ndarray  # which state
    look: np.ndarray  # equal where the agent sees the same, and the other action is the same
    weights: np.ndarray  # [pairs, features], how much each matters, to the agent or to the reward

    @functools.cached_property
    def worth(self) -> np.ndarray:
        """What the measured differences are worth: [pairs, features]."""
        return np.abs(self.weights * self.why.measured_delta)

    @functools.cached_property
    def hidden(self) -> np.ndarray:
        """How much each pair's outcome differs from that of pairs with the same observation."""
        why, apart = self.why, np.zeros(len(self.look))
        assert why.measured_delta is not None and why.measured_error is not None
        for look in np.flatnonzero(np.bincount(self.look) > 1):
            same = self.look == look
            measured, error = why.measured_delta[same], why.measured_error[same]
            difference = measured - np.median(measured, axis=0)
            both = np.hypot(error, np.median(error, axis=0))
            sure = beyond_noise(difference, both, len(why.feature_names))
            apart[same] = np.sum(self.weights[same] * sure, axis=-1)
        return apart

    @property
    def confused(self) -> np.ndarray:
        """Whether each pair turns out grossly unlike those with the same observation."""
        return self.hidden > _GROSS * self.worth.sum(axis=-1).mean()

    def share(self, faulty: np.ndarray) -> float:
        """The share of the states that have a faulty pair."""
        return len(set(self.state[faulty])) / len(set(self.state))


def findings(case: Case, scores: Scores, true_weights: np.ndarray) -> list[Finding]:
    """The gravest come first. A hidden variable leads, since it would cause all the others."""
    found: list[Finding] = []
    if not case.why.post_hoc:
        found += _wrong_weights(case.why, true_weights)
        found += _wrong_beliefs(case, scores)
    found += _costly_choices(case, scores)
    return _hidden_state(case) + sorted(found, key=lambda finding: finding.verdict != UNSOUND)


def _graded(value: float, limits: tuple[float, float], cause: str, advice: str) -> list[Finding]:
    if value > limits[0]:
        return [Finding(UNSOUND if value > limits[1] else DOUBTFUL, cause, advice)]
    return []


def _hidden_state(case: Case) -> list[Finding]:
    share = case.share(case.confused)
    return _graded(
        share,
        _HIDDEN_SHARE,
        f"The observation hides something that matters: {share:.1%} of states turn out unlike "
        "others that look the same to the agent.",
        "Check the observation for a variable that is missing, clipped, rounded or wrapped.",
    )


def _wrong_weights(why: Explanation, true: np.ndarray) -> Iterator[Finding]:
    sizes = np.abs(why.delta)
    misplaced = np.mean(np.abs(why.theta - true) * sizes, axis=0)
    worth = np.abs(true) * sizes.mean(axis=0)
    wrong = np.flatnonzero((misplaced > worth / 2) & (misplaced > _MATTERS * np.nansum(worth)))
    if wrong.size:
        theta, wrong = why.theta.mean(axis=0), wrong[np.argsort(-misplaced[wrong])]
        faults = [weight_fault(why.feature_names[i], theta[i], true[i]) for i in wrong[:3]]
        grave = (theta * true)[wrong].min() < 0 or misplaced[wrong].sum() > np.nansum(worth)
        yield Finding(
            UNSOUND if grave else DOUBTFUL,
            f"The agent weighs {listed(faults)}.",
            "Check the reward and any weight= or sign= that these features declare; if they "
            "declare none, declare them.",
        )


def _wrong_beliefs(case: Case, scores: Scores) -> Iterator[Finding]:
    gvf_mse, reasons, gaps = scores.gvf_mse, scores.reasons, scores.gaps
    why, misjudged = case.why, case.why.misjudged
    name = why.feature_names[misjudged.sum(axis=0).argmax()]
    most = f', most of all for "{name}"' * bool(misjudged.any())
    yield from _graded(
        reasons.at_least,
        _RELATIVE_ERROR,
        f"The differences that the agent expects between actions are far from the measured ones"
        f"{most}: reason_mse is {reasons.value:.2f}, where expecting none scores 1.",
        "Train for longer, or give the features a shorter horizon with agent.gvf_discount.",
    )
    yield from _graded(
        gvf_mse,
        _GVF_MSE,
        f"The GVFs are worse than a constant: gvf_mse is {number(gvf_mse)}, where that scores 1.",
        "Train for longer, or give the features a shorter horizon with agent.gvf_discount.",
    )
    yield from _graded(
        gaps.at_least,
        _RELATIVE_ERROR,
        f"The Q gaps are far from the measured differences in return: q_gap_mse is "
        f"{gaps.value:.2f}, where expecting none scores 1.",
        "Add features that account for the reward, or train for longer.",
    )
    usual = np.maximum(case.worth.sum(axis=-1).mean(), np.abs(why.contributions).sum(axis=-1))
    share = case.share(misjudged.sum(axis=-1) > usual)
    yield from _graded(
        share,
        _WRONG_SHARE,
        f"In {share:.1%} of states the agent's beliefs are grossly wrong{most}.",
        "Open the worst states, and look for what they share: the agent may not see it, or may "
        "seldom have met it.",
    )
    if math.isnan(reasons.value) and why.contributions.any():
        yield Finding(
            DOUBTFUL,
            "The agent gives reasons, but no difference between the actions could be measured.",
            "Audit with more rollouts, or choose features that the actions change.",
        )


def _costly_choices(case: Case, scores: Scores) -> list[Finding]:
    why, regret = case.why, scores.regret
    assert why.measured_gap is not None and why.measured_gap_error is not None
    costly = why.regret > _GROSS * np.mean(why.measured_gap**2) ** 0.5
    share, loss = case.share(costly), known(np.median, why.regret[costly])
    cause = (
        f"In {share:.1%} of states another action earns more return than the agent's choice, "
        f"typically by {number(loss, digits=2)}."
    )
    advice = "Open the worst states, and look for what they share; or train for longer."
    found = _graded(share, _WRONG_SHARE, cause, advice)
    if found or not why.measured_gap_error.any():
        return found
    if why.post_hoc and math.isnan(regret.value) and why.measured_gap.any():
        cause = "The returns of the actions could not be told apart from noise."
        return [Finding(DOUBTFUL, cause, "Audit with more rollouts, or more states.")]
    # Noise can hide in each state what shows over all of them.
    cause = f"The agent's choices lose {regret.value:.0%} of what is at stake between the actions."
    return _graded(regret.at_least, _REGRET, cause, advice)
