"""Running and differentiating a function on each micro-batch in turn."""

from collections.abc import Callable, Collection, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_sign._arrays import kinds, sharding
from optax_sign._arrays.kinds import Leaf
from optax_sign._jaxprs.questions import Values
from optax_sign._trees.float32 import widened


class Batches(NamedTuple):
    """The values in `split` have a leading axis, if there is more than one batch.

    All batches share the others.
    """

    size: int
    split: Set[int]

    def has_axis(self, key: int) -> bool:
        return self.size > 1 and key in self.split

    def first(self, values: Values) -> Values:
        return {k: x[0] if self.has_axis(k) else x for k, x in values.items()}

    def map(self, fn: Callable[[Values], Values], values: Values) -> Values:
        """The results of `fn`, for each batch."""
        if self.size == 1:
            return fn(values)
        xs = {k: x for k, x in values.items() if k in self.split}
        return lax.scan(lambda _, x: (None, fn(values | x)), None, xs, self.size)[1]

    def pull(
        self,
        fn: Callable[[Values], Values],
        values: Values,
        inputs: Collection[int],
        cotangents: Values,
    ) -> tuple[Values, Values]:
        """The cotangents of some `inputs` of `fn`, from those of some of its results.

        Those of shared values are summed over the batches. All results come second.
        """

        def once(values: Values, cotangents: Values) -> tuple[Values, Values]:
            def chosen(some: Values) -> tuple[Values, Values]:
                results = fn(values | some)
                return {k: results[k] for k in cotangents}, results

            some = {k: values[k] for k in inputs}
            _, backward, results = jax.vjp(chosen, some, has_aux=True)
            return backward(cotangents)[0], results

        def add(
            sums: Values, x: tuple[Values, Values]
        ) -> tuple[Values, tuple[Values, Values]]:
            grads, results = once(values | x[0], x[1])
            own = {k: g for k, g in grads.items() if k not in sums}
            return added(sums, grads), (own, results)

        if self.size == 1:
            return once(values, cotangents)
        xs = {k: x for k, x in values.items() if k in self.split}, cotangents
        sums = zero_sums({k: values[k] for k in inputs if k not in self.split})
        sums, ys = lax.scan(add, sums, xs, self.size)
        own, results = ys
        return own | finished(sums, values), results


def zero_sums(like: Values) -> Values:
    """Sums are float32 at least."""
    return {k: jnp.zeros_like(widened(x)) for k, x in like.items()}


def added(sums: Values, terms: Values) -> Values:
    return {k: x + widened(terms[k]) for k, x in sums.items()}


def finished(sums: Values, like: Values) -> Values:
    return {k: x.astype(like[k].dtype) for k, x in sums.items()}


def split_batch(name: str, x: Leaf, size: int) -> Array:
    """An array of the batch, in `size` parts along a new first axis."""
    if not x.ndim or x.shape[0] % size:
        raise ValueError(
            f"batch{name} has shape {x.shape}, but its first axis must divide into "
            f"micro_batches={size}. Pass what they all share as a later argument."
        )
    spec = jax.P(None, *sharding.of(x).spec)
    shape = size, x.shape[0] // size, *x.shape[1:]
    return jnp.reshape(x, shape, out_sharding=sharding.out(x, spec))


def may_be_a_key(x: object) -> bool:
    """Whether `x` is from `jax.random.key`, or looks like one from `PRNGKey`."""
    if not isinstance(x, kinds.ARRAY):
        return False
    is_raw = x.dtype == "uint32" and x.shape[-1:] in [(2,), (4,)]
    return is_raw or kinds.is_key(x)


def split_key(key: Array, size: int) -> Array:
    """`fold_in(key, i)` for each batch `i`."""
    if key.ndim > (key.dtype == "uint32"):
        return jax.vmap(split_key, (0, None), 1)(key, size)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(size))
