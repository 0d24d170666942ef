"""An eager call leaves no cycle that would keep its arrays until a collection."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_sign
from optax_sign import ops

TX = optax_sign.adamaxw(0.1, mask={"a": True}, state_format="8bit")


def updating(tx, grads=lambda x: {"a": [x]}, **extra_args):
    def call(x):
        params = {"a": [x]}
        return tx.update(grads(x), tx.init(params), params, **extra_args)

    return call


def loss(params):
    return jax.lax.scan(lambda x, w: (x * w, None), jnp.bfloat16(1), params["a"])[0]


STEP = jax.jit(optax_sign.layerwise_step(TX, loss))
CALLS = {
    "update": updating(TX),
    "no gradient": updating(TX, lambda x: {"a": None}),
    "rows": updating(TX, rows={"a": [jnp.arange(3)]}),
    "in_float32": updating(optax_sign.in_float32(optax.sgd(0.1))),
    "round_stochastically": updating(optax_sign.round_stochastically()),
    "layerwise_step": lambda x: STEP({"a": x}, TX.init({"a": x})),
    "get_moments": lambda x: optax_sign.get_moments(TX.init(x)),
    "set_moments": lambda x: optax_sign.set_moments(TX.init(x), (1, x, x)),
    "sign_agreement": lambda x: optax_sign.sign_agreement(x, TX.init(x)),
    "operator": lambda x: ops.apply_addsign(x, x, 0.1, 1.0, 1.0, 0.9, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_arrays_are_freed_at_once(name, request):
    def is_freed():
        x = jnp.ones(3, jnp.bfloat16)
        jax.block_until_ready(CALLS[name](x))
        reference = weakref.ref(x)
        del x
        return reference() is None

    is_freed()  # Compiles.
    gc.disable()
    request.addfinalizer(gc.enable)
    assert is_freed()
