"""A small decision tree that imitates a policy, and can be played in its place."""

from collections.abc import Iterator, Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from espjax.explanations.text import name_actions
from espjax.types import PyTree, Spec

DEPTH = 3
_LEAST_GAIN = 0.003  # a split must remove this share of the whole sample's impurity
_MOST_CLASSES = 16


class Tree(flax.struct.PyTreeNode):
    """A full binary tree. Node n sends low values to node 2n + 1, and the others to 2n + 2."""

    spec: Spec = flax.struct.field(pytree_node=False)
    entries: Any  # [nodes], which entry of the observation each tests
    thresholds: Any  # [nodes], the highest value that counts as low; infinite where it tests none
    leaves: Any  # [nodes + 1, actions], their counts; or [nodes + 1, dimensions], the action

    @classmethod
    def fit(cls, spec: Spec, seen: np.ndarray, actions: np.ndarray, tested: np.ndarray) -> "Tree":
        """Grow it greedily, as CART does.

        Args:
            seen: [samples, entries], the observations.
            actions: [samples, ...], what the policy does there.
            tested: the entries that it may test.
        """
        # The variance of one-hot rows is the Gini impurity, so one rule serves both kinds.
        common = np.argsort(-np.bincount(actions))[:_MOST_CLASSES] if spec.discrete else None
        targets = actions.astype(float) if common is None else 1.0 * (actions[:, None] == common)
        targets -= targets.mean(axis=0)
        least = _LEAST_GAIN * np.sum(targets**2) + 1e-9
        nodes = 2**DEPTH - 1
        entries, thresholds = np.zeros(nodes, np.int32), np.full(nodes, np.inf, np.float32)
        members = [np.arange(len(seen))]
        for node in range(nodes):
            rows = members[node]
            splits = [(*_best_split(seen[rows, e], targets[rows]), e) for e in tested]
            gain, threshold, entry = max(splits, key=lambda split: split[0], default=(0, 0, 0))
            if gain > least:
                entries[node], thresholds[node] = entry, threshold
            is_low = seen[rows, entries[node]] <= thresholds[node]
            members += [rows[is_low], rows[~is_low]]

        def leaf(rows: np.ndarray) -> np.ndarray:
            if spec.discrete:
                return np.bincount(actions[rows], minlength=spec.num_actions)
            mean = actions[rows].sum(axis=0) / max(len(rows), 1)
            return np.array([float(f"{value:.3g}") for value in mean])  # as it is printed

        return cls(
            spec,
            entries,
            thresholds,
            np.array([leaf(rows) for rows in members[nodes:]], np.float32),
        )

    def initial_carry(self, state: None) -> None:
        return None

    def step(
        self, state: None, key: Any, carry: None, observation: Any, mask: Any = None
    ) -> PyTree:
        """As an agent's `step`."""
        seen = observation.reshape(len(observation), -1).astype(jnp.float32)
        rows, node = jnp.arange(len(seen)), jnp.zeros(len(seen), jnp.int32)
        for _ in range(DEPTH):
            node = 2 * node + 1 + (seen[rows, self.entries[node]] > self.thresholds[node])
        leaves = jnp.asarray(self.leaves)[node - len(self.entries)]
        if not self.spec.discrete:
            return carry, leaves
        legal = self.spec.legal(observation, mask)
        return carry, jnp.argmax(leaves if legal is None else jnp.where(legal, leaves, -1), axis=-1)

    @jax.jit
    def act(self, observation: Any, mask: Any = None) -> jax.Array:
        """The actions for a batch of observations."""
        return self.step(None, None, None, observation, mask)[1]

    def rules(self, entry_names: Sequence[str], action_names: Sequence[str]) -> list[str]:
        """The tree as indented lines. A test that changes nothing is left out."""

        def lines(node: int) -> Iterator[str]:
            if node >= len(self.entries):
                leaf = self.leaves[node - len(self.entries)]
                yield name_actions(action_names, [leaf.argmax() if self.spec.discrete else leaf])[0]
                return
            low, high = list(lines(2 * node + 1)), list(lines(2 * node + 2))
            if low == high or self.thresholds[node] == np.inf:
                yield from low
                return
            threshold = str(self.thresholds[node]).removesuffix(".0")
            test = f"if {entry_names[self.entries[node]]} <= {threshold}:"
            for head, body in (test, low), ("else:", high):
                yield from (
                    [f"{head} {body[0]}"] if len(body) == 1 else [head, *(f"  {b}" for b in body)]
                )

        return list(lines(0))


def _best_split(values: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """How much variance the best threshold removes, and that threshold."""
    order = np.argsort(values)
    values = values[order]
    if not len(cuts := np.flatnonzero(np.diff(values))):
        return 0.0, np.inf
    sums, counts = np.cumsum(targets[order], axis=0), 1 + np.arange(len(values))

    def explained(total: np.ndarray, count: np.ndarray) -> np.ndarray:
        return np.sum(total**2, axis=-1) / count

    gains = explained(sums[cuts], counts[cuts]) - explained(sums[-1], counts[-1])
    gains += explained(sums[-1] - sums[cuts], counts[-1] - counts[cuts])
    cut = cuts[gains.argmax()]
    # The shortest number that puts nearly all samples on the same sides.
    for digits in range(1, 9):
        threshold = np.float32(f"{values[cut : cut + 2].mean():.{digits}g}")
        if abs(np.searchsorted(values, threshold, "right") - cut - 1) <= len(values) / 1000:
            break
    return float(gains.max()), float(threshold)
