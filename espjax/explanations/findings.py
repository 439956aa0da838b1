"""What an audit's measurements add up to: faults, each with its cause and what to try."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from espjax.explanations import scores
from espjax.explanations.episode import Episodes, entries, entry_names, survey
from espjax.explanations.evidence import squared_means
from espjax.explanations.explainer import Explainer
from espjax.explanations.explanation import Explanation
from espjax.explanations.performance import Performance, Rival, Score
from espjax.explanations.scores import Sample, Scores
from espjax.explanations.sensors import Twins, stuck_entries
from espjax.explanations.sentences import weight_fault
from espjax.explanations.text import action_names, listed, name_actions, number, percent
from espjax.explanations.weights import reward_weights

SOUND, DOUBTFUL, UNSOUND = "sound", "doubtful", "unsound"
# Where a fault becomes doubtful, and where unsound. `Finding` says what each one measures.
_HIDDEN = 0.05, 0.5
_GROSS_SHARE = 0.02
_SWAP_GAIN = 0.05, 0.25
_LEFT_OUT = 0.15, math.inf
_REASON_MSE = 0.9, 2.0
_GVF_MSE = 1.0, 10.0
_TRUE_REASONS = 0.25  # below this reason_mse, an error in the GVFs' levels is only noted
_WRONG_SHARE = 0.05, 0.5
_COSTLY_SHARE = 0.05, 0.5
_REGRET = 0.35, 0.6
_COSTLY = 0.1  # a loss counts if it is this share of the agent's lead over random play
_MATTERS = 0.03  # a wrong weight is ignored if it moves less than this share of all worth
_SURE = 3  # standard errors that a mean must clear
_OPEN_WORST = "Explain the audit's worst states (`worst`, or `espjax explain DIR --worst 1`)"
_TRAIN_LONGER = "Train for longer, or give the features a shorter horizon with agent.gvf_discount."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault that an audit found. The likelier causes come first, much as in this table.

    | `kind` | Fault | Doubtful above | Unsound above |
    |---|---|---|---|
    | declaration | The rewards contradict a declared `sign` or `weight` | | Any |
    | sensor | Return that turns on what the observation hides | 5% of the stakes | 50% |
    | sensor | What is hidden shifts a gap by a tenth of the stakes | 2% of states | |
    | sensor | A named entry never changes, and some state variable shows nowhere | Any | |
    | swapped actions | Return gained by exchanging two actions | 5% of the stakes | 25% |
    | no better | It does not clearly beat random and constant play | | Any |
    | missing feature | Reward that no feature carries, by root mean square | 15% | |
    | weight | A weight is off by half, and moves 3% of all worth | Any | The wrong sign |
    | beliefs | `reason_mse`, less two standard errors | 0.9 | 2 |
    | beliefs | `gvf_mse`, unless `reason_mse` is below 0.25 | 1 | 10 |
    | beliefs | Contributions off by more than their size and the usual one | 5% of states | 50% |
    | beliefs | It gives reasons, but noise hides every true difference | Always | |
    | choices | Another action earns more, by a tenth of the stakes | 5% of states | 50% |
    | choices | `regret`, less two standard errors, if it costs that much an episode | 0.35 | 0.6 |

    The stakes are the agent's lead over random play. Weights and beliefs need an agent with GVFs.
    """

    verdict: str  # "doubtful" or "unsound"
    cause: str  # the fault, in words
    advice: str  # what to try
    kind: str  # as in the table


@dataclasses.dataclass(frozen=True)
class Case:
    """All that an audit has measured."""

    explainer: Explainer
    performance: Performance
    sample: Sample
    scores: Scores
    why: Explanation  # [pairs], as in `sample`, but with the suspects measured afresh
    twins: Twins
    visited: Episodes  # from which the states were drawn
    is_greedy: np.ndarray  # [states], whether the state is from the agent's own play

    @functools.cached_property
    def typical_gap(self) -> float:
        """The root mean square of the true differences in return between actions."""
        return max(squared_means(self.sample.differences(self.sample.sums.reward)).mean(), 0) ** 0.5

    @property
    def stakes(self) -> float:
        """How much the agent's play matters: its lead over random play, or one typical gap."""
        return max(abs(self.performance.random.lead), self.typical_gap)

    @property
    def has_true_reasons(self) -> bool:
        """If so, an error that all actions share does no harm."""
        return self.scores.reasons.value < _TRUE_REASONS

    @property
    def unbeaten(self) -> list[Rival]:
        """Random and constant play, unless the agent clearly does better."""
        rivals = self.performance.random, self.performance.constant
        return [rival for rival in rivals if not _is_positive(Score(rival.lead, rival.lead_error))]

    @functools.cached_property
    def hidden(self) -> float:
        """How much of an episode's return surely turns on hidden variables, over `stakes`."""
        twins = self.twins
        if len(twins.states) < 2:
            return 0.0
        per_episode = Score.of(twins.share * twins.effects * self.visited.lengths[twins.states])
        return (per_episode.mean - _SURE * per_episode.error) / (self.stakes or math.inf)

    @property
    def confused(self) -> np.ndarray:
        """The states in which a hidden variable matters most. There are none unless it is a fault.

        A good, cautious agent can lose little to one that grossly changes what its actions lead to.
        """
        twins = self.twins
        is_gross = twins.shifts > max(_COSTLY * self.stakes, self.typical_gap)
        if not self.unbeaten and twins.share * is_gross.sum() > _GROSS_SHARE * len(is_gross):
            return twins.states[is_gross]
        is_costly = self.hidden > _HIDDEN[0]
        return twins.states[twins.effects > twins.effects.mean()] if is_costly else twins.states[:0]

    @functools.cached_property
    def left_over(self) -> np.ndarray:
        """The differences in return that the rewards' weights miss: [pairs, rollouts]."""
        sums, weights = self.sample.sums, reward_weights(self.explainer).weights
        return self.sample.differences(sums.reward - sums.features @ weights)

    @property
    def misses_reward(self) -> bool:
        """Whether what the features leave out is more than noise in the rewards.

        Noise would be in most steps, and would make no difference between the actions.
        """
        if np.mean(reward_weights(self.explainer).residuals != 0) < 0.5:
            return True
        left = Score.of(squared_means(self.left_over))
        return _is_positive(left) and left.mean > (0.01 * self.typical_gap) ** 2

    def share(self, faulty: np.ndarray, among: np.ndarray | bool = True) -> float:
        """The share of the states that have a faulty pair, `among` those that a mask marks."""
        state = self.sample.state
        counted = (among & np.ones(len(self.is_greedy), bool))[state]
        return len(set(state[faulty & counted])) / max(len(set(state[counted])), 1)


def findings(case: Case) -> list[Finding]:
    checks = [_declarations, _hidden_state, _swapped_actions, _no_better, _missing_feature]
    checks += [] if case.explainer.post_hoc else [_wrong_weights, _wrong_beliefs]
    found = [finding for check in [*checks, _costly_choices] for finding in check(case)]

    def leads(finding: Finding) -> bool:
        """An exchange that mends much is surer evidence than a hidden variable."""
        mends = finding.kind == "swapped actions" and finding.verdict == UNSOUND
        return mends or finding.kind == "declaration"

    return sorted(found, key=leads, reverse=True)


def remarks(case: Case, found: list[Finding]) -> list[str]:
    """What was seen, but is too small to be a finding."""
    kinds, swapped, notes = {finding.kind for finding in found}, case.performance.swapped, []
    if "missing feature" not in kinds and reward_weights(case.explainer).residuals.any():
        noise = "" if case.misses_reward else " That may be only noise."
        notes.append(_left_out(case.explainer) + noise)
    if case.has_true_reasons and case.scores.gvf_mse > _GVF_MSE[0]:
        notes.append(f"{_wrong_levels(case)} Their differences between actions are right.")
    if not kinds and swapped and _is_positive(Score(-swapped.lead, swapped.lead_error)):
        notes.append(f"With {swapped.name}, it would earn {number(-swapped.lead)} more.")
    return notes


def _graded(kind: str, value: float, limits: tuple[float, float], *words: str) -> Iterator[Finding]:
    if value > limits[0]:
        cause, advice = words
        yield Finding(UNSOUND if value > limits[1] else DOUBTFUL, cause, advice, kind)


def _is_positive(score: Score) -> bool:
    return score.mean > _SURE * score.error


def _declarations(case: Case) -> Iterator[Finding]:
    found, features, faults = reward_weights(case.explainer), case.explainer.env.features, []
    for index in np.flatnonzero(found.contradicted)[:3]:
        feature, weight = features[index], number(found.weights[index], True)
        declared = (
            f"sign={feature.sign}" if feature.weight is None else f"weight={feature.weight:g}"
        )
        true = f"give it {weight}" if np.isfinite(found.errors[index]) else "do not allow that"
        faults.append(f'"{feature.name}" is declared with {declared}, but the rewards {true}.')
    if faults:
        advice = "Either the reward has a wrong sign or size, or the declaration does; check both."
        yield Finding(UNSOUND, " ".join(faults), advice, "declaration")


def _hidden_state(case: Case) -> Iterator[Finding]:
    advice = "Check the observation for a variable that is missing, stuck, clipped or wrapped."
    if not len(case.confused):
        if always := [
            f'"{n}" always reads {x:g}' for n, x in stuck_entries(case.explainer).items()
        ]:
            cause = f"In the observation, {listed(always)}, even in random play."
            yield Finding(DOUBTFUL, cause, advice, "sensor")
        return
    seen, names = (
        entries(case.visited.drawn.observation[case.confused]),
        entry_names(case.explainer.env),
    )
    # A sensor that is stuck or clipped reads the same in all of them.
    typical = np.median(seen, axis=0)
    stuck = np.flatnonzero(np.mean(seen == typical, axis=0) >= 0.9)
    readings = [f'"{names[i]}" reads {typical[i]:g}' for i in stuck]
    there = f" In nearly all such states, {listed(readings)}." if 0 < len(stuck) <= 3 else ""
    cause = (
        "The observation hides something that matters: states that look the same to the agent "
        f'differ in "{case.twins.variable}", which changes what the actions earn.{there}'
    )
    yield Finding(UNSOUND if case.hidden > _HIDDEN[1] else DOUBTFUL, cause, advice, "sensor")


def _swapped_actions(case: Case) -> Iterator[Finding]:
    """An exchange that only gives a constant or random player's return shows nothing."""
    played, swapped = case.performance, case.performance.swapped
    if swapped is None or not _is_positive(Score(-swapped.lead, swapped.lead_error)):
        return
    rival = max(played.random, played.constant, key=lambda each: each.mean_return)
    ahead = Score(rival.lead - swapped.lead, math.hypot(rival.return_error, swapped.return_error))
    if _is_positive(ahead):
        yield from _graded(
            "swapped actions",
            -swapped.lead / (swapped.mean_return - played.random.mean_return),
            _SWAP_GAIN,
            f"With {swapped.name}, the agent would earn {number(swapped.mean_return)} and not "
            f"{number(played.mean_return)}.",
            "Check that the environment and the policy agree on what each action does.",
        )


def _no_better(case: Case) -> Iterator[Finding]:
    played = case.performance
    if unbeaten := case.unbeaten:
        others = listed([f"{rival.name} ({number(rival.mean_return)})" for rival in unbeaten])
        taken = np.unique(case.why.preferred[case.is_greedy[case.sample.state]], axis=0)
        name = name_actions(case.why.action_names, taken[:1])
        idle = f' It chose "{name[0]}" in all of its states.' if len(taken) == 1 else ""
        yield Finding(
            UNSOUND,
            f"At {number(played.mean_return)} an episode, it does no better than {others}.{idle}",
            "Check that the reward pays for what you want, and that the agent has learned at all.",
            "no better",
        )


def _missing_feature(case: Case) -> Iterator[Finding]:
    explainer = case.explainer
    residuals, rewards = reward_weights(explainer).residuals, survey(explainer).signals[:, -1]
    if residuals.any() and case.misses_reward:
        share = float(np.linalg.norm(residuals) / np.linalg.norm(rewards))
        advice = "Add a feature for that part, or no explanation can name it."
        yield from _graded("missing feature", share, _LEFT_OUT, _left_out(explainer), advice)


def _left_out(explainer: Explainer) -> str:
    residuals, rewards = reward_weights(explainer).residuals, survey(explainer).signals[:, -1]
    share = percent(np.abs(residuals).sum() / np.abs(rewards).sum())
    return f"The features leave out {share} of the reward{_where_left_out(explainer)}."


def _where_left_out(explainer: Explainer) -> str:
    """The narrowest kind of step that holds nearly all of it, as the end of a sentence."""
    steps, env, sizes = (
        survey(explainer),
        explainer.env,
        np.abs(reward_weights(explainer).residuals),
    )
    kinds = {"as an episode terminates": steps.terminated}
    if env.spec.discrete:
        names = action_names(env)
        kinds |= {
            f'on steps that take "{names[a]}"': steps.action == a
            for a in np.unique(steps.action)[:32]
        }
    for name, values in zip(entry_names(env)[:32], entries(steps.envs.observation).T, strict=False):
        for edge in {float(f"{edge:.2g}") for edge in np.quantile(values, np.arange(1, 10) / 10)}:
            kinds[f'where "{name}" is below {edge:g}'] = values < edge
            kinds[f'where "{name}" is above {edge:g}'] = values > edge
    shares = {words: sizes[mask].sum() / sizes.sum() for words, mask in kinds.items()}
    holding = [
        words for words, share in shares.items() if share >= 0.8 and kinds[words].mean() < 0.6
    ]
    if not holding:
        return ", spread over all kinds of step"
    words = max(holding, key=lambda words: shares[words] - kinds[words].mean())
    return f", {percent(round(shares[words], 6))} of it {words}"


def _wrong_weights(case: Case) -> Iterator[Finding]:
    """An agent may rightly use a feature as a stand-in for what the features leave out."""
    why, true = case.why, reward_weights(case.explainer).known
    sizes, allowed = np.abs(why.delta), 2 * max(squared_means(case.left_over).mean(), 0) ** 0.5
    misplaced = np.mean(np.abs(why.theta - true) * sizes, axis=0)
    worth = np.abs(np.where(np.isnan(true), why.theta.mean(axis=0), true)) * sizes.mean(axis=0)
    wrong = np.flatnonzero(misplaced > np.maximum(worth / 2, max(_MATTERS * worth.sum(), allowed)))
    if wrong.size:
        theta, wrong = why.theta.mean(axis=0), wrong[np.argsort(-misplaced[wrong])]
        faults = [weight_fault(why.feature_names[i], theta[i], true[i]) for i in wrong[:3]]
        grave = (theta * true)[wrong].min() < 0
        yield Finding(
            UNSOUND if grave else DOUBTFUL,
            f"The agent weighs {listed(faults)}.",
            "Check the reward, and declare weight= or sign= for these features.",
            "weight",
        )


def _wrong_levels(case: Case) -> str:
    gvf_mse = number(case.scores.gvf_mse)
    return f"The GVFs' levels are worse than a constant: gvf_mse is {gvf_mse}, where that scores 1."


def _wrong_beliefs(case: Case) -> Iterator[Finding]:
    gvf_mse, reasons = case.scores.gvf_mse, case.scores.reasons
    why, misjudged = case.why, case.why.misjudged
    name = why.feature_names[misjudged.sum(axis=0).argmax()]
    most = f', most of all for "{name}"' if misjudged.any() else ""
    yield from _graded(
        "beliefs",
        reasons.at_least,
        _REASON_MSE,
        f"The differences that the agent expects between actions are far from the measured ones"
        f"{most}: reason_mse is {reasons.value:.2f}, where expecting none scores 1.",
        _TRAIN_LONGER,
    )
    if not case.has_true_reasons:
        yield from _graded("beliefs", gvf_mse, _GVF_MSE, _wrong_levels(case), _TRAIN_LONGER)
    usual = np.abs(why.theta * why.measured_delta).sum(axis=-1).mean()
    share = case.share(
        misjudged.sum(axis=-1) > np.maximum(usual, np.abs(why.contributions).sum(axis=-1))
    )
    yield from _graded(
        "beliefs",
        share,
        _WRONG_SHARE,
        f"In at least {share:.0%} of states the agent's beliefs are grossly wrong{most}.",
        f"{_OPEN_WORST}, and look for what they share: the agent may seldom have met it.",
    )
    if math.isnan(reasons.value) and why.contributions.any():
        yield Finding(
            DOUBTFUL,
            "The agent gives reasons, but no difference between the actions could be measured.",
            "Audit with more rollouts, or choose features that the actions change.",
            "beliefs",
        )


def _costly_choices(case: Case) -> Iterator[Finding]:
    """Only losses count that the agent can meet in its own episodes, before their time limit."""
    why, sample, advice = case.why, case.sample, f"{_OPEN_WORST}; or train for longer."
    costly = why.regret > _COSTLY * case.stakes
    share = case.share(costly, among=case.is_greedy)
    cause = (
        f"In at least {share:.0%} of its states another action earns much more than the agent's "
        f"choice, typically by {number(scores.known(np.median, why.regret[costly]), digits=2)}."
    )
    if found := list(_graded("choices", share, _COSTLY_SHARE, cause, advice)):
        yield from found
        return
    # Small losses can add up, and noise can hide in each state what shows over all of them.
    own = case.is_greedy & sample.legal[:, 0]
    both = sample.sums.reward[own], sample.sums.episode_reward[own]
    regret = min(map(scores.regret, both), key=lambda ratio: np.nan_to_num(ratio.at_least))
    lost = min(np.mean(scores.losses(each)[0] * case.visited.lengths[own]) for each in both)
    if lost > _COSTLY * case.stakes and not case.explainer.exact:
        cause = f"Its choices lose {regret.value:.0%} of what is at stake between the actions."
        yield from _graded("choices", regret.at_least, _REGRET, cause, advice)
