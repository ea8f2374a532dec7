"""Under a learning normaliser, a buffer stores raw values and scales each draw."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs import her, replay, wrappers
from jaxenvs.wrappers import NormalizeObservation, NormalizeReward

KEY = functools.partial(jax.random.key, 0)


def normalized(envs, stats=None):
    return NormalizeReward(NormalizeObservation(envs, stats, clip=2.0), stats=stats)


def play(envs, steps=30):
    (state, _), traj = jaxenvs.rollout(
        envs, jaxenvs.random_policy(envs), envs.reset(KEY()), KEY(), steps
    )
    return state, traj


@functools.cache
def poles():
    envs = normalized(wrappers.FrameStack(jaxenvs.make_vec("CartPole-v1", 4), 2))
    return envs, replay.Buffer(envs, 400, n_step=2), *play(envs)


def ending(envs):
    return wrappers.EndEpisode(envs, truncated=lambda ts: ts.episode_length > 4)


def mesh_of_two():
    return jax.make_mesh((2,), ("envs",))


CASES = {
    "stack": lambda stats: normalized(
        wrappers.FrameStack(jaxenvs.make_vec("CartPole-v1", 4), 2), stats
    ),
    "outer wrappers": lambda stats: ending(
        wrappers.ClipAction(normalized(jaxenvs.make_vec("Pendulum-v1", 4), stats))
    ),
    "stack of scaled rewards": lambda stats: wrappers.FrameStack(
        NormalizeReward(jaxenvs.make_vec("Pendulum-v1", 4), stats=stats), 3
    ),
    "padding": lambda stats: normalized(jaxenvs.make_vec(["CartPole-v1", "Acrobot-v1"], 2), stats),
    "mesh": lambda stats: normalized(jaxenvs.make_vec("CartPole-v1", 4, mesh=mesh_of_two()), stats),
    "bytes": lambda stats: normalized(
        jaxenvs.make_vec("ALE/Pong-v5", 2, img_height=6, img_width=6), stats
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(1)
def test_a_draw_is_what_the_batch_would_give_if_it_were_frozen_now(case):
    def drawn(envs, traj, **stats):
        buffer = replay.Buffer(envs, 2000, n_step=2)
        stored = buffer.add(buffer.init(), traj)
        rows = buffer.sample(stored, KEY(), 64, **stats)
        steps = buffer.sample_steps(stored, KEY(), 8, 5, **stats) if case != "stack" else None
        return jax.device_get((rows, steps))

    with CASES[case](None) as envs:
        state, traj = play(envs)
        stats = wrappers.statistics(state)
        ours = drawn(envs, traj, stats=stats)
    with CASES[case](stats) as frozen:
        chex.assert_trees_all_close(ours, drawn(frozen, play(frozen)[1]), atol=1e-5)


def test_frames_are_stored_once():
    envs, buffer, _, traj = poles()
    bare = replay.Buffer(envs.envs.envs, 400)
    assert buffer.nbytes == bare.nbytes + envs.num_envs
    assert (traj.raw_reward == 1).all()
    assert len(set(traj.reward.ravel().tolist())) > 20


@pytest.mark.slow
def test_hindsight_relabels_raw_goals_with_the_envs_own_reward_and_then_scales():
    bare = jaxenvs.make_vec("PointReach-v0", 4)
    envs = normalized(bare)
    state, traj = play(envs)
    stats = wrappers.statistics(state)
    buffer, plain = her.Buffer(envs, 400, gamma=0.9), her.Buffer(bare, 400, gamma=0.9)
    ours = buffer.sample(buffer.add(buffer.init(), traj), KEY(), 64, stats=stats)
    raw = plain.sample(plain.add(plain.init(), play(bare)[1]), KEY(), 64)

    def scaled(x, mean, var):
        return ((x - mean[None]) / jnp.sqrt(var[None] + 1e-8)).clip(-2, 2)

    seen = stats.observation
    expected = raw.replace(
        obs=jax.tree.map(scaled, raw.obs, seen.mean, seen.var),
        next_obs=jax.tree.map(scaled, raw.next_obs, seen.mean, seen.var),
        reward=raw.reward / jnp.sqrt(stats.reward.var),
    )
    chex.assert_trees_all_close(ours, expected, atol=1e-4)
    assert len(set(ours.reward.tolist())) == 2
    assert (ours.discount == np.where(ours.terminated, 0, np.float32(0.9))).all()


def test_stats_are_needed_exactly_where_a_normaliser_learns():
    envs, buffer, state, _ = poles()
    like = jax.eval_shape(buffer.init)
    for draw in (
        lambda stored: buffer.sample(stored, KEY(), 8),
        lambda stored: buffer.sample_sequences(stored, KEY(), 8, 2),
        lambda stored: buffer.sample_steps(stored, KEY(), 8, 2),
    ):
        with pytest.raises(jaxenvs.UsageError, match=r"Pass stats=jaxenvs\.wrappers\.statistics"):
            jax.eval_shape(draw, like)
    with pytest.raises(jaxenvs.UsageError, match="with no reward statistics"):
        jax.eval_shape(lambda stored: buffer.sample(stored, KEY(), 8, stats=state), like)
    bare, stats = replay.Buffer(envs.envs.envs, 400), wrappers.statistics(state)
    with pytest.raises(jaxenvs.UsageError, match="this one's has none"):
        jax.eval_shape(lambda: bare.sample(bare.init(), KEY(), 8, stats=stats))


@pytest.mark.parametrize("name", ["obs", "next_obs", "reward"])
def test_an_edit_of_a_scaled_field_is_refused_and_not_passed_over(name):
    _, buffer, _, traj = poles()
    with pytest.raises(jaxenvs.UsageError, match=f"Replacing {name} drops it"):
        buffer.add(buffer.init(), traj.replace(**{name: 2 * getattr(traj, name)}))


class Penalty(wrappers.Wrapper):
    def on_timestep(self, memory, ts):
        return memory, jax.lax.cond(ts.done, lambda: ts.replace(reward=ts.reward - 1), lambda: ts)


def test_extend_never_takes_scaled_values_for_raw_ones_or_the_reverse():
    envs, buffer, state, traj = poles()
    with pytest.raises(jaxenvs.UsageError, match="its reward may be scaled already"):
        buffer.extend(buffer.init(), traj.replace(reward=traj.reward + 1), apply_wrappers=False)
    frozen = replay.Buffer(normalized(envs.envs.envs, wrappers.statistics(state)), 400)
    with pytest.raises(jaxenvs.UsageError, match="but this buffer's is frozen"):
        frozen.extend(frozen.init(), traj, apply_wrappers=False)


class Bonus(wrappers.Wrapper):
    def step(self, state, actions, active=None):
        state, ts = self.envs.step(state, actions, active)
        return state, ts.replace(reward=ts.reward + 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda envs: wrappers.FrameStack(NormalizeObservation(envs), 2),
        lambda envs: wrappers.TransformReward(NormalizeReward(envs), jnp.tanh),
        lambda envs: wrappers.PreviousStep(NormalizeReward(envs)),
        lambda envs: Penalty(NormalizeReward(envs)),
        lambda envs: Bonus(NormalizeReward(envs)),
        lambda _: wrappers.AgentsAsEnvs(NormalizeReward(jaxenvs.make_vec("SimpleSpread-v0"))),
    ],
)
def test_a_wrapper_that_changes_scaled_values_is_refused_by_a_buffer_alone(wrap):
    envs = wrap(jaxenvs.make_vec("CartPole-v1", 4))
    with pytest.raises(jaxenvs.UsageError, match="put the normaliser outermost"):
        replay.Buffer(envs, 400)
    start = jax.eval_shape(envs.reset, KEY())
    after = jax.eval_shape(envs.step, start[0], jaxenvs.sample(envs.action_space, KEY()))
    assert jax.tree.structure(after) == jax.tree.structure(start)


def test_raw_rows_do_not_load_where_rows_are_scaled():
    envs, buffer, state, traj = poles()
    saved = buffer.state_dict(stored := buffer.add(buffer.init(), traj))
    chex.assert_trees_all_equal(buffer.load_state_dict(saved), stored)
    frozen = replay.Buffer(normalized(envs.envs.envs, wrappers.statistics(state)), 400)
    with pytest.raises(jaxenvs.UsageError, match="but the checkpoint's are raw"):
        frozen.load_state_dict(saved, strict=False)


@pytest.mark.slow
def test_gamma_may_be_traced_in_both_buffers():
    envs = jaxenvs.make_vec("BitFlip-v0", 4, n_bits=6)
    traj = play(envs)[1]

    def draws(gamma):
        buffers = (
            replay.Buffer(envs, 400, n_step=3, gamma=gamma),
            her.Buffer(envs, 400, "geometric", gamma=gamma),
        )
        rows = [one.sample(one.add(one.init(), traj), KEY(), 64) for one in buffers]
        return rows, her.relabel(envs, traj, KEY(), "geometric", gamma=gamma)

    gammas = [0.0, 0.5, 1.0]
    together = jax.jit(jax.vmap(draws))(jnp.array(gammas))
    for at, gamma in enumerate(gammas):
        ours = jax.tree.map(lambda leaf, at=at: leaf[at], together)
        if gamma == 1:  # Uniform goals are then drawn in another way.
            assert len(set(ours[0][1].reward.tolist())) == 2
            chex.assert_trees_all_equal(ours[0][0], draws(gamma)[0][0])
        else:
            chex.assert_trees_all_close(ours, draws(gamma))
