"""Every public function and pytree under JAX's transformations: it works, or it says why not."""

import copy
import functools
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from gymnasium.spaces import Box, Dict, Discrete

import jaxenvs
from jaxenvs import her, replay, wrappers
from tests.agents.races import Race, Turns
from tests.episodes.ladder import Ladder, heights, spend
from tests.fakes import Counter, Wanderer
from tests.host_fakes import GymCounter
from tests.tiers import each_once, slow

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 2)
ZEROS, SOME = np.zeros(2, np.int32), np.array([True, False])
SPACE = Dict(position=Box(-1, 1, (2,)), room=Discrete(5))


def roll(envs, key, steps=3):
    return jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(key), key, steps)


@functools.cache
def wrapped():
    envs = jaxenvs.make_vec(Wanderer(), 2, action_repeat=2, reset_strategy="prefetch")
    envs = wrappers.ClipAction(wrappers.RescaleAction(wrappers.StickyAction(envs)))
    envs = wrappers.FlattenObservation(wrappers.FrameStack(wrappers.PreviousStep(envs), 2))
    envs = wrappers.TransformReward(wrappers.TransformObservation(envs, jnp.tanh), jnp.tanh)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))


@functools.cache
def mixed():
    return jaxenvs.make_vec([Counter(2), Counter(9)], 1, reset_strategy="gather")


@functools.cache
def goals():
    return jaxenvs.make_vec("PointReach-v0", 2, max_episode_steps=2)


@functools.cache
def host():
    return jaxenvs.make_vec(GymCounter, 2, workers=0)


def own_loop(key):
    """A user's scan, whose carry must keep its type."""
    envs = wrapped()

    def advance(pair, _):
        state, _ = envs.step(pair[0], jnp.ones((2, 2)), SOME)
        return envs.reset_where(state, ~SOME), None

    state, ts = jax.lax.scan(advance, envs.reset(key), length=2)[0]
    return ts, wrappers.statistics(jaxenvs.rekey(state, key))


def loops(key):
    """Only the policy depends on the key."""
    envs = mixed()

    def policy(_, ts, carry):
        return jax.random.randint(key, (2,), 0, 2), carry + ts.reward

    traj = jaxenvs.rollout(envs, policy, (*envs.reset(KEY), jnp.zeros(2)), KEY, 3)[1]
    return traj, jaxenvs.evaluate(
        envs, policy, KEY, 2, carry=jnp.zeros(2), max_steps=4, progress=False
    )


def hindsight(key):
    envs, traj = goals(), roll(goals(), key)[1]
    buffer = her.Buffer(envs, 8)
    stored = buffer.add(buffer.init(), traj)
    reward = envs.compute_reward(traj.next_obs["achieved_goal"], traj.obs["desired_goal"])
    return her.relabel(envs, traj, key), buffer.sample(stored, key, 2), buffer.size(stored), reward


def replaying(key):
    traj, buffer = roll(goals(), key)[1], replay.Buffer(goals(), 8, n_step=2, alpha=0.5)
    stored = buffer.add(buffer.init(), traj)
    batch = buffer.sample(stored, key, 2)
    stored = buffer.update_priorities(stored, batch.index, batch.reward)
    steps = buffer.sample_steps(stored, key, 2, 2)
    return stored, batch, steps, replay.as_steps(buffer.sample_sequences(stored, key, 2, 1))


@functools.cache
def ladders():
    return spend(wrappers.FrameStack(jaxenvs.make_vec(Ladder(), 2, randomize=heights), 2))


def branching(key):
    envs, (index, height) = ladders(), jax.random.randint(key, (2, 2), 0, 2)
    state, _ = envs.reset_where(envs.reset(KEY)[0], SOME, fields={"height": height + 2})
    snapshot = jaxenvs.take(envs.snapshot(state), index)
    policy, start = jaxenvs.random_policy(envs), envs.restore(state, snapshot, ~SOME, key=key)
    result = jaxenvs.evaluate(envs, policy, key, 2, max_steps=3, metrics=lambda ts: ts.reward)
    return snapshot, jaxenvs.rollout(envs, policy, start, key, 3)[1], result


@functools.cache
def games():
    game = jaxenvs.make_vec(Turns(), 2)
    team = wrappers.AgentsAsEnvs(wrappers.FrameStack(jaxenvs.make_vec(Race(), 2), 2))
    return game, wrappers.Versus(game, jaxenvs.random_policy(game), agent=1), team


def several_agents(key):
    rolled = [roll(envs, key) for envs in games()]
    return [(traj, jaxenvs.finished_agents(state)) for (state, _), traj in rolled]


def small_functions(key):
    value = jaxenvs.sample(SPACE, key)
    info = jaxenvs.stack_infos([{"room": jaxenvs.when(value["room"] > 1, value["room"])}, {}])
    angle = jaxenvs.numerics.uniform(key, (2,))
    waves = jaxenvs.numerics.sin(angle), jaxenvs.numerics.cos(angle)
    return jaxenvs.contains(SPACE, value), info[value["room"] % 2], jaxenvs.take(waves, [1])


def made_inside(key):
    spread = jax.random.uniform(key)
    return roll(jaxenvs.make_vec(Wanderer(spread=spread), 2), KEY)[1]


def on_the_host(key):
    return roll(host(), key)[1].replace(info=None, reset_info=None)


def stacked(fn):
    return lambda keys: jax.tree.map(lambda *rows: jnp.stack(rows), *map(fn, keys))


def sharded(fn):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("seeds",)), jax.P("seeds")
    on_device = lambda keys: jax.tree.map(lambda leaf: leaf[None], fn(keys[0]))  # noqa: E731
    return jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=rows, out_specs=rows))


def rematerialized(fn):
    def loss(scale, key):
        result = fn(key)
        floats = [leaf for leaf in jax.tree.leaves(result) if leaf.dtype == np.float32]
        return sum(jnp.sin(scale * leaf).sum() for leaf in floats), result

    return stacked(jax.jit(lambda key: jax.grad(jax.checkpoint(loss), has_aux=True)(1.0, key)[1]))


# Each makes a function of one key into a function of two. All are held to `jit`.
TRANSFORMATIONS = {
    "scan": lambda fn: functools.partial(jax.lax.map, fn),
    "vmap": lambda fn: jax.jit(jax.vmap(fn)),
    "shard_map": sharded,
    "checkpoint": rematerialized,
}
NATIVE_PROGRAMS = [own_loop, loops, hindsight, replaying, small_functions, made_inside]
NATIVE_PROGRAMS += [branching, several_agents]
REFUSED = {(on_the_host, name): name for name in ("vmap", "shard_map")}


@functools.cache
def under_jit(program):
    return stacked(jax.jit(program))


@pytest.fixture(scope="module", autouse=True)
def _batches():
    with host():
        yield wrapped(), mixed(), goals(), ladders(), games()  # Made outside any transformation.


@each_once(program=NATIVE_PROGRAMS, transformation=TRANSFORMATIONS)
@pytest.mark.sample(4)
def test_it_has_the_types_that_it_has_under_jit(program, transformation):
    """What does not compose fails while it is traced. Compiling it all is for the slow tier."""
    transformed, plain = TRANSFORMATIONS[transformation](program), under_jit(program)
    found, expected = (jax.eval_shape(fn, KEYS) for fn in (transformed, plain))
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("program", [on_the_host, *map(slow, NATIVE_PROGRAMS)])
def test_it_gives_what_it_gives_under_jit(program, transformation):
    transformed, plain = TRANSFORMATIONS[transformation](program), under_jit(program)
    if (program, transformation) in REFUSED:
        with pytest.raises(jaxenvs.UsageError, match=REFUSED[program, transformation]):
            transformed(KEYS)
    else:
        found, expected = jax.device_get((transformed(KEYS), plain(KEYS)))
        chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", jaxenvs.registered_ids())
def test_every_built_in_env_traces_inside_shard_map(env_id):
    envs = jaxenvs.make_vec(env_id, 2)
    traj = jax.eval_shape(sharded(lambda key: roll(envs, key)[1]), KEYS)
    assert traj.reward.shape == ((2, 3, 2, len(envs.agents)) if envs.agents else (2, 3, 2))


NEEDS_CONCRETE = {
    "render": lambda envs, state, ts: envs.render(state),
    "take": lambda envs, state, ts: envs.take(state, [0]),
    "raise_faults": lambda envs, state, ts: envs.raise_faults(state),
    "state_dict": lambda envs, state, ts: envs.state_dict(state, ts),
    "get_attr": lambda envs, state, ts: envs.get_attr("spread"),
    "to_list": lambda envs, state, ts: ts.info.to_list(),
    "by_task": lambda envs, state, ts: jaxenvs.Evaluation(*[ts.fault] * 5, ("a",)).by_task(),
    "save_video": lambda envs, state, ts: jaxenvs.save_video(jnp.zeros((2, 8, 8, 3), "uint8")),
    "check_env": lambda envs, state, ts: jaxenvs.check_env(Counter()),
}


@pytest.mark.parametrize("name", NEEDS_CONCRETE)
def test_what_needs_concrete_values_says_so(name):
    with pytest.raises(jaxenvs.UsageError, match=rf"{name}.*jit"):
        jax.eval_shape(lambda key: NEEDS_CONCRETE[name](wrapped(), *wrapped().reset(key)), KEY)


def test_these_tests_leave_out_no_public_function():
    source = "".join(map(inspect.getsource, [*NATIVE_PROGRAMS, on_the_host, roll, wrapped]))
    takes_no_array = {"make", "register", "register_backend", "registered_ids", "static"}
    functions = {
        name
        for module in (jaxenvs, her, replay, wrappers, jaxenvs.numerics)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    left_out = {name for name in functions if f".{name}(" not in source}
    assert left_out - NEEDS_CONCRETE.keys() == takes_no_array


def filled(fn):
    """What `fn` gives for a key, with other values. Computing the true ones would take long."""
    random = np.random.default_rng(0)

    def fill(leaf):
        if is_key(leaf):
            return jax.random.wrap_key_data(random.integers(1, 9, (*leaf.shape, 2), np.uint32))
        return jax.device_put(random.integers(1, 9, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(fill, jax.eval_shape(fn, KEY))


@functools.cache
def pytrees():
    single = jaxenvs.make("Blackjack-v1", max_episode_steps=5)
    odd = [{"word": "go", "path": [1, 2], "deep": {"x": 1.5}}, {"path": [3]}]
    return [
        *map(filled, [wrapped().reset, mixed().reset, single.reset, own_loop, loops, hindsight]),
        filled(lambda key: (her.Buffer(goals(), 8).init(), roll(host(), key)[1])),
        *map(filled, [replaying, branching, ladders().reset, *(x.reset for x in games())]),
        jaxenvs.make("CartPole-v1"),
        (jaxenvs.stack_infos(odd), jaxenvs.stack_infos([{}])),
    ]


def is_key(leaf):
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def by_flax(tree):
    blank = jax.tree.map(lambda x: jnp.zeros_like(x) if is_key(x) else np.zeros_like(x), tree)
    return serialization.from_bytes(blank, serialization.to_bytes(tree))


@pytest.mark.parametrize(
    "copy_of",
    [lambda tree: pickle.loads(pickle.dumps(tree)), copy.deepcopy, by_flax, jax.device_get],
    ids=["pickle", "deepcopy", "flax", "device_get"],
)
def test_every_pytree_survives_a_copy(copy_of):
    for tree in pytrees():
        copied = copy_of(tree)
        assert jax.tree.structure(copied) == jax.tree.structure(tree)
        for found, expected in zip(*map(jax.tree.leaves, (copied, tree)), strict=True):
            assert (jnp if is_key(expected) else np).array_equal(found, expected)


def test_a_used_batch_and_its_buffer_can_be_pickled():
    envs, buffer = wrappers.ClipAction(goals()), her.Buffer(goals(), 8)
    traj = roll(envs, KEY)[1]
    stored = buffer.add(buffer.init(), traj)
    twin, twin_buffer = pickle.loads(pickle.dumps((envs, buffer)))
    chex.assert_trees_all_equal(roll(twin, KEY)[1], traj)
    chex.assert_trees_all_equal(twin_buffer.sample(stored, KEY, 2), buffer.sample(stored, KEY, 2))


def test_time_steps_and_infos_are_indexed_along_their_leading_axes():
    traj = jax.device_get(roll(goals(), KEY)[1])
    for index in [0, -1, np.s_[1:], np.s_[:, 1], np.s_[..., 1], traj.done, [2, 0], np.s_[None]]:
        for tree in (traj, jax.device_put(traj)):
            rows = tree[index]
            assert rows.info.shape == tree.info[index].shape == traj.valid[index].shape
            expected = np.stack([column[index] for column in np.moveaxis(traj.action, -1, 0)], -1)
            np.testing.assert_array_equal(rows.action, expected)
    for index in [3, (0, 2), (0, 0, 0)]:
        with pytest.raises(IndexError):
            jax.device_put(traj)[index]
    with pytest.raises(TypeError, match=r"write \.obs"):
        traj["obs"]
    with pytest.raises(TypeError, match="not iterable"):
        list(traj)


def test_random_policy_keeps_a_carry():
    envs = mixed()
    start = *envs.reset(KEY), jnp.arange(2.0)
    assert jaxenvs.rollout(envs, jaxenvs.random_policy(envs), start, KEY, 2)[0][2].tolist() == [
        0,
        1,
    ]


def test_vmapped_runs_are_not_pooled_when_printed():
    returns = np.float32([[1, 3], [10, 30]])
    result = jaxenvs.Evaluation(returns, returns, np.zeros((2, 2), int), returns, returns, ("a",))
    assert repr(result) == "Evaluation(a: the means [2, 20] of 2 runs, over 2 episodes each)"


@pytest.mark.parametrize("differs", ["reset", "policy", "weights"])
def test_a_plain_recurrent_policy_traces_inside_shard_map(differs):
    def run(key):
        keys = dict.fromkeys(["reset", "policy", "weights"], KEY) | {differs: key}
        weights, envs = jax.random.normal(keys["weights"], (2,)), mixed()

        def policy(key, ts, carry):
            carry += weights * ts.reward + jax.random.normal(key, (2,))
            return (carry > 0).astype(int), carry

        start = *envs.reset(keys["reset"]), jnp.zeros(2)
        traj = jaxenvs.rollout(envs, policy, start, keys["policy"], 3)[1]
        result = jaxenvs.evaluate(envs, policy, keys["reset"], 2, carry=start[2], max_steps=4)
        return traj.reward.sum() + result.returns

    assert jax.eval_shape(sharded(run), KEYS).shape == (2, 2)


def test_an_aux_with_no_row_for_each_env_is_not_indexed_as_if_it_had():
    traj = filled(lambda key: roll(goals(), key)[1]).replace(aux=jnp.zeros((3, 5)))
    assert traj[0].aux.shape == (5,)
    for index in (np.s_[:, 0], traj.done):
        with pytest.raises(IndexError, match=r"\.aux has the shape \(3, 5\)"):
            traj[index]
