"""Blind Cliffwalk (Schaul et al. 2016): updates until convergence, uniform against prioritized.

In each of n states one action moves on and the other ends the episode; only the last move on
is rewarded. The buffer holds every step of all 2^n action sequences, so that reward is rare.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxreplay as jxr

# Weights go unused. At batch size 1, batch-normalised weights are all 1 anyway, and a table of
# values for a deterministic task has no bias for them to correct.
SAMPLERS = {"uniform": jxr.Uniform(), "prioritized": jxr.Prioritized(alpha=1.0, epsilon=1e-4)}
STEP_SIZE, TOLERANCE, MOST_UPDATES = 0.25, 1e-3, 10_000_000


def experience(n):
    """The right action in state s is s % 2. Half of the sequences that reach s take each action."""
    state, action = np.repeat(np.arange(n), 2), np.tile([0, 1], n)
    copies = 2 ** (n - 1 - state)
    state, action = np.repeat(state, copies), np.repeat(action, copies)
    right, last = action == state % 2, state == n - 1
    next_state = np.minimum(state + 1, n - 1)
    return jxr.Transition(state, action, right & last, next_state, ~right | last, state < 0)


def updates_needed(n, sampler, key):
    steps, gamma, states = experience(n), 1 - 1 / n, jnp.arange(n)
    truth = jnp.zeros((n, 2)).at[states, states % 2].set(gamma ** (n - 1 - states))
    buffer = jxr.Buffer(len(steps.obs), sampler=sampler)
    replay = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    key, init_key = jax.random.split(key)

    def unconverged(carry):
        count, q, _ = carry
        return (jnp.mean((q - truth) ** 2) > TOLERANCE) & (count < MOST_UPDATES)

    def update(carry):
        count, q, replay = carry
        batch = buffer.sample(replay, jax.random.fold_in(key, count), 1)
        step = batch.data
        goal = step.reward + gamma * ~step.terminated * q[step.next_obs].max(-1)
        td_error = goal - q[step.obs, step.action]
        q = q.at[step.obs, step.action].add(STEP_SIZE * td_error)
        return count + 1, q, buffer.update_priorities(replay, batch.index, td_error)

    q = 0.1 * jax.random.normal(init_key, (n, 2))
    return jax.lax.while_loop(unconverged, update, (0, q, replay))[0]


def main():
    parser = common.parser(__doc__, "blind_cliffwalk.png", seeds=10)
    parser.add_argument("--states", type=common.positive, default=12, help="the longest chain")
    args = parser.parse_args()
    if args.states < 2:
        parser.error("--states must be at least 2")

    sizes, counts = range(2, args.states + 1), {name: [] for name in SAMPLERS}
    for n in tqdm(sizes, desc="chains"):
        for name, sampler in SAMPLERS.items():
            # One seed at a time: under vmap, all would wait for the slowest.
            run = jax.jit(updates_needed, static_argnums=(0, 1))
            counts[name].append([run(n, sampler, jax.random.key(s)) for s in range(args.seeds)])

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in SAMPLERS:
        common.draw(axes, sizes, np.array(counts[name]), name)
    axes.set(xlabel="states", ylabel="updates until convergence", yscale="log")
    axes.set_title("Blind Cliffwalk")
    axes.legend()
    common.save(figure, args.plot)

    medians = [np.median(np.array(counts[name]), 1) for name in SAMPLERS]
    print("states    steps    uniform  prioritized   (median updates)")
    for n, uniform, prioritized in zip(sizes, *medians, strict=True):
        print(f"{n:6} {2 ** (n + 1) - 2:8,} {uniform:10,.0f} {prioritized:12,.0f}")
    print(f"uniform updates per prioritized update at {n} states: {uniform / prioritized:.1f}")


if __name__ == "__main__":
    main()
