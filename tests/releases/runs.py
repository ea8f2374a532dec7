"""The runs whose checkpoints are kept as fixtures. All but `save` and `load` run on release 0.1."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxenvs
from jaxenvs import her, wrappers

STEPS = 5
START_KEY, NEXT_KEY = np.uint32([0, 1]), np.uint32([0, 2])


class DelayReward(wrappers.Wrapper):
    """A user's wrapper, with a memory and both hooks."""

    def init_memory(self, key, ts):
        return {"owed": jnp.float32(0), "actions": jnp.int32(0)}

    def on_action(self, memory, action):
        return memory | {"actions": memory["actions"] + 1}, action

    def on_timestep(self, memory, ts):
        owed = memory["owed"] + ts.reward * memory["actions"].astype(jnp.float32)
        memory = memory | {"owed": jnp.where(ts.first, 0, owed)}
        return memory, ts.replace(reward=jnp.where(ts.done, owed, 0))


def released_leaves(rows, later=("raw_obs", "next_raw_obs", "raw_reward")):
    """Those of the fields that the releases had."""
    return [x for path, x in jax.tree.leaves_with_path(rows) if path[0].name not in later]


def drawn_leaves(buffer, rows):
    return released_leaves(rows, ("discount", "weight") if isinstance(buffer, her.Buffer) else ())


def make(env="CartPole-v1", **options):
    return jaxenvs.make_vec(env, 4, max_episode_steps=3, **options)


def pendulum(wrapper, *arguments, **options):
    return lambda: wrapper(make("Pendulum-v1"), *arguments, **options)


def gravity(key):
    return {"gravity": jax.random.uniform(key, (), jnp.float32, 5, 15)}


def every_wrapper(**options):
    envs = wrappers.StickyAction(wrappers.StickyAction(make("Pendulum-v1", **options), 0.5), 0.5)
    envs = wrappers.ClipAction(wrappers.RescaleAction(DelayReward(envs)))
    envs = wrappers.TransformObservation(envs, lambda obs: {"b": obs, "a": obs * obs})
    envs = wrappers.NormalizeObservation(wrappers.FlattenObservation(wrappers.FrameStack(envs, 2)))
    return wrappers.NormalizeReward(wrappers.TransformReward(envs, jnp.sign))


BATCHES = {
    "plain": make,
    "select": functools.partial(make, reset_strategy="select"),
    "prefetch": functools.partial(make, reset_strategy="prefetch"),
    "gather": functools.partial(make, reset_strategy="gather"),
    "randomize": functools.partial(make, randomize=gravity, per_env={"length": [0.4, 0.5, 0.6, 1]}),
    "no_autoreset": lambda: wrappers.StickyAction(make(autoreset=False)),
    "keys_and_infos": functools.partial(make, "Taxi-v4", is_rainy=True),
    "mixed": lambda: wrappers.NormalizeObservation(make(["CartPole-v1", "MountainCar-v0"])),
    "ClipAction": pendulum(wrappers.ClipAction),
    "RescaleAction": pendulum(wrappers.RescaleAction),
    "StickyAction": pendulum(wrappers.StickyAction, 0.5),
    "FlattenObservation": lambda: wrappers.FlattenObservation(make("PointReach-v0")),
    "FrameStack": pendulum(wrappers.FrameStack, 3),
    "NormalizeObservation": pendulum(wrappers.NormalizeObservation),
    "frozen": pendulum(
        wrappers.NormalizeObservation, wrappers.Moments(np.ones(3), np.full(3, 4.0), 9)
    ),
    "NormalizeReward": pendulum(wrappers.NormalizeReward),
    "TransformObservation": pendulum(wrappers.TransformObservation, lambda obs: 2 * obs),
    "TransformReward": pendulum(wrappers.TransformReward, jnp.sign),
    "DelayReward": pendulum(DelayReward),
    "every_wrapper": every_wrapper,
}


class Run:
    """A batch, whose checkpoint is `(state, ts)`."""

    def __init__(self, envs):
        self.envs = envs
        self.advance = jax.jit(self._advance)

    def start(self):
        return self.envs.reset(START_KEY)

    def save(self, saved):
        return {"envs": self.envs.state_dict(*saved[:2])}

    def load(self, saved):
        return self.envs.load_state_dict(saved["envs"])

    def _advance(self, saved, key):
        """More steps: what to save, and the numbers that the run showed."""
        saved, traj = jaxenvs.rollout(
            self.envs, jaxenvs.random_policy(self.envs), saved, key, STEPS
        )
        return saved, released_leaves(traj)


class HindsightRun(Run):
    """A goal env and a buffer that has wrapped round. Its checkpoint is `(state, ts, stored)`."""

    def __init__(self, **options):
        super().__init__(make("BitFlip-v0", n_bits=4, **options))
        self.buffer = her.Buffer(self.envs, capacity=32)

    def start(self):
        return *super().start(), self.buffer.init()

    def save(self, saved):
        return super().save(saved) | {"buffer": self.buffer.state_dict(saved[2])}

    def load(self, saved):
        return *super().load(saved), self.buffer.load_state_dict(saved["buffer"])

    def _advance(self, saved, key):
        policy = jaxenvs.random_policy(self.envs)
        end, traj = jaxenvs.rollout(self.envs, policy, tuple(saved[:2]), key, STEPS)
        stored = self.buffer.add(saved[2], traj)
        return (*end, stored), drawn_leaves(self.buffer, self.buffer.sample(stored, key, 16))


NAMES = [*BATCHES, "her"]


@functools.cache
def run_of(name):
    return HindsightRun() if name == "her" else Run(BATCHES[name]())
