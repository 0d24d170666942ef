"""Calls of the three operators, with any shape and dtypes."""

import jax.numpy as jnp
import numpy as np

from optax_sign import ops
from tests.helpers import normal

SCALARS = {
    "adamax": dict(beta1_power=0.9, lr=0.1, beta1=0.9, beta2=0.999, epsilon=1e-8),
    "addsign": dict(lr=0.1, alpha=1, sign_decay=1.0, beta=0.9),
    "powersign": dict(lr=0.1, logbase=1.0, sign_decay=1.0, beta=0.9),
}


def arguments(rule, shape=(3,), dtypes=("float32",) * 4):
    var, m, v = (np.zeros(shape, jnp.dtype(d)) for d in dtypes[:3])
    arrays = dict(var=var, m=m, grad=normal(*shape, dtype=dtypes[3]))
    return arrays | SCALARS[rule] | ({"v": v} if rule == "adamax" else {})


def call(rule, args):
    return getattr(ops, f"apply_{rule}")(**args)
