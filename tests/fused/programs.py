"""Seeded random programs over every operation that a kernel has, and edge values to run them on.

A program is one env's function of vectors. Each operation picks its arguments from the inputs and
from earlier exact results. A result that rounds is compared, but never used again.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

WIDTH = 4
FLOATS = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, 1e-9, 0.999, 255.5, -129, 2.0**31, -3e9]
FLOATS += [1e30, -1e30, np.inf, -np.inf, np.nan]
INTS = [0, 1, -1, 2, -2, 3, 4, -4, -5, 7, 8, 31, 32, 33, 64, -7]
MODES = ["clip", "fill"]


def edge_values(seed, rows):
    """Two arrays of each dtype, and two of tame floats."""
    rng, shape = np.random.default_rng(seed), (2, rows, WIDTH)
    wide = ["float64", "int64", "uint64"] * jax.config.jax_enable_x64
    arrays = {"tame": rng.normal(size=shape).astype("float32"), "bool": rng.random(shape) < 0.5}
    for name in ["float32", "int32", "uint32", "int16", "int8", "uint8", *wide]:
        if name.startswith("float"):
            values = np.array([*FLOATS, *rng.normal(size=6)], name)
        else:
            ends = np.array([np.iinfo(name).min, np.iinfo(name).max], name)
            values = np.concatenate([np.array(INTS).astype(name), ends, ends])
        arrays[name] = rng.choice(values, shape)
    return {name: list(map(jnp.asarray, pair)) for name, pair in arrays.items()}


class Pool:
    """The values that a program has so far."""

    def __init__(self, seed, inputs):
        self._rng, self._tame = random.Random(seed), inputs["tame"]
        self.values = [x for name, pair in inputs.items() if name != "tame" for x in pair]

    def one_of(self, *options):
        return self._rng.choice(options)

    def some(self, kinds, count):
        """Vectors that share a dtype of one of these kinds."""
        dtype = self.one_of(*sorted({x.dtype.name for x in self.values if x.dtype.kind in kinds}))
        options = [x for x in self.values if x.dtype == dtype]
        return [*self._rng.sample(options, 2), *self._rng.choices(options, k=2)][:count]

    def __call__(self, kinds="biuf"):
        return self.some(kinds, 1)[0]

    def index(self):
        return self.one_of(*(x for x in self.values if x.dtype == "int32"))

    def matrix(self, kinds="biuf", rows=3):
        return jnp.stack(self.some(kinds, rows))

    def tame(self):
        return self.one_of(*self._tame)

    def key(self):
        return jax.random.wrap_key_data(self.index()[:2].astype("uint32"))


def _on(fn, kinds, count=1):
    return lambda p: fn(*p.some(kinds, count))


def _named(names, kinds, count=1):
    return {f"{name}, {kinds}": _on(getattr(lax, name), kinds, count) for name in names.split()}


def _update(name, kinds):
    def update(p):
        x, new = p.some(kinds, 2)
        # Which of two values that are set in one place stays is left open.
        at = p.index()[:1] if name == "set" else p.index()
        return getattr(x.at[at], name)(new[: len(at)], mode=p.one_of("drop", "clip"))

    return update


def _update_window(p):
    x, start = p.matrix(rows=4), p.index()
    return lax.dynamic_update_slice(x, x[:2, 1:], (start[0], start[1]))


def _slices_in_a_loop(p):
    """Of an array that all rows share, since `vmap` would make them gathers and scatters."""
    x = jnp.asarray(_TABLE[0, :WIDTH])
    move = lambda i, y: lax.dynamic_update_slice(y, lax.dynamic_slice(x, (i,), (2,)), (3 - i,))  # noqa: E731
    return p.index() + lax.fori_loop(-2, 6, move, x)


def _constrained(p):
    """Beside an array with a mesh, JAX reshards one that has none."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("one",)), jax.P())
    x, y = p.some("iu", 2)
    return lax.with_sharding_constraint(x, sharding).at[p.index()].add(y)


def _collatz(n):
    def halve_or_triple(loop):
        return jnp.where(loop[0] % 2 == 0, loop[0] // 2, 3 * loop[0] + 1), loop[1] + 1

    return lax.while_loop(lambda loop: loop[0] > 1, halve_or_triple, (n % 100, jnp.int32(0)))[1]


def _scan(p):
    step = lambda total, x: (total * 3 + x, total ^ x)  # noqa: E731
    first, xs = p.some("iu", 2)
    return lax.scan(step, first, xs, reverse=p.one_of(False, True))


def _nested_loops(p):
    x = p.index()
    inner = lambda i, y: lax.fori_loop(0, x[i] % 3, lambda j, y: y.at[j].add(y[i]), y)  # noqa: E731
    return lax.fori_loop(0, WIDTH, inner, x)


@jax.custom_vjp
def _with_own_vjp(x):
    return -x


_with_own_vjp.defvjp(lambda x: (-x, None), lambda _, g: (-g,))
_with_own_vmap = jax.custom_batching.sequential_vmap(jnp.negative)
_TABLE = np.arange(60, dtype="int32").reshape(5, 12) ** 2 % 17

EXACT = {
    **_named("eq ne lt le gt ge max min", "biu", 2),
    **_named("eq ne lt le gt ge", "f", 2),
    **_named("add sub mul rem", "i", 2),
    **_named("add sub mul rem", "u", 2),
    # Reversed, since XLA may take x / x for 1 even where x is 0.
    **{f"div, {k}": _on(lambda x, y: lax.div(x, y[::-1]), k, 2) for k in "iu"},
    **_named("bitwise_and bitwise_or bitwise_xor", "biu", 2),
    **_named("shift_left shift_right_logical shift_right_arithmetic", "i", 2),
    **_named("shift_left shift_right_logical shift_right_arithmetic", "u", 2),
    **_named("bitwise_not", "biu"),
    **_named("population_count clz neg sign square", "iu"),
    **_named("abs", "i"),
    **_named("abs neg sign floor ceil round is_finite stop_gradient", "f"),
    **_named("clamp", "iu", 3),
    **{f"to {name}": lambda p, name=name: p("f").astype(name) for name in ("i4", "u4", "i1", "?")},
    **{f"int to {name}": lambda p, name=name: p("biu").astype(name) for name in ("f4", "u1", "i4")},
    "round to even": _on(jnp.round, "f"),
    "floor division": _on(jnp.floor_divide, "i", 2),
    "modulo": _on(jnp.mod, "i", 2),
    "cube": lambda p: p("iu") ** 3,
    "bitcast": lambda p: lax.bitcast_convert_type(p.tame(), p.one_of("int32", "uint32")),
    "bitcast to float": lambda p: lax.bitcast_convert_type(p.index() | 2**29, "float32"),
    "where": lambda p: jnp.where(p("b"), *p.some("biuf", 2)),
    "select_n": lambda p: lax.select_n(p.index() % 3, *p.some("biuf", 3)),
    "copies": lambda p: checkpoint_name(lax.optimization_barrier(jnp.copy(p())), "name"),
    "device_put": lambda p: jax.device_put(p()),
    "constraint": _constrained,
    "transpose": lambda p: p.matrix().T,
    "reshape": lambda p: p.matrix().reshape(p.one_of((2, 6), (6, 2), (2, 3, 2)))[1],
    "reshape in order": lambda p: lax.reshape(p.matrix(), (2, 6), dimensions=(1, 0)),
    "slice": lambda p: lax.slice(p.matrix(), (0, 1), (3, 4), (2, 2)),
    "reverse": lambda p: jnp.flip(p.matrix(), p.one_of(0, 1, None)),
    "roll": lambda p: jnp.roll(p(), p.index()[0] % 9),
    "tile": lambda p: jnp.tile(p(), (2, 3))[1, p.index()[0]],
    "split": lambda p: jnp.split(p(), [1, 3]),
    "unstack": lambda p: jnp.unstack(p.matrix()),
    "concatenate": lambda p: jnp.concatenate(p.some("biuf", 3))[p.index()],
    "pad": lambda p: lax.pad(*(lambda x, y: (x, y[0]))(*p.some("biuf", 2)), [(-1, 2, 2)]),
    "padded lookup": lambda p: jnp.pad(p(), (2, 3))[p.index()],
    "iota": lambda p: jnp.eye(WIDTH, dtype="int32")[p.index()[0]] + jnp.arange(WIDTH, dtype="i4"),
    "one hot": lambda p: jax.nn.one_hot(p.index()[0], WIDTH),
    **{f"gather, {m}": lambda p, m=m: p().at[p.index()].get(mode=m) for m in MODES},
    **{f"small index, {m}": lambda p, m=m: p().at[p("iu")].get(mode=m) for m in MODES},
    **{f"rows, {m}": lambda p, m=m: p.matrix().at[p.index()[:2]].get(mode=m) for m in MODES},
    "table": lambda p: jnp.asarray(_TABLE)[p.index(), p.index()],
    "take along": lambda p: jnp.take_along_axis(p.matrix(), p.index()[None], 0),
    "dynamic slice": lambda p: lax.dynamic_slice(p.matrix(), tuple(p.index()[:2]), (2, 2)),
    "dynamic update": _update_window,
    "set": _update("set", "biuf"),
    **{name: _update(name, "iu") for name in ("add", "subtract", "multiply", "min", "max")},
    "set a row": lambda p: (lambda m: m.at[p.index()[0]].set(m[0, ::-1]))(p.matrix()),
    **{
        name: lambda p, name=name: getattr(jnp, name)(p.matrix("iu"), p.one_of(0, 1, None))
        for name in ("sum", "prod", "amax", "amin")
    },
    "any and all": lambda p: (p.matrix("b").any(0), p.matrix("b").all(0)),
    "xor": lambda p: lax.reduce_xor(p.matrix("iu"), (0,)),
    "empty sum": lambda p: p("iu")[:0].sum(),
    **{f"argmax, {k}": lambda p, k=k: p.matrix(k).argmax(0) for k in ("f", "biu")},
    **{f"argmin, {k}": lambda p, k=k: p.matrix(k).argmin(0) for k in ("f", "biu")},
    **{
        name: lambda p, name=name: getattr(lax, name)(p("iu"), reverse=p.one_of(False, True))
        for name in ("cumsum", "cumprod", "cummax", "cummin")
    },
    "int product": lambda p: p.index() @ jnp.asarray(_TABLE[:WIDTH]) @ jnp.asarray(_TABLE.T),
    **{f"argsort, {k}": _on(jnp.argsort, k) for k in ("f", "biu")},
    "sort by two": lambda p: lax.sort((p("b"), p("iu"), p("f")), num_keys=2),
    "top k": lambda p: lax.top_k(p("iu"), 2),
    **{
        f"searchsorted, {side}": lambda p, side=side: jnp.searchsorted(p("f").sort(), p("f"), side)
        for side in ("left", "right")
    },
    "top word": lambda p: lax.mulhi(*(p.index().astype("uint32") for _ in range(2))),
    "empty": lambda p: lax.empty((WIDTH,), "int32").at[:].set(p.index()),
    "slices in a loop": _slices_in_a_loop,
    "cond": lambda p: lax.cond(p("b")[0], jnp.flip, jnp.negative, p("if")),
    "switch": lambda p: lax.switch(p.index()[0], [jnp.flip, jnp.negative, jnp.abs], p("i")),
    "while": lambda p: jax.vmap(_collatz)(p.index()),
    "scan": _scan,
    "nested loops": _nested_loops,
    "platform": lambda p: lax.platform_dependent(p("i"), tpu=jnp.abs, default=jnp.negative),
    "checkpoint": _on(jax.checkpoint(jnp.negative), "f"),
    "custom vjp": _on(_with_own_vjp, "f"),
    "custom vmap": _on(_with_own_vmap, "i"),
    "seed": lambda p: jax.random.key_data(jax.random.key(p.index()[0])),
    "fold in": lambda p: jax.random.key_data(jax.random.fold_in(p.key(), p.index()[0])),
    "split key": lambda p: jax.random.key_data(jax.random.split(p.key(), 3)[p.index()[0]]),
    **{
        f"bits, {name}": lambda p, name=name: jax.random.bits(jax.random.clone(p.key()), (4,), name)
        for name in ("uint8", "uint32")
    },
    "randint": lambda p: jax.random.randint(p.key(), (WIDTH,), p.index(), p.index(), "int32"),
    "bernoulli": lambda p: jax.random.bernoulli(p.key(), 0.3, (WIDTH,)),
    "categorical": lambda p: jax.random.categorical(p.key(), p.tame()),
    "permutation": lambda p: jax.random.permutation(p.key(), p()),
}

_UNARY = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log1p
    sqrt rsqrt cbrt erf erfc erf_inv logistic square"""
ROUNDED = {
    **_named(_UNARY, "f"),
    **_named("add sub div rem max min atan2 pow nextafter", "f", 2),
    # Reversed, so that neither is a mask that has just been made: the next two cases have those.
    "product": _on(lambda x, y: x[::-1] * y[::-1], "f", 2),
    "masked": lambda p: p("f")[::-1] * p("b"),
    "masked by rows": lambda p: p.matrix("f") * p("b")[:3, None],
    **_named("clamp", "f", 3),
    "lgamma": lambda p: lax.lgamma(jnp.abs(p.tame()) + 3),
    "log2": _on(jnp.log2, "f"),
    "inverse square": lambda p: p.tame() ** -2,
    "relu": _on(jax.nn.relu, "f"),
    "softmax": lambda p: jax.nn.softmax(p.tame()),
    "gradient": lambda p: jax.grad(lambda x: (jnp.tanh(x) * x).sum())(p.tame()),
    "extremes": lambda p: (p.matrix("f").max(0), p.matrix("f").min(1), lax.cummax(p("f"))),
    "float sums": lambda p: (p.tame().sum(), p.tame().prod(), p.tame().cumsum()),
    "float update": lambda p: p.tame().at[p.index()].add(p.tame()),
    "layers": lambda p: jnp.tanh(p.tame() @ _weights(WIDTH, 12)) @ _weights(12, 2),
    "outer": lambda p: jnp.einsum("i,j,kj->ki", p.tame(), p.tame(), _weights(2, WIDTH)),
    **{
        name: lambda p, name=name: getattr(jax.random, name)(p.key(), (WIDTH,))
        for name in ("uniform", "normal", "gumbel", "exponential")
    },
    "truncated normal": lambda p: jax.random.truncated_normal(p.key(), -1, 2, (WIDTH,)),
}
OPERATIONS = EXACT | ROUNDED


def _weights(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), "float32")


def deal(seed, hands):
    """The names of all operations, in an order of this seed's, as several programs."""
    names = random.Random(seed).sample(sorted(OPERATIONS), len(OPERATIONS))
    return [names[hand::hands] for hand in range(hands)]


def program(seed, names):
    """A function from `edge_values` to each operation's result, for all rows."""
    return jax.vmap(functools.partial(_run, seed, names))


def _run(seed, names, inputs):
    pool, results = Pool(seed, inputs), {}
    for name in names:
        results[name] = OPERATIONS[name](pool)
        if name in EXACT:
            # Without the barrier, XLA aborts as it simplifies some pairs of operations.
            leaves = lax.optimization_barrier(jax.tree.leaves(results[name]))
            pool.values += [x for x in leaves if x.shape == (WIDTH,)]
    return results
