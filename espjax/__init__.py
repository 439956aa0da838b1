"""Train many seeds of reinforcement-learning agents at once, and explain their actions.

Names are imported on first use, so importing espjax neither loads JAX nor starts its backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

from espjax._jax.garbage import uncollected

__version__ = "0.2.0"

if TYPE_CHECKING:
    from espjax import agents as agents
    from espjax import envs as envs
    from espjax import loops as loops
    from espjax import ops as ops
    from espjax.api import load as load
    from espjax.api import train as train
    from espjax.errors import EspjaxError as EspjaxError
    from espjax.experiment import Experiment as Experiment
    from espjax.explanations.audit import audit as audit
    from espjax.explanations.comparison import compare as compare
    from espjax.explanations.counterfactual import counterfactual as counterfactual
    from espjax.explanations.decision import explain as explain
    from espjax.explanations.summary import summarize as summarize
    from espjax.inputs.policies import stored_policies as stored_policies
    from espjax.policies.evaluation import evaluate as evaluate
    from espjax.policies.export import export as export
    from espjax.policies.function import from_agent as from_agent
    from espjax.policies.function import from_policy as from_policy
    from espjax.presets import preset as preset
    from espjax.runs import Run as Run
    from espjax.runs import Runs as Runs
    from espjax.settings import setting as setting
    from espjax.sweeps.api import sweep as sweep
    from espjax.tuning.api import tune as tune
    from espjax.types import FeatureSpec as FeatureSpec
    from espjax.types import Spec as Spec
    from espjax.types import Transition as Transition

_PACKAGES = (
    "agents",
    "analysis",
    "envs",
    "figures",
    "loops",
    "networks",
    "ops",
    "presets",
    "replay",
    "rollout",
    "selfplay",
)
_HOMES = {
    "load": "api",
    "train": "api",
    "EspjaxError": "errors",
    "Experiment": "experiment",
    "audit": "explanations.audit",
    "compare": "explanations.comparison",
    "counterfactual": "explanations.counterfactual",
    "summarize": "explanations.summary",
    "explain": "explanations.decision",
    "evaluate": "policies.evaluation",
    "export": "policies.export",
    "stored_policies": "inputs.policies",
    "from_agent": "policies.function",
    "from_policy": "policies.function",
    "sweep": "sweeps.api",
    "tune": "tuning.api",
    "preset": "presets",
    "Run": "runs",
    "Runs": "runs",
    "setting": "settings",
    "FeatureSpec": "types",
    "Spec": "types",
    "Transition": "types",
}


@uncollected()
def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"espjax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"espjax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'espjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_PACKAGES, *_HOMES, "__version__"]
