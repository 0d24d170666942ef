"""Trees: their paths, boxes and holes, and lining them up leaf by leaf."""

import contextlib
import numbers
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef, keystr

from optax_sign import _checks
from optax_sign._storage import BY_STATE, Format, Frame, is_trained
from optax_sign._xla import Arrays


def is_leaf(x: Any) -> bool:
    return x is None or _checks.is_sparse(x)


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_float(x: Any) -> bool:
    """Whether `x` is a real or complex float, or an array of them."""
    if isinstance(x, float | complex):
        return True
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def floats(tree: Any) -> Any:
    """`tree`, with None for the leaves that have no derivative."""
    return jax.tree.map(lambda x: x if is_float(x) else None, tree)


def filled(some: Any, tree: Any) -> Any:
    """The inverse of `floats`."""
    return jax.tree.map(
        lambda x, y: y if x is None else x, some, tree, is_leaf=lambda x: x is None
    )


def is_absent(grad: Any) -> bool:
    return grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0


def named(tree: Any) -> dict[str, Any]:
    """The leaves with their paths, like `['dense']['bias']`, boxed by Flax or not."""
    leaves = {}
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        name = keystr(path).removesuffix(".value")
        while name in leaves:  # A custom node may give two children one key.
            name += "'"
        leaves[name] = x
    return leaves


def value(x: Any) -> Any:
    """A leaf as an array on the device, if it is a ref, a number or on the host."""
    if not isinstance(x, (jax.Ref, jax.core.Tracer, numbers.Number)):
        return x
    is_ref = isinstance(jax.typeof(x), jax.ref.AbstractRef)
    x = jnp.asarray(x[...] if is_ref else x)  # type: ignore[index]
    on_host = jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if on_host else x


def unboxed(scalar: Any) -> Any:
    """NNX keeps each array of a state in a variable."""
    return value(jax.tree.leaves(scalar, is_leaf=is_leaf)[0])


def structure(tree: Any) -> PyTreeDef:
    return jax.tree.structure(tree, is_leaf=lambda x: x is None)


def aligned(name: str, tree: Any, reference: Any) -> list[Any]:
    """The leaf of `tree` for each leaf of `reference`. None may stand for a subtree."""
    if tree is None:
        return [None] * structure(reference).num_leaves
    with contextlib.suppress(ValueError):  # The usual case, which must be quick.
        return structure(reference).flatten_up_to(tree)
    return spread(name, tree, reference, only_none=True)


def spread(
    name: str, prefix: Any, reference: Any, only_none: bool = False
) -> list[Any]:
    """The leaf of `prefix` at or above each leaf of `reference`.

    It builds no tree, as a node's constructor may insist on arrays.
    """
    given = dict(jax.tree.leaves_with_path(prefix, is_leaf=is_leaf))
    unused, found = dict(given), []
    error = f"{name} must have the tree structure of the parameters, but"
    for path, x in jax.tree.leaves_with_path(reference, is_leaf=_is_empty):
        if x is not None and _is_empty(x):  # As where a partition's other part works.
            unused = {k: v for k, v in unused.items() if not _related(k, path)}
            continue
        above = next(
            (path[:n] for n in range(len(path) + 1) if path[:n] in given), None
        )
        if above is None or (only_none and above != path and given[above] is not None):
            raise ValueError(f"{error} it lacks {name}{keystr(path)} as one leaf.")
        unused.pop(above, None)
        found.append(given[above])
    if extra := [path for path, x in unused.items() if x is not None and path]:
        raise ValueError(f"{error} they have nothing at {name}{keystr(extra[0])}.")
    return found


def _is_empty(tree: Any) -> bool:
    return tree is None or not structure(tree).num_leaves


def _is_hole(x: Any) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def _related(a: KeyPath, b: KeyPath) -> bool:
    return a[: len(b)] == b[: len(a)]


def overlay(trees: Sequence[Any]) -> Any:
    """The trees of a partition's parts as one, with None where all have a hole."""

    def both(a: Any, b: Any) -> Any:
        if _is_hole(a) or _is_hole(b):
            return b if _is_hole(a) else a
        if isinstance(a, jax.Array):
            raise ValueError(
                "state holds two optax_sign optimizers for one parameter; pass the "
                "part of the state that you mean."
            )
        return jax.tree.map(both, a, b, is_leaf=lambda x: x is not a)

    joined = None
    for tree in trees:
        joined = both(joined, tree)
    return jax.tree.map(lambda x: None if _is_hole(x) else x, joined, is_leaf=_is_hole)


def find(state: Any, kinds: Container[type]) -> list[Any]:
    """The outermost parts of `state` that are of one of these types."""
    parts = jax.tree.leaves(state, is_leaf=lambda x: type(x) in kinds)
    return [x for x in parts if type(x) in kinds]


def first_tree(fmt: Format, state: Any) -> Any:
    """A tree of the state that is shaped like the parameters."""
    if getattr(state, "_fields", None) != fmt.state._fields:
        got = getattr(state, "_fields", type(state).__name__)
        problem = f"state must have the fields {fmt.state._fields}; got {got}."
        raise TypeError(f"{problem} {advice(state)}")
    return getattr(state, fmt.trees[0])


def advice(state: Any) -> str:
    """What to do with something that is not the state that we expect."""
    if type(state) in BY_STATE:
        return (
            "To change the rule or state_format, call "
            "set_moments(tx.init(params), get_moments(state))."
        )
    if isinstance(state, dict | list):
        return (
            "A checkpoint restored without a target loses its types; restore it with "
            "tx.init(params) as the target."
        )
    parts = jax.tree.leaves(
        state, is_leaf=lambda x: isinstance(x, optax.ScaleByAdamState)
    )
    if any(isinstance(x, optax.ScaleByAdamState) for x in parts):
        return (
            "To continue a run of optax.adamax, take the ScaleByAdamState in its state "
            "and call set_moments(tx.init(params), Moments(*that))."
        )
    return "Pass the state that tx.init or tx.update returned."


def scalars(fmt: Format, state: Any) -> tuple[Array, Frame]:
    """The state's count and frame."""
    frame = {k: unboxed(getattr(state, k)) for k in state._fields if k not in fmt.trees}
    for name, x in frame.items():
        _checks.uncast(f"state.{name}", x, int if name == "count" else None)
    count = frame.pop("count")
    return count, {name: x.astype(jnp.float32) for name, x in frame.items()}


def stored(fmt: Format, state: Any) -> list[tuple[str, Arrays | None]]:
    """Each parameter's name, and what the state holds for it, unless it is None."""
    tree, rows = first_tree(fmt, state), []
    columns = (aligned("state", getattr(state, field), tree) for field in fmt.trees)
    for name, *arrays in zip(named(tree), *columns, strict=True):
        row = None if arrays[0] is None else tuple(map(value, arrays))
        if is_trained(row):
            fmt.check(name, row)
        rows.append((name, row))
    return rows


def unzip(
    fields: Sequence[str], rows: Sequence[Any], treedef: PyTreeDef
) -> dict[str, Any]:
    """The inverse of `stored`: a tree for each field, from a tuple or None per leaf."""
    return {
        field: treedef.unflatten(row and row[i] for row in rows)
        for i, field in enumerate(fields)
    }
