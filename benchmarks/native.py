"""The five classic control envs against gymnax, side by side.

A scan takes random actions that were drawn beforehand, with autoreset on, and keeps four fields:
the observations, the rewards and both flags. gymnax runs once for each kind of key. `rollout` also
draws its actions, and is called directly. On a GPU it also runs fused, inside `jit`.
"""

import functools
import statistics
import time
import timeit
from typing import Any

import jax
from harness import Report, arguments, ratio, side_by_side

import jaxenvs

try:
    import gymnax
except ImportError:
    gymnax = None

IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
# With "threefry4x32", one run of gymnax had not ended after nine minutes on a CPU.
OTHER_KEYS = ["philox2x32", "philox4x32", "rbg", "unsafe_rbg"]
OTHER_SIZES = [(1, 256, 101), (16, 256, 51), (256, 256, 15), (65_536, 32, 3)]
OURS, PEER = "jaxenvs", "gymnax, threefry2x32 keys"
UNSPLIT = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Compiled:
    """A function with its arguments, and what compiling it cost."""

    def __init__(self, fn: Any, *args: Any, **options: Any) -> None:
        jax.block_until_ready(args)
        start = time.perf_counter()
        self._run, self._args = jax.jit(fn).lower(*args).compile(options), args
        self.compile_seconds = time.perf_counter() - start
        memory = self._run.memory_analysis()
        sizes = (memory.argument_size_in_bytes, memory.output_size_in_bytes)
        self.peak_bytes = sum(sizes) + memory.temp_size_in_bytes

    def __call__(self) -> Any:
        return self._run(*self._args)


class Called:
    """A function that compiles in its first call, and what that cost."""

    def __init__(self, fn: Any, *args: Any) -> None:
        self._run = functools.partial(fn, *jax.block_until_ready(args))
        self.compile_seconds = timeit.timeit(self, number=1) - timeit.timeit(self, number=1)

    def __call__(self) -> Any:
        return jax.block_until_ready(self._run())


def four_fields(step: Any) -> Any:
    return step.obs, step.reward, step.terminated, step.truncated


def random_actions(envs: jaxenvs.VecEnv, steps: int) -> Any:
    keys = jax.random.split(jax.random.key(1), steps)
    return jax.jit(jax.vmap(lambda key: jaxenvs.sample(envs.action_space, key)))(keys)


def ours(envs: jaxenvs.VecEnv, actions: Any, **options: Any) -> Compiled:
    def step(state: Any, action: Any) -> Any:
        state, ts = envs.step(state, action)
        return state, four_fields(ts)

    state, _ = envs.reset(jax.random.key(0))
    return Compiled(lambda *args: jax.lax.scan(step, *args), state, actions, **options)


def rollouts(spec: jaxenvs.Spec, steps: int) -> dict[str, Any]:
    key, contenders = jax.random.key(0), {}
    for fields, keep in {"all fields": None, "four fields": four_fields}.items():
        envs = jaxenvs.make_vec(spec)  # A used batch has traced its step, and compiles sooner.
        policy = jaxenvs.random_policy(envs)
        run = functools.partial(jaxenvs.rollout, envs, policy, steps=steps, keep=keep)
        contenders[f"rollout, {fields}"] = Called(run, envs.reset(key), key)
        if jax.default_backend() == "gpu":
            fused = functools.partial(run, fused=True)
            contenders[f"fused rollout, {fields}"] = Compiled(fused, envs.reset(key), key)
    return contenders


def peer(
    env_id: str, actions: Any, key_kind: str = "threefry2x32", mesh: Any = None
) -> Compiled | None:
    if gymnax is None:
        return None
    env, params = gymnax.make(env_id)
    steps, num_envs = actions.shape[:2]
    key = jax.random.key(0, impl=key_kind)

    def step(state: Any, inputs: Any) -> Any:
        keys = jax.random.split(inputs[0], num_envs)
        obs, state, *kept, _ = jax.vmap(env.step, (0, 0, 0, None))(keys, state, inputs[1], params)
        return state, (obs, *kept)

    _, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, num_envs), params)
    inputs = jax.random.split(key, steps), actions
    if mesh is None:
        return Compiled(lambda *args: jax.lax.scan(step, *args), state, inputs)
    state = jax.device_put(state, jax.NamedSharding(mesh, jax.P(*mesh.axis_names)))
    return Compiled(lambda *args: jax.lax.scan(step, *args), state, inputs, **UNSPLIT)


def compare(
    report: Report, num_envs: int, steps: int, repeats: int, mesh: Any = None, kinds: Any = ()
) -> None:
    """Each env, and then the geometric means. `kinds` are further kinds of key for gymnax."""
    all_figures = []
    for env_id in IDS:
        envs = jaxenvs.make_vec(env_id, num_envs, mesh=mesh)
        actions = random_actions(envs, steps)
        peers = {PEER: peer(env_id, actions)}
        peers |= {f"gymnax, {kind} keys": peer(env_id, actions, kind) for kind in kinds}
        if envs.mesh is not None:
            actions = jax.device_put(actions, jax.NamedSharding(envs.mesh, jax.P(None, "envs")))
            peers["gymnax, sharded and unsplit too"] = peer(env_id, actions, mesh=envs.mesh)
        own = {OURS: ours(envs, actions, **UNSPLIT if mesh else {}), **rollouts(envs.spec, steps)}
        rates = side_by_side(own | peers, num_envs * steps, repeats)
        figures = {f"{name} vs gymnax": ratio(rates, name, PEER) for name in own}
        if len(peers) > 1:
            figures[f"{OURS} vs the fastest gymnax"] = ratio(rates, OURS, *peers)
        for name, contender in own.items():
            seconds = figures[f"{name}: compile seconds"] = contender.compile_seconds
            figures[f"{name}: compile time vs gymnax"] = gymnax and (
                seconds / peers[PEER].compile_seconds
            )
        report.add(f"{env_id}, {num_envs} envs", rates, **figures)
        all_figures.append(figures)
    means = {
        name: value and statistics.geometric_mean(figures[name] for figures in all_figures)
        for name, value in all_figures[0].items()
    }
    report.add(f"Geometric mean, {num_envs} envs", **means)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--headline", action="store_true", help="4,096 envs only")
    parser.add_argument("--mesh", action="store_true", help="over all local devices, and unsplit")
    args = parser.parse_args()
    report, mesh, devices = Report(args.json), "auto" if args.mesh else None, jax.device_count()
    if args.quick:
        compare(report, 4 * devices, steps=2, repeats=1, mesh=mesh)
    elif mesh:
        compare(report, 4096 // devices * devices, steps=256, repeats=15, mesh=mesh)
    else:
        compare(report, 4096, steps=256, repeats=15, kinds=OTHER_KEYS)
        for num_envs, steps, repeats in [] if args.headline else OTHER_SIZES:
            compare(report, num_envs, steps, repeats)


if __name__ == "__main__":
    main()
