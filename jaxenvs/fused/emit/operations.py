"""C for each elementwise operation, with XLA's results wherever C leaves them open.

In a template, `{0}` and `{1}` are the arguments, `{T}` their type, `{S}` and `{U}` its signed and
unsigned forms, `{W}` an unsigned type that C does not promote, and `{f}` a math function's suffix.
"""

from typing import Any

import numpy as np

_MATH = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log1p
    sqrt cbrt erf erfc lgamma floor ceil round""".split()  # noqa: SIM905
_SHIFTS = "({U}){1} < {bits}"

# By the kinds of dtype that each serves: bool, signed, unsigned and float.
OPERATIONS: dict[str, dict[str, str]] = {
    **{name: {"f": f"{name}{{f}}({{0}})"} for name in _MATH},
    **{name: {"f": f"{name}{{f}}({{0}}, {{1}})"} for name in ("atan2", "pow", "nextafter")},
    **{
        name: {"biuf": f"{{0}} {sign} {{1}}"}
        for name, sign in {
            "eq": "==",
            "ne": "!=",
            "lt": "<",
            "le": "<=",
            "gt": ">",
            "ge": ">=",
        }.items()
    },
    "and": {"biu": "{0} & {1}"},
    "or": {"biu": "{0} | {1}"},
    "xor": {"biu": "{0} ^ {1}"},
    "not": {"b": "!{0}", "iu": "~{0}"},
    "add": {"b": "{0} | {1}", "iu": "({W}){0} + ({W}){1}", "f": "{0} + {1}"},
    "sub": {"iu": "({W}){0} - ({W}){1}", "f": "{0} - {1}"},
    "mul": {"b": "{0} & {1}", "iu": "({W}){0} * ({W}){1}", "f": "{0} * {1}"},
    "neg": {"iu": "0 - ({W}){0}", "f": "-{0}"},
    "abs": {"i": "{0} < 0 ? 0 - ({W}){0} : ({W}){0}", "f": "fabs{f}({0})"},
    "div": {
        "i": "{1} == 0 ? -1 : {1} == -1 ? ({T})(0 - ({W}){0}) : {0} / {1}",
        "u": "{1} == 0 ? ({T})-1 : {0} / {1}",
        "f": "{0} / {1}",
    },
    "rem": {
        "i": "{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}",
        "u": "{1} == 0 ? {0} : {0} % {1}",
        "f": "fmod{f}({0}, {1})",
    },
    "max": {"biu": "{0} > {1} ? {0} : {1}", "f": "({0} > {1}) | ({0} != {0}) ? {0} : {1}"},
    "min": {"biu": "{0} < {1} ? {0} : {1}", "f": "({0} < {1}) | ({0} != {0}) ? {0} : {1}"},
    "sign": {"iu": "({0} > 0) - (({T})0 > {0})", "f": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"},
    "round_to_even": {"f": "rint{f}({0})"},
    "is_finite": {"f": "fabs{f}({0}) <= {largest}"},
    "shift_left": {"iu": _SHIFTS + " ? ({W}){0} << {1} : 0"},
    "shift_right_logical": {"iu": _SHIFTS + " ? ({U}){0} >> {1} : 0"},
    "shift_right_arithmetic": {"iu": "({S}){0} >> (" + _SHIFTS + " ? {1} : {bits} - 1)"},
    "population_count": {"iu": "count_ones(({U}){0})"},
    "clz": {"iu": "{0} ? count_leading_zeros(({U}){0}) - (64 - {bits}) : {bits}"},
}


def has_operation(name: str, dtype: np.dtype[Any]) -> bool:
    """Whether there is C for an operation on arguments of this dtype."""
    return any(dtype.kind in kinds for kinds in OPERATIONS[name])


def type_name(dtype: np.dtype[Any]) -> str:
    """As the prelude defines it."""
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def literal(value: Any, dtype: np.dtype[Any]) -> str:
    """A constant, exact to the bit."""
    if dtype.kind == "f":
        bits = np.asarray(value, dtype).view(f"u{dtype.itemsize}")
        return f"as_{type_name(dtype)}({int(bits):#x}u)"
    value = int(value)
    return f"(({type_name(dtype)}){value if abs(value) < 2**31 else f'{value % 2**64}ull'})"


def expression(name: str, dtype: np.dtype[Any], *args: str) -> str:
    """C for an operation on arguments of this dtype."""
    (template,) = (text for kinds, text in OPERATIONS[name].items() if dtype.kind in kinds)
    bits = 8 * dtype.itemsize
    types = {"T": type_name(dtype), "S": f"i{bits}", "U": f"u{bits}", "W": f"u{max(bits, 32)}"}
    largest = literal(np.finfo(dtype).max, dtype) if dtype.kind == "f" else ""
    return template.format(*args, **types, bits=bits, f="f" * (bits == 32), largest=largest)


def conversion(x: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
    """A float that an int cannot hold gives its nearest end, and a NaN gives 0."""
    if target.kind == "b":
        return f"{x} != 0"
    cast = f"({type_name(target)}){x}"
    if source.kind != "f" or target.kind == "f":
        return cast
    ends = np.iinfo(target).min, np.iinfo(target).max
    least, most = (literal(end, target) for end in ends)
    low, high = literal(float(ends[0]), source), literal(float(ends[1] + 1), source)
    return f"{x} != {x} ? 0 : {x} <= {low} ? {least} : {x} >= {high} ? {most} : {cast}"


def bitcast(x: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
    """The same bits as another type of their width."""
    bits = f"bits_of_{type_name(source)}({x})" if source.kind == "f" else x
    return f"as_{type_name(target)}({bits})" if target.kind == "f" else bits
