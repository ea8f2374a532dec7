"""Write the fixtures of release 0.1: `python -m tests.releases.make_fixtures FOLDER`.

Run it with that release's jaxenvs, commit 5aad67b. It is kept to show how the files were made.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import MinariWriter
from tests.releases.runs import NAMES, NEXT_KEY, START_KEY, make, run_of

SPEC = {"action_repeat": 2, "g": 9.0, "per_env": {"m": np.float32([1, 2, 3, 4])}}
DATASETS = {
    "native-v0": {"env": "Pendulum-v1", "g": 9.0},
    "repeated-v0": {"env": "CartPole-v1", "action_repeat": 2},
}


def play(env):
    """The observations of a recovered env, from a fixed seed."""
    env.action_space.seed(0)
    return [env.reset(seed=0)[0], env.step(env.action_space.sample())[0]]


def records():
    """What users keep beside their states."""
    envs = wrappers.NormalizeReward(make("Taxi-v4", is_rainy=True))
    policy = jaxenvs.random_policy(envs)
    pair, traj = jaxenvs.rollout(envs, policy, envs.reset(START_KEY), NEXT_KEY, 2)
    return {
        "pair": pair,
        "trajectory": traj,
        "evaluation": jaxenvs.evaluate(envs.envs, policy, NEXT_KEY, 4, progress=False),
        "statistics": wrappers.statistics(pair[0]),
        "env": (jaxenvs.make("CartPole-v1"), *jaxenvs.make("CartPole-v1").reset(jax.random.key(0))),
    }


def write_records(folder):
    kept = records()
    with tempfile.TemporaryDirectory() as scratch:
        video = jaxenvs.save_video(np.zeros((2, 4, 4, 3), np.uint8), Path(scratch, "video.gif"))
    others = {"spec": make("Pendulum-v1", g=9.0).spec, "video": video}
    others["flax_dict"] = serialization.to_state_dict(kept["pair"])
    others["flax_bytes"] = serialization.to_bytes(run_of("frozen").start()[0])
    (folder / "records.pickle").write_bytes(pickle.dumps((kept, others)))


def main(folder):
    write_records(folder)
    saved, numbers = {}, {}
    for name in NAMES:
        run = run_of(name)
        saved[name], before = run.advance(run.start(), START_KEY)
        _, after = run.advance(saved[name], NEXT_KEY)
        numbers |= {f"{name}/before": before, f"{name}/after": after}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
    (folder / "checkpoint.pickle").write_bytes(pickle.dumps(saved))

    envs = make("Pendulum-v1", **SPEC)
    (folder / "spec.json").write_text(envs.spec.to_json())
    _, traj = jaxenvs.rollout(envs, jaxenvs.random_policy(envs), envs.reset(START_KEY), NEXT_KEY, 4)
    numbers["spec"] = jax.tree.leaves(traj)

    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder / "datasets")
    for name, options in DATASETS.items():
        envs = make(**options)
        start, policy = envs.reset(START_KEY), jaxenvs.random_policy(envs)
        with MinariWriter(name, envs) as writer:
            writer.add(jaxenvs.rollout(envs, policy, start, NEXT_KEY, 3)[1])
        numbers[f"{name}/stored"] = jax.tree.leaves(jaxenvs.adapters.from_minari(name))
        numbers[f"{name}/recovered"] = play(minari.load_dataset(name).recover_environment())

    flat = {f"{name}/{i}": x for name, arrays in numbers.items() for i, x in enumerate(arrays)}
    np.savez_compressed(folder / "numbers.npz", **flat)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    main(Path(sys.argv[1]).absolute())
