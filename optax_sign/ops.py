"""MindSpore's `ApplyAdaMax`, `ApplyAddSign` and `ApplyPowerSign` as pure functions.

Arrays are float16, bfloat16, float32 or float64, from JAX or NumPy, and of one shape.
The arithmetic is in the widest of their dtypes, and in float32 at least; each output
has the dtype of its own input. Scalars are Python numbers or one-element float arrays.

A wrong type or dtype raises `TypeError`, and a wrong shape `ValueError`.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_sign._arrays import checks, fences, kinds, rules, shapes
from optax_sign._arrays.formats import FULL
from optax_sign._arrays.kernel import Kernel
from optax_sign._arrays.kinds import Arrays, Leaf
from optax_sign._arrays.rules import Formula
from optax_sign._trees.step import cast

_enable_x64 = vars(jax if "enable_x64" in vars(jax) else jax.experimental)["enable_x64"]


def apply_adamax(
    var: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    beta1_power: ArrayLike,
    lr: ArrayLike,
    beta1: ArrayLike,
    beta2: ArrayLike,
    epsilon: ArrayLike,
    grad: ArrayLike,
) -> tuple[Array, Array, Array]:
    """One AdaMax step. Returns the new `(var, m, v)`.

        m = beta1 * m + (1 - beta1) * grad
        v = max(beta2 * v, abs(grad))
        var = var - lr / (1 - beta1_power) * m / (v + epsilon)

    `beta1_power` is `beta1**t`, with `t` counted from 1.

    Example:
        >>> var, zeros, grad = jnp.ones(2), jnp.zeros(2), jnp.array([3.0, -4.0])
        >>> var, m, v = optax_sign.ops.apply_adamax(
        ...     var, zeros, zeros, 0.5, 0.25, 0.5, 0.999, 1e-8, grad
        ... )
        >>> print(var, m, v)
        [0.75 1.25] [ 1.5 -2. ] [3. 4.]
    """
    power = checks.operator_scalar("beta1_power", beta1_power)
    if power is not None and np.float32(power.real) == 1:
        raise ValueError(
            "beta1_power is 1, so the step would divide by 0; pass beta1**t with t "
            "counted from 1."
        )
    scalars = dict(
        beta1_power=beta1_power, lr=lr, beta1=beta1, beta2=beta2, epsilon=epsilon
    )
    var, m, v = _apply(_adamax, scalars, var=var, m=m, v=v, grad=grad)
    return var, m, v


def apply_addsign(
    var: ArrayLike,
    m: ArrayLike,
    lr: ArrayLike,
    alpha: ArrayLike,
    sign_decay: ArrayLike,
    beta: ArrayLike,
    grad: ArrayLike,
) -> tuple[Array, Array]:
    """One AddSign step. Returns the new `(var, m)`.

        m = beta * m + (1 - beta) * grad
        var = var - lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad

    Example:
        >>> var, m, grad = jnp.zeros(2), jnp.array([8.0, -8.0]), jnp.ones(2)
        >>> print(*optax_sign.ops.apply_addsign(var, m, 0.5, 1.0, 0.5, 0.5, grad))
        [-0.75 -0.25] [ 4.5 -3.5]
    """
    scalars = dict(lr=lr, alpha=alpha, sign_decay=sign_decay, beta=beta)
    var, m = _apply(_addsign, scalars, var=var, m=m, grad=grad)
    return var, m


def apply_powersign(
    var: ArrayLike,
    m: ArrayLike,
    lr: ArrayLike,
    logbase: ArrayLike,
    sign_decay: ArrayLike,
    beta: ArrayLike,
    grad: ArrayLike,
) -> tuple[Array, Array]:
    """One PowerSign step, where `logbase = ln(base)`. Returns the new `(var, m)`.

        m = beta * m + (1 - beta) * grad
        var = var - lr * exp(logbase * sign_decay * sign(grad) * sign(m)) * grad

    Example:
        >>> var, m, grad = jnp.zeros(2), jnp.array([8.0, -8.0]), jnp.ones(2)
        >>> var, m = optax_sign.ops.apply_powersign(var, m, 1.0, 1.0, 1.0, 0.5, grad)
        >>> print(f"{var[0]:.3f} {var[1]:.3f}", m)
        -2.718 -0.368 [ 4.5 -3.5]
    """
    scalars = dict(lr=lr, logbase=logbase, sign_decay=sign_decay, beta=beta)
    var, m = _apply(_powersign, scalars, var=var, m=m, grad=grad)
    return var, m


def _adamax(
    beta1_power: Array, lr: Array, beta1: Array, beta2: Array, epsilon: Array
) -> Formula:
    size = -lr / (1 - beta1_power)
    kept = rules.MomentumAndPeak(beta1, beta2, epsilon)
    return Formula(kept, lambda new, g: size * new.ratio(epsilon))


def _addsign(lr: Array, alpha: Array, sign_decay: Array, beta: Array) -> Formula:
    hyper = dict(b1=beta, alpha=alpha, sign_decay=sign_decay)
    return rules.ADDSIGN.at(-lr, jnp.ones_like(lr), hyper)  # Every step is alike.


def _powersign(lr: Array, logbase: Array, sign_decay: Array, beta: Array) -> Formula:
    # exp(logbase * f) as e**(logbase * f), since exp(logbase) alone may overflow.
    hyper = dict(
        b1=beta, base=jnp.full_like(lr, math.e), sign_decay=logbase * sign_decay
    )
    return rules.POWERSIGN.at(-lr, jnp.ones_like(lr), hyper)


def _apply(
    formula: Callable[..., Formula], scalars: dict[str, ArrayLike], **arrays: Leaf
) -> Arrays:
    for name, value in scalars.items():
        checks.operator_scalar(name, value)
    for name, x in arrays.items():
        checks.array(name, x)
    # JAX would otherwise narrow a NumPy float64 without a word.
    is_double = any(x.dtype == np.float64 for x in arrays.values())
    with _enable_x64(True) if is_double else contextlib.nullcontext():
        return _run(formula, scalars, arrays)


@functools.partial(checks.jit, statics=1)
def _run(
    formula: Callable[..., Formula],
    scalars: dict[str, ArrayLike],
    arrays: dict[str, Array],
) -> Arrays:
    for name, x in arrays.items():
        checks.floating(name, x)
        checks.shape(name, x, "var", arrays["var"].shape)
    dtype = kinds.widest(jnp.float32, *(x.dtype for x in arrays.values()))
    kernel = Kernel(dtype, dtype, formula(**cast(scalars, dtype)), FULL, {}, {})

    def advance(old: Arrays, grad: Array) -> Arrays:
        def new() -> Arrays:
            var, *moments = (x.astype(dtype) for x in old)
            update, stored = kernel.step(tuple(moments), grad.astype(dtype))
            pairs = zip((var + update, *stored), old, strict=True)
            return tuple(x.astype(like.dtype) for x, like in pairs)

        if all(x.dtype == dtype for x in old[1:]):
            return new()
        # The step takes the moments before they are narrowed, so it reads the old ones.
        return fences.in_order(lambda: new()[0], lambda: new()[1:], old)

    old = tuple(arrays[name] for name in ("var", "m", "v") if name in arrays)
    return shapes.vectorized(advance, old, arrays["grad"])
