"""Run every benchmark in turn, each in a fresh process, and gather them in results/bench.json."""

import json
import subprocess
import sys
from pathlib import Path

from harness import arguments

HERE = Path(__file__).parent
BENCHMARKS = ["native", "scaling", "choices", "host", "atari", "her", "resets", "wide"]
# Craftax is installed apart from the other peers.
SUITES_PYTHON = HERE.parent / ".venv-suites" / "bin" / "python"


def main() -> int:
    args = arguments(__doc__).parse_args()
    summary = args.json or Path("results/bench.json")
    results = {}
    for name in BENCHMARKS:
        print(f"\n===== {name} =====", flush=True)
        python = SUITES_PYTHON if name == "resets" and SUITES_PYTHON.exists() else sys.executable
        output = summary.parent / "bench" / f"{name}.json"
        command = [python, HERE / f"{name}.py", "--json", output, *["--quick"] * args.quick]
        failed = subprocess.run(command, check=False).returncode
        results[name] = "failed" if failed else json.loads(output.read_text())
    summary.parent.mkdir(parents=True, exist_ok=True)
    summary.write_text(json.dumps(results, indent=2) + "\n")
    failures = [name for name, result in results.items() if result == "failed"]
    print(
        f"\nWrote {summary}, and plots in {summary.parent / 'bench'}. Failed: {failures or 'none'}"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
