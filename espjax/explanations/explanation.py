"""The answer to "why this action, and not that one?", for one decision or a batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from espjax.explanations import evidence, sentences
from espjax.explanations.table import Estimate, Row, Table, Terms
from espjax.explanations.text import name_actions, number


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Why one action is preferred: Q(preferred) - Q(other) = sum(theta * delta) + residual.

    Arrays are NumPy's and start with the batch's axes. Indexing picks decisions of a batch, and
    printing gives the sentence and the table. What is measured is None without a state.

    A post hoc explanation's `delta` is the measured one, and its Q-values are measured returns.
    Its `residual` is the part of their gap that the features leave unexplained.
    """

    feature_names: tuple[str, ...]  # along the last axis
    action_names: tuple[str, ...]  # of all actions by number, or of a continuous one's dimensions
    terms: Terms  # what holds for all explanations of the run
    preferred: np.ndarray  # [...], the action to explain; [..., dimensions] if it is continuous
    other: np.ndarray  # [...], the one that it is compared with
    preferred_q: np.ndarray  # [...]
    other_q: np.ndarray  # [...]
    preferred_gvfs: np.ndarray  # [..., features]
    other_gvfs: np.ndarray  # [..., features]
    theta: np.ndarray  # [..., features], the weights: the combiner's mean gradient between the two
    reasons: np.ndarray  # [..., features], the MSX of whichever action wins
    drawbacks: np.ndarray  # [..., features], and its MSX-
    measured_delta: np.ndarray | None = None  # [..., features], `delta` as it really turns out
    measured_error: np.ndarray | None = None  # [..., features], its standard error
    rollouts: np.ndarray | None = None  # [...], how many were played of each action
    measured_gap: np.ndarray | None = None  # [...], the difference in return, where it is summed
    measured_gap_error: np.ndarray | None = None  # [...], its standard error
    chosen: np.ndarray | None = None  # [...], the agent's own action, where Q does not show it
    episode_gap: np.ndarray | None = None  # [...], `measured_gap`, but only until the time limit
    episode_gap_error: np.ndarray | None = None  # [...], its standard error
    # [..., features], `measured_delta` without discounting; NaN if it goes on beyond the rollouts
    undiscounted_delta: np.ndarray | None = None
    undiscounted_error: np.ndarray | None = None  # [..., features], its standard error
    # [..., steps, features], the mean measured difference in each step, without discounting. Row 0
    # is the action's own step, and the last row is the last with any difference. A batch keeps only
    # as many rows as give 16 million numbers.
    timeline: np.ndarray | None = None
    # If `other` is by default a little more or less of a continuous action, the same comparison
    # with a change in the other direction.
    opposite: "Explanation | None" = None

    @property
    def post_hoc(self) -> bool:
        """Whether the GVFs are measured, and not the agent's own."""
        return self.terms.post_hoc

    @property
    def gvf_discounts(self) -> np.ndarray:
        """The discount of each feature: [features]."""
        return np.array(self.terms.discounts)

    @property
    def gvf_epsilon(self) -> float:
        """The chance of a random action in the policy that follows the first one."""
        return self.terms.epsilon

    @property
    def groups(self) -> list[list[str]]:
        """The features whose weights cannot be told apart. Only their total worth has meaning."""
        return [[self.feature_names[index] for index in group] for group in self.terms.groups]

    @functools.cached_property
    def verdicts(self) -> np.ndarray | None:
        """How each `delta` stands up to the measurement: [..., features]."""
        if self.measured_delta is None or self.measured_error is None:
            return None
        if self.post_hoc:
            return evidence.judge_alone(self.measured_delta, self.measured_error)
        return evidence.judge(self.delta, self.measured_delta, self.measured_error)

    @functools.cached_property
    def misjudged(self) -> np.ndarray:
        """By how much, beyond noise, each contribution is off: [..., features]."""
        if self.measured_delta is None or self.measured_error is None:
            return np.zeros_like(self.theta)
        wrong = self.delta - self.measured_delta
        count = len(self.feature_names)
        return np.abs(self.theta) * evidence.beyond_noise(wrong, self.measured_error, count)

    @functools.cached_property
    def regret(self) -> np.ndarray:
        """How much less, beyond noise, the agent's choice earns than the other action: [...].

        A loss counts only as far as it occurs both with the time limit and without it.
        """
        side = np.sign(self.q_gap)
        if self.chosen is not None:
            axes = tuple(range(len(self.shape), np.ndim(self.chosen)))
            first, second = (np.all(self.chosen == a, axes) for a in (self.preferred, self.other))
            side = 1.0 * first - second

        def loss(gap: np.ndarray | None, error: np.ndarray | None) -> np.ndarray:
            if gap is None or error is None:
                return np.zeros(self.shape)
            return evidence.beyond_noise(np.maximum(-side * gap, 0), error, len(self.feature_names))

        within = loss(self.episode_gap, self.episode_gap_error)
        return np.minimum(loss(self.measured_gap, self.measured_gap_error), within)

    @property
    def doubt(self) -> np.ndarray:
        """How far belief and measurement lie apart, beyond noise and in units of Q: [...]."""
        return np.maximum(self.misjudged.sum(axis=-1), self.regret)

    @functools.cached_property
    def delta(self) -> np.ndarray:
        """How much more of each feature the agent expects after `preferred`: [..., features]."""
        return self.preferred_gvfs - self.other_gvfs

    @functools.cached_property
    def contributions(self) -> np.ndarray:
        """What that is worth to it, in units of Q: [..., features]."""
        return self.theta * self.delta

    @functools.cached_property
    def msx(self) -> np.ndarray:
        """The fewest reasons that outweigh all drawbacks, if it `holds`: a mask [..., features]."""
        return self.reasons & (self.contributions > 0)

    @functools.cached_property
    def msx_minus(self) -> np.ndarray:
        """The fewest drawbacks that make each of those reasons necessary, as such a mask."""
        return self.drawbacks & (self.contributions < 0)

    @functools.cached_property
    def q_gap(self) -> np.ndarray:
        """`preferred_q` less `other_q`: [...]."""
        return self.preferred_q - self.other_q

    @functools.cached_property
    def residual(self) -> np.ndarray:
        """The part of `q_gap` that the contributions miss. With a ReLU combiner it is rounding."""
        return (self.q_gap - self.contributions.sum(axis=-1, dtype=float)).astype(np.float32)

    @property
    def holds(self) -> np.ndarray:
        """Whether the agent does prefer `preferred`, and `msx` says why: [...]."""
        return (self.q_gap > 0) & self.msx.any(axis=-1)

    @property
    def preferred_name(self) -> Any:
        """The name of `preferred`: [...]."""
        return self._names(0)

    @property
    def other_name(self) -> Any:
        """The name of `other`: [...]."""
        return self._names(1)

    @property
    def sentence(self) -> Any:
        """The decision in words. For a batch, a list."""
        if self.shape:
            return [one.sentence for one in self]
        return sentences.of(self.table, self.swapped().table, self._opposite_table())

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch's axes; () for one decision."""
        return np.shape(self.preferred_q)

    @functools.cached_property
    def table(self) -> Table:
        # One decision as plain numbers, from which all text and figures are made.
        terms, margin = self.terms, evidence.margin(len(self.feature_names))

        def estimate(value: Any, error: Any, index: Any = ()) -> Estimate | None:
            if value is None or np.isnan(value[index]):
                return None
            return Estimate(float(value[index]), float(error[index]), margin)

        rows = tuple(
            Row(
                name=name,
                unit=terms.units[i],
                discount=terms.discounts[i],
                gvfs=(float(self.preferred_gvfs[i]), float(self.other_gvfs[i])),
                difference=float(self.delta[i]),
                weight=float(self.theta[i]),
                contribution=float(self.contributions[i]),
                role="MSX" if self.reasons[i] else "MSX-" if self.drawbacks[i] else "",
                measured=estimate(self.measured_delta, self.measured_error, i),
                verdict="" if self.verdicts is None else str(self.verdicts[i]),
                undiscounted=estimate(self.undiscounted_delta, self.undiscounted_error, i),
                timeline=None if self.timeline is None else self.timeline[:, i],
                known_weight=terms.known_weights[i] if terms.known_weights else np.nan,
                range=terms.ranges[i] if terms.ranges else (-np.inf, np.inf),
                step_size=terms.step_sizes[i] if terms.step_sizes else 0.0,
            )
            for i, name in enumerate(self.feature_names)
        )
        chosen = [] if self.chosen is None else [self.chosen]
        names = name_actions(
            self.action_names, np.array([self.preferred, self.other, *chosen]) - terms.first_action
        )
        return Table(
            actions=(names[0], names[1]),
            values=(float(self.preferred_q), float(self.other_q)),
            gap=float(self.q_gap),
            residual=float(self.residual),
            rows=rows,
            terms=terms,
            rollouts=0 if self.rollouts is None else int(self.rollouts),
            measured_gap=estimate(self.measured_gap, self.measured_gap_error),
            episode_gap=estimate(self.episode_gap, self.episode_gap_error),
            chosen=names[2] if chosen else "",
        )

    def counted_from(self, first: int) -> "Explanation":
        """The same with the actions of a `Discrete(start=first)`, and not their places from 0."""
        given = {name: getattr(self, name) for name in ("preferred", "other", "chosen")}
        moved = {name: value + first for name, value in given.items() if value is not None}
        terms = dataclasses.replace(self.terms, first_action=first)
        return dataclasses.replace(self, terms=terms, **moved) if first else self

    def swapped(self) -> "Explanation":
        """The same decisions, asked the other way round."""
        signed = "measured_delta", "measured_gap", "episode_gap", "undiscounted_delta", "timeline"
        flipped = {name: -value for name in signed if (value := getattr(self, name)) is not None}
        return dataclasses.replace(
            self,
            preferred=self.other,
            other=self.preferred,
            preferred_q=self.other_q,
            other_q=self.preferred_q,
            preferred_gvfs=self.other_gvfs,
            other_gvfs=self.preferred_gvfs,
            opposite=None,
            **flipped,
        )

    def __getitem__(self, index: Any) -> "Explanation":
        if not self.shape:
            raise TypeError("This explains one decision; only a batch has parts.")
        # The slice keeps an ellipsis in `index` off the axis of features.
        places = np.index_exp[index]
        return self._map(lambda a: a[places + (slice(None),) * (a.ndim - len(self.shape))])

    def reshaped(self, shape: tuple[int, ...]) -> "Explanation":
        return self._map(lambda a: a.reshape(shape + a.shape[len(self.shape) :])[()])

    def __iter__(self) -> Iterator["Explanation"]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This explains one decision; only a batch has a length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return 0 not in self.shape

    def __repr__(self) -> str:
        if self.shape:
            return self._summary()
        if not (opposite := self._opposite_table()):
            return self.table.printed(self.sentence)
        second = opposite.printed("And with a change in the other direction:")
        return f"{self.table.printed(self.sentence, notes=False)}\n\n{second}"

    def _opposite_table(self) -> Table | None:
        """At a bound of the actions, there is no other direction."""
        if self.opposite is None or np.array_equal(self.opposite.other, self.other):
            return None
        return self.opposite.table

    def _names(self, side: int) -> Any:
        pairs = np.stack([self.preferred, self.other], axis=len(self.shape))
        if pairs.dtype.kind != "f":
            return np.array(self.action_names, object)[pairs[..., side] - self.terms.first_action]
        rows = pairs.reshape(-1, *pairs.shape[-2:])
        names = [name_actions(self.action_names, pair)[side] for pair in rows]
        return np.array(names, object).reshape(self.shape)[()]

    def _summary(self) -> str:
        size = " x ".join(f"{length:,}" for length in self.shape)
        text = f"Explanation of {size} decisions in {len(self.feature_names)} features"
        if self:
            text += (
                f": median Q gap {number(np.median(self.q_gap))}, "
                f"median MSX size {np.median(self.msx.sum(axis=-1)):g}, "
                f"largest residual {number(np.abs(self.residual).max(), digits=2)}"
            )
        if self.verdicts is not None and self.reasons.any():
            best = evidence.MEASURED if self.post_hoc else evidence.CONFIRMED
            text += f", {np.mean(self.verdicts[self.reasons] == best):.0%} of reasons {best}"
        if doubtful := np.sum(~self.holds):
            text += f", {doubtful:,} tied or not preferred"
        return f"<{text}. Index it to read one.>"

    def _map(self, fn: Callable[[np.ndarray], np.ndarray]) -> "Explanation":
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        arrays: dict[str, Any] = {name: fn(v) for name, v in fields if isinstance(v, np.ndarray)}
        opposite = None if self.opposite is None else self.opposite._map(fn)
        return dataclasses.replace(self, opposite=opposite, **arrays)
