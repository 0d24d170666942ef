"""How a guard skips a step without keeping two copies of the state."""

from collections.abc import Sequence
from typing import Self

import jax
from jax import Array

from optax_sign._arrays import kinds, sharding
from optax_sign._arrays.kernel import Verdict
from optax_sign._arrays.kinds import Leaf, Tree


@jax.tree_util.register_pytree_node_class
class Gate:
    """A guard's verdict, on its way to our optimizers as an extra argument.

    Choosing between an old and a new state takes room for both. So our optimizers
    choose inside their kernels, and vouch for the arrays that they return. The guard
    chooses for all others: those of other libraries, and any that a wrapper changed.
    Arrays are known by identity. A copy of a gate knows none, which costs only speed.
    """

    def __init__(
        self, verdict: Verdict, clipped: Tree = (), unclipped: Tree = ()
    ) -> None:
        self.verdict = verdict
        self._unclipped = _by_identity(clipped, unclipped)
        # What each array equals in a skipped step, where None means zeros.
        self._vouched: dict[int, tuple[Array, Array | None]] = {}

    def unclipped(self, grads: Tree) -> Tree | None:
        """The gradient from before it was clipped, if nothing has changed it since."""
        if all(id(g) in self._unclipped for g in jax.tree.leaves(grads)):
            return jax.tree.map(lambda g: self._unclipped[id(g)][1], grads)
        return None

    def vouch(self, fields: Sequence[str], old: Tree, updates: Tree, new: Tree) -> None:
        """Notes that a skipped step has no `updates`, and keeps these fields."""
        after, before = ([getattr(s, k) for k in fields] for s in (new, old))
        self._vouched |= _by_identity(after, before)
        self._vouched |= {id(u): (u, None) for u in jax.tree.leaves(updates)}

    def choose(self, old: Tree, updates: Tree, new: Tree) -> tuple[Tree, Tree]:
        """`updates` and the `new` state if the step is live, or zeros and the `old`."""
        leaves, treedef = jax.tree.flatten((updates, new))
        before = [None] * len(jax.tree.leaves(updates)) + jax.tree.leaves(old)
        pairs = {
            i: (x, was)
            for i, (x, was) in enumerate(zip(leaves, before, strict=True))
            if not (x is was or kinds.is_absent(x) or self._vouches(x, was))
        }
        for i, x in _chosen(self.verdict.live, pairs).items():
            leaves[i] = x
        updates, new = jax.tree.unflatten(treedef, leaves)
        return updates, new

    def _vouches(self, x: Leaf, was: Leaf) -> bool:
        return id(x) in self._vouched and self._vouched[id(x)][1] is was

    def tree_flatten(self) -> tuple[tuple[Verdict], None]:
        return (self.verdict,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Verdict]) -> Self:
        return cls(*children)


def _by_identity(keys: Tree, values: Tree) -> dict[int, tuple[Leaf, Leaf]]:
    """The leaves of two trees, in pairs. Holding a key keeps its `id` from reuse."""
    pairs = zip(jax.tree.leaves(keys), jax.tree.leaves(values), strict=True)
    return {id(key): (key, value) for key, value in pairs}


@jax.jit
def _chosen(
    live: Array, pairs: dict[int, tuple[Array, Array | None]]
) -> dict[int, Array]:
    return {i: sharding.select(live, *pair) for i, pair in pairs.items()}
