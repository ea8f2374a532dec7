"""Write the fixture of checkpoint format 3: `python -m tests.releases.make_format_3 FILE`.

It holds the runs of release 0.2 at the same step, so they go on with that release's numbers.
"""

import lzma
import sys
from pathlib import Path

import jax
from flax import serialization

from tests.releases.runs_0_2 import RUNS, run_of

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    saved = {name: run_of(name).save(run_of(name).midway()) for name in RUNS}
    Path(sys.argv[1]).write_bytes(lzma.compress(serialization.msgpack_serialize(saved)))
