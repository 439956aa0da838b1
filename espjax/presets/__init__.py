"""Algorithms by name, and their tuned settings.

The settings are data, in one TOML file per algorithm beside this one. A table is named for an
environment, or patterns of them parted by `|`; `["*"]` holds the defaults, which for the deep
agents add to recipe.toml. Later tables win.
A table `["ENV:NAME"]` is a variant, which starts from the agent's own defaults instead.

A table may be retuned at any time. A run folder records which settings were left to the preset,
and goes on with the values that it began with.
"""

import fnmatch
import functools
import importlib.resources
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from espjax import agents, loops, settings
from espjax.envs import Env, suites
from espjax.envs.features import Feature
from espjax.errors import InputError, match_name
from espjax.experiment import Experiment, Preset, classes
from espjax.goals import self_play
from espjax.inputs import with_files_read
from espjax.settings import flatten
from espjax.store.values import resolve
from espjax.training import tracing

_NEED_MEMORY = (
    *("MemoryChain-bsuite", "MetaMaze-misc", "PointRobot-misc"),
    *("BernoulliBandit-misc", "GaussianBandit-misc"),
)
# These are baselines of others, and differ from those in nothing but the loss.
_SHARED_FILES = {"dqn_full": "esp_dqn", "ppo_kl": "ppo"}
_WITH_RECIPE = ("dqn", "esp_dqn", "pqn", "esp_pqn", "esp_vine", "ppo", "ppo_rnn", "sac")
# A buffer that holds only the latest step is learning online.
_ONE_STEP_AT_A_TIME = loops.OffPolicy(
    num_envs=1, batch_size=1, buffer_size=1, steps_per_update=1.0, warmup_fraction=0.0
)
ALGORITHMS: dict[str, tuple[agents.Agent, loops.Loop]] = {
    "dqn": (agents.DQN(), loops.OffPolicy()),
    "esp_dqn": (agents.ESPDQN(), loops.OffPolicy()),
    "dqn_full": (agents.DQNFull(), loops.OffPolicy()),
    "pqn": (agents.PQN(), loops.OnPolicy()),
    "esp_pqn": (agents.ESPPQN(), loops.OnPolicy()),
    "esp_vine": (agents.ESPVine(), loops.Branching()),
    "ppo": (agents.PPO(), loops.OnPolicy()),
    "ppo_kl": (agents.PPO(objective="kl"), loops.OnPolicy()),
    "ppo_rnn": (agents.RecurrentPPO(), loops.OnPolicy()),
    "sac": (agents.SAC(), loops.OffPolicy()),
    "trpo": (agents.TRPO(), loops.OnPolicy()),
    "reinforce": (agents.Reinforce(), loops.Episodic()),
    "actor_critic": (agents.ActorCritic(), loops.OnPolicy()),
    "q_learning": (agents.QLearning(), _ONE_STEP_AT_A_TIME),
    "sarsa": (agents.Sarsa(), loops.OnPolicy(num_envs=1, rollout_length=4)),
    "monte_carlo": (agents.MonteCarlo(), loops.Episodic()),
    "esp_table": (agents.ESPTable(), _ONE_STEP_AT_A_TIME),
}
WITH_SELF_PLAY = ALGORITHMS | {
    name + self_play.SUFFIX: (ALGORITHMS[name][0], ALGORITHMS[name][1].with_self_play())
    for name in ("dqn", "esp_dqn", "dqn_full", "ppo")
}


def preset(
    algorithm: str,
    env: Any,
    params: Any = None,
    *,
    variant: str | None = None,
    features: str | Sequence[Feature] | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Experiment:
    """An algorithm on an environment, with tuned settings where we have them.

    Args:
        algorithm: a name from `espjax list`, or `package.module:factory` for a function that
            returns an agent and a loop.
        env: a name, your own gymnax environment, a function or class that makes a Gymnasium
            environment, or `package.module:factory` for one that makes either. A gymnax environment
            may come with its parameters.
        params: the environment's parameters. They outrank a preset's.
        variant: another set of tuned settings, such as `"paper"`.
        features: the name of one of the environment's feature sets, or a list of your own.
        changes: settings by their paths, as for `Experiment.set`. These may name files, such as
            that of `loop.demonstrations`.
    """
    experiment = blank(algorithm, env, params)
    pair = experiment.algorithm, experiment.env.name
    table = tuned_settings(*pair, variant)
    if params is not None:  # the user's parameters outrank a preset's
        table = {k: v for k, v in table.items() if k[:4] != "env." or k == "env.features"}
    if experiment.agent.uses_features:
        experiment = experiment.replace(env=experiment.env.set({"features": "default"}))
    own = with_files_read(changes or {})
    own = own if features is None else {"env.features": features, **own}
    tuned = experiment.set({**table, **own})

    # What a factory, an environment object or `params` gives is the user's choice.
    ours = ("agent.", "loop.") * (experiment.algorithm in WITH_SELF_PLAY)
    ours += ("env.",) * (isinstance(env, str) and ":" not in env and params is None)
    untuned, plain = experiment.settings, int | float | str | tuple | None
    gave = tuple(
        (path, value, untuned[path])
        for path, value in tuned.settings.items()
        if path.startswith(ours) and path not in own and isinstance(value, plain)
    )
    return tuned.replace(preset=Preset((*pair, _variant(*pair, variant)), gave))


def blank(
    algorithm: str, env: Any, params: Any = None, imports: Sequence[str] | None = None
) -> Experiment:
    """The same without any preset, unchecked. For `imports`, see `resolve`."""
    if isinstance(algorithm, str) and ":" in algorithm:
        made = _made("The algorithm", algorithm, imports)
        kinds = agents.Agent, loops.Loop
        if len(made) != 2 or not all(map(isinstance, made, kinds)):
            raise InputError(f"{algorithm} must return an agent and a loop, not {made!r}.")
        agent, loop = made
    else:
        algorithm = match_name("algorithm", algorithm, WITH_SELF_PLAY)
        agent, loop = WITH_SELF_PLAY[algorithm]
    if isinstance(env, str) and ":" in env:
        own, own_params, *_ = *_made("The environment", env, imports), None
        adapted = Env.create(own, params or own_params, env)
    else:
        adapted = Env.create(env, params)
    return Experiment(agent, loop, adapted, algorithm, classes(agent, loop))


def defaults(algorithm: str, variant: type | None = None) -> tuple[agents.Agent, loops.Loop]:
    """An algorithm's agent and loop, with the settings that it has on a task without a preset.

    Args:
        variant: your own subclass or edited copy of the agent's class, to give those settings to.
    """
    agent, loop = WITH_SELF_PLAY[algorithm := match_name("algorithm", algorithm, WITH_SELF_PLAY)]
    table = tuned_settings(algorithm, env="")

    def changed(holder: Any, part: str) -> Any:
        own = {path.partition(".")[2]: v for path, v in table.items() if path.startswith(part)}
        return settings.replace(holder, part, own)

    agent = changed(agent, "agent")
    if variant is not None:
        agent = variant(**{name: getattr(agent, name) for name in settings.rules(agent)})
    return agent, changed(loop, "loop")


def tuned_settings(algorithm: str, env: str, variant: str | None = None) -> dict[str, Any]:
    """The settings that a preset changes, by their paths.

    Args:
        algorithm: its name.
        env: the environment's name.
        variant: as for `espjax.preset`.
    """
    wanted = _variant(algorithm, env, variant)
    chosen = [own for _, name, own in _matching(algorithm, env) if (name or "default") == wanted]
    return {path: value for table in chosen for path, value in table.items()}


def _variant(algorithm: str, env: str, variant: str | None) -> str:
    known = {"default", *(name or "default" for _, name, _ in _matching(algorithm, env))}
    return match_name(f"variant of {algorithm} on {env}:", variant or "default", known)


def needs_memory(env: str) -> bool:
    """Whether this task hides from later observations what a good policy must know."""
    return env in _NEED_MEMORY


def is_tuned(algorithm: str, env: str) -> bool:
    """Whether this pair has settings of its own, beyond the algorithm's defaults."""
    return any(pattern != "*" and not name for pattern, name, _ in _matching(algorithm, env))


def tables(algorithm: str) -> list[tuple[str, str, Mapping[str, Any]]]:
    """The pattern, the variant (or "") and the settings of each of an algorithm's tables."""
    split = ((title.partition(":"), table) for title, table in _read(algorithm).items())
    return [(pattern, variant, flatten(table)) for (pattern, _, variant), table in split]


def _matching(algorithm: str, env: str) -> list[tuple[str, str, Mapping[str, Any]]]:
    matches = functools.partial(fnmatch.fnmatchcase, env)
    return [table for table in tables(algorithm) if any(map(matches, table[0].split("|")))]


@functools.cache
def _read(algorithm: str) -> dict[str, Any]:
    algorithm = algorithm.removesuffix(self_play.SUFFIX)
    if algorithm not in ALGORITHMS:
        return {}
    tables = _toml(name := _SHARED_FILES.get(algorithm, algorithm))
    if name in _WITH_RECIPE:
        tables["*"] = flatten(_toml("recipe")) | flatten(tables["*"])
    return tables


def _toml(name: str) -> dict[str, Any]:
    return tomllib.loads((importlib.resources.files(__name__) / f"{name}.toml").read_text("utf-8"))


def _made(what: str, name: str, imports: Sequence[str] | None) -> tuple:
    factory = resolve(what, name, imports)
    if not callable(factory):
        raise InputError(f"{what} {name} is not a function or a class.")
    made = _call_once(factory, tracing.job())
    return made if isinstance(made, tuple) else (made,)


@functools.lru_cache(maxsize=64)
def _call_once(factory: Any, job: int) -> Any:
    """Once for each job: a second object would be traced again, and an older one may be stale."""
    if not suites.is_simulator(made := factory()):
        return made
    made.close()
    return suites.hosted(factory)
