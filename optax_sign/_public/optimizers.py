"""The public optimizers, and their directions for `optax.chain`."""

import math

import numpy as np
from jax.typing import ArrayLike
from optax import GradientTransformationExtraArgs, ScalarOrSchedule

from optax_sign._arrays import rules
from optax_sign._arrays.kinds import Tree
from optax_sign._trees import lift
from optax_sign._trees.lift import Rounding, StateFormat

# `optax.inject_hyperparams` would put a Python 0 into its state, as a key that older
# checkpoints lack. It leaves a NumPy scalar alone.
_ZERO = np.uint32(0)


def adamax(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    nesterov: bool = False,
    caution: ScalarOrSchedule | None = None,
    state_format: StateFormat = "full",
    rounding: Rounding = "stochastic",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """AdaMax (Kingma & Ba, arXiv 1412.6980, section 7.1).

        m = b1 * m + (1 - b1) * g
        v = max(b2 * v, abs(g))
        p = p - learning_rate / (1 - b1**t) * m / (v + eps)

    Every number may be a schedule, which is read at 0 on the first update. If anything
    changes the update afterwards, half-precision weights can freeze: put such a chain
    inside `in_float32`.

    Args:
        learning_rate: About the largest step that a parameter takes.
        b1: Decay of the momentum `m`, in [0, 1).
        b2: Decay of the peak `v`, in [0, 1].
        eps: Added to `v` outside the max. Optax and PyTorch add it inside, so
            their denominator is smaller by at most `eps`.
        nesterov: Looks one step ahead, as in `optax.nadam`: `m / (1 - b1**t)` becomes
            `b1 * m / (1 - b1**(t+1)) + (1 - b1) * g / (1 - b1**t)`. The state is the
            same without it.
        caution: In [0, 1]; True is 1. Multiplies the step by AddSign's factor,
            `1 + caution * sign(g) * sign(m)`. The state is the same without it.
        state_format: "full", "16bit" or "8bit": 8, 4 or 2 bytes per parameter.
        rounding: "stochastic" lets bfloat16 and float16 weights feel steps below
            their spacing, for which `update` needs `params`. "nearest" turns that off.
        seed: An integer, traced or not. With the step, the position and the gradient,
            it decides the noise of all rounding.

    Example:
        >>> tx = optax_sign.adamax(0.25)
        >>> updates, _ = tx.update(jnp.array([3.0, -400.0]), tx.init(jnp.zeros(2)))
        >>> print(updates.round(4))
        [-0.25  0.25]
    """
    rule, hyper = _adamax(nesterov, caution, b1=b1, b2=b2, eps=eps)
    return lift.optimizer(rule, hyper, state_format, seed, learning_rate, rounding)


def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Tree = None,
    *,
    nesterov: bool = False,
    caution: ScalarOrSchedule | None = None,
    state_format: StateFormat = "full",
    rounding: Rounding = "stochastic",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """`adamax` with decoupled weight decay. Its state is the same.

        p = p - learning_rate * (m / (1 - b1**t) / (v + eps) + weight_decay * p)

    `caution` does not scale the decay. With half-precision weights, put a chain inside
    `in_float32`, or they can freeze.

    Args:
        weight_decay: Multiplied by the learning rate, as in `optax.adamaxw`.
        mask: Which parameters decay: a tree of bools, a prefix of one, or a
            function from the parameters to one. None means all.

    Example:
        >>> tx, params = optax_sign.adamaxw(0.5, weight_decay=0.25), jnp.array([8.0])
        >>> print(tx.update(jnp.zeros(1), tx.init(params), params)[0])
        [-1.]
    """
    rule, hyper = _adamax(nesterov, caution, b1=b1, b2=b2, eps=eps)
    return lift.optimizer(
        rule, hyper, state_format, seed, learning_rate, rounding, weight_decay, mask
    )


def addsign(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    alpha: ScalarOrSchedule = 1.0,
    sign_decay: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Tree = None,
    *,
    state_format: StateFormat = "full",
    rounding: Rounding = "stochastic",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """AddSign (Bello et al., arXiv 1709.07417).

        m = b1 * m + (1 - b1) * g
        p = p - learning_rate * (alpha + sign_decay * sign(g) * sign(m)) * g

    With half-precision weights, put a chain inside `in_float32`, or they can freeze.

    Args:
        learning_rate: SGD-like: 0.03 to 0.3 works on scikit-learn's digits, where
            Adam's 1e-3 barely moves.
        b1: Decay of the momentum, in [0, 1). With 0, `m` is `g`, which leaves plain
            SGD at `alpha + sign_decay` times the rate.
        alpha: The factor before the signs add to it or take from it.
        sign_decay: How much the signs count; see `linear_sign_decay`.
        weight_decay: Decoupled, as in `adamaxw`.
        mask: As in `adamaxw`.
        state_format: "full", "16bit" or "8bit": 4, 2 or 1 bytes per parameter.
        rounding: As in `adamax`.
        seed: As in `adamax`.

    Example:
        >>> tx = optax_sign.addsign(0.25, sign_decay=0.5)
        >>> _, state = tx.update(jnp.array([8.0, -8.0]), tx.init(jnp.zeros(2)))
        >>> print(tx.update(jnp.ones(2), state)[0])
        [-0.375 -0.125]
    """
    rule, hyper = rules.ADDSIGN, dict(b1=b1, alpha=alpha, sign_decay=sign_decay)
    return lift.optimizer(
        rule, hyper, state_format, seed, learning_rate, rounding, weight_decay, mask
    )


def powersign(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    base: ScalarOrSchedule = math.e,
    sign_decay: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Tree = None,
    *,
    state_format: StateFormat = "full",
    rounding: Rounding = "stochastic",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """PowerSign (Bello et al., arXiv 1709.07417).

        m = b1 * m + (1 - b1) * g
        p = p - learning_rate * base**(sign_decay * sign(g) * sign(m)) * g

    Its learning rate is SGD-like: 0.03 to 0.3 works on scikit-learn's digits, where
    Adam's 1e-3 barely moves. With `b1=0`, `m` is `g`, which leaves plain SGD.
    `base` must be above 0; the other arguments are those of `addsign`.
    With half-precision weights, put a chain inside `in_float32`, or they can freeze.

    Example:
        >>> tx = optax_sign.powersign(0.25, base=2.0)
        >>> _, state = tx.update(jnp.array([8.0, -8.0]), tx.init(jnp.zeros(2)))
        >>> print(tx.update(jnp.ones(2), state)[0].round(4))
        [-0.5   -0.125]
    """
    rule, hyper = rules.POWERSIGN, dict(b1=b1, base=base, sign_decay=sign_decay)
    return lift.optimizer(
        rule, hyper, state_format, seed, learning_rate, rounding, weight_decay, mask
    )


def scale_by_adamax(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    nesterov: bool = False,
    caution: ScalarOrSchedule | None = None,
    state_format: StateFormat = "full",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """The direction of `adamax`: `m / (1 - b1**t) / (v + eps)`.

    With half-precision weights, put a chain inside `in_float32`, or they can freeze.

    Example:
        >>> tx = optax_sign.scale_by_adamax()
        >>> print(tx.update(jnp.array([3.0, -40.0]), tx.init(jnp.zeros(2)))[0].round(4))
        [ 1. -1.]
    """
    rule, hyper = _adamax(nesterov, caution, b1=b1, b2=b2, eps=eps)
    return lift.direction(rule, hyper, state_format, seed)


def scale_by_addsign(
    b1: ScalarOrSchedule = 0.9,
    alpha: ScalarOrSchedule = 1.0,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_format: StateFormat = "full",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """The direction of `addsign`: `(alpha + sign_decay * sign(g) * sign(m)) * g`.

    Follow it with an SGD-like learning rate (0.03 to 0.3 on scikit-learn's digits,
    not Adam's 1e-3). `b1=0` leaves a multiple of `g`.
    With half-precision weights, put a chain inside `in_float32`, or they can freeze.

    Example:
        >>> tx = optax_sign.scale_by_addsign()
        >>> print(tx.update(jnp.array([3.0, -4.0]), tx.init(jnp.zeros(2)))[0])
        [ 6. -8.]
    """
    hyper = dict(b1=b1, alpha=alpha, sign_decay=sign_decay)
    return lift.direction(rules.ADDSIGN, hyper, state_format, seed)


def scale_by_powersign(
    b1: ScalarOrSchedule = 0.9,
    base: ScalarOrSchedule = math.e,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_format: StateFormat = "full",
    seed: ArrayLike = _ZERO,
) -> GradientTransformationExtraArgs:
    """The direction of `powersign`: `base**(sign_decay * sign(g) * sign(m)) * g`.

    Follow it with an SGD-like learning rate (0.03 to 0.3 on scikit-learn's digits,
    not Adam's 1e-3). `b1=0` leaves a multiple of `g`.
    With half-precision weights, put a chain inside `in_float32`, or they can freeze.

    Example:
        >>> tx = optax_sign.scale_by_powersign(base=4.0)
        >>> print(tx.update(jnp.array([3.0, -4.0]), tx.init(jnp.zeros(2)))[0].round(4))
        [ 12. -16.]
    """
    hyper = dict(b1=b1, base=base, sign_decay=sign_decay)
    return lift.direction(rules.POWERSIGN, hyper, state_format, seed)


def _adamax(
    nesterov: bool, caution: ScalarOrSchedule | None, **hyper: ScalarOrSchedule
) -> tuple[rules.Rule, dict[str, ScalarOrSchedule]]:
    if not isinstance(nesterov, bool | np.bool_):
        raise TypeError(f"nesterov must be True or False; got {nesterov!r}.")
    if caution is not None:
        hyper["caution"] = caution
    return rules.NESTEROV_ADAMAX if nesterov else rules.ADAMAX, hyper
