"""Statistics and tables over runs.

Args:
    runs: runs or a folder's path, a list of these, a dict from labels to either, or the result of
        `collect`.
    metric: any column of the curves.
"""

from espjax.analysis.cautions import notes
from espjax.analysis.conclusions import conclusion
from espjax.analysis.formatting import to_csv, to_latex, to_markdown
from espjax.analysis.learning import area, speed
from espjax.analysis.results import Results, collect
from espjax.analysis.statistics import (
    Estimate,
    iqm,
    iqm_interval,
    median_interval,
    performance_profile,
    probability_of_improvement,
)
from espjax.analysis.tables import (
    aggregate,
    best,
    comparison,
    diverged,
    improvement,
    seeds,
    settings,
    summary,
    unfinished,
    versions,
)

__all__ = [
    "Estimate",
    "Results",
    "aggregate",
    "area",
    "best",
    "collect",
    "comparison",
    "conclusion",
    "diverged",
    "improvement",
    "iqm",
    "iqm_interval",
    "median_interval",
    "notes",
    "performance_profile",
    "probability_of_improvement",
    "seeds",
    "settings",
    "speed",
    "summary",
    "to_csv",
    "to_latex",
    "to_markdown",
    "unfinished",
    "versions",
]
