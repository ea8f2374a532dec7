"""Replay against flashbax, cpprb and Stable-Baselines3, on the same transitions.

jaxenvs and flashbax run in a compiled loop that writes out every field of each batch. The other two
are called from Python, and their batches stay in NumPy or on torch's CPU.
"""

import ctypes
import functools
import importlib
import importlib.util
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from harness import Report, arguments, ratio, run_cases, side_by_side

import jaxenvs
from jaxenvs import replay, wrappers

NUM_ENVS, ALPHA, BETA = 16, 0.6, 0.4
OURS, FLASHBAX, CPPRB, SB3 = "jaxenvs", "flashbax", "cpprb", "Stable-Baselines3"
KEY = jax.random.key(0)


def peer(name):
    return importlib.util.find_spec(name) and importlib.import_module(name)


def compiled(turn, state, count):
    """Calls of `count` turns of `turn(state, key) -> (state, batch)`, with the state in place."""

    @functools.partial(jax.jit, donate_argnums=0)
    def loop(state, key):
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(turn, state, key)[1])
        keys = jax.random.split(key, count)
        return jax.lax.scan(lambda last, key: (turn(last[0], key), None), (state, blank), keys)[0]

    seeds = iter(range(2**31))

    def run():
        nonlocal state
        state, batch = loop(state, jax.random.key(next(seeds)))
        return state, batch

    return run


def repeated(turn, count):
    def run():
        for _ in range(count):
            turn()

    return run


def fill(add, state, chunk, times):
    add = jax.jit(add, donate_argnums=0)
    for _ in range(times):
        state = add(state, chunk)
    return state


def errors(size):
    """Stand-ins for TD errors, the same for every side."""
    return np.random.default_rng(0).exponential(size=size).astype(np.float32) + 1e-3


def ours(envs, traj, capacity, size, count, alpha=0, n_step=1, stats=None):
    buffer = replay.Buffer(envs, capacity, alpha=alpha, n_step=n_step)
    priorities = errors(size)

    def turn(stored, key):
        # As in training, the statistics differ in each turn.
        now = jax.tree.map(lambda x: x + 1e-12 * jax.random.key_data(key)[0].astype(float), stats)
        batch = buffer.sample(stored, key, size, BETA, stats=now)
        return buffer.update_priorities(stored, batch.index, priorities), batch

    stored = fill(buffer.add, buffer.init(), traj, -(-capacity // traj.valid.size))
    return compiled(turn, stored, count), buffer.nbytes


def flashbax(envs, traj, capacity, size, count, alpha=0):
    """Its flat buffer takes the next row as `next_obs`, which is wrong where an episode ended."""
    if not (library := peer("flashbax")):
        return None, None
    options = {"add_sequences": True, "add_batch_size": NUM_ENVS}
    if alpha:
        options |= {"priority_exponent": alpha, "device": jax.default_backend()}
    make = library.make_prioritised_flat_buffer if alpha else library.make_flat_buffer
    buffer, priorities = make(capacity, NUM_ENVS, size, **options), errors(size)
    chunk = {name: getattr(traj, name) for name in ("obs", "action", "reward", "terminated")}
    state = jax.jit(buffer.init)(jax.tree.map(lambda leaf: leaf[0, 0], chunk))
    chunk = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), chunk)

    def turn(state, key):
        batch = buffer.sample(state, key)
        if not alpha:
            return state, batch
        weight = batch.probabilities**-BETA
        return buffer.set_priorities(state, batch.indices, priorities), (
            batch,
            weight / weight.max(),
        )

    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    state = fill(buffer.add, state, chunk, -(-capacity // traj.valid.size))
    return compiled(turn, state, count), nbytes


def cpprb(envs, traj, capacity, size, count, alpha=0):
    """It keeps each observation once, and of a stack, whose axis it wants last, each frame once."""
    if not (library := peer("cpprb")):
        return None, None
    is_stack = envs.capabilities.stacked_frames > 1
    fields = {"obs": traj.obs, "act": traj.action, "rew": traj.reward, "done": traj.terminated}
    fields = jax.device_get(fields | {"next_obs": traj.next_obs})
    if is_stack:
        fields |= {name: np.moveaxis(fields[name], 2, -1) for name in ("obs", "next_obs")}
    layout = {k: {"shape": v.shape[2:] or 1, "dtype": v.dtype} for k, v in fields.items()}
    del layout["next_obs"]
    options = {"next_of": "obs"} | ({"stack_compress": "obs"} if is_stack else {})
    if alpha:
        buffer = library.PrioritizedReplayBuffer(capacity, layout, alpha=alpha, **options)
    else:
        buffer = library.ReplayBuffer(capacity, layout, **options)
    for column in range(-(-capacity // len(traj.valid))):
        buffer.add(**{name: values[:, column % NUM_ENVS] for name, values in fields.items()})
        buffer.on_episode_end()
    priorities = errors(size)

    def turn():
        if alpha:
            buffer.update_priorities(buffer.sample(size, beta=BETA)["indexes"], priorities)
        else:
            buffer.sample(size)

    return repeated(turn, count), None


def stable_baselines3(envs, traj, capacity, size, count, alpha=0):
    """It has no priorities, so it always draws uniformly."""
    if not (library := peer("stable_baselines3")):
        return None, None
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = library.common.buffers.ReplayBuffer(capacity, *spaces, "cpu", n_envs=NUM_ENVS)
    fields = jax.device_get((traj.obs, traj.next_obs, traj.action, traj.reward, traj.terminated))
    for index in range(capacity // NUM_ENVS):
        buffer.add(*(values[index % len(values)] for values in fields), [{}] * NUM_ENVS)
    nbytes = sum(one.nbytes for one in vars(buffer).values() if isinstance(one, np.ndarray))
    return repeated(lambda: buffer.sample(size), count), nbytes


def against_peers(report, what, envs, traj, capacity, size, count, repeats):
    makers = {OURS: ours, FLASHBAX: flashbax, CPPRB: cpprb, SB3: stable_baselines3}
    for alpha, kind in ((0, "uniform"), (ALPHA, "by priority, with an update")):
        made = {
            name: make(envs, traj, capacity, size, count, alpha) for name, make in makers.items()
        }
        rates = side_by_side({name: run for name, (run, _) in made.items()}, count * size, repeats)
        report.add(
            f"{what}: rows drawn from {capacity:,}, batch {size}, {kind}",
            rates,
            **{f"over {name}": ratio(rates, OURS, name) for name in makers if name != OURS},
            bytes_a_row={name: round(one[1] / capacity) for name, one in made.items() if one[1]},
        )
        del made


def by_capacity(report, envs, traj, capacities, size, count, repeats):
    def adder(capacity):
        buffer = replay.Buffer(envs, capacity, alpha=ALPHA)

        def turn(stored, key):
            return buffer.add(stored, traj[jax.random.randint(key, (), 0, len(traj.valid))]), None

        return compiled(turn, buffer.init(), count)

    def sampler(capacity, n_step=1):
        return ours(envs, traj, capacity, size, count, ALPHA, n_step)[0]

    for what, make in (("Adds of one step", adder), ("Draws by priority, with an update", sampler)):
        contenders = {f"capacity {capacity:,}": make(capacity) for capacity in capacities}
        rates = side_by_side(contenders, count, repeats)
        report.add(f"{what}, by capacity", rates, cost_ratio=ratio(rates, *contenders))
    contenders = {f"n_step={n_step}": sampler(capacities[-1], n_step) for n_step in (1, 3)}
    rates = side_by_side(contenders, count, repeats)
    report.add("Draws by priority, by n_step", rates, cost_ratio=ratio(rates, *contenders))


def scaled_draws(report, envs, traj, capacity, size, count, repeats):
    """The same rows from a buffer under both normalisers, which scales each draw."""
    learning = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
    stats = wrappers.Statistics(
        *(wrappers.Moments(x.mean((0, 1)), x.var((0, 1)), 1.0) for x in (traj.obs, traj.reward))
    )
    raw = traj.replace(raw_obs=traj.obs, next_raw_obs=traj.next_obs, raw_reward=traj.reward)
    for alpha, n_step, kind in ((0, 1, "uniform"), (ALPHA, 3, "by priority, of 3 steps")):
        options = capacity, size, count, alpha, n_step
        contenders = {
            "scaled": ours(learning, raw, *options, stats=stats)[0],
            "plain": ours(envs, traj, *options)[0],
        }
        rates = side_by_side(contenders, count * size, repeats)
        report.add(f"Hopper: scaled draws, {kind}", rates, ratio=ratio(rates, *contenders))


def world_model_draws(report, envs, traj, capacity, count, repeats, length):
    """Sequences of observations with a latent of 512 numbers, against the same from transitions."""
    buffer = replay.Buffer(envs, capacity, aux_example=jnp.zeros(512))
    traj = traj.replace(aux=jnp.ones((*traj.valid.shape, 512)))

    def draw(stored, key):
        return stored, buffer.sample_steps(stored, key, 16, length)

    def update(stored, key):
        steps = draw(stored, key)[1]
        return buffer.update_aux(stored, steps.index, steps.aux / 2), steps

    def convert(stored, key):
        chunk = buffer.sample_sequences(stored, key, 16, length)
        return stored, (replay.as_steps(chunk), chunk.aux)

    turns = {"sample_steps": draw, "with update_aux": update, "as_steps of sequences": convert}
    times = -(-capacity // traj.valid.size)
    contenders = {
        name: compiled(turn, fill(buffer.add, buffer.init(), traj, times), count)
        for name, turn in turns.items()
    }
    rates = side_by_side(contenders, count * 16 * length, repeats)
    over = ratio(rates, "sample_steps", "as_steps of sequences")
    report.add(f"Hopper: 16 sequences of {length} observations", rates, over_as_steps=over)


def cost_of(fn):
    """The result and seconds of one call, compiling included, and the most memory that it added."""
    if sys.platform == "linux":  # Or memory that was freed earlier would serve unseen.
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return result, round(seconds, 2), max(peak, process.memory_info().rss) - before


def size_of(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def offline_rows(report, envs, traj, rows):
    """A dataset of the random policy's episodes, repeated."""
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    columns = (np.concatenate(np.swapaxes(getattr(traj, name), 0, 1)) for name in names)
    arrays = [np.resize(column, (rows, *column.shape[1:])) for column in columns]
    data, seconds, _ = cost_of(lambda: jaxenvs.Transition.from_arrays(*arrays))
    report.add(f"Hopper: from_arrays of {rows:,} rows", {}, seconds=seconds)
    buffer = replay.Buffer(envs, rows + rows // 8)
    stored = jax.block_until_ready(buffer.init())
    for what, fn in (
        ("extend", lambda: (buffer, buffer.extend(stored, data))),
        ("from_data", lambda: replay.Buffer.from_data(data)),
    ):
        (filled, state), seconds, added = cost_of(fn)
        assert filled.size(state) == rows
        over_data = round(added / size_of(data), 2)
        report.add(
            f"Hopper: {what} of {rows:,} rows", {}, seconds=seconds, memory_over_data=over_data
        )


def checkpoints(report, envs, traj, capacity):
    buffer = replay.Buffer(envs, capacity, alpha=ALPHA)
    stored, added = buffer.init(), 0
    for share in (0.05, 0.45, 0.7, 1.1):
        times = max(round(share * capacity / traj.valid.size), 1) - added
        stored, added = jax.block_until_ready(fill(buffer.add, stored, traj, times)), added + times
        saved, seconds, extra = cost_of(lambda stored=stored: buffer.state_dict(stored))
        rows = int(buffer.size(stored))
        report.add(
            f"Pong: a checkpoint of {rows:,} rows in {capacity:,}",
            {},
            seconds=seconds,
            size_over_rows=round(size_of(saved) / (rows * buffer.nbytes / capacity), 3),
            memory_over_buffer=round(extra / buffer.nbytes, 3),
        )
        del saved
    saved, other = buffer.state_dict(stored), replay.Buffer(envs, 2 * capacity, alpha=ALPHA)
    for what, loader in (("the same capacity", buffer), ("twice the capacity", other)):
        seconds = cost_of(functools.partial(loader.load_state_dict, saved))[1]
        report.add(f"Pong: loading {rows:,} rows at {what}", {}, seconds=seconds)


def played(env_id, steps):
    with jaxenvs.make_vec(env_id, NUM_ENVS) as envs:
        _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(KEY), KEY, steps)
    return envs, traj


def main():
    parser = arguments(__doc__)
    parser.add_argument("cases", nargs="*", help="by default all")
    args = parser.parse_args()
    report = Report(args.json)
    # The peers keep whole stacks, so a million of Atari's rows would not fit.
    steps, small, large, frames = (8, 320, 640, 320) if args.quick else (250, 10**4, 10**6, 10**5)
    count, repeats = (2, 1) if args.quick else (300, 15)
    vectors = functools.cache(lambda: played("Hopper-v5", steps))
    games = functools.cache(lambda: played("ALE/Pong-v5", steps))
    cases = {
        "offline": lambda: offline_rows(report, *vectors(), large),  # First, for fresh memory.
        "vectors": lambda: against_peers(report, "Hopper", *vectors(), large, 256, count, repeats),
        "capacity": lambda: by_capacity(report, *vectors(), (small, large), 256, count, repeats),
        "scaled": lambda: scaled_draws(report, *vectors(), large, 256, count, repeats),
        "steps": lambda: world_model_draws(
            report, *vectors(), frames, count // 2, repeats, 4 if args.quick else 64
        ),
        "atari": lambda: against_peers(report, "Pong", *games(), frames, 32, count // 2, repeats),
        "checkpoints": lambda: checkpoints(report, *games(), frames),
    }
    run_cases(cases, args.cases)


if __name__ == "__main__":
    main()
