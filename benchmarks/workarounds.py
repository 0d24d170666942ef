"""What each workaround for XLA on CPU gains: python -m benchmarks.workarounds

Those that save memory or keep a sharding are not here: the tests fail without them.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import optax

from benchmarks import report, timing, trees
from benchmarks.speed import ours
from optax_sign._arrays import cheap, fences, shapes, stacking

IN_CACHE, OIHW = [(256, 1024)], [(256, 256, 3, 3)]
PLAIN = dict(
    maximum=jnp.maximum,
    minimum=jnp.minimum,
    sign=jnp.sign,
    sign_times=lambda g, x: jnp.sign(g) * x,
    tabulated=lambda fn: fn,
    cast_where=lambda c, a, b, dtype: jnp.where(c, a, b).astype(dtype),
    _as_floats=cheap._as_integers,
    vectorized=lambda fn, *args: fn(*args),
    precomputed=lambda scalars, _: scalars(),
    in_stacks=lambda calls: {},
)
# Workarounds, and a rule, format, dtype and tree on which their plain forms are slow.
STEPS = [
    ("maximum, minimum", "adamax", "8bit", "float32", IN_CACHE),
    ("sign, sign_times", "addsign", "full", "float32", IN_CACHE),
    ("tabulated", "powersign", "full", "float32", IN_CACHE),
    ("cast_where", "addsign", "full", "bfloat16", IN_CACHE),
    ("_as_floats", "addsign", "full", "bfloat16", OIHW),
    ("vectorized", "adamax", "8bit", "float32", OIHW),
]
COMPILATIONS = [("precomputed", trees.gpt2()), ("in_stacks", trees.small_leaves(300))]


@contextlib.contextmanager
def patched(names: str) -> Iterator[None]:
    jax.clear_caches()
    with contextlib.ExitStack() as stack:
        for name in filter(None, names.split(", ")):
            home = next(m for m in (cheap, fences, shapes, stacking) if name in vars(m))
            stack.enter_context(mock.patch.object(home, name, PLAIN[name]))
        yield


def rows() -> Iterator[list[str]]:
    for plain, rule, fmt, dtype, leaves in STEPS:
        tx, runners = ours(rule, fmt), {}
        tree = optax.tree.cast(timing.random_tree(leaves), dtype)
        for key, forms in enumerate(("", plain)):
            with patched(forms):
                step = timing.compiled_step(tx, leaves, dtype)[0]
            runners[key] = timing.looping(
                step, (jax.tree.map(jnp.copy, tree), tx.init(tree)), tree
            )
        seconds = timing.medians(runners)
        yield [
            plain,
            f"{rule}, {fmt}, {dtype}",
            f"{seconds[1] / seconds[0]:.2f}",
        ]
    for plain, leaves in COMPILATIONS:
        times = []
        for forms in ("", plain):
            with patched(forms):
                times.append(
                    timing.compiled_step(ours("adamax", "8bit"), leaves, "bfloat16")[1]
                )
        yield [plain, f"compiling {len(leaves)} leaves", f"{times[1] / times[0]:.2f}"]


if __name__ == "__main__":
    report.environment()
    report.table(
        "Time without a workaround, over time with it",
        ["workaround", "case", "ratio"],
        rows(),
    )
