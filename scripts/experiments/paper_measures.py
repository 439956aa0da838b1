"""What paper.py measures on a trained run. Each measure gives a list of table rows.

    return            The mean of the last evaluation's greedy episodes.
    gvf_error         The authors' measure: the squared error of the taken action's GVFs against the
                      discounted features to the end of the episode, averaged over features and
                      steps, then over 100 greedy episodes. Cart Pole scores 99 steps. Lunar
                      Lander's is in the units of the unweighted features.
    constant_error    The same for the best constant of each feature.
    audit_*           The scores of `espjax audit`, on 100 states with 8 rollouts.
    gymnasium_return  The mean of 100 episodes of the unchanged policy in Gymnasium's lander.
    wins_against_*    The share of 500 games won. A draw is no win.
    msx_against_*     The median MSX size of the best action against the runner-up or the worst,
                      over ten episodes at ε = 0.1.

The authors' own Lunar Lander agent has a gymnasium_return of 259 and a gvf_error of 0.021.
"""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import espjax
from espjax import rollout, selfplay
from espjax.envs import Env, EnvBatch
from espjax.envs.lunar_lander import REWARD_WEIGHTS
from espjax.explanations.episode import play
from espjax.explanations.review import Review
from espjax.runs import Runs

Rows = list[dict[str, Any]]

EPISODES = 100
EPSILON = 0.1  # of the episodes whose decisions are explained
_STEPS_AT_ONCE = 20
# Later sums would be cut short by Cart Pole's time limit, so the authors leave them out.
_SCORED_STEPS = {"CartPole-v1": 99}


def gvf_error(runs: Runs, index: int) -> Rows:
    """The authors' GVF error of each snapshot, and that of the best constant for each feature."""
    return [
        {"step": step, **_gvf_error(runs.at(index, step))} for step in runs.snapshot_steps(index)
    ]


def _gvf_error(run: espjax.Run) -> dict[str, float]:
    """Predictions against the discounted features to the end of the same greedy episode."""
    agent, env = run.experiment.agent, run.experiment.env
    key = jax.random.key(run.seed)
    position, parts, ended = env.reset(key, EPISODES), [], np.zeros(EPISODES, bool)
    while not ended.all():
        position, part = _record(agent, run.state, env, key, len(parts), position)
        parts.append(jax.device_get(part))
        ended |= parts[-1][-1].any(axis=0)
    predicted, features, discounts, done = map(np.concatenate, zip(*parts, strict=True))
    sums = np.zeros((len(done) + 1, *features.shape[1:]))
    for time in reversed(range(len(done))):
        sums[time] = features[time] + discounts[time] * ~done[time, :, None] * sums[time + 1]

    scored = (done.cumsum(axis=0) == done)[: _SCORED_STEPS.get(env.name)]  # the first episodes
    weights = scored / scored.sum(axis=0) / EPISODES  # every episode weighs the same
    # The authors' features are not weighted.
    units = np.array(REWARD_WEIGHTS) if env.feature_set == "reward_parts" else 1.0
    true, predicted = sums[: len(scored)] / units, predicted[: len(scored)] / units
    constant = np.tensordot(weights, true)
    return {
        name: float(np.sum(weights * np.mean((guess - true) ** 2, axis=-1)))
        for name, guess in {"gvf_error": predicted, "constant_error": constant}.items()
    }


@jax.jit
def _record(
    agent: Any, state: Any, env: Env, key: jax.Array, turn: int, position: EnvBatch
) -> tuple[EnvBatch, tuple]:
    def policy(_: jax.Array, observation: jax.Array) -> jax.Array:
        return agent.greedy(state, observation)

    key = jax.random.fold_in(key, turn)
    position, steps = rollout.unroll(env, policy, key, position, _STEPS_AT_ONCE)
    features, discounts = steps.feature_signal(agent.gvf_discounts(env.spec))
    predicted = agent.gvfs(state, steps.observation, steps.action)
    return position, (predicted, features, jnp.broadcast_to(discounts, features.shape), steps.done)


def transfer(runs: Runs, index: int) -> Rows:
    """The mean return of the unchanged greedy policy in Gymnasium's environment of that name."""
    run = runs[index]
    envs = [gymnasium.make(run.experiment.env.name) for _ in range(EPISODES)]
    first_seed = run.seed * EPISODES
    observations = np.stack([env.reset(seed=first_seed + n)[0] for n, env in enumerate(envs)])
    total, running = 0.0, set(range(EPISODES))
    while running:
        actions = np.asarray(run.act(observations))
        for n in sorted(running):
            observations[n], reward, terminated, truncated, _ = envs[n].step(actions[n])
            total += float(reward)
            if terminated or truncated:
                running.remove(n)
    return [{"gymnasium_return": total / EPISODES}]


def audit(runs: Runs, index: int) -> Rows:
    scores = espjax.audit(runs[index], states=100, rollouts=8)
    names = "gvf_mse", "delta_correlation", "msx_sign_agreement"
    return [{f"audit_{name}": getattr(scores, name) for name in names}]


def wins(runs: Runs, index: int) -> Rows:
    """The share of 500 games won against each built-in player. A draw is no win."""
    shares = selfplay.match(runs[index], "mixed", games=500)["wins"]
    return [{f"wins_against_{player}": share for player, share in shares.items()}]


def msx_size(runs: Runs, index: int) -> Rows:
    """The median size of the MSX over every decision of ten episodes."""
    run = runs[index]
    sizes: dict[str, list[int]] = {"runner_up": [], "worst": []}
    for number in range(10):
        review = Review(run, play(run, EPSILON, number), rollouts=0)
        times, worst = review.answers(review.against_worst())
        runner_up = espjax.explain(run, review.episode.position.observation[times])
        for name, why in zip(sizes, (runner_up, worst), strict=True):
            sizes[name] += why.msx.sum(axis=-1)[why.holds].tolist()
    return [{f"msx_against_{name}": float(np.median(each)) for name, each in sizes.items()}]
