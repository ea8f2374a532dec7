"""CartPole from 1 to a million envs: steps per second, compile time and peak memory.

Peak memory is what XLA plans for the compiled scan: its arguments, outputs and temporaries.
"""

from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
from harness import Report, arguments, ratio, side_by_side
from native import ours, peer, random_actions

import jaxenvs

ENV_ID = "CartPole-v1"


def plot(sizes: list[int], cases: list[dict[str, Any]], title: str, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for name, rate in cases[0]["rates"].items():
        if rate is None:
            axes[0].plot([], [], label=f"{name} (missing)")
            continue
        low, median, high = (
            [case["rates"][name][k] for case in cases] for k in ("low", "median", "high")
        )
        axes[0].loglog(sizes, median, marker="o", label=name)
        axes[0].fill_between(sizes, low, high, alpha=0.2)
        axes[1].semilogx(sizes, [case[f"{name} compile seconds"] for case in cases], marker="o")
        axes[2].loglog(sizes, [case[f"{name} peak MB"] for case in cases], marker="o")
    for panel, label in zip(axes, ["steps/s", "compile seconds", "peak memory (MB)"], strict=True):
        panel.set(xlabel="envs", ylabel=label)
        panel.grid(alpha=0.3)
    axes[0].legend()
    axes[1].set_ylim(bottom=0)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> None:
    args = arguments(__doc__).parse_args()
    report = Report(args.json)
    sizes = [1, 4] if args.quick else [4**power for power in range(11)]
    steps = 2 if args.quick else 32  # The same for all, so that memory can be compared.
    for num_envs in sizes:
        envs = jaxenvs.make_vec(ENV_ID, num_envs)
        actions = random_actions(envs, steps)
        contenders = {"jaxenvs": ours(envs, actions), "gymnax": peer(ENV_ID, actions)}
        rates = side_by_side(contenders, num_envs * steps, 21 if num_envs < 10_000 else 3)
        figures = {"vs gymnax": ratio(rates, "jaxenvs", "gymnax")}
        for name, compiled in contenders.items():
            figures[f"{name} compile seconds"] = compiled and compiled.compile_seconds
            figures[f"{name} peak MB"] = compiled and compiled.peak_bytes / 1e6
        report.add(f"{num_envs} envs", rates, **figures)
    if args.json:
        title = f"{ENV_ID}, {steps} steps in a scan, on {jax.devices()[0].device_kind}"
        plot(sizes, list(report.data["cases"].values()), title, args.json.with_suffix(".png"))


if __name__ == "__main__":
    main()
