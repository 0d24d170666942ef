"""Many small leaves of one shape as one stack, which XLA on CPU compiles far sooner."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from optax_sign._arrays import fences, kinds, sharding
from optax_sign._arrays.kernel import Jitted, Stepped
from optax_sign._arrays.kinds import Arrays

type Calls[T] = dict[int, functools.partial[T]]
_FEWEST, _LARGEST = 8, 2**12  # The arrays in a stack, and the size of each.


class Job(NamedTuple):
    """A kernel, and the arguments of its step."""

    jitted: Jitted
    stored: Arrays
    g: Array
    p: Array | None
    first: ArrayLike


def step_all(jobs: dict[int, Job]) -> dict[int, Stepped]:
    """Each job's step. Only kernels that round are slow enough to be worth a stack."""
    calls = {i: functools.partial(job.jitted.step, *job[1:]) for i, job in jobs.items()}
    done = in_stacks({i: calls[i] for i in jobs if jobs[i].jitted.kernel.rounds})
    for i, job in jobs.items():
        if i not in done:
            done[i] = calls[i]()
        elif not job.jitted.kernel.weight_dither:
            # Off the stack, it fuses with the caller's sum to the same last bit.
            done[i] = job.jitted.finish(done[i][1], job.g, job.p, job.first)
    return done


def in_stacks[T](calls: Calls[T]) -> dict[int, T]:
    """The results of the calls that can run as one: many, on small arrays of one type.

    XLA would optimize the function anew for each call. A stack is a temporary, and has
    one sharding, so this is for small arrays and a single device.
    """
    groups: dict[Hashable, Calls[T]] = {}
    for i, call in calls.items():
        arrays, tree = jax.tree.flatten(call.args)
        groups.setdefault((call.func, tree, *map(jax.typeof, arrays)), {})[i] = call
    results: dict[int, T] = {}
    for group in groups.values():
        call = next(iter(group.values()))
        arrays = jax.tree.leaves(call.args)
        is_small = all(kinds.at_most(_LARGEST, x.size) for x in arrays)
        if len(group) >= _FEWEST and is_small and sharding.is_local(*arrays):
            results |= _as_one(call.func, group)
    return results


def _as_one[T](fn: Callable[..., T], calls: Calls[T]) -> dict[int, T]:
    def on_cpu() -> dict[int, T]:
        args = jax.tree.map(lambda *x: jnp.stack(x), *(c.args for c in calls.values()))
        # Slices share their machine code only if XLA cannot read their indices.
        indices = {i: np.uint32(n) for n, i in enumerate(calls)}
        stacks, indices = fences.fenced(lambda: (jax.vmap(fn)(*args), indices))
        return {i: _pick(stacks, n) for i, n in indices.items()}

    return fences.by_device(on_cpu, lambda: {i: call() for i, call in calls.items()})


@jax.jit
def _pick[T](stacks: T, n: Array) -> T:
    # `x[n]` would add steps for a negative index.
    return kinds.each(lambda x: lax.dynamic_index_in_dim(x, n, 0, False), stacks)
