"""Ways round the slow choices of XLA. Each names its plain form, and how it differs.

Only a CPU's lowering sees a fence or a reshape. `python -m benchmarks.workarounds`
shows the gain of those that save time, and tests fail without the others.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.typing import ArrayLike, DTypeLike

Arrays = tuple[Array, ...]
type _Calls[T] = dict[int, functools.partial[T]]
_STACK, _SMALL = 8, 2**12  # The fewest arrays in a stack, and the largest size.
# True while gradients are computed on the fly, which a fence would make XLA store.
fusing = jax.make_user_context(False)


def maximum(bound: ArrayLike, x: Array) -> Array:
    """`jnp.maximum` in one CPU instruction, not four. Only `x` passes on a NaN."""
    return jnp.where(x < bound, bound, x)


def minimum(bound: ArrayLike, x: Array) -> Array:
    """`jnp.minimum`, likewise."""
    return jnp.where(x > bound, bound, x)


def sign(x: Array) -> Array:
    """`jnp.sign` in fewer CPU instructions. Zero and NaN are their own signs."""
    word = np.dtype(f"uint{8 * x.dtype.itemsize}")
    sign_bit, one = np.array([-0.0, 1.0], x.dtype).view(word)
    bits = lax.bitcast_convert_type(x, word) & sign_bit | one
    unit = lax.bitcast_convert_type(bits, x.dtype)
    return jnp.where(abs(x) > 0, unit, lax.stop_gradient(x))


def sign_times(g: Array, x: Array) -> Array:
    """`jnp.sign(g) * x`, likewise, but just `x` where `g` is 0 or NaN."""
    return jnp.where(g < 0, -x, x)


def tabulated(fn: Callable[[Any], Array]) -> Callable[[Array], Array]:
    """`fn` of an array of signs, from its three values. XLA would call it for each."""
    below, zero, above = fn(-1), fn(0), fn(1)
    # Where it is chosen, adding `s` adds 0 or passes on a NaN.
    return lambda s: jnp.where(s > 0, above, jnp.where(s < 0, below, zero + s))


def cast_where(
    condition: Array, finite: Array, other: Array, dtype: DTypeLike
) -> Array:
    """`jnp.where(...).astype(dtype)`, without the steps for NaN of a cast to bfloat16.

    Half of the last place is added to `finite` alone, as it could carry a NaN over into
    0. So `other` is truncated.
    """
    if dtype != jnp.bfloat16:
        return jnp.where(condition, finite, other).astype(dtype)
    is_slow = _with_long_rows(finite.shape) != finite.shape
    bits = (_as_floats if is_slow else _as_integers)(condition, finite, other)
    return (bits >> 16).astype(jnp.uint16).view(dtype)


def _as_integers(condition: Array, finite: Array, other: Array) -> Array:
    return jnp.where(condition, finite.view("uint32") + 0x8000, other.view("uint32"))


def _as_floats(condition: Array, finite: Array, other: Array) -> Array:
    """The same bits. Code without vectors pays for each move to an integer register."""
    half = (finite * 2.0**-8).view("uint32") & np.uint32(0xFF800000)
    return jnp.where(condition, finite + half.view("float32"), other).view("uint32")


def zeros_like(x: Any, dtype: DTypeLike) -> Array:
    """`jnp.zeros_like` that keeps the sharding of `x` on its way out of `jit`."""
    if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.number):
        # XLA drops the select, but only after it has passed the sharding through.
        return jnp.where(False, x.real.astype(dtype), jnp.zeros((), dtype))
    return jnp.zeros_like(x, dtype)


def precomputed[T](scalars: Callable[[], T], users: Sequence[Array]) -> T:
    """`scalars()`, kept out of the loops over `users`, unless those are few and small.

    XLA would redo the arithmetic for each row, and paste any constant into each loop.
    Kept out, the leaves of one shape also share their machine code.
    """
    size = sum(x.size for x in users)
    is_brief = len(users) <= 32 and _at_most(2**20, size)
    return scalars() if is_brief else fenced(scalars)


def in_stacks[T](calls: _Calls[T]) -> dict[int, T]:
    """The results of the calls that can run as one: many, on small arrays of one type.

    XLA would optimize the function anew for each call. A stack is a temporary, and has
    one sharding, so this is for small arrays and a single device.
    """
    groups: dict[Any, _Calls[T]] = {}
    for i, call in calls.items():
        arrays, tree = jax.tree.flatten(call.args)
        groups.setdefault((call.func, tree, *map(jax.typeof, arrays)), {})[i] = call
    results: dict[int, T] = {}
    for group in groups.values():
        arrays = jax.tree.leaves(next(iter(group.values())).args)
        is_small = all(_at_most(_SMALL, x.size) for x in arrays)
        if len(group) >= _STACK and is_small and _is_local(*arrays):
            results |= _as_one(group)
    return results


def _as_one[T](calls: _Calls[T]) -> dict[int, T]:
    def on_cpu() -> dict[int, T]:
        (fn,) = {call.func for call in calls.values()}
        args = jax.tree.map(lambda *x: jnp.stack(x), *(c.args for c in calls.values()))
        # Slices share their machine code only if XLA cannot read their indices.
        indices = {i: np.uint32(n) for n, i in enumerate(calls)}
        stacks, indices = fenced(lambda: (jax.vmap(fn)(*args), indices))
        return {i: _pick(stacks, n) for i, n in indices.items()}

    return lax.platform_dependent(
        cpu=on_cpu, default=lambda: {i: call() for i, call in calls.items()}
    )


@jax.jit
def _pick(stacks: Any, n: Array) -> Any:
    # `x[n]` would add steps for a negative index.
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, n, 0, False), stacks)


def total(fn: Callable[[Array], Array], arrays: Sequence[Array]) -> Array:
    """`sum(fn(x).sum() for x in arrays)` for an elementwise `fn`, with no temporary."""

    @jax.jit
    def plain(x: Array) -> Array:
        return fn(x).sum()

    @jax.jit
    def by_rows(x: Array) -> Array:
        if not _is_local(x) or export.is_symbolic_dim(x.size) or x.size <= _SMALL:
            return plain(x)
        row = next((n for n in range(128, 2048) if x.size % n == 0), None)
        if row is None:
            return plain(x)
        # XLA stores what it sums, unless there is a second result. Then it adds in
        # sequence, so the rows must be short. From jax 0.12, two dtypes have a quicker
        # way, which XLA takes if that result goes unused.
        y, add = fn(x.reshape(-1, row)), functools.partial(jax.tree.map, lax.add)
        a, b = lax.reduce((y, -y), (np.zeros((), y.dtype),) * 2, add, [1])
        sums = a if x.dtype in ("float32", "bfloat16") else jnp.maximum(a, b)
        return sums.sum()

    def on_cpu() -> Array:
        # Seen through, a cast that `fn` shares with the step would be stored for both.
        # Small arrays are joined, as each sum would be compiled and launched alone.
        groups: dict[str | int, list[Array]] = {}
        for i, x in enumerate(map(lax.optimization_barrier, arrays)):
            is_small = _at_most(_SMALL, x.size) and _is_local(x)
            groups.setdefault(x.dtype.name if is_small else i, []).append(x)
        joined = (jnp.concatenate(x, None) if x[1:] else x[0] for x in groups.values())
        return functools.reduce(jnp.add, map(by_rows, joined))

    def default() -> Array:
        return functools.reduce(jnp.add, map(plain, arrays))

    if _on_a_mesh(*arrays):
        return default()
    return lax.platform_dependent(cpu=on_cpu, default=default)


def opaque[T](x: T) -> T:
    """`x`, hidden from XLA's algebra."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def fenced[T](fn: Callable[[], T]) -> T:
    """`fn()`, finished before anything uses it.

    XLA on CPU pastes cheap arithmetic into each loop that needs its result. A branch
    on a condition that it cannot read is the one thing that it neither fuses across
    nor reorders, on every version of JAX that we support.
    """

    def never() -> T:
        return jax.tree.map(jnp.zeros_like, fn())

    return lax.platform_dependent(cpu=lambda: lax.cond(_true(), fn, never), default=fn)


def in_place_if[T](condition: Array, fn: Callable[[T], T], x: T) -> T:
    """`fn(x) if condition else x`, as a loop of one turn or none. A branch may copy."""
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: fn(x), x)


def in_order(
    first: Callable[[], Array], then: Callable[[], Arrays], old: Arrays
) -> Arrays:
    """`(first(), *then())`, which replace `old`, with `first` finished first.

    Otherwise XLA copies every array that `first` reads and `then` overwrites.
    """

    def branch[T](true: Array, fn: Callable[[], T], old: Any) -> T:
        def never() -> T:
            # Just `old`, but varying over the axes of a shard_map as `fn()` does.
            return jax.tree.map(lambda a, b: jnp.where(False, a, b), fn(), old)

        return lax.cond(true, fn, never)

    def on_cpu() -> Arrays:
        result, done = branch(_true(), lambda: (first(), _true()), (old[0], False))
        return result, *branch(done, then, old[1:])

    return lax.platform_dependent(cpu=on_cpu, default=lambda: (first(), *then()))


def in_long_rows(
    fn: Callable[[Arrays, Array], Arrays], old: Arrays, g: Array
) -> Arrays:
    """`fn(old, g)`, which replaces `old`, reshaped if XLA would run it on scalars."""
    shape = _with_long_rows(g.shape)
    if shape == g.shape or _on_a_mesh(*old, g) or fusing.value:
        return fn(old, g)

    def on_cpu(old: Arrays, g: Array) -> Arrays:
        args = jax.tree.map(lambda x: x.reshape(shape), (old, g))
        new = lax.cond(_true(), fn, lambda old, _: old, *args)
        return tuple(x.reshape(g.shape) for x in new)

    return lax.platform_dependent(old, g, cpu=on_cpu, default=fn)


def _with_long_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape that XLA vectorizes, if merging or splitting odd axes gives one.

    The mesh of `jit`'s `in_shardings` cannot be seen from here, and a reshape would
    undo its sharding. But a mesh of 2, 4, 8, ... devices never splits an odd axis.
    """
    size = math.prod(shape)
    if export.is_symbolic_dim(size) or size < 2**14:
        return shape
    # XLA loops over the last axis. It gives up on vectors if that is short, as in
    # (out, in, 3, 3), or is odd and, for want of rows, halved between two threads.
    row = next(n for n in reversed(shape) if n != 1)
    if row % 2 == 0 or (row > 32 and size >= 64 * row):
        return shape
    if even := [axis for axis, n in enumerate(shape) if n % 2 == 0]:
        return *shape[: even[-1]], math.prod(shape[even[-1] :])
    rows = max(n for n in range(1, min(size // 512, 1024) + 1) if size % n == 0)
    return (rows, size // rows) if rows > 1 else shape


def _at_most(bound: int, size: Any) -> bool:
    return not export.is_symbolic_dim(size) and size <= bound


def _is_local(*arrays: Array) -> bool:
    """Whether no mesh can split them, not even one that only `jit` knows."""
    return jax.device_count() == 1 and not _on_a_mesh(*arrays)


def _on_a_mesh(*arrays: Array) -> bool:
    return any(not jax.typeof(x).sharding.mesh.empty for x in arrays)


def _true() -> Array:
    return lax.optimization_barrier(jnp.bool_(True))
