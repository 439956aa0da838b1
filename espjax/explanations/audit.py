"""Checking an agent against what really happens."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from espjax import settings
from espjax.envs import Env, EnvBatch
from espjax.errors import InputError
from espjax.explanations import ranking, scores, sensors
from espjax.explanations.answers import Measurement
from espjax.explanations.episode import EPSILON, Purpose, play_many
from espjax.explanations.evidence import beyond_noise
from espjax.explanations.explainer import Explainer, Features, Trained, in_blocks
from espjax.explanations.explanation import Explanation
from espjax.explanations.findings import SOUND, UNSOUND, Case, Finding, findings, remarks
from espjax.explanations.performance import Performance, Split, assess
from espjax.explanations.rollouts import Behaviour, Columns, Player, take, without_keys
from espjax.explanations.scores import Sample, paired
from espjax.explanations.text import aligned, listed, number, paragraph, quoted
from espjax.explanations.trials import Progress, Trials, first_alike, horizon, silent
from espjax.explanations.weights import reward_weights
from espjax.settings import Rule
from espjax.types import PyTree

STATES, ROLLOUTS = 1000, 16
SCORES = (
    *("gvf_mse", "constant_mse", "delta_correlation", "msx_sign_agreement"),
    *("reason_mse", "q_gap_mse", "regret"),
)
_WORST = 10
_SUSPECTS, _SUSPECT_ROLLOUTS = 128, 8  # pairs that get a second look, with this many times more
_SURPRISE_SAMPLES = 32
_MOST_ROWS = 16
_COUNT = Rule(int, low=1)


@dataclasses.dataclass(frozen=True)
class FeatureAudit:
    """One feature's part in an audit. What cannot be told is NaN."""

    name: str  # the feature's
    true_mean: float  # of its measured GVF
    true_std: float  # that GVF's standard deviation, without the noise
    gvf_mse: float  # squared error over the true GVF's variance
    delta_correlation: float  # of predicted with true differences
    weight: float  # the mean of θ
    reward_weight: float  # by a regression of single rewards, if it is known well
    earns: float  # its part of the return of an episode


@dataclasses.dataclass(frozen=True)
class WorstState:
    """Where belief and measurement differ most. `explain` takes all but the last two fields."""

    observation: np.ndarray  # [*observation_shape]
    state: PyTree = dataclasses.field(repr=False)  # the environment's
    carry: PyTree = dataclasses.field(repr=False)  # a recurrent agent's memory
    preferred: Any  # the agent's action: a number, or a list if it is continuous
    other: Any  # the one that it is compared with
    doubt: float  # by how much, beyond noise and in units of Q
    sentence: str  # the explanation in words


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The verdict on one run, and its scores. Printing it gives a report.

    A score that cannot be told is NaN. `msx_sign_agreement` counts only differences that are exact,
    or two standard errors from zero. For `regret`, half of the rollouts rank the actions, and the
    others score them.
    """

    verdict: str  # "sound", "doubtful" or "unsound"
    cause: str  # the first finding, in words
    advice: str  # what to try
    gvf_mse: float  # squared error over the true GVF's variance; the mean over features
    constant_mse: float  # the same for the best constant of each feature, and so 1
    delta_correlation: float  # of predicted with true differences; the median over features
    msx_sign_agreement: float  # the share of MSX members whose difference has the true sign
    reason_mse: float  # squared error of the contributions, over that of expecting no difference
    q_gap_mse: float  # the same for Q gaps, against measured returns
    regret: float  # of what is at stake between the actions, the share that its choices lose
    constant_features: tuple[str, ...]  # their true GVFs never vary, so they are left out
    post_hoc: bool  # the agent has no GVFs of these features
    gvf_epsilon: float  # of the policy that the rollouts follow
    states: int  # how many were tried
    pairs: int  # the greedy action of a state, with one other
    horizon: int  # the most steps of a rollout
    rollouts: int  # of each state and action
    groups: list[list[str]]  # weights that cannot be told apart
    findings: tuple[Finding, ...]  # the likeliest cause first
    features: tuple[FeatureAudit, ...]  # each one's scores
    worst: tuple[WorstState, ...]  # up to ten, the worst first
    performance: Performance  # what the agent achieves, beside random and constant play
    notes: tuple[str, ...]  # what else there is to know, though it is no fault

    def report(self) -> str:
        """What the agent achieves, the verdict, and the findings."""
        largest = sorted(self.features, key=lambda feature: -abs(feature.earns))[:3]
        earns = [f'{number(each.earns, True)} from "{each.name}"' for each in largest if each.earns]
        sources = f" Of its return, it gets {listed(earns)}." if earns else ""
        found = [paragraph(f"{each.cause} {each.advice}", "- ") for each in self.findings]
        verdict = paragraph(f"The verdict is {self.verdict}. {'' if found else self.cause}")
        return "\n".join([paragraph(f"{self.performance}{sources}"), verdict, *found])

    def __repr__(self) -> str:
        columns = "earns", "reward_weight", "weight", "gvf_mse", "delta_correlation"
        shown = sorted(self.features, key=lambda feature: -abs(feature.earns))[:_MOST_ROWS]
        table = {name: [getattr(feature, name) for feature in shown] for name in columns}
        table = {name: values for name, values in table.items() if not np.isnan(values).all()}
        cells = ([number(value).replace("nan", "-") for value in each] for each in table.values())
        rows = zip([feature.name for feature in shown], *cells, strict=True)
        values = [(name, getattr(self, name)) for name in SCORES if name != "constant_mse"]
        known = [f"{name} {value:.3f}" for name, value in values if not math.isnan(value)]
        legend = [f"Scores: {', '.join(known)}. 0 is best for regret and an mse."] if known else []
        tried = f"Actions were tried in {self.states:,} states."
        notes = paragraph(" ".join([tried, *legend, *self.notes]))
        return "\n\n".join(
            [self.report(), aligned([["feature", *table], *rows], ["feature"]), notes]
        )


def audit(
    run: Trained,
    states: int | None = None,
    rollouts: int = ROLLOUTS,
    key: jax.Array | None = None,
    *,
    features: Features = None,
    progress: Progress = silent,
) -> Audit:
    """Judge a run by what it achieves, and by what follows each action in its own states.

    One state is drawn evenly from each of `states` episodes. Half of those are greedy, and half are
    played at ε = 0.1. Every legal action is tried. In a task with more than 8, those are the greedy
    one, the runner-up and two at random. A continuous action meets a little more and a little less
    of itself. A difference is the greedy action's less another's. The 128 pairs that look worst
    are measured afresh, with eight times the rollouts.

    The variance of the noise is estimated from the rollouts, and taken out of every score.

    Args:
        states: how many to try. By default 1,000, or fewer where Python takes the steps.
        rollouts: of each state and action. One is enough where chance plays no part.
        key: a JAX random key. By default the run's seed decides.
        features: a set's name or a list. Any but the agent's own make the audit post hoc.
        progress: called with what is being counted, how many are done, and their total.
    """
    states = Rule(int, low=2, optional=True).read("states", states)
    rollouts, explainer = _COUNT.read("rollouts", rollouts), Explainer.of(run, features)
    states = states or explainer.budget.scaled(STATES, 16)
    random = _generator(explainer, key)
    seed = int(random.integers(2**31))
    is_greedy = np.arange(states) % 2 == 0
    behaviour = Behaviour(epsilon=np.where(is_greedy, 0, EPSILON))
    visited = play_many(explainer, (Purpose.VISIT, seed), behaviour, states)
    sample, actions = _sample(explainer, visited.drawn, rollouts, random, progress)
    marks, surprise = scores.of(sample), _surprise(sample, random)
    why = _second_look(sample, surprise, random, progress)
    twins = sensors.twins(explainer, visited.drawn, actions, visited.sample.envs, random)
    performance, own = assess(explainer, seed, progress, swaps=True)
    case = Case(explainer, performance, sample, marks, why, twins, visited, is_greedy)
    found = findings(case)
    first = found[0] if found else Finding(SOUND, _all_is_well(explainer), "", "")
    mean, variance, errors = marks.levels
    varies = ~np.isnan(variance) | explainer.post_hoc
    constant = tuple(np.array(why.feature_names, object)[~varies])
    std = np.sqrt(np.where(varies, variance, 0))
    weights = why.theta.mean(axis=0), reward_weights(explainer).known
    earns = Split.of(explainer, own.totals, own.lengths).contributions
    columns = mean, std, errors, marks.correlations, *weights, earns
    return Audit(
        verdict=UNSOUND if any(each.verdict == UNSOUND for each in found) else first.verdict,
        cause=first.cause,
        advice=first.advice,
        gvf_mse=marks.gvf_mse,
        constant_mse=scores.known(np.mean, variance / variance),
        delta_correlation=scores.known(np.median, marks.correlations),
        msx_sign_agreement=marks.agreement,
        reason_mse=marks.reasons.value,
        q_gap_mse=marks.gaps.value,
        regret=marks.regret.value,
        constant_features=constant,
        post_hoc=explainer.post_hoc,
        gvf_epsilon=why.gvf_epsilon,
        states=states,
        pairs=len(why),
        horizon=horizon(max(*explainer.discounts, explainer.reward_discount)),
        rollouts=sample.sums.reward.shape[1],
        groups=why.groups,
        findings=tuple(found),
        features=tuple(map(FeatureAudit, why.feature_names, *(each.tolist() for each in columns))),
        worst=_worst(case, surprise),
        performance=performance,
        notes=_notes(case, found, constant),
    )


def measure(
    run: Trained,
    position: EnvBatch,
    actions: ArrayLike,
    key: jax.Array | None = None,
    rollouts: int = ROLLOUTS,
) -> np.ndarray:
    """The true GVFs [states, k, features]: take each action, then follow the agent's policy.

    The actions of a state meet the same random numbers, so most noise cancels between them.

    Args:
        run: any run with discrete actions.
        position: the environment's observations and states, [states, ...].
        actions: [states, k], integers.
        key: a JAX random key. By default the run's seed decides.
        rollouts: of each state and action.
    """
    explainer, envs = Explainer.of(run), jax.device_get(without_keys(position))
    actions, rollouts = _checked(explainer.env, envs, actions), _COUNT.read("rollouts", rollouts)
    seeds = _seeds(_generator(explainer, key), len(actions))
    trials = Trials(explainer, envs, actions, seeds, Purpose.AUDIT, returns=False)
    return Columns.of(trials.samples(rollouts, whole=True).sums).features.mean(axis=1)


def _generator(explainer: Explainer, key: jax.Array | None) -> np.random.Generator:
    return np.random.default_rng(
        explainer.seed if key is None else np.asarray(jax.random.bits(key))
    )


def _seeds(random: np.random.Generator, count: int) -> np.ndarray:
    """Consecutive seeds. The first is even, so halving them gives each to two neighbours."""
    return 2 * random.integers(2**30) + np.arange(count)


def _sample(
    explainer: Explainer,
    envs: EnvBatch,
    rollouts: int,
    random: np.random.Generator,
    progress: Progress,
) -> tuple[Sample, np.ndarray]:
    """Try a few actions in each state. The actions [states, k, ...] are returned too."""
    states, (actions, legal) = len(envs.observation), ranking.candidates(explainer, envs, random)
    legal &= legal[:, 1:].any(axis=1, keepdims=True)
    if not legal.any():
        raise InputError(f"The agent never had a choice in {states} states; audit more of them.")
    state, pairs = np.nonzero(legal[:, 1:])[0], paired(actions, legal)
    measurement = Measurement(explainer, take(envs, state), pairs)
    seeds = _seeds(random, states) // 2
    trials = Trials(explainer, envs, actions, seeds, Purpose.AUDIT, progress=progress)
    _, _, sums, peak, cut = trials.samples(rollouts, whole=not explainer.post_hoc)
    for repeat in range(sums.shape[1]):
        both = paired(sums[:, repeat], legal)
        measurement.evidence.add(np.arange(len(pairs)), both, peak, cut[state, repeat])
    values = None
    if _values_are_of_its_policy(explainer, envs):
        values = ranking.own_scores(explainer, envs)[state[:, None], pairs]
    why = measurement.explanation(returns=True)
    return Sample(measurement, why, Columns.of(sums), legal, values), actions


def _values_are_of_its_policy(explainer: Explainer, envs: EnvBatch) -> bool:
    """Whether the agent has Q-values, and they are of the policy that the rollouts follow."""
    target_epsilon = settings.values(explainer.agent).get("target_epsilon")
    epsilon = explainer.later.behaviour.epsilon
    same = target_epsilon is None or math.isclose(target_epsilon, epsilon, rel_tol=1e-6)
    has_values = (
        explainer.env.spec.discrete and ranking.kind(explainer.agent, envs.carry) == "values"
    )
    return same and has_values


def _surprise(sample: Sample, random: np.random.Generator) -> np.ndarray:
    """The larger TD error of the two actions' GVFs, in units of Q: [pairs]."""
    measurement, why = sample.measurement, sample.why
    if why.post_hoc:
        return np.zeros(len(why))
    seeds = _seeds(random, len(why))
    explainer = measurement.explainer
    trials = Trials(explainer, measurement.envs, measurement.actions, seeds, Purpose.CHECK)

    def targets(repeat: int) -> np.ndarray:
        """One step's features, and then the agent's own GVFs: [pairs, 2, features]."""
        steps = trials.first_steps(repeat)
        rest = in_blocks(_gvfs, explainer, steps.envs.observation[1], steps.action[1])
        whole = steps.signals[0, :, :-1] + steps.discounts[0, :, :-1] * rest
        return whole.reshape(len(why), 2, -1)

    later = np.stack([targets(n) for n in range(1 if explainer.exact else _SURPRISE_SAMPLES)], 1)
    moved = later.mean(axis=1) - np.stack([why.preferred_gvfs, why.other_gvfs], axis=1)
    sure = beyond_noise(moved, later.std(axis=1) / later.shape[1] ** 0.5, len(why.feature_names))
    return np.sum(np.abs(why.theta)[:, None] * sure, axis=-1).max(axis=1)


def _gvfs(player: Player, observation: jax.Array, action: jax.Array) -> jax.Array:
    return player.agent.gvfs(player.state, observation, action)


def _blame(why: Explanation, surprise: np.ndarray) -> np.ndarray:
    """`why.doubt`, without the errors that a state only inherits from later ones.

    A wrong belief spreads to the states that lead to it, but has a TD error only at its source.
    """
    misjudged = why.misjudged.sum(axis=-1)
    return np.maximum(np.sqrt(misjudged * np.minimum(surprise, misjudged)), why.regret)


def _second_look(
    sample: Sample, surprise: np.ndarray, random: np.random.Generator, progress: Progress
) -> Explanation:
    """The pairs that look worst are measured afresh, as they may only have been unlucky."""
    measurement = sample.measurement
    explainer, envs, actions = measurement.explainer, measurement.envs, measurement.actions
    if explainer.exact:
        return sample.why
    suspects = np.argsort(-_blame(_at_face_value(sample.why), surprise))
    suspects = suspects[: explainer.budget.scaled(_SUSPECTS, 4)]
    measurement.evidence.table[suspects] = 0
    seeds, rollouts = _seeds(random, len(actions)), _SUSPECT_ROLLOUTS * sample.sums.reward.shape[1]
    trials = Trials(explainer, envs, actions, seeds, Purpose.CHECK, progress=progress)
    measurement.play(trials, suspects, range(rollouts), whole=False, timeline=False)
    return measurement.explanation(returns=True)


def _at_face_value(why: Explanation) -> Explanation:
    """The explanation as if its measurements had no noise."""
    none = np.zeros_like(why.theta)
    return dataclasses.replace(
        why, measured_error=none, measured_gap_error=none[:, 0], episode_gap_error=none[:, 0]
    )


def _worst(case: Case, surprise: np.ndarray) -> tuple[WorstState, ...]:
    """The worst pair of each of the worst states. Any whose observations hide something lead."""
    doubt, blame, envs = case.why.doubt, _blame(case.why, surprise), case.sample.measurement.envs
    confused = np.isin(case.sample.state, case.confused)
    order = np.lexsort((-_at_face_value(case.why).doubt, -doubt, -blame, ~confused))
    _, firsts = np.unique(first_alike(envs)[order], return_index=True)

    def describe(row: int) -> WorstState:
        why, (observation, state, carry, _) = case.why[row], take(envs, row)
        actions = (np.array([why.preferred, why.other]) + case.explainer.env.first_action).tolist()
        return WorstState(
            observation, state, carry, actions[0], actions[1], float(doubt[row]), why.sentence
        )

    return tuple(map(describe, order[np.sort(firsts)[:_WORST]].tolist()))


def _all_is_well(explainer: Explainer) -> str:
    choices = "It beats random and constant play, and another action seldom earns much more"
    return f"{choices}." if explainer.post_hoc else f"{choices}. No fault was found in its beliefs."


def _notes(case: Case, found: list[Finding], constant: tuple[str, ...]) -> tuple[str, ...]:
    explainer, notes = case.explainer, []
    if explainer.post_hoc:
        notes.append("The agent has no GVFs of these features, so only its choices are judged.")
    if explainer.later.phrase:
        notes.append(f"In the rollouts, later actions are {explainer.later.phrase}.")
    notes += remarks(case, found)
    if constant:
        named = quoted(constant) if len(constant) <= 4 else f"{len(constant)} features"
        notes.append(f"The GVFs of {named} never vary measurably, and are not scored.")
    notes += [f"The weights of {quoted(group)} cannot be told apart." for group in case.why.groups]
    return tuple(notes)


def _checked(env: Env, envs: EnvBatch, given: ArrayLike) -> np.ndarray:
    actions, states, spec = np.asarray(given), len(envs.observation), env.spec
    if not spec.discrete:
        raise InputError(f"measure takes discrete actions; for those of {env.name}, use explain.")
    if actions.ndim != 2 or len(actions) != states or actions.dtype.kind not in "iu":
        raise InputError(
            f"actions is {actions.dtype} of shape {actions.shape}; give integers [{states}, k]."
        )
    legal = (actions >= 0) & (actions < spec.num_actions)
    if legal.all() and (masks := jax.jit(spec.legal)(envs.observation, envs.mask)) is not None:
        legal = np.take_along_axis(np.asarray(masks), actions, axis=1)
    for state, column in np.argwhere(~legal):
        raise InputError(f"Action {actions[state, column]} is not legal in state {state}.")
    return actions.astype(np.int32)
