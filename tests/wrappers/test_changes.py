"""What a user changes takes effect, or is refused: endings, attributes, keys and fields."""

import functools
import math
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenvs
from jaxenvs import Fault, wrappers
from tests.fakes import Counter, Wanderer
from tests.host_fakes import GymCounter
from tests.tiers import each_once

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
ZEROS = np.zeros(2, np.int32)
BACKENDS = {
    "native": lambda length, **options: jaxenvs.make_vec(Counter(length), 2, **options),
    "host": lambda length, **options: jaxenvs.make_vec(
        functools.partial(GymCounter, length), 2, workers=0, **options
    ),
}


class EndsAtThree:
    def step(self, state, actions, active=None):
        state, ts = super().step(state, actions, active)
        return state, ts.replace(terminated=ts.terminated | (ts.valid & (ts.episode_length == 3)))


class Ending(EndsAtThree, wrappers.Wrapper):
    pass


def play(envs, steps=7):
    traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, steps)[1]
    return traj.replace(info=None)  # Only the env's own ending gives a score.


@each_once(backend=BACKENDS, autoreset=[True, False])
def test_an_ending_set_in_step_is_like_the_envs_own(backend, autoreset):
    def stack(length, ending):
        inner = wrappers.FrameStack(BACKENDS[backend](length, autoreset=autoreset), 2)
        return wrappers.StickyAction(ending(inner))

    with stack(99, Ending) as ended, stack(3, wrappers.Wrapper) as natural:
        traj = play(ended)
        chex.assert_trees_all_equal(traj, play(natural))
    assert traj.episode_done[:, 0].sum() == (2 if autoreset else 1)


def test_an_ending_set_in_a_direct_call_of_step_resets_the_env():
    class Cutting(wrappers.Wrapper):
        def step(self, state, actions, active=None):
            state, ts = self.envs.step(state, actions, active=active)
            return state, ts.replace(truncated=np.array([True, False]))

    envs = Cutting(BACKENDS["native"](99))
    state, ts = envs.step(envs.reset(KEY)[0], ZEROS)
    assert (ts.obs.tolist(), ts.next_obs.tolist()) == ([0, 1], [1, 1])
    assert envs.step(state, ZEROS)[1].episode_length.tolist() == [1, 2]


def test_a_step_that_leaves_the_endings_alone_compiles_to_no_more():
    class Halving(wrappers.Wrapper):
        def step(self, state, actions, active=None):
            state, ts = super().step(state, actions, active)
            return state, ts.replace(reward=ts.reward / 2)

    inner = BACKENDS["native"](3)
    state = jax.eval_shape(inner.reset, KEY)[0]
    plain, halved = (jax.make_jaxpr(envs.step)(state, ZEROS) for envs in (inner, Halving(inner)))
    assert len(halved.eqns) == len(plain.eqns) + 1


def test_an_ending_that_no_reset_can_follow_is_a_fault():
    class WithoutResetWhere(Ending):
        def reset(self, key):
            return super().reset(key)

    class InRecv(wrappers.Wrapper):
        def recv(self, state, batch_size):
            state, ts, ids = super().recv(state, batch_size)
            return state, ts.replace(terminated=ts.valid), ids

    with pytest.raises(jaxenvs.FaultError, match="override reset_where too"):
        play(WithoutResetWhere(BACKENDS["native"](99)))
    with InRecv(BACKENDS["host"](99)) as envs:
        state, ts, _ = envs.recv(envs.send(envs.reset(KEY)[0], ZEROS[:1], [1]), 1)
        assert ts.fault.tolist() == [Fault.IGNORED_ENDING]
        with pytest.raises(jaxenvs.FaultError, match="env 1 went on"):
            envs.raise_faults(state)


def test_a_wrappers_attribute_that_is_set_later_takes_effect():
    class Scale(wrappers.Wrapper):
        factor = 2.0

        def on_timestep(self, memory, ts):
            return memory, ts.replace(reward=self.factor * ts.reward)

    scale = Scale(BACKENDS["native"](99))
    envs = wrappers.FrameStack(scale, 1)
    assert play(envs, 1).reward.tolist() == [[2, 2]]
    scale.factor = 5.0
    assert play(envs, 1).reward.tolist() == [[5, 5]]


@pytest.mark.parametrize("name", ["autoreset", "action_repeat", "max_episode_steps", "limit"])
def test_setting_an_option_or_a_field_on_a_batch_is_refused(name):
    with pytest.raises(jaxenvs.UsageError, match=rf"make_vec\(envs.spec, {name}=...\)"):
        setattr(BACKENDS["native"](3), name, 2)


@pytest.mark.parametrize("strategy", ["select", "prefetch", "gather"])
def test_a_kept_start_gives_way_to_new_keys_and_new_fields(strategy):
    envs = jaxenvs.make_vec(Wanderer(), 2, reset_strategy=strategy)
    # This leaves the second env's next start drawn and waiting.
    state, _ = envs.reset_where(envs.reset(KEY)[0], np.array([True, False]))

    def next_starts(envs, state):
        return np.asarray(envs.reset_where(state, np.ones(2, bool))[1].obs)

    real, imagined = next_starts(envs, state), next_starts(envs, jaxenvs.rekey(state, OTHER_KEY))
    assert len({*real.ravel(), *imagined.ravel()}) == 8
    np.testing.assert_array_equal(next_starts(envs, jaxenvs.rekey(state, OTHER_KEY)), imagined)
    wider = jaxenvs.make_vec(Wanderer(spread=4.0), 2, reset_strategy=strategy)
    np.testing.assert_array_equal(next_starts(wider, state), 4 * real)


def test_rekey_reaches_a_wrappers_draws_and_refuses_host_envs():
    envs = wrappers.StickyAction(BACKENDS["native"](99), 0.5)
    state, ts = envs.reset(KEY)

    def taken(state):
        alternate = lambda key, ts: ts.episode_length % 2  # noqa: E731
        return jaxenvs.rollout(envs, alternate, (state, ts), KEY, 32)[1].info["action"]

    assert jnp.any(taken(state) != taken(jaxenvs.rekey(state, OTHER_KEY)))
    with BACKENDS["host"](3) as host, pytest.raises(jaxenvs.UsageError, match="own generators"):
        jaxenvs.rekey(host.reset(KEY)[0], OTHER_KEY)


def paid(envs):
    """The reward of a direct step, and that of a rollout."""
    direct = envs.step(envs.reset(KEY)[0], ZEROS)[1]
    return direct.reward[0].item(), play(envs, 1).reward[0, 0].item()


class Paying(wrappers.Wrapper):
    """Pays whatever `read` finds in the wrapper."""

    def __init__(self, envs, read):
        super().__init__(envs)
        self._read, self.config = read, types.SimpleNamespace(weight=1)
        self.table, self.weights = np.ones(1), {"all": [1]}

    def on_timestep(self, memory, ts):
        return memory, ts.replace(reward=jnp.float32(self._read(self)))


def test_every_edit_of_a_wrapper_takes_effect_however_a_hook_reads_it():
    class WithDefault(Paying):
        defaults = {"weight": 1}  # noqa: RUF012

    def read(envs):
        held = envs.table[0], envs.weights["all"][0], envs.config.weight, envs.defaults["weight"]
        return math.prod(held) * getattr(envs, "late", 1)

    envs = WithDefault(BACKENDS["native"](99), read)
    assert paid(envs) == (1, 1)
    envs.table[0] = 2
    assert paid(envs) == (2, 2)
    edits = [
        lambda: envs.weights["all"].insert(0, 2),
        lambda: setattr(envs.config, "weight", 2),
        lambda: envs.defaults.update(weight=2),
        lambda: setattr(envs, "late", 2),
    ]
    for count, edit in enumerate(edits, start=2):
        edit()
        assert envs.step(envs.reset(KEY)[0], ZEROS)[1].reward[0] == 2**count


def test_an_attribute_that_is_set_under_a_transformation_takes_effect():
    envs = Paying(BACKENDS["native"](99), lambda envs: envs.weights["all"][0])
    state, _ = envs.step(envs.reset(KEY)[0], ZEROS)

    def reward(weight):
        envs.weights = {"all": [weight]}
        return envs.step(state, ZEROS)[1].reward[0]

    assert jax.grad(reward)(3.0) == 1


def test_nothing_compiles_again_for_an_equal_value_or_for_what_tracing_sets():
    class Counting(wrappers.Wrapper):
        traces, scale = 0, 2.0

        def on_timestep(self, memory, ts):
            self.traces += 1
            return memory, ts.replace(reward=self.scale * ts.reward)

    envs = Counting(BACKENDS["native"](99))
    paid(envs), paid(envs)
    before, envs.scale = envs.traces, float("2")
    assert envs.observation_space.shape == (2,)
    assert (paid(envs), envs.traces) == ((2, 2), before)


@pytest.mark.parametrize("name", ["gamma", "clip", "limit", "max_episode_steps", "autoreset"])
def test_setting_what_a_wrapped_batch_is_compiled_with_is_refused(name):
    with pytest.raises(jaxenvs.UsageError, match=f"compiled with its {name}"):
        setattr(wrappers.NormalizeReward(BACKENDS["native"](3)), name, 2)


def test_a_typo_in_derive_capabilities_is_not_taken_for_a_batch_without_any():
    class Misspelt(wrappers.Wrapper):
        def derive_capabilities(self, inner):
            return inner.with_other_reward(by="Misspelt")

    envs = Misspelt(BACKENDS["native"](3))
    for name in ("capabilities", "relabel_obstacle"):
        with pytest.raises(jaxenvs.UsageError, match="with_other_reward"):
            getattr(envs, name)


@pytest.mark.parametrize("wrap", [lambda envs: envs, wrappers.Wrapper], ids=["bare", "wrapped"])
def test_a_method_cannot_be_replaced_on_an_instance(wrap):
    envs = wrap(BACKENDS["native"](99))
    for name in ("reset", "reset_where", "step", "send", "recv"):
        with pytest.raises(jaxenvs.UsageError, match=f"Override {name} in a subclass"):
            setattr(envs, name, lambda *args: None)


def test_setting_an_inner_wrappers_attribute_on_an_outer_one_is_refused():
    inner = wrappers.NormalizeReward(Paying(BACKENDS["native"](3), lambda envs: 1))
    envs = wrappers.FrameStack(inner, 2)
    with pytest.raises(jaxenvs.UsageError, match=r"Paying inside.*Set envs.envs.envs.table"):
        envs.table = np.ones(1)
    with pytest.raises(jaxenvs.UsageError, match="NormalizeReward is compiled with its gamma"):
        envs.gamma = 0.5


def test_a_subclass_may_use_the_name_of_an_argument_or_a_field_from_the_start():
    class Own(wrappers.NormalizeReward):
        def __init__(self, envs):
            super().__init__(envs)
            self.gamma = self.limit = 1

    envs = Own(BACKENDS["native"](3))
    envs.gamma = envs.limit = 2
    assert (envs.gamma, envs.limit) == (2, 2)
    with pytest.raises(jaxenvs.UsageError, match="NormalizeReward is compiled with its clip"):
        envs.clip = 2


def test_an_ending_whose_restart_would_skip_a_change_of_obs_is_a_fault():
    class Shifted(wrappers.Wrapper):
        def step(self, state, actions, active=None):
            state, ts = super().step(state, actions, active)
            return state, ts.replace(obs=ts.obs + 100, terminated=ts.episode_length == 3)

    with pytest.raises(jaxenvs.FaultError, match="changes obs in step"):
        play(Shifted(BACKENDS["native"](99)))
