"""The keywords that our wrappers add to `update`, for our optimizers further in."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import keystr

from optax_sign._arrays.kinds import Leaf, Tree
from optax_sign._trees import align, states

type Extras = Mapping[str, Any]

GATE, ON_THE_FLY, PART = "optax_sign_gate", "optax_sign_on_the_fly", "optax_sign_part"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OnTheFly:
    """Says that the gradient is computed from another, and should not be stored."""


def offer(
    hints: Extras,
    tx: optax.GradientTransformationExtraArgs,
    args: tuple[Tree, Tree, Tree],
    extras: Extras,
) -> tuple[Tree, Tree]:
    """`tx.update`, with keywords that save only memory or time if `tx` can use them."""
    grads, state, params = args
    extras = {k: x for k, x in extras.items() if k not in hints}
    if hints and states.find(state):
        # A line search refuses keywords that it does not know.
        with contextlib.suppress(TypeError):
            return tx.update(grads, state, params, **extras, **hints)
    return tx.update(grads, state, params, **extras)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shapes:
    """Those of the whole parameters, each with its path."""

    pairs: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, params: Tree) -> "Shapes":
        leaves = jax.tree.leaves_with_path(params)
        return cls(tuple((keystr(path), p.shape) for path, p in leaves))

    def restored(self, params: Tree) -> Tree:
        """`params` as a mask must see them, with zeros for any stack that was cut."""
        shapes = dict(self.pairs)

        def whole(path: align.Path, p: Leaf) -> Leaf:
            shape = shapes.get(keystr(path))
            return p if shape in (None, p.shape) else jnp.zeros(shape, p.dtype)

        return jax.tree.map_with_path(whole, params) if shapes else params


class Part(NamedTuple):
    """What the layer-wise step tells a transformation that sees one layer at a time."""

    layer: Array | None = None  # Its index, which gives it rounding noise of its own.
    squares: Array | None = None  # Those of the whole gradient, for its norm.
    grads: Tree = None  # The part of that gradient which `update` was given.
    shapes: Shapes = Shapes()

    @classmethod
    def among(cls, extras: Extras) -> "Part":
        part: Part = extras.get(PART, cls())
        return part

    def squares_for(self, grads: Tree) -> Array | None:
        """`squares`, unless a link has changed the gradient or picked from it."""
        ours, theirs = (list(map(id, jax.tree.leaves(g))) for g in (self.grads, grads))
        return self.squares if ours == theirs else None


def passed_on(extras: Extras, grads: Tree, same: Tree) -> Extras:
    """`extras` for a link that gets `same`, the values of `grads` in new arrays."""
    part = Part.among(extras)
    if part.squares_for(grads) is None:
        return extras
    return {**extras, PART: part._replace(grads=same)}
