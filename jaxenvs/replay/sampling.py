"""Drawing rows from a `FrameRing`: single transitions of n steps, and sequences."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, PyTree

from jaxenvs.core import trees
from jaxenvs.core.timestep import OBS_FIELDS, Transition
from jaxenvs.numerics import threefry
from jaxenvs.numerics.fusion import once, together
from jaxenvs.replay import devices, priorities
from jaxenvs.replay.frame_ring import FrameRing, ReplayState
from jaxenvs.replay.ring import choose_rows
from jaxenvs.vector import totals

_BEFORE_THE_ACTION = (*OBS_FIELDS, "action", "aux")


class Sample(Transition):
    """What a buffer gives: a `Transition` with three more fields.

    Attributes:
        discount: the target is `reward + discount * value(next_obs)`. It is 0 after a termination.
        weight: multiplies the row's loss, to undo the bias of priorities. Without them it is 1.
        index: names the row for `update_priorities` and `update_aux`. It is -1 where `valid` is
            false, and None in a hindsight draw.
    """

    discount: Float32[Array, "*batch"] = None  # type: ignore[assignment]
    weight: Float32[Array, "*batch"] = None  # type: ignore[assignment]
    index: Int32[Array, "*batch"] = None  # type: ignore[assignment]


def transitions(
    ring: FrameRing,
    stored: ReplayState,
    key: jax.Array,
    stats: PyTree,
    powers: jax.Array,
    beta: jax.Array,
    *,
    count: int,
) -> Sample:
    """On each device: `count` rows, each of up to n steps. `powers` has gamma's, from 0 to n."""
    live = stored.frames.live
    if stored.priorities is None:
        env, age = uniformly(ring, live, key, count)
        mass = jnp.ones(count, np.float32)
    else:
        env, age, mass = _by_priority(ring, stored, key, count)
    # So that a later add, whose actions follow from a part of the rows, need not copy the ring.
    rows, _ = together(lambda: _read(ring, stored, env, age, stats, powers))
    valid = jnp.broadcast_to(devices.of_all_envs(ring.mesh, live).any(), (count,))
    rows, weight = devices.pool(ring.mesh, env < len(live), (rows, mass))
    if stored.priorities is not None:
        # That is `(size * chance) ** -beta` over its largest, in which the size and total cancel.
        weight = jnp.exp(beta * (jnp.log(weight.min()) - jnp.log(weight)))
    return _completed(rows, valid, weight)


def sequences(
    ring: FrameRing,
    stored: ReplayState,
    key: jax.Array,
    stats: PyTree,
    powers: jax.Array,
    *,
    count: int,
    length: int,
    within_episode: bool,
) -> Sample:
    """On each device: `[length, count]` rows, each column one env's steps in order."""
    live, shape = stored.frames.live, (length, count)
    needed = np.uint32(0 if within_episode else length - 1)  # Rows after the first.
    starts = jnp.maximum(live, needed) - needed
    env, age = uniformly(ring, starts, key, count)
    age, later = (age + needed)[None], lax.broadcasted_iota(np.uint32, shape, 0)
    envs = jnp.broadcast_to(env[None], shape).ravel()
    ages = (age - jnp.minimum(later, age)).ravel()
    read = together(lambda: _read(ring, stored, envs, ages, stats, powers[:2]))
    rows, episode = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), read)

    # A cut by a fault has no `first` of its own, and a recurrent learner must know of it too.
    is_new = episode != jnp.concatenate([episode[:1], episode[:-1]])
    rows = rows.replace(first=rows.first | is_new)
    valid = jnp.broadcast_to(devices.of_all_envs(ring.mesh, starts).any(), shape)
    if within_episode:
        valid &= (later <= age) & (episode == episode[:1])
    rows, valid = devices.pool(ring.mesh, envs.reshape(shape) < len(live), (rows, valid))
    rows = trees.zero_unless(valid, rows) if within_episode else rows
    return _completed(rows, valid, jnp.ones(shape, np.float32))


def _completed(rows: Sample, valid: jax.Array, weight: jax.Array) -> Sample:
    return rows.replace(
        valid=valid,
        fault=jnp.zeros(valid.shape, np.int32),
        weight=jnp.where(valid, weight, 0),
        index=jnp.where(valid, rows.index, -1),
    )


def powers_of(gamma: Any, highest: int) -> Any:
    """From the power 0. A plain number's are rounded only once."""
    if trees.is_traced(gamma):
        return gamma.astype(np.float32) ** np.arange(highest + 1, dtype=np.float32)
    return jnp.asarray(gamma ** np.arange(highest + 1), np.float32)


def random_words(key: jax.Array, count: int, each: int) -> list[jax.Array]:
    """`each` vectors of `count` random words."""
    key_words, counter = threefry.words(key), lax.iota(np.uint32, count)
    lanes = (threefry.block(*key_words, np.uint32(lane), counter) for lane in range(-(-each // 2)))
    return once([word for pair in lanes for word in pair][:each])


def uniformly(ring: FrameRing, sizes: jax.Array, key: jax.Array, count: int) -> Any:
    """The envs, numbered from this device's first, and a number below the size of each."""
    everyone = devices.of_all_envs(ring.mesh, sizes)
    env, age = once(choose_rows(everyone, *random_words(key, count, 2)))
    return env - devices.first_env(ring.mesh, len(sizes)), age


def _by_priority(ring: FrameRing, stored: ReplayState, key: jax.Array, count: int) -> Any:
    assert stored.priorities is not None
    tree, upper = stored.priorities, priorities.height(ring.num_envs)
    words = random_words(key, count, upper + len(tree.levels))
    env = priorities.draw_env(devices.of_all_envs(ring.mesh, tree.totals), words[:upper])
    env -= devices.first_env(ring.mesh, len(tree.totals))
    slot, mass = tree.draw(env, words[upper:])
    # The tree must be read before an update writes it, or XLA would copy it.
    return env, *once((stored.episodes.mirror(env, slot), mass))


def _read(
    ring: FrameRing, stored: ReplayState, env: jax.Array, age: jax.Array, stats: PyTree, powers: Any
) -> tuple[Sample, jax.Array]:
    """These rows, less `valid`, `fault` and `weight`, and the episode of each."""
    episodes, frames = stored.episodes, ring.frames
    n_step, scale = len(powers) - 1, ring.source.scale(stats)
    first, episode = ring.read(stored, env, episodes.mirror(env, age))
    last, discount = first.replace(reward=scale.reward(first.reward)), powers[1]
    if n_step > 1:
        more = once(jnp.minimum(age - episodes.rows_after(env, episode), n_step - 1))
        last, _ = ring.read(stored, env, episodes.mirror(env, age - more))
        later = lax.broadcasted_iota(np.uint32, (len(env), n_step), 1)
        envs = jnp.broadcast_to(env[:, None], later.shape)
        slots = episodes.mirror(envs, age[:, None] - jnp.minimum(later, more[:, None]))
        names, is_step = list(last.episode_totals or ()), later <= more[:, None]

        def summands(row: Any) -> Any:
            return row.reward, {name: (row.info[name], row.info.mask[name]) for name in names}

        def discounted(values: jax.Array) -> jax.Array:
            values = values.reshape(*later.shape, *values.shape[1:])
            terms = values * trees.expand_like(powers[None, :-1], values)
            return trees.zero_unless(is_step, terms).sum(1)

        rewards, infos = ring.read_part(stored, envs.ravel(), slots.ravel(), summands)
        present = {name: (infos[name][1].reshape(later.shape) & is_step).any(1) for name in names}
        info = totals.changed(last.info, names, lambda name, _: discounted(infos[name][0]), present)
        last = last.replace(reward=discounted(scale.reward(rewards)), info=info)
        discount = powers[more + 1]
    values = {
        field.name: getattr(first if field.name in _BEFORE_THE_ACTION else last, field.name)
        for field in dataclasses.fields(first)
    }
    values["obs"] = frames.read(stored.frames, env, first.obs.obs)
    values["next_obs"] = frames.read(stored.frames, env, frames.after(last.obs))
    discount = jnp.where(last.terminated, 0, discount)
    rows = Sample(**values, discount=discount, index=ring.index_of(stored, env, age))
    return scale.observations(rows), episode
