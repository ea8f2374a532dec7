"""The `jaxenvs` command."""

import argparse
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.spaces import Box, Dict, Space

import jaxenvs
from jaxenvs.check import check_entry
from jaxenvs.cli.bench import measure
from jaxenvs.core.time_limit import split_limit
from jaxenvs.registry import backends, suites


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit code."""
    args = _parser().parse_args(argv)
    if ":" in getattr(args, "id", "") and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does, so that a file here is found.
    try:
        args.run(args)
    except jaxenvs.Error as error:
        print(f"jaxenvs: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxenvs", description=jaxenvs.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxenvs {jaxenvs.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    listing = command("list", _list)
    listing.add_argument("suite", nargs="?", choices=list(suites.SUITES), help="only this suite's")
    check = command("check", _check)
    bench, record = command("bench", _bench), command("record", _record)
    for subparser in (check, bench, record):
        subparser.add_argument("id", help="an id, as make_vec takes it, or module:Class")
        subparser.add_argument("--backend", choices=list(backends.BACKENDS))
    bench.add_argument("--num-envs", type=_positive, help="default: 4096 native, 16 on the host")
    bench.add_argument("--steps", type=_positive, help="steps in one scan (default: up to 256)")
    bench.add_argument("--json", action="store_true", help="print one JSON object")
    record.add_argument("dataset", help="a Minari dataset id, such as cartpole/random-v0")
    record.add_argument("--steps", type=_positive, default=10_000, help="over all envs (10000)")
    record.add_argument("--num-envs", type=_positive, default=4, help="default: 4")
    record.add_argument("--seed", type=int, default=0)
    record.add_argument(
        "--format", choices=["hdf5", "arrow"], help="default: hdf5, or as appended to"
    )
    existing = record.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace an existing dataset")
    existing.add_argument("--append", action="store_true", help="add to an existing dataset")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _list(args: argparse.Namespace) -> None:
    """List the native envs, and those of other JAX suites."""
    if args.suite:
        print("\n".join(suites.ids_of(args.suite)))
        return
    _list_native()
    for suite in suites.SUITES:
        print(f"\n{_describe(suite)}", flush=True)
    print("\nGymnasium ids, Crafter-v1 and ALE/*-v5 work too, on the host.")


def _describe(suite: str) -> str:
    try:
        return "\n".join(suites.ids_of(suite))
    except jaxenvs.MissingExtraError:
        return f"{suite}/*  needs `{suites.SUITES[suite].install}`"
    except Exception as error:  # One that does not suit this JAX should not hide the rest.
        return f"{suite}/*  failed to import: {type(error).__name__}: {error}"


def _list_native() -> None:
    rows = [("ID", "OBSERVATION", "ACTION", "LIMIT")]
    for env_id in jaxenvs.registered_ids():
        try:
            env, limit = split_limit(jaxenvs.make(env_id))
            shown = _short(env.observation_space), _short(env.action_space), str(limit or "none")
        except jaxenvs.Error as error:  # One broken plug-in should not hide the rest.
            print(f"jaxenvs: {error}", file=sys.stderr)
            shown = "?", "?", "?"
        rows.append((env_id, *shown))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _short(space: Space[Any]) -> str:
    if isinstance(space, Dict):
        return "Dict"
    return f"Box{list(space.shape)}" if isinstance(space, Box) else str(space)


def _check(args: argparse.Namespace) -> None:
    """List all that is wrong with an env."""
    check_entry(args.id, args.backend)
    print(f"{args.id}: no problems found.")


def _bench(args: argparse.Namespace) -> None:
    """Measure an env's steps per second inside a compiled scan."""
    backend = backends.resolve(args.id, args.backend)
    num_envs = args.num_envs or (4096 if backend == "jax" else 16)
    with jaxenvs.make_vec(args.id, num_envs, backend=args.backend) as envs:
        result = {"id": args.id, **measure(envs, args.steps)}
    text = (
        "{id}: {num_envs:,} envs on the {backend} backend, {steps} steps in a scan\n"
        "  speed    {steps_per_second:,.0f} steps/s\n"
        "  compile  {compile_seconds:.2f} s\n"
        "  device   {device}"
    )
    print(json.dumps(result) if args.json else text.format(**result))


def _record(args: argparse.Namespace) -> None:
    """Record a random policy as a Minari dataset."""
    pkgutil.resolve_name("jaxenvs.adapters.datasets.record_command:record")(
        args.id,
        args.dataset,
        steps=args.steps,
        num_envs=args.num_envs,
        seed=args.seed,
        backend=args.backend,
        data_format=args.format,
        overwrite=args.overwrite,
        append=args.append,
    )
