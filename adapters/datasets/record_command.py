"""`jaxenvs record`: a random policy's episodes, as a Minari dataset."""

import jax
import numpy as np
from tqdm import tqdm

from jaxenvs.core import memory, spaces
from jaxenvs.core.errors import whole_number
from jaxenvs.core.vec_env import VecEnv
from jaxenvs.loops.policies import random_policy
from jaxenvs.loops.rollout import rollout
from jaxenvs.registry import backends
from jaxenvs.registry.make_vec import make_vec

from .folders import check_destination
from .writer import MinariWriter

_CHUNK_BYTES = 2**24
_CHUNK_STEPS = 512  # Over all envs: the bar moves, and Ctrl-C is seen, about this often.


def record(
    env_id: str,
    dataset_id: str,
    *,
    steps: int,
    num_envs: int,
    seed: int,
    backend: str | None,
    data_format: str | None,
    overwrite: bool,
    append: bool,
) -> None:
    """Record exactly `steps` steps over all envs, and print where they are.

    On Ctrl-C the steps so far are kept and reported, and `KeyboardInterrupt` goes on up.
    """
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, minimum=0)
    check_destination(dataset_id, overwrite=overwrite, append=append)  # Before any worker starts.
    # Gymnasium's envs often give float64, which would otherwise be rounded.
    is_wide = jax.dtypes.canonicalize_dtype(float) == np.float64
    is_wide |= backends.resolve(env_id, backend) == "gymnasium"
    with jax.enable_x64(is_wide), make_vec(env_id, num_envs, backend=backend) as envs:
        writer = MinariWriter(
            dataset_id,
            envs,
            data_format=data_format,
            overwrite=overwrite,
            append=append,
            algorithm_name="random",
            description=f"A random policy in {env_id}, recorded by jaxenvs.",
        )
        # Appending with the same seed must not record the same episodes again.
        key = jax.random.fold_in(jax.random.key(seed), writer.total_episodes)
        try:
            with writer, tqdm(total=steps, unit="step", desc=dataset_id) as bar:
                reset_key, key = jax.random.split(key)
                start, policy = envs.reset(reset_key), random_policy(envs)
                length, left = _chunk_length(envs, steps), steps
                while left:
                    key, chunk_key = jax.random.split(key)
                    start, traj = rollout(envs, policy, start, chunk_key, length)
                    valid = np.asarray(traj.valid)
                    valid = valid & (np.cumsum(valid).reshape(valid.shape) <= left)
                    writer.add(traj.replace(valid=valid))
                    left -= int(valid.sum())
                    bar.update(int(valid.sum()))
        finally:
            print(
                f"{dataset_id} has {writer.total_episodes:,} episodes and "
                f"{writer.total_steps:,} steps, in {writer.path}"
            )


def _chunk_length(envs: VecEnv, steps: int) -> int:
    """One length for all chunks, so that the loop compiles once and overshoots little."""
    row_bytes = memory.size_of(spaces.layout(envs.single_observation_space))
    wanted = max(_CHUNK_STEPS // envs.num_envs, 32 if envs.backend == "jax" else 4)
    longest = max(min(wanted, _CHUNK_BYTES // (row_bytes * envs.num_envs)), 1)
    calls = -(-steps // envs.num_envs)
    chunks = -(-calls // longest)
    return -(-calls // chunks)
