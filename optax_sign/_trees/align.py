"""Trees: their paths, boxes and holes, and lining them up leaf by leaf."""

import contextlib
from collections.abc import Container, Hashable, Iterable, Sequence

import jax
import optax
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from optax_sign._arrays import kinds
from optax_sign._arrays.kinds import Leaf, Tree

type Path = tuple[Hashable, ...]


def is_leaf(x: object) -> bool:
    return x is None or kinds.is_sparse(x)


def floats(tree: Tree) -> Tree:
    """`tree`, with None for the leaves that have no derivative."""
    return jax.tree.map(lambda x: x if kinds.is_float(x) else None, tree)


def filled(some: Tree, tree: Tree) -> Tree:
    """The inverse of `floats`."""
    return jax.tree.map(
        lambda x, y: y if x is None else x, some, tree, is_leaf=lambda x: x is None
    )


def named(tree: Tree) -> dict[str, Leaf]:
    """The leaves with their paths, like `['dense']['bias']`, boxed by Flax or not."""
    leaves = {}
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        name = keystr(path).removesuffix(".value")
        while name in leaves:  # A custom node may give two children one key.
            name += "'"
        leaves[name] = x
    return leaves


def unboxed(scalar: Tree) -> Array:
    """A scalar of a state. NNX keeps each one in a variable."""
    x: Array = kinds.value(jax.tree.leaves(scalar, is_leaf=is_leaf)[0])
    return kinds.on_device(x) if isinstance(x, Array) else x


def structure(tree: Tree) -> PyTreeDef:
    return jax.tree.structure(tree, is_leaf=lambda x: x is None)


def like(tree: Tree, leaves: Iterable[Leaf]) -> Tree:
    """A tree of the structure of `tree`, where None counts as a leaf."""
    return structure(tree).unflatten(leaves)


def aligned(name: str, tree: Tree, reference: Tree) -> list[Leaf]:
    """The leaf of `tree` for each leaf of `reference`. None may stand for a subtree."""
    if tree is None:
        return [None] * structure(reference).num_leaves
    with contextlib.suppress(ValueError):  # The usual case, which must be quick.
        return list(structure(reference).flatten_up_to(tree))
    return spread(name, tree, reference, only_none=True)


def spread(
    name: str, prefix: object, reference: Tree, only_none: bool = False
) -> list[Leaf]:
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


def _is_empty(tree: Tree) -> bool:
    return tree is None or not structure(tree).num_leaves


def _is_hole(x: object) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def _related(a: Path, b: Path) -> bool:
    return a[: len(b)] == b[: len(a)]


def overlay(trees: Sequence[Tree]) -> Tree:
    """The trees of a partition's parts as one, with None where all have a hole."""

    def both(a: Tree, b: Tree) -> Tree:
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


def find(state: Tree, types: Container[object]) -> list[Tree]:
    """The outermost parts of `state` that are of one of these types."""
    parts = jax.tree.leaves(state, is_leaf=lambda x: type(x) in types)
    return [x for x in parts if type(x) in types]
