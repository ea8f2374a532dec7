"""The runs that release 0.2 stored. Between them they hold every part that a state had."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxenvs
from jaxenvs import her, replay, wrappers
from tests.releases.runs import (
    NEXT_KEY,
    START_KEY,
    STEPS,
    DelayReward,
    drawn_leaves,
    gravity,
    make,
    released_leaves,
)

# After three steps the return is 2**24 in float32, and only its residue holds the half that is
# left at the end.
REWARDS = np.float32([2**24, 0.25, 0.25, 0, 0, -(2**23), -(2**23), 0, 0, 0, 0])


class Loan(jaxenvs.Env):
    """Pays `REWARDS`, times its scale."""

    scale: float = -1.0
    observation_space = property(lambda self: Box(0, 99, (1,)))
    action_space = property(lambda self: Discrete(3))

    def reset(self, key):
        return jnp.int32(0), jaxenvs.TimeStep(jnp.zeros(1), info={"word": "start"})

    def step(self, time, action):
        reward = self.scale * jnp.asarray(REWARDS)[time]
        return time + 1, jaxenvs.TimeStep(jnp.full(1, time + 1, jnp.float32), reward=reward)


class SharedLoan(jaxenvs.MultiAgentEnv):
    """Pays `REWARDS` from one agent to another. A third finishes early."""

    agents = ("borrower", "lender", "witness")
    observation_space = property(lambda self: Box(0, 99, (1,)))
    action_space = property(lambda self: Discrete(3))

    def reset(self, key):
        return jnp.int32(0), jaxenvs.TimeStep(jnp.zeros((3, 1)))

    def step(self, time, actions):
        return time + 1, jaxenvs.TimeStep(
            jnp.full((3, 1), time + 1, jnp.float32),
            reward=jnp.asarray(REWARDS)[time] * np.float32([1, -1, 0]),
            agent_terminated=(time == 1) & np.array([False, False, True]),
        )


class Lookalike(wrappers.Wrapper):
    """A user's wrapper, whose memory has the names of the library's own fields."""

    def init_memory(self, key, ts):
        word = jnp.int32(-1)
        return {"faults": word, "first": ts.first, "ledger": word, "episode": jnp.uint32(2**31)}

    def on_timestep(self, memory, ts):
        memory = memory | {"faults": memory["faults"] - 257}
        return memory, ts.replace(info={"memory": memory})


class NoFirstAction(wrappers.Wrapper):
    """A user's wrapper that narrows the mask."""

    def on_timestep(self, memory, ts):
        masks = {name: getattr(ts, name) for name in ("action_mask", "next_action_mask")}
        return memory, ts.replace(**{name: x.at[0].set(False) for name, x in masks.items()})


class Run:
    """A batch. Its checkpoint is a dict with `(state, ts)` under "envs"."""

    is_on_host = False

    def __init__(self, envs):
        self.envs = envs
        self.advance = jax.jit(self._advance)

    def start(self):
        return {"envs": self.envs.reset(START_KEY)}

    def midway(self):
        """What is stored."""
        return self.advance(self.start(), START_KEY)[0]

    def save(self, raw):
        return {"envs": self.envs.state_dict(*raw["envs"])}

    def load(self, saved):
        return {"envs": self.envs.load_state_dict(saved["envs"], restart_episodes=self.is_on_host)}

    def faults(self, raw):
        """The flags that each env has raised."""
        try:
            self.envs.raise_faults(raw["envs"][0])
        except jaxenvs.FaultError as error:
            return np.asarray(error.faults)
        return np.zeros(self.envs.num_envs, np.int32)

    def _advance(self, raw, key):
        """More steps, of which every other env sits out the first: the checkpoint, and numbers."""
        policy = jaxenvs.random_policy(self.envs)
        active = np.ones((STEPS, self.envs.num_envs), bool)
        active[0, ::2] = False

        def step(pair, given):
            pair = self.envs.step(pair[0], policy(given[0], pair[1]), given[1])
            return pair, released_leaves(pair[1])

        pair, shown = jax.lax.scan(step, tuple(raw["envs"]), (jax.random.split(key, STEPS), active))
        return {"envs": pair}, shown


class Faulty(Run):
    """The last step before the checkpoint gives env 1 a bad action."""

    def midway(self):
        actions = np.zeros(self.envs.action_space.shape, np.int32)
        actions[1] = 9
        state, ts = self.start()["envs"]
        for given in [0 * actions] * 3 + [actions]:
            state, ts = jax.jit(self.envs.step)(state, given)
        return {"envs": (state, ts)}


class Restored(Run):
    """Three envs have just been restored, from the episodes and with the fields of others."""

    def midway(self):
        return {"envs": self.swap(super().midway()["envs"][0])}

    def swap(self, state):
        snapshot = jaxenvs.take(self.envs.snapshot(state), [1, 0, 3, 2])
        return self.envs.restore(state, snapshot, np.array([True, True, True, False]))


class Stacked(Run):
    """Two runs under `vmap`."""

    def start(self):
        return {"envs": jax.vmap(self.envs.reset)(np.stack([START_KEY, NEXT_KEY]))}

    def _advance(self, raw, key):
        return jax.vmap(super()._advance)(raw, jax.random.split(key))


class StackedRestored(Stacked, Restored):
    def swap(self, state):
        return jax.vmap(super().swap)(state)


class OnHost(Run):
    is_on_host = True


class InFlight(OnHost):
    """Every env's step is in flight, and env 1 was sent an action that the mask forbids."""

    def midway(self):
        state, ts = self.start()["envs"]
        actions = ts.action_mask.argmax(-1).at[1].set(0)
        return {"envs": (jax.jit(self.envs.send)(state, actions, np.arange(4)), ts)}


class StackedOnHost(Stacked, OnHost):
    pass


class Buffered(Run):
    """A batch, and under "stored" a buffer that has wrapped round."""

    def __init__(self, envs, make_buffer):
        super().__init__(envs)
        self.buffer = make_buffer(envs)

    def start(self):
        return super().start() | {"stored": self.buffer.init()}

    def save(self, raw):
        return super().save(raw) | {"stored": self.buffer.state_dict(raw["stored"])}

    def load(self, saved):
        return super().load(saved) | {"stored": self.buffer.load_state_dict(saved["stored"])}

    def _advance(self, raw, key):
        policy = jaxenvs.random_policy(self.envs)
        pair, traj = jaxenvs.rollout(self.envs, policy, tuple(raw["envs"]), key, STEPS)
        stored = self.buffer.add(raw["stored"], traj)
        rows = self.buffer.sample(stored, key, 16)
        if isinstance(self.buffer, replay.Buffer):
            stored = self.buffer.update_priorities(stored, rows.index, 1 + rows.reward)
        return {"envs": pair, "stored": stored}, drawn_leaves(self.buffer, rows)


def loans(**options):
    return jaxenvs.make_vec(Loan(), 4, max_episode_steps=8, **options)


def shared_loans():
    return jaxenvs.make_vec(SharedLoan(), 2, max_episode_steps=8)


def versus(game, agent):
    return wrappers.Versus(game, jaxenvs.random_policy(game), agent)


def taxis(**options):
    return NoFirstAction(make("Taxi-v4", action_masks=True, is_rainy=True, **options))


def own_poles():
    per_env = {"length": [0.4, 0.5, 0.6, 1]}
    envs = make(per_env=per_env, randomize=gravity, reset_strategy="prefetch")
    return wrappers.StickyAction(envs, 0.5)


def wrapped():
    stats = wrappers.Moments(np.ones(3), np.full(3, 4.0), 9)
    envs = wrappers.NormalizeObservation(make("Pendulum-v1", action_repeat=2), stats)
    envs = wrappers.EndEpisode(DelayReward(envs), terminated=lambda ts: ts.next_obs[0] > -0.5)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.FrameStack(envs, 2)))


def not_finite(envs):
    return wrappers.TransformReward(envs, lambda reward: jnp.where(reward > 1, jnp.inf, reward))


def on_mesh():
    mesh = jax.make_mesh((2,), ("envs",), devices=jax.devices()[:2])
    return wrappers.NormalizeReward(loans(mesh=mesh, per_env={"scale": [1.0, -1.0, 2.0, -2.0]}))


def on_host(env="CartPole-v1", **options):
    options = {"backend": "gymnasium", "workers": 0, "max_episode_steps": 3} | options
    return wrappers.NormalizeObservation(jaxenvs.make_vec(env, 2, **options))


ATARI = {
    "frameskip": 3,
    "stack_num": 2,
    "img_height": 12,
    "img_width": 10,
    "grayscale": True,
    "maxpool": False,
    "repeat_action_probability": 0.1,
    "noop_max": 5,
    "use_fire_reset": True,
    "full_action_space": True,
    "continuous": False,
    "continuous_action_threshold": 0.4,
    "max_num_frames_per_episode": 1000,
    "reward_clipping": True,
    "episodic_life": True,
    "life_loss_info": True,
    "num_threads": 1,
}

RUNS = {
    "long_return": lambda: Faulty(Lookalike(not_finite(loans(per_env={"scale": [1.0, -1.0] * 2})))),
    "agents": lambda: Faulty(wrappers.NormalizeReward(shared_loans())),
    "versus_long_return": lambda: Faulty(versus(shared_loans(), 1)),
    "versus": lambda: Run(versus(jaxenvs.make_vec("ConnectFour-v0", 2, max_episode_steps=13), 1)),
    "agents_as_envs": lambda: Run(wrappers.AgentsAsEnvs(shared_loans())),
    "masks": lambda: Run(taxis(autoreset=False)),
    "restored": lambda: Restored(own_poles()),
    "mixed": lambda: Restored(
        jaxenvs.make_vec(
            [Loan(), Loan()], 2, max_episode_steps=8, per_env={"scale": [1, 2, 4, 8.0]}
        )
    ),
    "wrappers": lambda: Run(wrapped()),
    "stacked": lambda: StackedRestored(loans(per_env={"scale": [1.0, -1.0, 2.0, -2.0]})),
    "mesh": lambda: Restored(on_mesh()),
    "replay": lambda: Buffered(
        wrappers.FrameStack(make("FrozenLake-v1"), 2),
        lambda envs: replay.Buffer(envs, 24, n_step=2, alpha=0.6, info_keys=["prob"]),
    ),
    "her": lambda: Buffered(make("BitFlip-v0", n_bits=4), lambda envs: her.Buffer(envs, 24)),
    "gymnasium": lambda: OnHost(on_host(sutton_barto_reward=True)),
    "host_mixed": lambda: OnHost(on_host(["CartPole-v1"] * 2, backend=["jax", "gymnasium"])),
    "host_runs": lambda: StackedOnHost(on_host(runs=2)),
    "in_flight": lambda: InFlight(wrappers.NormalizeReward(taxis(backend="gymnasium", workers=0))),
    "atari": lambda: OnHost(
        wrappers.NormalizeReward(jaxenvs.make_vec("ALE/Breakout-v5", 2, **ATARI))
    ),
}

SPECS = {
    "native": lambda: make(
        "Taxi-v4", action_masks=True, autoreset=False, reset_strategy="select", is_rainy=True
    ),
    "mixed": lambda: jaxenvs.make_vec(
        ["Pendulum-v1", "MountainCarContinuous-v0"], [1, 2], env_kwargs=[{"g": 9.0}, {}]
    ),
    "gymnasium": lambda: jaxenvs.make_vec(
        gymnasium.spec("CartPole-v1"),
        2,
        backend="gymnasium",
        workers=0,
        on_error="restart",
        probe_steps=3,
        reset_options={"low": 0.01, "high": 0.02},
    ),
    "runs": lambda: on_host(runs=2).envs,
    "atari": lambda: jaxenvs.make_vec("ALE/Breakout-v5", 1, **ATARI),
}

DATASETS = {
    "native-v0": ({"env": "Taxi-v4", "is_rainy": True}, "hdf5"),
    "host-v0": ({"env": "CartPole-v1", "backend": "gymnasium", "workers": 0}, "arrow"),
}


@functools.cache
def run_of(name):
    return RUNS[name]()


def records():
    """What users keep in their own trees, but for states."""
    run = run_of("restored")
    game = run_of("versus").envs.envs
    goals = make("BitFlip-v0", n_bits=4)
    options = {"metrics": lambda ts: {"steps": ts.valid}, "progress": False}

    def trajectory(envs):
        policy = jaxenvs.random_policy(envs)
        return jaxenvs.rollout(envs, policy, envs.reset(START_KEY), NEXT_KEY, 3)[1]

    return {
        "snapshot": run.envs.snapshot(run.midway()["envs"][0]),
        "trajectory": trajectory(goals),
        "trajectory_of_agents": trajectory(game),
        "evaluation": jaxenvs.evaluate(goals, jaxenvs.random_policy(goals), NEXT_KEY, 4, **options),
    }
