"""A program that forks a recording for each line of JSON that it reads, and lets it come to harm.

Its argument is a pickle of the dataset's id, the envs and the chunk, so that it compiles nothing.
It answers with what the recording reported, a line for each call that returned, and its exit code.
"""

import json
import os
import pickle
import resource
import sys
import time
import traceback
import warnings
from pathlib import Path

import jaxenvs
from jaxenvs.adapters import MinariWriter


def record(report, job, dataset_id, envs, chunk):
    writer = MinariWriter(dataset_id, envs, **job["options"])
    report("opened")
    if "limit" in job:
        resource.setrlimit(resource.RLIMIT_FSIZE, (job["limit"], resource.RLIM_INFINITY))
    try:
        for _ in range(job["adds"]):
            writer.add(chunk)
            report(writer.total_episodes)
    except OSError:
        report("failed")
        if not job["recover"]:
            return
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    writer.close()
    report(writer.total_episodes)


def run(job, *recording):
    os.environ["MINARI_DATASETS_PATH"] = job["root"]
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            record(
                lambda value: os.write(writing, f"{json.dumps(value)}\n".encode()), job, *recording
            )
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        lines = []
        if "signal" in job:
            lines = [pipe.readline() for _ in range(job["after"])]
            time.sleep(job["delay"])
            os.kill(child, job["signal"])
        reports = [json.loads(line) for line in [*lines, *pipe] if line]
    return reports, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main():
    warnings.simplefilter("ignore")  # Of forking beside JAX, which the children do not use.
    dataset_id, tasks, chunk = pickle.loads(Path(sys.argv[1]).read_bytes())
    envs = jaxenvs.make_vec(tasks, 1)
    for data_format in ("hdf5", "arrow"):  # The children then have nothing left to import.
        with MinariWriter(dataset_id, envs, data_format=data_format, overwrite=True) as writer:
            writer.add(chunk)
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line), dataset_id, envs, chunk)), flush=True)


if __name__ == "__main__":
    main()
