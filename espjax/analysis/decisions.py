"""Explanations as plain data: a long table, or a record that JSON can hold."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from espjax.explanations.explanation import Explanation

_OF_DECISION = (
    *("preferred", "other", "preferred_name", "other_name"),
    *("preferred_q", "other_q", "q_gap", "residual", "holds"),
    *("rollouts", "measured_gap", "measured_gap_error", "episode_gap", "episode_gap_error"),
)
_OF_FEATURE = (
    *("preferred_gvfs", "other_gvfs", "delta", "theta", "contributions", "msx", "msx_minus"),
    *("measured_delta", "measured_error", "verdicts", "undiscounted_delta", "undiscounted_error"),
)
_OF_RUN = "post_hoc", "gvf_epsilon"


def table(why: Explanation, times: ArrayLike | None = None) -> pd.DataFrame:
    """An explanation as a long table.

    Args:
        why: what `espjax.explain` gave, for one decision or several.
        times: `[decisions]`, for the column `time` that tells them apart. By default from 0.

    Returns:
        A row for each decision and feature.
    """
    count, features = np.size(why.preferred_q), len(why.feature_names)
    times = np.arange(count) if times is None else times
    decisions = _fields(why, _OF_DECISION)
    if why.preferred.dtype.kind == "f":  # a continuous action is one cell, as its numbers
        for name in "preferred", "other":
            decisions[name] = [str(row) for row in decisions[name].reshape(count, -1).tolist()]
    return pd.DataFrame(
        {
            "time": np.repeat(times, features),
            "feature": why.feature_names * count,
            **{name: np.ravel(values) for name, values in _fields(why, _OF_FEATURE).items()},
            **{name: np.repeat(v, features) for name, v in decisions.items()},
            "gvf_discounts": why.terms.discounts * count,
            **_fields(why, _OF_RUN),
        }
    )


def record(why: Explanation) -> dict[str, Any]:
    """The attributes of an explanation, under the same names, as numbers, text and lists."""
    fields = _fields(why, ("sentence", *_OF_DECISION, "feature_names", *_OF_FEATURE))
    fields |= _fields(why, ("gvf_discounts", *_OF_RUN, "timeline"))
    plain = {name: np.asarray(values).tolist() for name, values in fields.items()}
    opposite = {} if why.opposite is None else {"opposite": record(why.opposite)}
    return plain | {"groups": why.groups} | opposite


def _fields(why: Explanation, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(why, name)) is not None}
