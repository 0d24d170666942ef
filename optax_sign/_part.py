"""What the layer-wise step tells a transformation that sees one layer at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

KEYWORD = "optax_sign_part"


class Part(NamedTuple):
    """An extra argument of `update`, under `KEYWORD`."""

    layer: Array | None = None  # Its index, which gives it rounding noise of its own.
    squares: Array | None = None  # Those of the whole gradient, for its norm.
    grads: Any = None  # The part of that gradient which `update` was given.
    masks: list[Any] | None = None  # Our optimizers add theirs, to be checked.

    def squares_for(self, grads: Any) -> Array | None:
        """`squares`, unless a link has changed the gradient or picked from it."""
        ours, theirs = (list(map(id, jax.tree.leaves(g))) for g in (self.grads, grads))
        return self.squares if ours == theirs else None


def among(extra_args: Mapping[str, Any]) -> Part:
    return extra_args.get(KEYWORD, Part())


def passed_on(extra_args: dict[str, Any], grads: Any, same: Any) -> dict[str, Any]:
    """`extra_args` for a link that gets `same`, the values of `grads` in new arrays."""
    part = among(extra_args)
    if part.squares_for(grads) is None:
        return extra_args
    return extra_args | {KEYWORD: part._replace(grads=same)}
