"""The parameters and the state as numbered leaves, and a step of `tx` on those."""

import numbers
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey, keystr

from optax_sign._arrays import kinds
from optax_sign._arrays.kinds import Tree
from optax_sign._jaxprs.questions import Values
from optax_sign._trees import align, extras, states
from optax_sign._trees.extras import Part


class Leaves(NamedTuple):
    """Something for each of some parameters, and of some leaves of the state."""

    params: Values
    state: Values

    def picked(self, like: "Leaves") -> "Leaves":
        return Leaves(*({i: a[i] for i in b} for a, b in zip(self, like, strict=True)))

    def merged(self, new: "Leaves") -> "Leaves":
        return Leaves(self.params | new.params, self.state | new.state)


class Optimizer:
    """`tx`, on leaves. `whole` has the state, and the parameters that `init` saw."""

    def __init__(
        self, tx: optax.GradientTransformationExtraArgs, params: Tree, state: Tree
    ) -> None:
        # `init` may have seen None in place of a whole subtree.
        holes = {
            name
            for ours in states.find(state)
            for name, is_none in _outline(ours[1])
            if is_none
        }
        self.tx = tx
        self._given, self._treedef = jax.tree.flatten_with_path(
            params, lambda path, _: keystr(path) in holes, is_leaf_takes_path=True
        )
        for seen in self._guesses(holes, state):
            # This state is the model for ours, as that of NNX has other boxes.
            self._fresh = jax.eval_shape(tx.init, self.tree(seen))
            if _outline(self._fresh) == _outline(state):
                self.whole = Leaves(seen, numbered(jax.tree.map(kinds.value, state)))
                self._shapes = extras.Shapes.of(self.tree(seen))
                return
        raise TypeError(f"state does not fit tx and params. {states.advice(state)}")

    def _guesses(self, holes: set[str], state: Tree) -> Iterator[Values]:
        """What `init` may have seen. Equinox users give it None for all else."""
        names = [keystr(path) for path, _ in self._given]
        arrays = {
            i: kinds.value(x)
            for i, (path, x) in enumerate(self._given)
            if names[i] not in holes and _may_be_trained(path, x)
        }
        yield {i: x for i, x in arrays.items() if kinds.is_float(x)}
        yield arrays
        absent = {
            max(filter(name.endswith, names), key=len, default=None)
            for name, is_none in _outline(state)
            if is_none
        }
        yield {i: x for i, x in arrays.items() if names[i] not in absent}

    def tree(self, some: Values) -> Tree:
        """A tree like the parameters, with None for all other leaves."""
        return jax.tree.unflatten(self._treedef, map(some.get, range(len(self._given))))

    def params(self, some: Values) -> Tree:
        """The caller's parameters, with some replaced."""
        leaves = (some.get(i, x) for i, (_, x) in enumerate(self._given))
        return jax.tree.unflatten(self._treedef, leaves)

    def step(self, old: Leaves, grads: Values, part: Part) -> Leaves:
        """Gradients that are missing are zeros."""
        tree = self.tree(
            {i: grads.get(i, _no_gradient(p)) for i, p in old.params.items()}
        )
        updates, state = self.tx.update(
            tree,
            rebuilt(self._fresh, old.state),
            self.tree(old.params),
            **{extras.PART: part._replace(grads=tree, shapes=self._shapes)},
        )
        places = self.tree({i: i for i in old.params})
        pairs = zip(
            *(align.aligned("updates", x, places) for x in (places, updates)),
            strict=True,
        )
        new = {
            i: optax.apply_updates(old.params[i], u)
            for i, u in pairs
            if u is not None and kinds.is_float(old.params.get(i))
        }
        return Leaves(old.params | new, numbered(state))


def numbered(tree: Tree) -> Values:
    return dict(enumerate(jax.tree.leaves(tree)))


def rebuilt(like: Tree, leaves: Values) -> Tree:
    """The inverse of `numbered`."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(leaves))


def _may_be_trained(path: align.Path, x: object) -> bool:
    """A number in a module is one of its settings, such as a dropout rate."""
    if isinstance(x, numbers.Number):
        return not any(isinstance(key, GetAttrKey) for key in path)
    return isinstance(x, (*kinds.ARRAY, jax.Ref)) or kinds.is_traced(x)


def _outline(tree: Tree) -> list[tuple[str, bool]]:
    """Each leaf's name, and whether it is None."""
    return [(name, x is None) for name, x in align.named(tree).items()]


def _no_gradient(p: Array) -> Tree:
    if kinds.is_float(p):
        return jnp.zeros_like(p)
    return np.zeros(p.shape, jax.dtypes.float0)
