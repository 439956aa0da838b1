"""DQN on a Gymnasium environment, with the agent's pure `act` and `update`.

Gymnasium runs in Python, so the loop does too, and only the agent is compiled. It takes any task
whose actions are discrete and observations an array.
"""

import gymnasium
import jax
import numpy as np

import espjax
from espjax.replay import Buffer

STEPS, WARMUP = 8000, 500
env = gymnasium.make("CartPole-v1")
agent = espjax.agents.DQN(hidden=(64,), learning_rate=3e-3, target_period=50)
init_key, act_key, sample_key = jax.random.split(jax.random.key(0), 3)

spec = espjax.Spec(env.observation_space.shape, num_actions=int(env.action_space.n))
state = agent.plan(agent.init(init_key, spec), updates=STEPS - WARMUP)  # for the ε schedule


@jax.jit
def act(state, step, observation):
    return agent.act(state, jax.random.fold_in(act_key, step), observation)


@jax.jit
def learn(state, buffer, step):
    batch = buffer.sample(jax.random.fold_in(sample_key, step), step + 1, 64)
    return agent.update(state, batch)[0]


remember = jax.jit(Buffer.add, donate_argnums=0)  # donated, so that it is not copied
observation, _ = env.reset(seed=0)
buffer, returns = None, [0.0]
for step in range(STEPS):
    action = int(act(state, step, observation))
    following, reward, terminated, truncated, _ = env.step(action)
    # A batch of one. A time limit is kept apart from a real end, as values bootstrap through it.
    values = observation, action, reward, following, terminated, truncated
    transition = espjax.Transition(*(np.array([value]) for value in values))
    buffer = remember(buffer or Buffer.empty(jax.device_put(transition), STEPS), step, transition)
    if step >= WARMUP:
        state = learn(state, buffer, step)

    observation = following
    returns[-1] += reward
    if terminated or truncated:
        observation, _ = env.reset()
        returns.append(0.0)

early, late = np.mean(returns[:10]), np.mean(returns[-11:-1])
print(f"Mean return of the first ten episodes: {early:.0f}. Of the last ten: {late:.0f}.")
