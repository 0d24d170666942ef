"""Schedules for `sign_decay` and the learning rate, as TensorFlow defines them.

Throughout, `T` is `decay_steps`, `n` is `num_periods` and `x = min(step, T) / T`.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks
from optax_sign._arrays.kinds import Leaf

type _Settings = dict[str, Array]
type _Formula = Callable[[Array, _Settings], Array]


def linear_sign_decay(decay_steps: ArrayLike) -> optax.Schedule:
    """`1 - x`, where `x = min(step, decay_steps) / decay_steps`.

    Example:
        >>> [float(optax_sign.linear_sign_decay(4)(step)) for step in (0, 1, 4, 9)]
        [1.0, 0.75, 0.0, 0.0]
    """
    return _schedule(_linear, decay_steps=decay_steps)


def cosine_sign_decay(
    decay_steps: ArrayLike,
    num_periods: ArrayLike = 0.5,
    zero_after: ArrayLike | None = None,
) -> optax.Schedule:
    """`(1 + cos(2*pi*n*x)) / 2`, and 0 once `n*x >= zero_after`.

    `n` is `num_periods` and `x = min(step, decay_steps) / decay_steps`.

    Example:
        >>> f = optax_sign.cosine_sign_decay(100)
        >>> [round(float(f(step)), 3) for step in (0, 25, 50, 100)]
        [1.0, 0.854, 0.5, 0.0]
    """
    return _schedule(
        _cosine, decay_steps=decay_steps, num_periods=num_periods, zero_after=zero_after
    )


def restart_sign_decay(
    decay_steps: ArrayLike,
    num_periods: ArrayLike = 1,
    zero_after: ArrayLike | None = None,
) -> optax.Schedule:
    """`(1 + cos(pi * frac(n*x))) / 2`, and 0 once `n*x >= zero_after`.

    `n` is `num_periods` and `x = min(step, decay_steps) / decay_steps`. For a whole
    `n` it is back at 1 from `decay_steps` on, unless `zero_after` is `n` or less.

    Example:
        >>> f = optax_sign.restart_sign_decay(100, num_periods=2)
        >>> [round(float(f(step)), 3) for step in (0, 25, 49, 50, 100)]
        [1.0, 0.5, 0.001, 1.0, 1.0]
    """
    return _schedule(
        _restart,
        decay_steps=decay_steps,
        num_periods=num_periods,
        zero_after=zero_after,
    )


def linear_cosine_decay_schedule(
    init_value: ArrayLike,
    decay_steps: ArrayLike,
    num_periods: ArrayLike = 0.5,
    alpha: ArrayLike = 0.0,
    beta: ArrayLike = 0.001,
) -> optax.Schedule:
    """`init_value * ((alpha + 1 - x) * (1 + cos(2*pi*n*x)) / 2 + beta)`.

    `n` is `num_periods` and `x = min(step, decay_steps) / decay_steps`.

    Example:
        >>> lr = optax_sign.linear_cosine_decay_schedule(1.0, 100)
        >>> [round(float(lr(step)), 3) for step in (0, 50, 100)]
        [1.001, 0.251, 0.001]
    """
    return _schedule(
        _linear_cosine,
        init_value=init_value,
        decay_steps=decay_steps,
        num_periods=num_periods,
        alpha=alpha,
        beta=beta,
    )


def noisy_linear_cosine_decay_schedule(
    init_value: ArrayLike,
    decay_steps: ArrayLike,
    initial_variance: ArrayLike = 1.0,
    variance_decay: ArrayLike = 0.55,
    num_periods: ArrayLike = 0.5,
    alpha: ArrayLike = 0.0,
    beta: ArrayLike = 0.001,
    *,
    seed: ArrayLike = 0,
) -> optax.Schedule:
    """`linear_cosine_decay_schedule` with Gaussian noise added to its linear term.

    The variance is `initial_variance / (1 + min(step, decay_steps))**variance_decay`,
    and the noise depends on `seed` and the step alone. As in TensorFlow it is not
    clipped, so the rate can be negative, most often early on. Pass it straight to an
    optimizer: outside `jit`, `optax.inject_hyperparams` hands over each rate as a
    constant, and a negative constant is refused.

    Example:
        >>> lr = optax_sign.noisy_linear_cosine_decay_schedule(1.0, 100, seed=3)
        >>> bool(lr(7) == lr(7)), round(float(lr(100)), 3)
        (True, 0.001)
    """
    return _schedule(
        _noisy_linear_cosine,
        checks.seed(seed),
        init_value=init_value,
        decay_steps=decay_steps,
        initial_variance=initial_variance,
        variance_decay=variance_decay,
        num_periods=num_periods,
        alpha=alpha,
        beta=beta,
    )


def _schedule(
    formula: _Formula, seed: ArrayLike | None = None, **given: ArrayLike | None
) -> optax.Schedule:
    if given.get("zero_after") is None:
        given.pop("zero_after", None)
    settings: dict[str, Leaf] = {}
    for name, value in given.items():
        number = checks.hyperparameter(name, value)
        settings[name] = value if number is None else number
    if "num_periods" in settings:
        settings["turns"], settings["steps"] = _pace(
            settings["num_periods"], settings["decay_steps"]
        )
    return functools.partial(_evaluate, formula, seed, settings)


def _pace(n: float | Array, total: float | Array) -> tuple[ArrayLike, ArrayLike]:
    """`n / total` as whole turns in so many steps, since a float cannot hold 1.4."""
    if isinstance(n, float):
        fraction = Fraction(n).limit_denominator(1000)
        if math.isclose(fraction, n, rel_tol=2**-23):
            return float(fraction.numerator), total * float(fraction.denominator)
    return n, total


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(
    formula: _Formula, seed: Array | None, settings: _Settings, step: Array
) -> Array:
    s = {name: jnp.asarray(value, float) for name, value in settings.items()}
    t = jnp.minimum(jnp.asarray(step, float), s["decay_steps"])
    if seed is not None:
        normal = jnp.vectorize(
            lambda i: jax.random.normal(jax.random.fold_in(jax.random.key(seed), i))
        )
        s["noise"] = normal(step.astype(jnp.uint32))
    value = formula(t, s)
    if "zero_after" in s:
        # Four roundings must not delay the end: in float32, 0.3 * 100 is above 30.
        end = s["zero_after"] * s["decay_steps"]
        slack = 2 * float(jnp.finfo(t.dtype).eps) * abs(end)
        return jnp.where(s["num_periods"] * t >= end - slack, 0, value)
    return value


# The formulas take t = min(step, T) and divide by T last, so that ends and restarts
# fall on the very step.
def _linear(t: Array, s: _Settings) -> Array:
    return (s["decay_steps"] - t) / s["decay_steps"]


def _cosine(t: Array, s: _Settings) -> Array:
    return (1 + jnp.cos(2 * jnp.pi * _phase(t, s))) / 2


def _restart(t: Array, s: _Settings) -> Array:
    return (1 + jnp.cos(jnp.pi * _phase(t, s))) / 2


def _linear_cosine(t: Array, s: _Settings) -> Array:
    linear = s["alpha"] + _linear(t, s)
    return s["init_value"] * (linear * _cosine(t, s) + s["beta"])


def _noisy_linear_cosine(t: Array, s: _Settings) -> Array:
    deviation = jnp.sqrt(s["initial_variance"] / (1 + t) ** s["variance_decay"])
    return _linear_cosine(t, {**s, "alpha": s["alpha"] + deviation * s["noise"]})


def _phase(t: Array, s: _Settings) -> Array:
    """`frac(n*x)`. Each half of the bits of `t` has an exact product with `turns`."""
    high = jax.lax.reduce_precision(t, exponent_bits=11, mantissa_bits=11)
    a, b = (s["turns"] * part % s["steps"] for part in (high, t - high))
    return (a - s["steps"] + b) % s["steps"] / s["steps"]
