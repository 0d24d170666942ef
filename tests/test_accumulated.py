"""`accumulated` steps as `optax.MultiSteps` does."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_sign import accumulated, adamax, guarded
from tests.helpers import (
    assert_identical,
    make,
    normal,
    train,
    updates_of,
    wide,
)

pytestmark = pytest.mark.usefixtures("lenient", "unpolished")
SGD = optax.sgd(1.0)


@pytest.mark.parametrize("every", [1, 3, lambda steps: 1 + steps])
@pytest.mark.parametrize("inner", [make("addsign", weight_decay=0.1), optax.adamw(0.1)])
def test_equals_multi_steps(inner, every):
    params, grads = normal(8), normal(10, 8)
    got, state = updates_of(accumulated(inner, every), grads, params)
    want, peer = updates_of(optax.MultiSteps(inner, every), grads, params)
    assert_allclose(got, want, 1e-5)
    assert (state.pending, state.steps) == (peer.mini_step, peer.gradient_step)


def test_eager_steps_equal_jitted_ones_and_compile_once(compilations):
    tx = accumulated(guarded(make("adamax", "8bit"), 1.0), 2)
    params = {"w": normal(8, dtype="bfloat16"), "n": np.arange(3), "none": None}
    grads = params | {"n": None}
    eager = jitted = tx.init(params)
    update = jax.jit(tx.update)
    for t in range(4):
        if t == 2:
            compilations.clear()
        got, eager = tx.update(grads, eager, params)
        want, jitted = update(grads, jitted, params)
        assert_identical((got, eager), (want, jitted))
    assert not compilations


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_costs_one_step(bad):
    tx = accumulated(guarded(SGD), 2)
    got, state = updates_of(tx, np.float32([1, 3, bad, 5, 2, 4, 1, bad, 3e38, 3e38]))
    assert_array_equal(got, np.float32([0, -2, 0, 0, 0, -3, 0, 0, 0, -3e38]))
    assert (state.inner_state.skipped, state.inner_state.applied) == (2, 3)


@pytest.mark.parametrize("inner", [guarded(adamax(1e-3), 1.0), optax.adam(1e-3)])
def test_half_precision_weights_feel_small_steps(inner):
    ones = np.ones(4096, jnp.bfloat16)
    params, state = train(accumulated(inner, 2), ones, np.tile(ones, (1000, 1)))
    assert_allclose(wide(params).mean(), 0.5, atol=0.003)
    assert wide(params).std() < 0.06
    assert state.mean.dtype == "float32"


def test_every_can_change_within_a_sum():
    _, state = updates_of(accumulated(SGD, 8), np.float32([1, 2, 6]))
    assert_allclose(accumulated(SGD, 2).update(3.0, state)[0], -3, 1e-6)


def test_none_is_a_zero_gradient_unless_that_is_all_a_leaf_gets():
    tx = accumulated(make("addsign", "full", 1.0, weight_decay=1.0), 2)
    params = [jnp.ones(())] * 2
    _, state = tx.update([4.0, None], tx.init(params), params)
    assert tx.update([None, None], state, params)[0] == [-5, 0]


def test_tx_runs_only_when_it_is_due():
    calls = []

    def update(grads, state, params, value):
        jax.debug.callback(calls.append, value)
        return grads, state

    tx = accumulated(optax.GradientTransformationExtraArgs(SGD.init, update), 2)
    state, step = tx.init(0.0), jax.jit(tx.update)
    for value in range(4):
        _, state = step(1.0, state, value=value)
    jax.effects_barrier()
    assert calls == [1, 3]


def test_a_state_may_hold_keys():
    tx = accumulated(optax.add_noise(1.0, 0.0, key=0), 2)
    got, _ = updates_of(tx, np.zeros(4, "f"))
    assert got[0] == got[2] == 0 and got[1] != got[3]


@pytest.mark.filterwarnings("error")
def test_numpys_float64_is_float32_without_x64():
    tx, g = accumulated(SGD, 2), np.ones(2)
    assert tx.update(g, tx.init(g), g)[0].dtype == "float32"


def test_complex_and_float64(x64):
    params = [np.zeros((), "complex64"), np.zeros((), "float64")]
    grads = [np.complex64([1j, 2 + 3j]), np.float64([1, 1 + 2**-40])]
    got, _ = train(accumulated(SGD, 2), params, grads)
    chex.assert_trees_all_equal(got, [-1 - 2j, -1 - 2**-41])


def test_errors():
    tx, p = accumulated(adamax(0.1), 2), {"t": jnp.ones(3, "bfloat16"), "n": 1}
    g = p | {"n": None}
    for bad in 0, 1.5, np.inf:
        with pytest.raises(ValueError, match="every must be"):
            accumulated(SGD, bad)
    with pytest.raises(ValueError, match="needs params"):
        tx.update(g, tx.init(p))
    with pytest.raises(ValueError, match="Concatenate the ids"):
        tx.update(g, tx.init(p), p, rows={"t": np.arange(3), "n": None})
    with pytest.raises(ValueError, match=r"updates\['t'\] has shape"):
        tx.update(g | {"t": jnp.ones(1)}, tx.init(p), p)
    with pytest.raises(TypeError, match=r"params\['n'\] has a gradient"):
        tx.update(p | {"n": 1.0}, tx.init(p), p)
    with pytest.raises(TypeError, match="inner_state"):
        tx.update(g, adamax(0.1).init(p), p)
