"""Plots, drawings and self-contained pages. Names are imported on first use.

Args:
    runs: runs or a folder's path, a list of these, a dict from labels to either, or the result of
        `analysis.collect`.
    metric: any column of the curves.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from espjax.figures.curves import learning_curves as learning_curves
    from espjax.figures.curves import losses as losses
    from espjax.figures.curves import seed_curves as seed_curves
    from espjax.figures.reports import Report as Report
    from espjax.figures.scores import profiles as profiles
    from espjax.figures.scores import spread as spread
    from espjax.figures.sweeps import sensitivity as sensitivity

_HOMES = {
    "learning_curves": "curves",
    "losses": "curves",
    "seed_curves": "curves",
    "sensitivity": "sweeps",
    "Report": "reports",
    "profiles": "scores",
    "spread": "scores",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
