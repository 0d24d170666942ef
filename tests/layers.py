"""A small scanned model, and the plain step that a layer-wise one must equal."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_sign import layerwise_step
from tests.helpers import normal, stepper

X = normal(6, 8, seed=9)
PARAMS = {
    "embed": normal(8, 8) / 3,
    "blocks": {"w": normal(3, 8, 8, seed=1) / 3, "b": normal(3, 8, seed=2)},
    "more": normal(2, 8, seed=3),
}


def block(x, p):
    return jnp.tanh(x @ p["w"] + p["b"]), None


def tied(params, x):
    x, _ = lax.scan(block, x @ params["embed"], params["blocks"])
    return jnp.mean((x @ params["embed"].T) ** 2)


SGD = optax.sgd(0.1)  # It shows the gradient's size, and is quick to compile.


def plain_step(tx, loss, max_norm=None, has_aux=False):
    def step(params, state, *args):
        value, grads = jax.value_and_grad(loss, has_aux=has_aux, allow_int=True)(
            params, *args
        )
        if max_norm:
            grads, _ = optax.clip_by_global_norm(max_norm).update(grads, ())
        return *stepper(tx)(params, state, grads), value

    return step


def mean_of(loss, parts):
    def mean(params, batch):
        split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        return jax.vmap(loss, (None, 0))(params, split).mean()

    return loss if parts == 1 else mean


def both(tx, loss, params, *args, micro_batches=1, **options):
    """The results of two layer-wise steps, and of two plain ones."""

    def twice(step):
        step = jax.jit(step)
        return step(*step(params, tx.init(params), *args)[:2], *args)

    ours = layerwise_step(tx, loss, micro_batches=micro_batches, **options)
    return twice(ours), twice(plain_step(tx, mean_of(loss, micro_batches), **options))


def assert_equals_plain(loss, params=PARAMS, *args, tx=SGD, **options):
    got, want = both(tx, loss, params, *args or [X], **options)
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)
    assert any(map(np.any, jax.tree.leaves(jax.tree.map(np.subtract, got[0], params))))
