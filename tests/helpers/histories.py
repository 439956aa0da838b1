import numpy as np

from espjax import Transition

ENVS, LIMIT = 3, 4


def history(steps):
    """Transitions [steps, envs] with unique images, from episodes that end both ways."""
    random, counter = np.random.default_rng(0), iter(range(1, 10**6))
    rows = []
    for _ in range(ENVS):
        image, time, column = next(counter), 0, []
        for _ in range(steps):
            time, final, terminated = time + 1, next(counter), random.random() < 0.15
            truncated = time == LIMIT and not terminated
            column.append((image, final, terminated, truncated))
            image, time = (next(counter), 0) if terminated or truncated else (final, time)
        rows.append(column)
    image, final, terminated, truncated = np.array(rows, np.int32).T
    image, final = (np.tile(x[..., None, None], (1, 1, 2, 2)) for x in (image, final))
    action = np.arange(steps * ENVS, dtype=np.int32).reshape(steps, ENVS)
    return Transition(image, action, np.float32(action) / 2, final, terminated > 0, truncated > 0)
