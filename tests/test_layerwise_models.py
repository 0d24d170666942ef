"""`layerwise_step` takes models as their libraries have them written."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

from optax_sign import guarded, layerwise_step
from tests.helpers import make, normal
from tests.layers import SGD, X, assert_equals_plain, plain_step

pytestmark = pytest.mark.usefixtures("lenient", "unpolished")
KEY = jax.random.key(0, impl="rbg")  # It compiles faster than the default.


def drawn(shapes):
    leaves, treedef = jax.tree.flatten(shapes)
    return treedef.unflatten(normal(*x.shape, seed=i) / 3 for i, x in enumerate(leaves))


def assert_no_whole_gradient(loss, params, *args):
    """The plain step builds each stack's gradient, starting from zeros."""
    text = (
        jax.jit(layerwise_step(SGD, loss))
        .lower(params, SGD.init(params), *args)
        .as_text()
    )
    assert "8x8xf32" in text
    assert "(tensor<f32>) -> tensor<3x8x8xf32>" not in text
    assert "(tensor<f32>) -> tensor<8x3x8xf32>" not in text


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, gain):
        init = nn.with_partitioning(nn.initializers.zeros, (None, "x"))
        x = nn.tanh(nn.Dense(8, kernel_init=init)(x)) * gain
        return nn.Dropout(0.3, deterministic=False)(x), None


class Linen(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(
            nn.remat(Block),
            variable_axes={"params": self.axis},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return nn.Dense(1)(blocks()(x, 2.0)[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_linen(axis):
    def loss(params, x, key):
        return Linen(axis).apply(params, x, rngs={"dropout": key}).var()

    params = drawn(jax.eval_shape(Linen(axis).init, KEY, X))
    assert_equals_plain(loss, params, X, KEY, tx=make("addsign") if axis else SGD)
    assert_no_whole_gradient(loss, params, X, KEY)


@pytest.mark.parametrize("inner", [make("addsign"), optax.sgd(0.1, 0.9)])
def test_nnx(inner):

    class Layer(nnx.Module):
        def __init__(self, key):
            rngs = nnx.Rngs(key)
            self.linear = nnx.Linear(8, 8, rngs=rngs)
            self.dropout = nnx.Dropout(0.3, rngs=rngs)

    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(Layer)(jax.random.split(KEY, 3))
            self.head = nnx.Linear(8, 1, rngs=nnx.Rngs(KEY))

        def __call__(self, x):
            @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            @nnx.remat
            def layers(x, layer):
                return layer.dropout(nnx.tanh(layer.linear(x)))

            return self.head(layers(x, self.layers)).var()

    tx, model, twin = guarded(inner, 0.1), Model(), Model()
    optimizer, plain = (nnx.Optimizer(m, tx, wrt=nnx.Param) for m in (model, twin))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, x, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    @nnx.jit
    def plain_step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda model: model(X))(model)
        optimizer.update(model, grads)
        return value

    step = jax.jit(layerwise_step(tx, loss, has_aux=True))
    state = optimizer.opt_state
    for _ in range(3):
        params, state, (value, rest) = step(params, state, X, rest)
        np.testing.assert_allclose(value, plain_step(twin, plain), 1e-4)
    got, want = (params, state), (nnx.state(twin, nnx.Param), plain.opt_state)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    chex.assert_trees_all_close(
        *map(jax.tree.leaves, (got, want)), rtol=1e-4, atol=1e-6
    )
    assert_no_whole_gradient(lambda *args: loss(*args)[0], params, X, rest)


class Equinox(eqx.Module):
    layers: eqx.nn.MLP
    frozen: jax.Array
    calls: jax.Array
    gain: float = 2.0

    def __call__(self, x):
        stacked, static = eqx.partition(self.layers, eqx.is_array)
        x, _ = lax.scan(lambda x, p: (eqx.combine(p, static)(x), None), x, stacked)
        return x * self.frozen * self.gain


@pytest.mark.parametrize("is_ours", [True, False])
def test_equinox_with_functions_numbers_and_frozen_leaves(is_ours):
    layers = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 4, 1, key=key))
    model = Equinox(layers(jax.random.split(KEY, 3)), jnp.ones(8), jnp.int32(7))
    trained = eqx.filter(model, eqx.is_inexact_array)
    trained = eqx.tree_at(lambda m: m.frozen, trained, None)

    def loss(model, x):
        return jax.vmap(model)(x).var()

    tx = make("addsign") if is_ours else optax.sgd(0.1, 0.9)
    got, *_ = eqx.filter_jit(layerwise_step(tx, loss))(model, tx.init(trained), X)
    plain = plain_step(tx, lambda some, x: loss(eqx.combine(some, model), x))
    want, *_ = jax.jit(plain)(trained, tx.init(trained), X)
    assert got.layers.activation is model.layers.activation
    assert (got.calls, got.gain) == (7, 2.0)
    assert np.all(got.frozen == 1)
    want = eqx.combine(want, model)
    chex.assert_trees_all_close(
        *(eqx.filter(m, eqx.is_array) for m in (got, want)), atol=1e-6
    )
