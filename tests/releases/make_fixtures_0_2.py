"""Write the fixtures of release 0.2: `python -m tests.releases.make_fixtures_0_2 FOLDER`.

Run it with that release's jaxenvs, commit 433b410. It is kept to show how the files were made.
"""

import os
import pickle
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jaxenvs
from jaxenvs import wrappers
from jaxenvs.adapters import MinariWriter
from tests.releases.make_fixtures import play
from tests.releases.runs import NEXT_KEY, START_KEY, make
from tests.releases.runs_0_2 import DATASETS, RUNS, SPECS, records, run_of
from tests.releases.stored import arrays

USERS_OWN = {"weights": np.float32([1, 2]), "updates": 7}


def store(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path.with_suffix(".orbax"), tree)
    path.with_suffix(".msgpack").write_bytes(serialization.to_bytes(tree))
    tree = jax.device_get(tree) if "mesh" in path.parts else tree  # One with NumPy arrays.
    path.with_suffix(".pickle").write_bytes(pickle.dumps(tree))


def write_run(name, folder):
    run = run_of(name)
    raw = run.midway()
    with warnings.catch_warnings(action="ignore"):  # Saving a raw host state warned.
        store(raw | USERS_OWN, folder / "raw")
    saved = run.save(raw)
    store(saved, folder / "state_dict")
    numbers = {"faults": run.faults(raw)}
    if run.is_on_host:
        numbers["statistics"] = wrappers.statistics(raw["envs"][0])
        raw = run.load(saved)
    numbers["after"] = run.advance(raw, NEXT_KEY)[1]
    return numbers


def write_dataset(name):
    import minari

    options, data_format = DATASETS[name]
    with make(**options) as envs, MinariWriter(name, envs, data_format=data_format) as writer:
        policy = jaxenvs.random_policy(envs)
        writer.add(jaxenvs.rollout(envs, policy, envs.reset(START_KEY), NEXT_KEY, 3)[1])
    recovered = minari.load_dataset(name).recover_environment()
    return {"stored": jaxenvs.adapters.from_minari(name), "recovered": play(recovered)}


def main(folder):
    numbers = {}
    for name in RUNS:
        (folder / name).mkdir()
        numbers[name] = write_run(name, folder / name)

    numbers["records"] = kept = records()
    store(kept, folder / "records")
    envs = run_of("restored").envs
    pair = envs.restore(envs.reset(NEXT_KEY)[0], kept["snapshot"])
    numbers["snapshot"] = {"after": run_of("restored").advance({"envs": pair}, NEXT_KEY)[1]}

    each = {name: jaxenvs.make(name) for name in jaxenvs.registered_ids()}
    each = {name: (env, *env.reset(jax.random.key(0))) for name, env in each.items()}
    (folder / "envs.pickle").write_bytes(pickle.dumps(each))

    (folder / "specs").mkdir()
    for name, build in SPECS.items():
        with build() as envs:
            (folder / "specs" / f"{name}.json").write_text(envs.spec.to_json())
            (folder / "specs" / f"{name}.pickle").write_bytes(pickle.dumps(envs.spec))

    os.environ["MINARI_DATASETS_PATH"] = str(folder / "datasets")
    numbers |= {name: write_dataset(name) for name in DATASETS}

    flat = {
        f"{name}/{part}/{index}": array
        for name, parts in numbers.items()
        for part, tree in parts.items()
        for index, array in enumerate(arrays(tree))
    }
    np.savez(folder / "numbers.npz", **flat)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
        shutil.make_archive(Path(sys.argv[1]) / "stored", "xztar", scratch)
