"""Reads and writes the moments of any format, inside any chain or wrapper."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks, kinds, sharding
from optax_sign._arrays.kinds import Arrays, Leaf, Tree
from optax_sign._arrays.rounding import NEAREST
from optax_sign._trees import align, states


class Moments(NamedTuple):
    """An optimizer's state as floats.

    Attributes:
        count: The number of updates so far.
        mu: The momentum `m`, shaped like the parameters, without bias correction.
        nu: AdaMax's `v`, without `eps`. None for the sign rules.

    Example:
        >>> print(*optax_sign.Moments(count=3, mu=jnp.array([0.5])))
        3 [0.5] None
    """

    count: ArrayLike  # type: ignore[assignment]
    mu: Tree
    nu: Tree = None


def get_moments(state: Tree) -> Moments:
    """Decodes the state of this library's optimizers, wherever it is in `state`.

    The parts of an `optax.partition` are joined into one tree. A parameter that has
    no such moment, because another optimizer has it, gets None.

    Example:
        >>> adamax = optax_sign.adamax(0.1, state_format="16bit")
        >>> tx = optax.chain(optax.clip(1.0), adamax)
        >>> _, state = tx.update(jnp.array([0.5, -3.0]), tx.init(jnp.zeros(2)))
        >>> count, mu, nu = optax_sign.get_moments(state)
        >>> print(count, f"{mu[1]:.2f} {nu[1]:.2f}")
        1 -0.10 1.00
    """
    parts = [_get(part) for part in _find(state)]
    counts = jnp.stack([part.count for part in parts])
    nus = [part.nu for part in parts if part.nu is not None]
    mu = align.overlay([part.mu for part in parts])
    return Moments(counts.max(), mu, align.overlay(nus))


def set_moments(state: Tree, moments: Moments) -> Tree:
    """Returns `state` with `moments` encoded into it.

    This changes a run's format, or takes it over from another library. The state of
    other transformations in `state` is left as it is. The moments are rounded to the
    nearest value of the format, so a call at every step would lose small changes.

    Example:
        >>> state = optax_sign.addsign(0.1, state_format="8bit").init(jnp.zeros(2))
        >>> moments = optax_sign.Moments(count=100, mu=jnp.array([0.25, -3.0]))
        >>> print(*optax_sign.get_moments(optax_sign.set_moments(state, moments)))
        100 [ 0.25 -3.  ] None
    """
    _find(state)
    count, *trees = moments
    moments = Moments(align.unboxed(count), *trees)
    checks.hyperparameter("count", moments.count)
    return jax.tree.map(
        lambda x: _set(x, moments) if _is_ours(x) else x, state, is_leaf=_is_ours
    )


def sign_agreement(grads: Tree, state: Tree) -> Array:
    """The share of non-zero gradients with `sign(g) == sign(m)`, for logging.

    Pass the state that `update` returned to see what the sign rules saw. Near 1, the
    gradients keep their direction. At 0.5 or below, they are mostly noise, or the steps
    overshoot. It is 0 if every gradient is 0.

    Example:
        >>> tx = optax_sign.addsign(0.1)
        >>> _, state = tx.update(jnp.ones(3), tx.init(jnp.zeros(3)))
        >>> print(optax_sign.sign_agreement(jnp.array([2.0, -2.0, 0.0]), state))
        0.5
    """
    given, pairs = align.named(grads), []
    for name, m in align.named(get_moments(state).mu).items():
        if name not in given and m is not None:
            raise ValueError(
                f"grads{name} is missing; pass gradients for all parameters."
            )
        if m is not None and not kinds.is_absent(given[name]):
            g = kinds.value(given[name])
            checks.like(f"grads{name}", g, "its parameter", m)
            pairs.append((g, m))
    share: Array = _agreement(pairs)
    return share


@jax.jit
def _agreement(pairs: list[tuple[Array, Array]]) -> Array:
    agreeing = moving = jnp.float32(0)
    for pair in pairs:
        for part in (jnp.real, jnp.imag)[: 1 + jnp.iscomplexobj(pair[1])]:
            g, m = map(part, pair)
            same = (g > 0) & (m > 0) | (g < 0) & (m < 0)
            agreeing += jnp.sum(same, dtype=jnp.float32)
            moving += jnp.sum(g != 0, dtype=jnp.float32)
    return agreeing / jnp.maximum(moving, 1)


def _is_ours(x: object) -> bool:
    return type(x) in states.BY_STATE


def _find(state: Tree) -> list[Tree]:
    parts = states.find(state)
    if not parts:
        raise ValueError(f"state holds no optax_sign optimizer. {states.advice(state)}")
    if any(jnp.ndim(align.unboxed(part.count)) for part in parts):
        raise ValueError("state holds a batch of states; call this under jax.vmap.")
    return parts


@checks.jit
def _get(state: Tree) -> Moments:
    layout = states.BY_STATE[type(state)]
    count, frame = layout.scalars(state)
    each = [
        layout.format.load(stored, frame, jnp.float32).moments if is_trained else ()
        for _, stored, is_trained in layout.slots(state)
    ]
    return Moments(count, **states.unzip(layout.moments, each, layout.tree(state)))


def _set(state: Tree, moments: Moments) -> Tree:
    layout = states.BY_STATE[type(state)]
    given = {field: align.named(getattr(moments, field)) for field in layout.moments}
    new = {
        name: tuple(_checked(k, name, given[k].get(name), stored[0]) for k in given)
        for name, stored, is_trained in layout.slots(state)
        if is_trained
    }
    return _encode(state, moments.count, new)


def _checked(field: str, name: str, x: Leaf, stored: Array) -> Leaf:
    label, x = f"moments.{field}{name}", kinds.value(x)
    if x is None:
        raise ValueError(f"{label} is missing; this optimizer's state needs it.")
    checks.like(label, x, "its parameter", stored)
    # A compact code would turn such a value into a plausible one.
    valid = jnp.all(jnp.isfinite(x) & ((field == "mu") | (x.real >= 0)))
    if not kinds.is_traced(valid) and not valid:
        raise ValueError(f"{label} must be finite, and nu must not be negative.")
    return x


@jax.jit
def _encode(state: Tree, count: Array, new: dict[str, Arrays]) -> Tree:
    layout = states.BY_STATE[type(state)]
    frame = layout.scalars(state)[1]

    def encoded(name: str, old: Array) -> Arrays:
        # The zeros give the result the sharding of what it replaces.
        zeros = sharding.zeros_like(old, old.dtype)
        stored = sharding.like(zeros, layout.format.store(new[name], frame, NEAREST))
        return tuple(zeros + x.astype(zeros.dtype) for x in stored)

    each = [
        encoded(name, stored[0]) if is_trained else stored
        for name, stored, is_trained in layout.slots(state)
    ]
    count = jnp.asarray(count).astype(jnp.int32).reshape(())
    boxed = jax.tree.map(lambda _: count, state.count)  # As NNX has it.
    trees = states.unzip(layout.trees, each, layout.tree(state))
    return state._replace(count=boxed, **trees)
