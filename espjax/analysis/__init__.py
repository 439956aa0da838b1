"""Statistics and tables over runs. They take runs or a folder's path, or a list of these."""

from espjax.analysis.cautions import notes
from espjax.analysis.export import to_csv, to_latex, to_markdown
from espjax.analysis.results import Results, collect
from espjax.analysis.statistics import (
    Estimate,
    iqm,
    iqm_interval,
    performance_profile,
    probability_of_improvement,
)
from espjax.analysis.tables import (
    aggregate,
    best,
    diverged,
    improvement,
    settings,
    summary,
    unfinished,
    versions,
)

__all__ = [
    "Estimate",
    "Results",
    "aggregate",
    "best",
    "collect",
    "diverged",
    "improvement",
    "iqm",
    "iqm_interval",
    "notes",
    "performance_profile",
    "probability_of_improvement",
    "settings",
    "summary",
    "to_csv",
    "to_latex",
    "to_markdown",
    "unfinished",
    "versions",
]
