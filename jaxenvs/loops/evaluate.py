"""`evaluate`: a fixed number of whole episodes, with no bias towards short ones."""

import dataclasses
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Int32, PRNGKeyArray, PyTree, Shaped
from tqdm import tqdm

from jaxenvs.core import faults, memory, trees
from jaxenvs.core.errors import UsageError, whole_number
from jaxenvs.core.info import bundles
from jaxenvs.core.keys import as_key
from jaxenvs.core.timestep import VecTimeStep
from jaxenvs.core.vec_env import VecEnv, jit_for
from jaxenvs.loops import policies
from jaxenvs.loops.evaluation import Evaluation, quotas
from jaxenvs.loops.video_recorder import VideoRecorder
from jaxenvs.numerics import placement, varying
from jaxenvs.render.video import check_fps, check_video_path, save_video
from jaxenvs.vector import reset_order

_SECONDS_BETWEEN_UPDATES = 0.2
_EPISODE_BYTES = 64  # Its results, and the tables that put them in order.


@dataclasses.dataclass(frozen=True)
class _Plan:
    episodes: int
    max_steps: int | None
    has_aux: bool


class _Run(struct.PyTreeNode):
    state: PyTree
    ts: VecTimeStep
    carry: tuple[PyTree, ...]
    key: PRNGKeyArray
    finished: Int32[Array, " envs"]  # A count of episodes.
    records: tuple[Shaped[Array, "envs largest_quota"], ...]  # Returns, lengths and cuts.
    faults: Int32[Array, " envs"]


def evaluate(
    envs: VecEnv,
    policy: policies.Policy,
    key: PRNGKeyArray,
    episodes: int = 100,
    *,
    carry: PyTree[ArrayLike] | None = None,
    has_aux: bool = False,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    fps: float = 30,
    progress: bool = True,
) -> Evaluation:
    """Reset the batch and run exactly `episodes` episodes.

    They are split evenly over the tasks and then over each task's envs, and an env that has
    finished is paused. Taking the first episodes to finish would favour the short ones.

    Args:
        envs: the batch. For a host batch this ends any earlier state.
        policy: as for `rollout`.
        key: seeds the envs and the policy.
        episodes: the total over all tasks.
        carry: the first carry of a recurrent policy.
        has_aux: the policy returns one more value, last, which is dropped.
        max_steps: cut an episode that reaches this length. Needed where there is no time limit.
        video: a .gif or .mp4 path, for the first episode of up to 9 envs (at most 1,000 frames,
            and 1 GB of pictures).
        fps: the video's steps a second.
        progress: show a progress bar, when called directly.

    Raises:
        FaultError: when called directly, if this run had faults other than restarts. What it
            would have returned is in `error.result`.

    Examples:
        >>> import jaxenvs
        >>> envs = jaxenvs.make_vec("MountainCar-v0", 2, max_episode_steps=5)
        >>> policy = jaxenvs.random_policy(envs)
        >>> evaluate(envs, policy, jax.random.key(0), episodes=3, progress=False)
        Evaluation(MountainCar-v0: -5 ± 0 over 3 episodes)
    """
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
    plan = _Plan(whole_number("episodes", episodes), max_steps, has_aux)
    _check_batch(envs, plan)
    if video is not None:
        check_video_path(video)
        check_fps(fps, video)
    key = as_key(key)
    if not envs.capabilities.can_snapshot:
        key = reset_order.after_earlier_steps(key)
    run = jit_for(envs, _start, "plan")(key, () if carry is None else (carry,), plan=plan)
    policy = policies.as_pytree(policy, run.key, run.ts, *run.carry)
    run = bundles.closed(run)
    compiled = jit_for(envs, _advance, "plan")
    finish = jit_for(envs, _finish, "plan")

    if trees.is_traced((run, policy)):
        if video is not None:
            raise UsageError(
                "evaluate cannot record a video under a transformation. Call it directly."
            )
        return finish(compiled(policy, run, None, plan=plan)[0], plan=plan)

    recorder = VideoRecorder(envs, quotas(envs.task_ids, plan.episodes), enabled=video is not None)
    if recorder.is_recording:
        recorder.capture(bundles.opened(run.state), run.finished, run.ts.first)
    with tqdm(total=plan.episodes, unit="episode", desc="evaluate", disable=not progress) as bar:
        done, steps = 0, 1
        while done < plan.episodes:
            started = time.perf_counter()
            run, total = compiled(
                policy, run, np.int32(1 if recorder.is_recording else steps), plan=plan
            )
            bar.update(int(total) - done)
            done = int(total)
            if recorder.is_recording:
                recorder.capture(bundles.opened(run.state), run.finished, run.ts.first)
            # Processes that share a mesh must agree on the steps, so they cannot go by the clock.
            elif envs.mesh is not None or time.perf_counter() - started < _SECONDS_BETWEEN_UPDATES:
                steps = min(2 * steps, 2**12)
    result = finish(run, plan=plan)
    if video is not None:
        result = result.replace(video=save_video(recorder.frames, video, fps=fps))
    faults.raise_any(result.fault, repr(envs), ignore=faults.Fault.RESTARTED, result=result)
    return result


def _check_batch(envs: VecEnv, plan: _Plan) -> None:
    if not envs.num_envs:
        raise UsageError("evaluate needs at least one env, and this batch has none left.")
    what, nbytes = f"A record of {plan.episodes:,} episodes", plan.episodes * _EPISODE_BYTES
    memory.check_fits(what, nbytes, "Ask for fewer in each call.", mesh=envs.mesh)
    if envs.capabilities.is_learning:
        raise UsageError(
            "This batch has a normaliser that is still learning, so evaluating would change what "
            "the policy sees. Freeze it: NormalizeObservation(envs, stats=statistics(state))."
        )
    if not envs.capabilities.has_time_limit and plan.max_steps is None:
        raise UsageError(
            f"{envs!r} has no time limit, so an episode might never end. Pass max_steps= to "
            "evaluate, or max_episode_steps= to make_vec."
        )
    if not envs.autoreset and envs.capabilities.has_lives:
        raise UsageError(
            "With episodic_life and autoreset=False no game is played to its end. "
            "Evaluate a batch made with autoreset=True."
        )


def _start(envs: VecEnv, key: jax.Array, carry: tuple[PyTree, ...], plan: _Plan) -> _Run:
    reset_key, policy_key = jax.random.split(key)
    state, ts = envs.reset(reset_key)
    width = int(quotas(envs.task_ids, plan.episodes).max())
    blanks = (jnp.zeros((envs.num_envs, width), dtype) for dtype in (jnp.float32, jnp.int32, bool))
    records = placement.place(envs.mesh, tuple(blanks), 0)
    finished = placement.place(envs.mesh, jnp.zeros(envs.num_envs, jnp.int32), 0)
    return _Run(state, ts, carry, policy_key, finished, records, ts.fault)


def _advance(
    envs: VecEnv, policy: policies.Policy, run: _Run, steps: jax.Array | None, plan: _Plan
) -> tuple[_Run, jax.Array]:
    """Step until all envs have finished, or for at most `steps`. Also counts finished episodes."""
    quota = quotas(envs.task_ids, plan.episodes)

    def step(loop: tuple[jax.Array, _Run]) -> tuple[jax.Array, _Run]:
        count, run = bundles.opened(loop)
        key, policy_key = jax.random.split(run.key)
        actions, carry, _ = policies.act(envs, policy, policy_key, run.ts, run.carry, plan.has_aux)
        state, ts = envs.step(run.state, actions, active=run.finished < quota)
        cut = ts.valid & False  # Unlike zeros, it is sharded as the envs are.
        if plan.max_steps is not None:
            cut = ts.valid & ~ts.episode_done & (ts.episode_length >= plan.max_steps)
        ended = ts.episode_done | cut
        totals = ts.episode_return, ts.episode_length, cut
        slot = jnp.where(ended, run.finished, quota.max())
        write = jax.vmap(lambda row, index, value: row.at[index].set(value, mode="drop"))
        records = tuple(
            write(rows, slot, new) for rows, new in zip(run.records, totals, strict=True)
        )
        finished, flags = run.finished + ended.astype(jnp.int32), run.faults | ts.fault
        if plan.max_steps is not None or not envs.autoreset:
            stuck = (cut if envs.autoreset else ended) & (finished < quota)
            ts = bundles.closed(ts)
            state, restarted = jax.lax.cond(
                stuck.any(),
                lambda: bundles.closed(envs.reset_where(state, stuck)),
                lambda: (bundles.closed(state), ts),
            )
            # The envs that go on keep their step's reward and info.
            ts = trees.where(stuck | (restarted.first & ~ts.first), restarted, ts)
        run = bundles.closed(_Run(state, ts, carry, key, finished, records, flags | ts.fault))
        return varying.alike((count + 1, run), loop)

    def goes_on(loop: tuple[jax.Array, _Run]) -> jax.Array:
        count, run = loop
        return (run.finished < quota).any() & (True if steps is None else count < steps)

    if run.carry and placement.is_explicit(envs.mesh):
        # Unlike `scan`, `while_loop` does not let the first carry take on the policy's sharding.
        like = jax.eval_shape(step, (jnp.int32(0), run))[1].carry
        run = run.replace(carry=jax.tree.map(placement.shard_like, run.carry, like))
    _, run = jax.lax.while_loop(goes_on, step, varying.for_loop((jnp.int32(0), run), step))
    return run, run.finished.sum()


def _finish(envs: VecEnv, run: _Run, plan: _Plan) -> Evaluation:
    quota = quotas(envs.task_ids, plan.episodes)
    env_ids, slots = np.nonzero(np.arange(quota.max()) < quota[:, None])
    records, flags = placement.replicate((run.records, run.faults), envs.mesh)
    returns, lengths, cut = (rows[env_ids, slots] for rows in records)
    task_ids = jnp.asarray(envs.task_ids[env_ids])
    return Evaluation(returns, lengths, task_ids, cut, flags, envs.task_names)
