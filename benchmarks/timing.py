"""Steps to time, and the timer that interleaves them."""

import multiprocessing
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.trees import Shapes

# Takes a number of steps, and returns when they are done.
Runner = Callable[[int], Any]
SECONDS = 0.03  # Of one turn, at least.


def medians(runners: Mapping[Any, Runner], rounds: int = 15) -> dict[Any, float]:
    """Seconds per step. All take turns, so a busy spell slows all alike.

    The order changes, as a turn leaves caches and heap in a state that slows the next.
    """

    def seconds(run: Runner, steps: int) -> float:
        start = time.perf_counter()
        run(steps)
        return (time.perf_counter() - start) / steps

    for run in runners.values():
        run(1)  # Compiles.
    steps = {k: 1 + int(SECONDS / seconds(run, 1)) for k, run in runners.items()}
    turns: dict[Any, list[float]] = {key: [] for key in runners}
    order = random.Random(0)
    for _ in range(rounds):
        for key in order.sample(list(runners), len(runners)):
            turns[key].append(seconds(runners[key], steps[key]))
    return {key: statistics.median(times) for key, times in turns.items()}


def looping(step: Callable[..., Any], carry: Any, *args: Any) -> Runner:
    """Repeats `carry = step(carry, *args)`."""

    def run(steps: int) -> None:
        nonlocal carry
        for _ in range(steps):
            carry = step(carry, *args)
        jax.block_until_ready(carry)

    return run


def random_tree(shapes: Shapes) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def stepper(tx: optax.GradientTransformation) -> Callable[[Any, Any], Any]:
    def step(carry: Any, grads: Any) -> Any:
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def optimizing(
    tx: optax.GradientTransformation, grads: Any, interface: str = "donated", **jit: Any
) -> Runner:
    params = jax.tree.map(jnp.copy, grads)
    if interface == "eager":
        return looping(
            lambda c: tx.update(grads, c[1], params), (None, tx.init(params))
        )
    donated = 0 if interface == "donated" else ()
    step = jax.jit(stepper(tx), donate_argnums=donated, **jit)
    return looping(step, (params, tx.init(params)), grads)


def copying(size: int = 2**26) -> tuple[Runner, int]:
    """A pass that reads and writes an array in place, and the bytes that it moves."""
    return looping(
        jax.jit(jnp.negative, donate_argnums=0), *random_tree([(size,)])
    ), 8 * size


def in_own_process(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, with empty caches and a `peak_bytes` of its own."""
    # A spawned process would inherit this one's peak.
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(fn, args)


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def compiled_step(
    tx: optax.GradientTransformation, shapes: Shapes, dtype: str
) -> tuple[Any, float]:
    """A donated step for parameters of these shapes, and the seconds to make it."""
    params = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes]
    state, start = jax.eval_shape(tx.init, params), time.perf_counter()
    lowered = jax.jit(stepper(tx), donate_argnums=0).lower((params, state), params)
    return lowered.compile(), time.perf_counter() - start
