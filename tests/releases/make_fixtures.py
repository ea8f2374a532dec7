"""Write the fixtures of release 0.1: `python -m tests.releases.make_fixtures FOLDER`.

Run it with that release's jaxenvs, commit 5aad67b. It is kept to show how the files were made.
"""

import os
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxenvs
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


def main(folder):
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
