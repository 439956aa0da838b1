"""Your own training loop around `agent.update`: DQN on Cart Pole, four seeds under one vmap."""

import jax
import jax.numpy as jnp

import espjax
from espjax.replay import Buffer

ITERATIONS, ENVS = 1500, 8
env, params = espjax.envs.make("CartPole-v1")
agent = espjax.agents.DQN(hidden=(32,), learning_rate=5e-3, target_period=25)
step_all = jax.vmap(env.step, in_axes=(0, 0, 0, None))


def collect(state, key, observation, env_state):
    act_key, env_key = jax.random.split(key)
    action = agent.act(state, act_key, observation)
    stepped = step_all(jax.random.split(env_key, ENVS), env_state, action, params)
    following, env_state, reward, terminated, truncated, info = stepped
    final = info["final_observation"]  # before the reset
    return (
        espjax.Transition(observation, action, reward, final, terminated, truncated),
        following,
        env_state,
    )


def train(key):
    agent_key, env_key, loop_key = jax.random.split(key, 3)
    state = agent.init(agent_key, espjax.Spec(observation_shape=(4,), num_actions=2))
    state = agent.plan(state, updates=ITERATIONS)  # the length of the ε schedule
    start = jax.vmap(env.reset, in_axes=(0, None))(jax.random.split(env_key, ENVS), params)
    buffer = Buffer.empty(like=collect(state, loop_key, *start)[0], size=10_000)

    def iteration(carry, index):
        state, buffer, position = carry
        step_key, sample_key = jax.random.split(jax.random.fold_in(loop_key, index))
        transition, *position = collect(state, step_key, *position)
        buffer = buffer.add(index, transition)
        state, _ = agent.update(state, buffer.sample(sample_key, index + 1, 64))
        return (state, buffer, tuple(position)), transition.done

    return jax.lax.scan(iteration, (state, buffer, start), jnp.arange(ITERATIONS))[1]


done = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 4))
episode_lengths = [1 / part.mean(axis=(1, 2)) for part in (done[:, :150], done[:, -750:])]
print("Mean episode length of each seed, early and late:", *episode_lengths)
