"""Flax Linen, Flax NNX and Equinox train with no adapter, and trace their step once."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import optax_sign
from tests.helpers import KINDS, assert_identical, make, normal

X = normal(32, 4)
Y = X @ normal(4, 2, seed=1)
STEPS = 60
pytestmark = pytest.mark.usefixtures("lenient", "unpolished")

# Every kind of state, and the whole recipe.
every_state = pytest.mark.parametrize(("rule", "fmt"), [*KINDS, ("recipe", "8bit")])


def build(rule, fmt, **options):
    if rule != "recipe":
        return make(rule, fmt, 0.05, weight_decay=1e-3, **options)
    tx = make("adamax", fmt, 0.1, weight_decay=1e-3, **options)
    return optax_sign.accumulated(optax_sign.guarded(tx, 1.0), 2)


def steps_of(rule):
    return STEPS // 2 if rule == "recipe" else STEPS


def squared_error(prediction):
    return jnp.mean((prediction - Y) ** 2)


def optimizer(rule, fmt):
    def matrices(params):
        return jax.tree.map(lambda p: p.ndim > 1, params)

    return build(rule, fmt, mask=matrices)


def assert_trained(losses, traces):
    assert len(traces) == 1
    assert losses[-1] < losses[0] / 10


@every_state
def test_linen_with_boxed_bfloat16_params(rule, fmt):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    model, traces, losses = (
        nn.Dense(2, kernel_init=init, param_dtype=jnp.bfloat16),
        [],
        [],
    )
    params = model.init(jax.random.key(0), X)
    state = TrainState.create(
        apply_fn=model.apply, params=params, tx=optimizer(rule, fmt)
    )

    def step(state):
        traces.append(None)
        loss, grads = jax.value_and_grad(lambda p: squared_error(model.apply(p, X)))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    step = jax.jit(step, donate_argnums=0)
    for _ in range(STEPS):
        state, loss = step(state)
        losses.append(loss)
    assert_trained(losses, traces)
    specs = nn.get_partition_spec(state)
    assert specs.opt_state[2 if rule == "recipe" else 1] == specs.params


@every_state
def test_nnx(rule, fmt):
    model = nnx.Linear(4, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    opt, traces = nnx.Optimizer(model, optimizer(rule, fmt), wrt=nnx.Param), []

    @nnx.jit
    def step(model, opt):
        traces.append(None)
        loss, grads = nnx.value_and_grad(lambda m: squared_error(m(X)))(model)
        opt.update(model, grads)
        return loss, optax_sign.sign_agreement(grads, opt.opt_state)

    losses, agreements = zip(*(step(model, opt) for _ in range(STEPS)), strict=True)
    assert_trained(losses, traces)
    assert agreements[rule == "recipe"] == 1
    moments, before = (
        optax_sign.get_moments(opt.opt_state),
        jax.tree.leaves(opt.opt_state),
    )
    assert int(moments.count) == steps_of(rule)
    opt.opt_state = optax_sign.set_moments(opt.opt_state, moments)
    assert_identical(jax.tree.leaves(opt.opt_state), before)
    step(model, opt)
    assert len(traces) == 1


class Model(eqx.Module):
    mlp: eqx.nn.MLP
    calls: jax.Array
    key: jax.Array


@every_state
def test_equinox_with_functions_integers_and_keys(rule, fmt):
    key = jax.random.key(0)
    model = Model(eqx.nn.MLP(4, 2, 16, 1, key=key), jnp.int32(7), key)
    tx, traces, losses = build(rule, fmt), [], []
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        traces.append(None)
        loss, grads = eqx.filter_value_and_grad(
            lambda m: squared_error(jax.vmap(m.mlp)(X))
        )(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state, loss

    for _ in range(STEPS):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert_trained(losses, traces)
    assert model.calls == 7
    assert optax.tree.get(state, "count") == steps_of(rule)


def test_equinox_module_as_a_mask():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    tx = make(
        "adamax", weight_decay=1.0, mask=jax.tree.map(lambda p: p.ndim > 1, model)
    )
    updates, _ = tx.update(optax.tree.zeros_like(model), tx.init(model), model)
    assert updates.weight.all()
    assert not updates.bias.any()
