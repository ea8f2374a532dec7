"""What launches.py compiles for one H100 and for two, to show that XLA's GPU compiler takes it."""

import contextlib
import functools
import importlib
import io
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import h100
import jax
import jax.numpy as jnp

import jaxenvs
from jaxenvs import her, replay, wrappers
from jaxenvs.adapters.host import pinned
from jaxenvs.fused.launch import cuda
from jaxenvs.numerics import jaxprs

KEY, ENVS, STEPS = jax.random.key(0), 64, 8
_FOLDER = Path(__file__).parents[1] / "examples"
# What an example runs before its first loop runs on the CPU, so these keep that short.
_FLAGS = {
    "atari_multigame": "--envs-per-game 1 --rollout-steps 2 --minibatches 1 --width 2",
    "offline": "--episodes 2 --offline 2",
}

Make = Callable[..., jaxenvs.VecEnv]  # `make_vec`, less its size and its mesh.


def play(envs: jaxenvs.VecEnv, key: jax.Array, **options: Any) -> Any:
    policy = jaxenvs.random_policy(envs)
    return jaxenvs.rollout(envs, policy, envs.reset(key), key, STEPS, **options)


def trajectory(envs: jaxenvs.VecEnv) -> jaxenvs.Transition:
    return jax.eval_shape(functools.partial(play, envs), KEY)[1]


def stepped(envs: jaxenvs.VecEnv) -> tuple[Any, ...]:
    """A step, which holds the env's reset too, and its arguments."""
    state, ts = jax.eval_shape(envs.reset, KEY)
    return envs.step, state, jax.eval_shape(jaxenvs.random_policy(envs), KEY, ts)


def single_agent_wrappers(make: Make) -> jaxenvs.VecEnv:
    envs = wrappers.ClipAction(wrappers.RescaleAction(wrappers.StickyAction(make("Pendulum-v1"))))
    envs = wrappers.EndEpisode(envs, truncated=lambda ts: ts.episode_length >= 7)
    envs = wrappers.FlattenObservation(wrappers.FrameStack(wrappers.PreviousStep(envs), 2))
    envs = wrappers.TransformReward(wrappers.TransformObservation(envs, jnp.tanh), jnp.tanh)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))


def versus(make: Make) -> jaxenvs.VecEnv:
    game = make("ConnectFour-v0")
    return wrappers.Versus(game, jaxenvs.random_policy(game))


def replayed(envs: jaxenvs.VecEnv) -> tuple[Any, ...]:
    buffer = replay.Buffer(envs, 4096, n_step=3, alpha=0.6, aux_example=0.0)

    def run(traj: jaxenvs.Transition, key: jax.Array) -> Any:
        stored = buffer.add(buffer.init(), traj.replace(aux=traj.reward))
        steps = buffer.sample_steps(stored, key, 32, 4)
        stored = buffer.update_aux(stored, steps.index, steps.reward)
        batch = buffer.sample(stored, key, 32)
        sequences = buffer.sample_sequences(stored, key, 32, 4)
        return buffer.update_priorities(stored, batch.index, batch.reward), batch, sequences

    return run, trajectory(envs), KEY


def relabeled(envs: jaxenvs.VecEnv) -> tuple[Any, ...]:
    buffer = her.Buffer(envs, 4096)

    def run(traj: jaxenvs.Transition, key: jax.Array) -> Any:
        return buffer.sample(buffer.add(buffer.init(), traj), key, 32)

    return run, trajectory(envs), KEY


def on_mesh(build: Callable[[Make], jaxenvs.VecEnv], use: Callable[..., Any], gpus: int) -> None:
    """A batch that is spread over the GPUs."""
    mesh = h100.mesh(gpus) if gpus > 1 else None
    envs = build(functools.partial(jaxenvs.make_vec, num_envs=ENVS, mesh=mesh))
    h100.compile_text(*use(envs), gpus=gpus)


def fused(gpus: int) -> None:
    """NVRTC compiles the kernel, and XLA the program that launches it on each GPU."""
    envs, keys = jaxenvs.make_vec("CartPole-v1", ENVS), jax.random.split(KEY, gpus)
    run = jax.vmap(functools.partial(play, envs, fused=True))
    run = jax.shard_map(run, mesh=h100.mesh(gpus), in_specs=jax.P("envs"), out_specs=jax.P("envs"))
    with mock.patch.object(cuda, "launcher") as launcher:
        h100.compile_text(run, keys, gpus=gpus)
    cuda.compile_for(launcher.call_args.args[0], "sm_90")


def on_host(driver: object, gpus: int) -> None:
    """A host batch's callback: through pinned memory if there is a driver, or else portable."""
    finding = mock.patch.object(pinned, "find_driver", return_value=driver)
    with finding, jaxenvs.make_vec("CartPole-v1", 4, backend="gymnasium", workers=0) as envs:
        h100.compile_text(functools.partial(play, envs), KEY, gpus=gpus)


class _CompiledError(Exception):
    """Ends an example, since nothing can run what was compiled."""


def example(name: str) -> None:
    """Run an example up to the first loop that it jits, which is its training, and compile that."""

    def jit(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            equations = jaxprs.within(jitted.trace(*args).jaxpr.eqns)
            if any("episode_stats" in str(one.source_info.name_stack) for one in equations):
                h100.compile_text(fn, *args, gpus=gpus, **options)
                raise _CompiledError
            return jitted(*args)

        jitted = jax.jit(fn, **options)
        return call

    gpus = 2 if name == "ppo_distributed" else 1
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "path", [str(_FOLDER), *sys.path]))
        stack.enter_context(mock.patch.object(sys, "argv", [name, *_FLAGS.get(name, "").split()]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        script = importlib.import_module(name)
        own = vars(jax) | {"jit": jit, "devices": lambda: h100.devices(gpus)}
        stack.enter_context(mock.patch.object(script, "jax", types.SimpleNamespace(**own)))
        try:
            script.main()
        except _CompiledError:
            return
    raise RuntimeError(f"{name}.py has jitted no loop over a batch.")


def _made(env_id: str) -> Callable[[Make], jaxenvs.VecEnv]:
    return lambda make: make(env_id)


_NATIVE = [*jaxenvs.registered_ids(), "mujoco/Hopper-v5"]
_BATCHES = {
    **{env_id: (_made(env_id), stepped) for env_id in _NATIVE},
    "the wrappers for one agent": (single_agent_wrappers, stepped),
    "Versus": (versus, stepped),
    "AgentsAsEnvs": (lambda make: wrappers.AgentsAsEnvs(make("SimpleSpread-v0")), stepped),
    "replay.Buffer": (_made("CartPole-v1"), replayed),
    "her.Buffer": (_made("PointReach-v0"), relabeled),
}
_PATHS = {
    **{name: functools.partial(on_mesh, *batch) for name, batch in _BATCHES.items()},
    "fused=True": fused,
    "a host env, pinned": functools.partial(on_host, object()),
    "a host env, portable": functools.partial(on_host, None),
}
PROGRAMS = {
    f"{name}, on {words}": functools.partial(compile_for, gpus)
    for name, compile_for in _PATHS.items()
    for gpus, words in ((1, "one GPU"), (2, "two GPUs"))
}
EXAMPLES = {
    f"examples/{path.name}": functools.partial(example, path.stem)
    for path in sorted(_FOLDER.glob("*.py"))
    if path.stem != "gallery"  # It draws single envs, and has no batch.
}
