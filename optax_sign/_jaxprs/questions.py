"""Questions that a jaxpr answers."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax import export
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import ad, partial_eval

from optax_sign._arrays import kinds
from optax_sign._arrays.kinds import Leaf, Tree

type Values = dict[int, Leaf]  # A program's, by their numbers.
type Closed = Any  # A jaxpr with its constants. Its class differs between versions.

# A jitted function whose name starts so treats each layer alone. Ours read an element's
# position, but only for the noise, and are told the layer.
ELEMENTWISE = "optax_sign_elementwise_"
# JAX leaves these out where an axis has a size of 1.
_LAYOUTS = "broadcast_in_dim", "reshape", "squeeze", "transpose"


def opened(closed: Closed) -> tuple[Jaxpr, Sequence[Leaf]]:
    """A jaxpr and its constants. Some operations hold a bare jaxpr, which has none."""
    jaxpr = closed.jaxpr if hasattr(closed, "jaxpr") else closed
    return jaxpr, getattr(closed, "consts", ())


def named_axes(fn: Callable[[], object], inputs: Tree) -> tuple[Hashable, ...]:
    """The axes of a `pmap`, `vmap` or `shard_map` over which `fn()` communicates."""
    if not any(map(kinds.is_traced, jax.tree.leaves(inputs))):
        return ()

    def run() -> None:
        fn()

    try:
        effects: Any = jax.make_jaxpr(run)().effects
    except jax.errors.JAXTypeError:  # It needs concrete values, as under an eager grad.
        return ()
    names = (e.name for e in effects if type(e).__name__ == "NamedAxisEffect")
    return tuple(sorted(names, key=str))


zeros = ad.zeros_like_aval  # Of a type in a jaxpr, with its sharding and varying axes.


def zeros_for[T](fn: Callable[[], T]) -> Callable[[], T]:
    """A function that gives zeros of the types of `fn()`."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    treedef = jax.tree.structure(shapes)
    return lambda: jax.tree.unflatten(treedef, map(zeros, jaxpr.out_avals))


def used_inputs(closed: Closed, outputs: Sequence[bool]) -> list[bool]:
    """For each input of a jaxpr, whether the chosen outputs need it."""
    return partial_eval.dce_jaxpr(closed.jaxpr, outputs)[1]


def sources(
    fn: Callable[[Values], Values],
    values: Values,
    active: Set[int],
) -> dict[int, set[int]]:
    """For each float result of `fn`, the `active` values whose derivatives reach it."""
    inputs = {k: values[k] for k in sorted(active & values.keys())}

    def floats(some: Values) -> Values:
        results = fn(values | some).items()
        return {k: x for k, x in results if kinds.is_float(jax.typeof(x))}

    def tangents(directions: Values) -> Values:
        linear: Callable[[Values], Values] = jax.linearize(floats, inputs)[1]
        return linear(directions)

    traced, results = jax.make_jaxpr(tangents, return_shape=True)(inputs)
    used = {k: used_inputs(traced, [k == r for r in sorted(results)]) for k in results}
    return {k: {*itertools.compress(inputs, used[k])} for k in results}


def mixes_symbolic_axes(closed: Closed) -> str | None:
    """The name of an operation whose result depends on more than a slice's own values.

    The slices are those along the axes of symbolic size.
    """
    live = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[0]
    return next((e.primitive.name for e in operations(live.eqns) if _mixes(e)), None)


def fingerprints(closed: Closed, inputs: Sequence[Hashable]) -> list[int]:
    """For each output, a hash of how it comes from `inputs`, whatever their shapes."""
    jaxpr, consts = opened(closed)
    known: dict[Var, Hashable] = dict(
        zip(jaxpr.invars[::-1], inputs[::-1], strict=False)
    )
    known.update(zip(jaxpr.constvars, map(_scalar, consts), strict=False))

    def read(v: Var | Literal) -> Hashable:
        return _scalar(v.val) if isinstance(v, Literal) else known.get(v)

    for eqn in jaxpr.eqns:
        name, args = eqn.primitive.name, tuple(map(read, eqn.invars))
        inner = tuple(tuple(fingerprints(part, args)) for part in _parts(eqn))
        for i, v in enumerate(eqn.outvars):
            if name in _LAYOUTS:
                known[v] = args[0]
            else:
                is_call = name == "jit" and inner
                known[v] = inner[0][i] if is_call else hash((name, args, inner, i))
    return [hash(read(v)) for v in jaxpr.outvars]


def _scalar(x: Leaf) -> Hashable:
    is_known = not kinds.is_traced(x) and not np.shape(x)
    return str(x) if is_known else None


def _parts(eqn: JaxprEqn) -> list[Closed]:
    """What a call or a loop holds, unless it is known to be elementwise."""
    values = jax.tree.leaves(list(eqn.params.values()))
    return [] if _is_elementwise(eqn) else [x for x in values if hasattr(x, "eqns")]


def _is_elementwise(eqn: JaxprEqn) -> bool:
    return str(eqn.params.get("name")).startswith(ELEMENTWISE)


def operations(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations, with each call or loop replaced by what it holds."""
    for eqn in eqns:
        if _is_elementwise(eqn):
            continue
        inner = _parts(eqn)
        is_call = inner and not eqn.primitive.name.startswith(("reduce", "scatter"))
        if not is_call or export.is_symbolic_dim(eqn.params.get("length", 0)):
            yield eqn
        for part in inner:
            yield from operations(part.eqns)


def shape(variable: Var | Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _mixes(eqn: JaxprEqn) -> bool:
    def symbols(v: Var | Literal) -> list[str]:
        return [str(n) for n in shape(v) if export.is_symbolic_dim(n)]

    name, given = eqn.primitive.name, {n for v in eqn.invars for n in symbols(v)}
    if name == "broadcast_in_dim" and not given:
        return False
    loses_them = any(symbols(v) != [*given] for v in eqn.outvars)
    if loses_them or name in ("dim_as_value", "scan"):
        return True
    if given and name.startswith(("scatter", "dynamic_update_slice")):
        return True
    if name.startswith("cum") or name in ("rev", "sort"):
        axes = [eqn.params.get(k) for k in ("axis", "dimension", "dimensions")]
        sizes = (shape(eqn.invars[0])[axis] for axis in jax.tree.leaves(axes))
        return any(map(export.is_symbolic_dim, sizes))
    return False
