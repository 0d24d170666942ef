"""Reads and writes the moments of any format, inside any chain or wrapper."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign import _checks, _rules, _step, _storage, _trees, _xla
from optax_sign._rounding import NEAREST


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
    mu: optax.Updates
    nu: optax.Updates | None = None


def get_moments(state: optax.OptState) -> Moments:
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
    parts = [_get(part, _checks.enabled()) for part in _find(state)]
    counts = jnp.stack([part.count for part in parts])
    nus = [part.nu for part in parts if part.nu is not None]
    mu = _trees.overlay([part.mu for part in parts])
    return Moments(counts.max(), mu, _trees.overlay(nus))


def set_moments(state: optax.OptState, moments: Moments) -> optax.OptState:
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
    moments = Moments(_trees.unboxed(count), *trees)
    _checks.hyperparameter("count", moments.count)
    return jax.tree.map(
        lambda x: _set(x, moments) if _is_ours(x) else x, state, is_leaf=_is_ours
    )


def sign_agreement(grads: optax.Updates, state: optax.OptState) -> Array:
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
    given, pairs = _trees.named(grads), []
    for name, m in _trees.named(get_moments(state).mu).items():
        if name not in given and m is not None:
            raise ValueError(
                f"grads{name} is missing; pass gradients for all parameters."
            )
        if m is not None and not _trees.is_absent(given[name]):
            g = _trees.value(given[name])
            _checks.like(f"grads{name}", g, "its parameter", m)
            pairs.append((g, m))
    return _agreement(pairs)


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


def _is_ours(x: Any) -> bool:
    return type(x) in _storage.BY_STATE


def _find(state: optax.OptState) -> list[Any]:
    parts = _trees.find(state, _storage.BY_STATE)
    if not parts:
        raise ValueError(f"state holds no optax_sign optimizer. {_trees.advice(state)}")
    if any(jnp.ndim(_trees.unboxed(part.count)) for part in parts):
        raise ValueError("state holds a batch of states; call this under jax.vmap.")
    return parts


@functools.partial(jax.jit, static_argnames="checking")
def _get(state: Any, checking: bool) -> Moments:
    fmt = _storage.BY_STATE[type(state)]
    (count, frame), tree = _trees.scalars(fmt, state), _trees.first_tree(fmt, state)
    moments = [
        fmt.load(stored, frame) if _storage.is_trained(stored) else None
        for _, stored in _trees.stored(fmt, state)
    ]
    return Moments(count, **_trees.unzip(fmt.moments, moments, _trees.structure(tree)))


def _set(state: Any, moments: Moments) -> Any:
    fmt = _storage.BY_STATE[type(state)]
    given = {field: _trees.named(getattr(moments, field)) for field in fmt.moments}
    new = [
        _rules.LeafMoments(
            *(_checked(k, name, given[k].get(name), stored[0]) for k in given)
        )
        if _storage.is_trained(stored)
        else None
        for name, stored in _trees.stored(fmt, state)
    ]
    return _encode(state, moments.count, new)


def _checked(field: str, name: str, x: Any, stored: Array) -> Array:
    label, x = f"moments.{field}{name}", _trees.value(x)
    if x is None:
        raise ValueError(f"{label} is missing; this optimizer's state needs it.")
    _checks.like(label, x, "its parameter", stored)
    # A compact code would turn such a value into a plausible one.
    valid = jnp.all(jnp.isfinite(x) & ((field == "mu") | (x.real >= 0)))
    if not isinstance(valid, jax.core.Tracer) and not valid:
        raise ValueError(f"{label} must be finite, and nu must not be negative.")
    return x


@jax.jit
def _encode(state: Any, count: Array, new: list[_rules.LeafMoments | None]) -> Any:
    fmt = _storage.BY_STATE[type(state)]
    frame, rows = _trees.scalars(fmt, state)[1], []
    for (_, old), moments in zip(_trees.stored(fmt, state), new, strict=True):
        if old is not None and moments is not None:
            # The zeros give the result the sharding of what it replaces.
            zeros = _xla.zeros_like(old[0], old[0].dtype)
            stored = _step.sharded_like(zeros, fmt.store(moments, frame, NEAREST))
            old = tuple(zeros + x.astype(zeros.dtype) for x in stored)
        rows.append(old)
    count = jnp.asarray(count).astype(jnp.int32).reshape(())
    count = jax.tree.map(lambda _: count, state.count)  # Keeps NNX's box.
    treedef = _trees.structure(_trees.first_tree(fmt, state))
    return state._replace(count=count, **_trees.unzip(fmt.trees, rows, treedef))
