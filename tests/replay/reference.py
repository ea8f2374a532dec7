"""A slow replay buffer in plain Python, and random streams of transitions for it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxenvs

COUNT, GAMMA = 3, 0.5


class Blank(jaxenvs.Env):
    """Only its spaces and its info are used."""

    depth: int = jaxenvs.static(1)

    @property
    def observation_space(self):
        return Box(-np.inf, np.inf, (self.depth, 2))

    @property
    def action_space(self):
        return Discrete(10**6)

    def reset(self, key):
        return 0, jaxenvs.TimeStep(jnp.zeros((self.depth, 2)), info={"id": 0, "other": 0.0})

    def step(self, state, action):
        return self.reset(None)


def random_stream(seed, steps, depth):
    """Episodes of any length, with pauses, faults, cuts, lives, gaps and stacks of every kind.

    Each transition's action is its id.
    """
    rng, rows = np.random.default_rng(seed), []

    def frame():  # Few values, so that frames are equal by chance too. -0.0 is not 0.0.
        return rng.choice(np.float32([0, -0.0, 1, 2, 3, 4, 5, 6]), (1, 2))

    def fresh():
        new = frame()
        kinds = np.zeros_like, np.copy, lambda _: frame()
        pad = kinds[rng.choice(3, p=[0.4, 0.4, 0.2])]
        return np.concatenate([*(pad(new) for _ in range(depth - 1)), new])

    for env in range(COUNT):
        pause, end = rng.choice([0, 0.3, 0.9]), rng.choice([0, 0.1, 0.4, 1])
        mishap = rng.choice([0, 0.1])
        obs, first, length = fresh(), True, 0
        for t in range(steps):
            valid = rng.random() >= pause
            terminated, truncated = valid & (rng.random(2) < [end, end / 4])
            next_obs = np.concatenate([obs[1:], frame()]) if rng.random() >= mishap else fresh()
            fault, id_ = int(rng.random() < mishap), 1 + t * COUNT + env
            length += valid
            rows.append((obs, first, id_, next_obs, terminated, truncated, valid, fault, length))
            if valid:
                is_life = terminated and rng.random() < 0.3
                first = terminated or truncated
                obs, length = (fresh(), 0) if first and not is_life else (next_obs, length)
            if rng.random() < mishap:  # A `restore`, or whole episodes that were never added.
                obs, first = fresh(), first or rng.random() < 0.5
            if rng.random() < mishap:  # Steps were left out or added twice, and look alike.
                length = max(length + rng.choice([-1, 1, 5]), 0)
            if rng.random() < mishap:  # Rounding.
                obs = obs * np.float32(1 + 2**-23)

    def stacked(column):
        return np.array(column).reshape(COUNT, steps, *np.shape(column[0])).swapaxes(0, 1)

    obs, first, ids, next_obs, terminated, truncated, valid, fault, length = map(
        stacked, zip(*rows, strict=True)
    )
    ids = ids.astype(np.int32)
    return jaxenvs.Transition(
        obs=obs,
        first=first,
        reset_info=jaxenvs.Info({"id": -ids * first}, {"id": first}),
        action=ids,
        next_obs=next_obs,
        reward=(ids % 7).astype(np.float32),
        terminated=terminated,
        truncated=truncated,
        info=jaxenvs.Info({"id": ids}, {"id": ids > 0}),
        valid=valid,
        episode_return=ids.astype(np.float32),
        episode_length=length.astype(np.int32),
        episode_done=terminated | truncated,
        fault=fault.astype(np.int32),
        aux={"memory": np.stack([ids, -ids], -1).astype(np.int16)},
    )


def same(one, other):
    return one.tobytes() == other.tobytes()


def advance(last, step):
    """The steps from one transition to another, or 0 if that starts in another place."""
    is_near = np.allclose(last.next_obs, step.obs, atol=0.01)
    return int(step.episode_length - last.episode_length) * is_near


@dataclasses.dataclass
class Row:
    step: jaxenvs.Transition
    run: int  # Rows share it if nothing ends or is cut between them.
    frames: int  # How many its env had stored, with its own.


class Reference:
    """Keeps everything, and works out what a ring of `slots` frames for each env still has."""

    def __init__(self, slots, depth):
        self.slots, self.depth = slots, depth
        self.rows, self.run = [[] for _ in range(COUNT)], [0] * COUNT

    def add(self, traj):
        leaves, structure = jax.tree.flatten(traj)
        for at in np.ndindex(traj.valid.shape):
            step, env = structure.unflatten([leaf[at] for leaf in leaves]), at[-1]
            rows = self.rows[env]
            follows = bool(rows) and same(rows[-1].step.next_obs, step.obs)
            if step.valid and not step.fault:
                self.run[env] += int(step.first or not rows or advance(rows[-1].step, step) != 1)
                frames = (rows[-1].frames if rows else 0) + self.cost(step, follows)
                rows.append(Row(step, self.run[env], frames))
            self.run[env] += int(step.fault or step.terminated or step.truncated)

    def cost(self, step, follows):
        earlier = step.obs[:-1]
        is_padded = same(earlier, np.zeros_like(earlier)) or same(earlier, step.obs[1:])
        of_obs = 0 if follows else 1 if is_padded else self.depth
        return of_obs + (1 if same(step.obs[1:], step.next_obs[:-1]) else self.depth)

    def live(self):
        """For each live row's id: that row and all the later ones of its env."""
        return {
            int(row.step.action): rows[at:]
            for rows in self.rows
            for at, row in enumerate(rows)
            if rows[-1].frames - row.frames < self.slots
        }

    def n_steps(self, rows, n):
        """The fields of the sample that starts with these rows."""
        steps = [row.step for row in rows[:n] if row.run == rows[0].run]
        first, last = steps[0], steps[-1]
        names = "obs", "first", "reset_info", "action", "aux"
        return last.replace(
            **{name: getattr(first, name) for name in names},
            reward=np.float32(sum(GAMMA**k * step.reward for k, step in enumerate(steps))),
        ), np.float32(0 if last.terminated else GAMMA ** len(steps))

    def observations(self, env):
        """One env's rows in the layout of `Steps`, as dicts."""
        rows, live, found = self.rows[env], self.live(), []
        kept = [at for at, row in enumerate(rows) if int(row.step.action) in live]

        def leaving(at, run):
            if at < len(rows) and rows[at].run == run:
                step = rows[at].step
                return {"action": step.action, "aux": step.aux, "is_last": False}
            return {
                "action": np.int32(0),
                "aux": {"memory": np.zeros(2, np.int16)},
                "is_last": True,
            }

        for at in kept:
            step, run = rows[at].step, rows[at].run
            is_edge = at == kept[0] and len(kept) == self.slots and not step.first
            if (not at or rows[at - 1].run != run) and not is_edge:
                start = {"obs": step.obs, "reward": np.float32(0), "info": step.reset_info}
                found.append(start | leaving(at, run) | {"is_first": True, "is_terminal": False})
            if at + 1 < len(rows) or self.run[env] != run:  # Or it waits for its action.
                end = {"obs": step.next_obs, "reward": step.reward, "info": step.info}
                end |= {"is_first": False, "is_terminal": step.terminated}
                found.append(end | leaving(at + 1, run))
        return found


def assert_rows(batch, expected):
    """`expected` has a transition and a discount for each row of `batch`."""
    wanted, discount = jax.tree.map(lambda *rows: np.stack(rows), *expected)
    for field in dataclasses.fields(wanted):
        pair = (jax.tree.leaves(getattr(one, field.name)) for one in (batch, wanted))
        for got, value in zip(*pair, strict=True):
            assert (got.dtype, got.shape) == (value.dtype, value.shape), field.name
            assert same(got, value), field.name
    assert same(batch.discount, discount)
