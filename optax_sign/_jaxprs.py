"""Questions that a jaxpr answers. Its details differ between versions of JAX."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import export
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, partial_eval


def named_axes(fn: Callable[[], Any], inputs: Any) -> tuple[Hashable, ...]:
    """The axes of a `pmap`, `vmap` or `shard_map` over which `fn()` communicates."""
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs)):
        return ()

    def run() -> None:
        fn()

    try:
        effects: Any = jax.make_jaxpr(run)().effects
    except jax.errors.JAXTypeError:  # It needs concrete values, as under an eager grad.
        return ()
    names = (e.name for e in effects if type(e).__name__ == "NamedAxisEffect")
    return tuple(sorted(names, key=str))


def varying_axes(x: Any) -> tuple[Hashable, ...]:
    """The axes of a `shard_map` along which `x` is known to differ."""
    aval: Any = jax.typeof(x)
    axes = aval.mat.varying if hasattr(aval, "mat") else aval.vma  # As of jax 0.7.
    return tuple(sorted(axes, key=str))


zeros = ad.zeros_like_aval  # Of a type in a jaxpr, with its sharding and varying axes.


def zeros_for[T](fn: Callable[[], T]) -> Callable[[], T]:
    """A function that gives zeros of the types of `fn()`."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    treedef = jax.tree.structure(shapes)
    return lambda: jax.tree.unflatten(treedef, map(zeros, jaxpr.out_avals))


def used_inputs(closed: Any, outputs: Sequence[bool]) -> list[bool]:
    """For each input of a jaxpr, whether the chosen outputs need it."""
    return partial_eval.dce_jaxpr(closed.jaxpr, outputs)[1]


def sources(
    fn: Callable[[dict[int, Any]], dict[int, Any]],
    values: dict[int, Any],
    active: Set[int],
) -> dict[int, set[int]]:
    """For each float result of `fn`, the `active` values whose derivatives reach it."""
    inputs = {k: values[k] for k in sorted(active & values.keys())}

    def floats(some: dict[int, Any]) -> dict[int, Any]:
        results = fn(values | some).items()
        return {
            k: x for k, x in results if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
        }

    def tangents(directions: dict[int, Any]) -> dict[int, Any]:
        return jax.linearize(floats, inputs)[1](directions)

    traced, results = jax.make_jaxpr(tangents, return_shape=True)(inputs)
    return {
        k: {
            *itertools.compress(
                inputs, used_inputs(traced, [k == r for r in sorted(results)])
            )
        }
        for k in results
    }


def mixes_symbolic_axes(closed: Any) -> str | None:
    """The name of an operation whose result depends on more than a slice's own values.

    The slices are those along the axes of symbolic size.
    """
    live = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[0]
    return next((e.primitive.name for e in operations(live.eqns) if _mixes(e)), None)


def arithmetic(closed: Any) -> Counter[str]:
    """How many sums and products there are, whatever their shapes."""
    names = (eqn.primitive.name for eqn in operations(closed.jaxpr.eqns))
    return Counter(name for name in names if name in ("add", "sub", "mul", "div"))


def operations(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations, with each call or loop replaced by what it holds."""
    for eqn in eqns:
        inner = [
            x for x in jax.tree.leaves(list(eqn.params.values())) if hasattr(x, "eqns")
        ]
        # Ours read an element's position only for the noise, and are told the layer.
        if str(eqn.params.get("name")).startswith("_optax_sign_"):
            continue
        is_call = inner and not eqn.primitive.name.startswith(("reduce", "scatter"))
        if not is_call or export.is_symbolic_dim(eqn.params.get("length", 0)):
            yield eqn
        for part in inner:
            yield from operations(part.eqns)


def _mixes(eqn: JaxprEqn) -> bool:
    def symbols(v: Any) -> list[str]:
        return [
            str(n) for n in getattr(v.aval, "shape", ()) if export.is_symbolic_dim(n)
        ]

    name, given = eqn.primitive.name, {n for v in eqn.invars for n in symbols(v)}
    if name == "broadcast_in_dim" and not given:
        return False
    if name in ("dim_as_value", "scan") or any(
        symbols(v) != [*given] for v in eqn.outvars
    ):
        return True
    if given and name.startswith(("scatter", "dynamic_update_slice")):
        return True
    if name.startswith("cum") or name in ("rev", "sort"):
        axes = jax.tree.leaves(
            [eqn.params.get(k) for k in ("axis", "dimension", "dimensions")]
        )
        return any(export.is_symbolic_dim(eqn.invars[0].aval.shape[a]) for a in axes)  # type: ignore[attr-defined]
    return False
