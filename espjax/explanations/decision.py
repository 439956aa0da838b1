"""Why an agent prefers one action to another (Lin, Lam and Fern, 2021)."""

import dataclasses
from typing import Any

import numpy as np

from espjax.envs import EnvBatch
from espjax.errors import InputError
from espjax.explanations import answers, requests, sensors
from espjax.explanations.episode import play_to_explain
from espjax.explanations.explainer import Explainer, Features, Trained
from espjax.explanations.explanation import Explanation
from espjax.explanations.ranking import Ranking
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
    rollouts: int | None = None,
) -> Explanation:
    """Split Q(s, preferred) - Q(s, other) into one contribution for each named feature.

    Args:
        run: any run, such as `espjax.load(DIR)[0]`.
        observation: one, or a batch with any leading axes. By default, the step of an episode at
            which the choice matters most.
        preferred: a number or a name, or a vector if actions are continuous; one for all
            observations, or one for each. By default the agent's choice, unless that is `other`.
        other: likewise. By default the runner-up, or the next best action if the two are as good
            as equal. For continuous actions, it is a little more or a little less in the dimension
            that changes the return most, and `opposite` holds the other direction.
        mask: [..., actions], true where legal. By default the environment's own.
        state: the environment's, behind each observation. With it both actions are played out;
            without it nothing is checked, and only an ESP agent has anything to say.
        carry: a recurrent agent's memory in each state.
        features: a set's name or a list. Any but the agent's own make the explanation post hoc.
        rollouts: the most for each action of a decision. By default 1,024, or fewer where Python
            takes the steps.

    Returns:
        An [`Explanation`][espjax.explanations.explanation.Explanation] with the batch's axes.

    Raises:
        InputError: for a wrong shape, NaN, an illegal or repeated action, a state with one legal
            action, a state that does not give its observation, or a diverged run. Also for a lone
            observation outside its space, unless the environment itself is seen to leave it.
    """
    explainer = Explainer.of(run, features)
    if observation is None:
        if any(part is not None for part in (mask, state, carry)):
            raise InputError("A mask, a state or a carry needs its observation; give that too.")
        review = Review(run, play_to_explain(explainer), features, rollouts)
        questions = review.questions(preferred, other)
        return review.answer(questions, questions.widest(1)[0]).counted_from(
            explainer.env.first_action
        )

    env = explainer.env
    rows, leading = requests.read_observations(env, observation)
    asked = requests.read_pairs(env, preferred, other, leading)
    mask = requests.read_mask(env.spec, env.read(observation, mask)[1], leading)
    if state is None:
        answers.check_alone(explainer, rows)
        env.require_mask(mask, ", or state=")
        why = answers.believed(explainer, rows, asked, mask, leading)
        return why.reshaped(leading).counted_from(env.first_action)

    like = explainer.shapes
    states = requests.read_tree("state", state, like.state, leading)
    if env.gives_masks and mask is None:
        mask = np.asarray(masks(env, rows, states))
    carries = requests.read_tree("carry", carry, like.carry, leading)
    envs = EnvBatch(rows, states, carries, mask if env.gives_masks else None)  # type: ignore[arg-type]
    sensors.check_observations(explainer, envs, leading)

    def measured(actions: np.ndarray) -> Explanation:
        measurement = answers.Measurement(explainer, envs, actions)
        return measurement.settle(np.arange(len(rows)), rollouts, alone=not leading)

    if not env.spec.discrete and not np.isnan(asked).any():
        return measured(asked).reshaped(leading)
    ranking = Ranking.of(explainer, envs, mask)
    actions, allowed, _ = ranking.pairs(asked)
    if env.spec.discrete:
        requests.check_pairs(env, asked, actions, allowed, leading)
        return measured(actions).reshaped(leading).counted_from(env.first_action)
    opposites = ranking.opposites(np.arange(len(rows)), actions)
    opposite = None if np.array_equal(opposites, actions) else measured(opposites)
    return dataclasses.replace(measured(actions), opposite=opposite).reshaped(leading)
