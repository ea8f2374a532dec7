"""The five classic control envs against gymnax, side by side.

Every contender scans the same random actions, drawn beforehand, with autoreset on, and keeps the
observations, the rewards and both flags. gymnax runs once for each kind of key.
"""

import statistics
import time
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
KEY_KINDS = ["threefry2x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"]
OURS, ROLLOUT, PEER = "jaxenvs", "jaxenvs rollout, all fields", "gymnax, threefry2x32 keys"


class Compiled:
    """A function with its arguments, and what compiling it cost."""

    def __init__(self, fn: Any, *args: Any) -> None:
        jax.block_until_ready(args)
        start = time.perf_counter()
        self._run, self._args = jax.jit(fn).lower(*args).compile(), args
        self.compile_seconds = time.perf_counter() - start
        memory = self._run.memory_analysis()
        sizes = (memory.argument_size_in_bytes, memory.output_size_in_bytes)
        self.peak_bytes = sum(sizes) + memory.temp_size_in_bytes

    def __call__(self) -> Any:
        return self._run(*self._args)


def random_actions(envs: jaxenvs.VecEnv, steps: int) -> Any:
    keys = jax.random.split(jax.random.key(1), steps)
    return jax.jit(jax.vmap(lambda key: jaxenvs.sample(envs.action_space, key)))(keys)


def ours(envs: jaxenvs.VecEnv, actions: Any) -> Compiled:
    def step(state: Any, action: Any) -> Any:
        state, ts = envs.step(state, action)
        return state, (ts.obs, ts.reward, ts.terminated, ts.truncated)

    state, _ = envs.reset(jax.random.key(0))
    return Compiled(lambda *args: jax.lax.scan(step, *args), state, actions)


def our_rollout(envs: jaxenvs.VecEnv, steps: int) -> Compiled:
    """What users pay: the actions are drawn in the loop, and every field is kept."""
    key, policy = jax.random.key(0), jaxenvs.random_policy(envs)
    return Compiled(lambda *args: jaxenvs.rollout(envs, policy, *args, steps), envs.reset(key), key)


def peer(env_id: str, actions: Any, key_kind: str = "threefry2x32") -> Compiled | None:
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
    return Compiled(lambda *args: jax.lax.scan(step, *args), state, inputs)


def headline(report: Report, num_envs: int, steps: int, repeats: int) -> None:
    gains: dict[str, list[Any]] = {"vs gymnax": [], "vs gymnax's fastest key": []}
    for env_id in IDS:
        envs = jaxenvs.make_vec(env_id, num_envs)
        actions = random_actions(envs, steps)
        own = ours(envs, actions)
        peers = {f"gymnax, {kind} keys": peer(env_id, actions, kind) for kind in KEY_KINDS}
        contenders = {OURS: own, ROLLOUT: our_rollout(envs, steps), **peers}
        rates = side_by_side(contenders, num_envs * steps, repeats)
        figures = dict(
            zip(gains, (ratio(rates, OURS, PEER), ratio(rates, OURS, *peers)), strict=True)
        )
        for name, gain in figures.items():
            gains[name].append(gain)
        figures["compile seconds"] = own.compile_seconds
        default = peers[PEER]
        figures["compile time vs gymnax"] = (
            default and own.compile_seconds / default.compile_seconds
        )
        report.add(f"{env_id}, {num_envs} envs", rates, **figures)
    means = {name: gymnax and statistics.geometric_mean(values) for name, values in gains.items()}
    report.add("Geometric mean", **means)


def other_size(report: Report, num_envs: int, steps: int, repeats: int) -> None:
    for env_id in IDS:
        envs = jaxenvs.make_vec(env_id, num_envs)
        actions = random_actions(envs, steps)
        contenders = {OURS: ours(envs, actions), PEER: peer(env_id, actions)}
        rates = side_by_side(contenders, num_envs * steps, repeats)
        report.add(f"{env_id}, {num_envs} envs", rates, **{"vs gymnax": ratio(rates, OURS, PEER)})


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--headline", action="store_true", help="4,096 envs only")
    args = parser.parse_args()
    report = Report(args.json)
    if args.quick:
        return other_size(report, num_envs=4, steps=2, repeats=1)
    headline(report, num_envs=4096, steps=256, repeats=7)
    for num_envs, steps in [] if args.headline else [(16, 256), (256, 256), (65_536, 32)]:
        other_size(report, num_envs, steps, repeats=7 if num_envs < 4096 else 3)
    return None


if __name__ == "__main__":
    main()
