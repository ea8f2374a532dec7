"""From a program to C that a GPU and a CPU both compile. It holds no text of the user's."""

import importlib.resources
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxenvs.fused.emit import operations
from jaxenvs.fused.emit.operations import type_name
from jaxenvs.fused.emit.schedule import Item, schedule
from jaxenvs.fused.program import INT32, INT64, Buffer, Loop, Node, Program

KERNEL_NAME = "rollout"
_UNROLLED_TERMS = 4  # A GPU then reads four weights at once, whichever way they are laid out.
_MOST_INLINED_DRAWS = 16


class Runs(NamedTuple):
    """An axis of an outer `vmap`."""

    size: int
    in_inputs: tuple[bool, ...]  # Whether each input has it. Every output does.


def count_threads(program: Program, runs: Sequence[Runs]) -> int:
    """One for each env of each run."""
    return program.num_envs * math.prod(axis.size for axis in runs)


def emit(program: Program, runs: Sequence[Runs] = ()) -> str:
    """The source of a kernel whose arguments are the inputs' addresses and then the outputs'."""
    parameters, lines = [], [f"const i64 run = thread / {program.num_envs};"]
    for side, buffers in (("in", program.inputs), ("out", program.outputs)):
        for number, buffer in enumerate(buffers):
            kind, name = "const " * (side == "in") + type_name(buffer.dtype), f"{side}{number}"
            has_axis = [side == "out" or axis.in_inputs[number] for axis in runs]
            parameters.append(f"{kind}* __restrict__ all_{name}")
            start = _start_of_run(buffer, runs, has_axis)
            lines.append(f"{kind}* {name} = ({kind}*)ALIGNED(all_{name}){start};")
    lines += _Writer(program).block(None)
    prelude = importlib.resources.files(__name__).joinpath("prelude.h").read_text("ascii")
    head = f"KERNEL void {KERNEL_NAME}({', '.join(parameters)}) {{"
    each = f"FOR_EACH_THREAD({count_threads(program, runs)}) {{"
    return prelude + "\n".join([head, each, *lines, "}", "}", ""])


def _start_of_run(buffer: Buffer, runs: Sequence[Runs], has_axis: Sequence[bool]) -> str:
    text, stride, within = "", buffer.size, 1
    for axis, has_it in reversed(list(zip(runs, has_axis, strict=True))):
        if has_it:
            text += f" + run / {within} % {axis.size} * {stride}"
            stride *= axis.size
        within *= axis.size
    return text


class _Writer:
    def __init__(self, program: Program) -> None:
        self._blocks, self._num_envs = schedule(program), program.num_envs
        self._numbers: dict[Item, int] = {}
        items = (item for block in self._blocks.values() for item in block)
        draws = sum(isinstance(item, Node) and item.op == "threefry" for item in items)
        self._threefry = "threefry" if draws <= _MOST_INLINED_DRAWS else "call_threefry"

    def _name(self, node: Node, prefix: str = "v") -> str:
        if node.op == "constant":
            return operations.literal(node.value, node.dtype)
        node = node.value if node.op == "stacked" else node
        return f"{prefix}{self._numbers.setdefault(node, len(self._numbers))}"

    def block(self, loop: Loop | None) -> Iterator[str]:
        for item in self._blocks[loop]:
            if isinstance(item, Loop):
                yield from self._loop(item)
            elif item.op not in ("constant", "turn", "stacked"):
                yield self._statement(item)

    def _loop(self, loop: Loop) -> Iterator[str]:
        for variable, first in loop.first.items():
            yield f"{type_name(variable.dtype)} {self._name(variable, 'c')} = {self._name(first)};"
        for push in (node for node in loop.effects if node.op == "push"):
            yield f"{type_name(push.dtype)} {self._name(push)}[{push.value}];"
        if loop.turn is None:
            yield "while (true) {"
        else:
            turn, count = self._name(loop.turn), loop.turn.value
            yield f"GPU_PRAGMA(unroll {_UNROLLED_TERMS if loop.is_sum else 1})"
            yield f"for (i32 {turn} = 0; {turn} < {count}; {turn}++) {{"
        yield from self.block(loop)
        for variable, following in loop.following.items():
            yield f"{self._name(variable, 'c')} = {self._name(following)};"
        yield "}"

    def _statement(self, node: Node) -> str:
        name, args = self._name(node), [self._name(arg) for arg in node.args]
        match node.op:
            case "store":
                return f"if ({args[2]}) out{node.value}[{args[0]}] = {args[1]};"
            case "push":
                return f"{name}[{args[0]}] = {args[1]};"
            case "go_on":
                return f"if (!{args[0]}) break;"
            case "table":
                return f"const {type_name(node.dtype)} {name}[] = {{{', '.join(args)}}};"
        return f"const {type_name(node.dtype)} {name} = {self._expression(node, args)};"

    def _expression(self, node: Node, args: Sequence[str]) -> str:
        match node.op:
            case "env":
                return f"thread % {self._num_envs}"
            case "on_gpu":
                return "ON_GPU"
            case "position":
                return args[0]
            case "index":
                return _sum(node, args)
            case "load":
                return f"in{node.value}[{args[0]}]"
            case "lookup":
                return f"{args[0]}[{args[1]}]"
            case "carried":
                return self._name(node, "c")
            case "final":
                return self._name(node.value, "c")
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "join_words":  # As they lie in memory.
                return f"(u64){args[1]} << 32 | {args[0]}"
            case "threefry":
                return f"{self._threefry}({', '.join(args)})"
            case "bitcast":
                return operations.bitcast(args[0], node.args[0].dtype, node.dtype)
            case "convert_element_type":
                return operations.conversion(args[0], node.args[0].dtype, node.dtype)
        return operations.expression(node.op, node.args[0].dtype, *args)


def _sum(node: Node, args: Sequence[str]) -> str:
    """Signed, so that compilers may fold its constant into an address."""
    offset, terms = node.value
    reach = abs(offset) + sum(abs(factor) * term.value for term, factor in terms)
    dtype = INT32 if reach < 2**31 else INT64
    factors = (operations.literal(factor, dtype) for _, factor in terms)
    products = [f"{arg} * {factor}" for arg, factor in zip(args, factors, strict=True)]
    return " + ".join([*products, operations.literal(offset, dtype)])
