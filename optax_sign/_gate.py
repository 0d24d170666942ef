"""How a guard skips a step without keeping two copies of the state."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_sign import _step, _trees
from optax_sign._kernel import Verdict
from optax_sign._storage import BY_STATE


@jax.tree_util.register_pytree_node_class
class Gate:
    """A guard's verdict, on its way to our optimizers as an extra argument.

    Choosing between an old and a new state takes room for both. So our optimizers
    choose inside their kernels, and vouch for the arrays that they return. The guard
    chooses for all others: those of other libraries, and any that a wrapper changed.
    Arrays are known by identity. A copy of a gate knows none, which costs only speed.
    """

    def __init__(
        self, verdict: Verdict, clipped: Any = (), unclipped: Any = ()
    ) -> None:
        self.verdict = verdict
        self._unclipped = _by_identity(clipped, unclipped)
        # What each array equals in a skipped step, where None means zeros.
        self._vouched: dict[int, tuple[Array, Any]] = {}

    def update(
        self,
        tx: optax.GradientTransformationExtraArgs,
        grads: Any,
        state: Any,
        params: Any,
        /,
        **extra_args: Any,
    ) -> tuple[Any, Any]:
        """`tx.update`, with this gate in place of any other if `tx` can use it."""
        extra_args.pop("optax_sign_gate", None)
        if _trees.find(state, BY_STATE):
            # A line search refuses keywords that it does not know.
            with contextlib.suppress(TypeError):
                return tx.update(
                    grads, state, params, **extra_args, optax_sign_gate=self
                )
        return tx.update(grads, state, params, **extra_args)

    def open(self, grads: Any) -> tuple[Any, Verdict, bool]:
        """A gradient and a verdict for a kernel, and whether the first is computed.

        If nothing has changed the gradient since it was clipped, the kernel can clip.
        """
        if all(id(g) in self._unclipped for g in jax.tree.leaves(grads)):
            return (
                jax.tree.map(lambda g: self._unclipped[id(g)][1], grads),
                self.verdict,
                False,
            )
        return grads, self.verdict._replace(factors=()), True

    def vouch(self, fields: Sequence[str], old: Any, updates: Any, new: Any) -> None:
        """Notes that a skipped step has no `updates`, and keeps these fields."""
        after, before = ([getattr(s, k) for k in fields] for s in (new, old))
        self._vouched |= _by_identity(after, before)
        self._vouched |= {id(u): (u, None) for u in jax.tree.leaves(updates)}

    def choose(self, old: Any, updates: Any, new: Any) -> tuple[Any, Any]:
        """`updates` and the `new` state if the step is live, or zeros and the `old`."""
        leaves, treedef = jax.tree.flatten((updates, new))
        before = [None] * len(jax.tree.leaves(updates)) + jax.tree.leaves(old)
        pairs = {
            i: (x, was)
            for i, (x, was) in enumerate(zip(leaves, before, strict=True))
            if not (x is was or _trees.is_absent(x) or self._vouches(x, was))
        }
        for i, x in _chosen(self.verdict.live, pairs).items():
            leaves[i] = x
        return jax.tree.unflatten(treedef, leaves)

    def _vouches(self, x: Any, was: Any) -> bool:
        return id(x) in self._vouched and self._vouched[id(x)][1] is was

    def tree_flatten(self) -> tuple[tuple[Verdict], None]:
        return (self.verdict,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Verdict]) -> Self:
        return cls(*children)


def _by_identity(keys: Any, values: Any) -> dict[int, tuple[Any, Any]]:
    """The leaves of two trees, in pairs. Holding a key keeps its `id` from reuse."""
    pairs = zip(jax.tree.leaves(keys), jax.tree.leaves(values), strict=True)
    return {id(key): (key, value) for key, value in pairs}


@jax.jit
def _chosen(live: Array, pairs: dict[int, tuple[Array, Any]]) -> dict[int, Array]:
    return {i: select(live, *pair) for i, pair in pairs.items()}


def select(condition: Any, new: Array, old: Array | None) -> Array:
    """`new` or `old`, in the dtype and sharding of `new`. None means zeros."""
    new, old = _trees.value(new), _trees.value(old)
    if old is None:
        return jnp.where(condition, new, jnp.zeros((), new.dtype))
    old = old if old.dtype == new.dtype else old.astype(new.dtype)
    return jnp.where(condition, new, _step.sharded_like(new, old))
