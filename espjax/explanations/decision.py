"""Why an agent prefers one action to another (Lin, Lam and Fern, 2021)."""

from typing import Any

import jax
import numpy as np

from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations import answers, ranking, requests
from espjax.explanations.episode import play_to_explain
from espjax.explanations.explainer import Explainer, Features, Trained
from espjax.explanations.explanation import Explanation
from espjax.explanations.review import Review
from espjax.explanations.rollouts import masks
from espjax.types import PyTree


def explain(
    run: Trained,
    observation: Any = None,
    preferred: Any = None,
    other: Any = None,
    mask: Any = None,
    *,
    state: PyTree = None,
    carry: PyTree = None,
    features: Features = None,
    rollouts: int = answers.ROLLOUTS,
) -> Explanation:
    """Split Q(s, preferred) - Q(s, other) into one contribution for each named feature.

    Args:
        run: any run with discrete actions, such as `espjax.load(DIR)[0]`.
        observation: one, or a batch with any leading axes. By default, the step of an episode at
            which the choice matters most.
        preferred: a number or a name, for all observations or for each. By default the best
            legal action that is not `other`.
        other: likewise. By default the best legal action that is not `preferred`.
        mask: [..., actions], true where legal. By default the environment's own.
        state: the environment's, behind each observation. With it both actions are played out;
            without it nothing is checked, and only an ESP agent has anything to say.
        carry: a recurrent agent's memory in each state.
        features: a set's name or a list. Any but the agent's own make the explanation post hoc.
        rollouts: the most for each action of a decision.

    Returns:
        An [`Explanation`][espjax.explanations.explanation.Explanation] with the batch's axes.

    Raises:
        InputError: for a wrong shape, NaN, an illegal or repeated action, a state with one legal
            action, or a diverged run. Also for a lone observation outside the observation space,
            unless the environment itself is seen to leave it.
    """
    explainer = Explainer.of(run, features)
    if observation is None:
        if any(part is not None for part in (mask, state, carry)):
            raise InputError("A mask, a state or a carry needs its observation; give that too.")
        review = Review(run, play_to_explain(explainer), features, rollouts)
        questions = review.questions(preferred, other)
        return review.answers(questions.take(questions.widest(1))).why[0]

    env = explainer.env
    rows, leading = requests.read_observations(env, observation)
    roles = {"preferred": preferred, "other": other}
    asked = np.stack([requests.read_actions(env, *role, leading) for role in roles.items()], -1)
    requests.refuse_repeats(env, asked)
    mask = requests.read_mask(env.spec, env.read(observation, mask)[1], leading)
    if state is None:
        answers.check_alone(explainer, rows)
        env.require_mask(mask, ", or state=")
        return answers.believed(explainer, rows, asked, mask, leading).reshaped(leading)

    like = explainer.shapes
    states = requests.read_tree("state", state, like.state, leading)
    if env.gives_masks and mask is None:
        mask = np.asarray(masks(env, rows, states))
    carries = requests.read_tree("carry", carry, like.carry, leading)
    envs = EnvBatch(rows, states, carries, mask if env.gives_masks else None)  # type: ignore[arg-type]
    actions, allowed = jax.device_get(ranking.pair(ranking.scores(explainer, envs, mask), asked))
    requests.check_pairs(env, asked, actions, allowed, leading)
    measurement = answers.Measurement(explainer, envs, actions)
    return measurement.settle(np.arange(len(rows)), rollouts, alone=not leading).reshaped(leading)
