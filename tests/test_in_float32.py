"""Any chain inside `in_float32` follows its float32 run, with one rounding's noise."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import optax_sign
from optax_sign import adamax, in_float32
from tests.helpers import (
    assert_identical,
    cases,
    make,
    normal,
    stepper,
    train,
    wide,
)
from tests.programs import assert_no_temporary, tree
from tests.wrappers import extra_args_for, params_for, wrapped

pytestmark = pytest.mark.usefixtures("lenient")
STEPS, RATE = 1000, 1e-4
QUICK = ["halved", "8bit", "adamw", "partition", "lookahead"]
OTHERS = [
    "scaled",
    "tenfold",
    "plateau",
    "ema",
    "clip",
    "trace",
    "decay",
    "direction",
    "schedule_free",
    "flatten",
    "inject",
    "apply_if_finite",
    "MultiSteps",
]


def chain(name, rate):
    """A wrapper around AdaMax, or another optimizer."""
    if name == "8bit":
        return wrapped("halved", functools.partial(adamax, state_format="8bit"), rate)
    if name == "direction":
        rest = optax.add_decayed_weights(0.01), optax.scale_by_learning_rate(rate)
        return optax.chain(optax_sign.scale_by_adamax(), *rest)
    return optax.adamw(rate) if name == "adamw" else wrapped(name, adamax, rate)


@pytest.mark.parametrize("name", cases(QUICK, OTHERS))
def test_follows_the_float32_run(name):
    tx, dtypes = chain(name, RATE), {"w": "bfloat16", "h": "float16", "b": "float32"}
    start = {k: jnp.full(2048, 1.5, dtype) for k, dtype in dtypes.items()}

    def run(tx, start):
        params, grads = params_for(name, start), optax.tree.ones_like(start)
        step = stepper(tx, **extra_args_for(name))
        carry = params, tx.init(params)
        params, state = jax.lax.fori_loop(0, STEPS, lambda _, c: step(*c, grads), carry)
        return getattr(params, "slow", params), state

    got, state = jax.jit(lambda p: run(in_float32(tx), p))(start)
    want, plain = jax.jit(lambda p: run(tx, p))(optax.tree.cast(start, "float32"))
    chex.assert_trees_all_equal_shapes_and_dtypes(state.inner_state, plain)
    for k, dtype in dtypes.items():
        moved, spacing = 1.5 - wide(want[k]).mean(), float(jnp.finfo(dtype).eps)
        assert moved > 0.04
        assert_allclose(1.5 - wide(got[k]).mean(), moved, 0.03)
        # Rounding a step of u has a variance below u * spacing. Lookahead's slow
        # weights also take in half of the fast ones' noise.
        limit = 1.1 * (moved * spacing * (2 if name == "lookahead" else 1)) ** 0.5
        assert wide(got[k]).std() <= limit + wide(want[k]).std()


def test_small_weights_keep_their_decay():
    params, grads = jnp.full(2**14, 0.02, "bfloat16"), jnp.ones((1000, 1), "bfloat16")
    signs = jnp.where(jnp.arange(1000) % 2, 1, -1)[:, None] * grads + 0 * params
    direction = optax_sign.scale_by_adamax(b1=0)
    tx = optax.chain(direction, optax.add_decayed_weights(0.01), optax.scale(-1e-3))
    got, _ = train(in_float32(tx), params, signs.astype("float32"))
    assert_allclose(1 - wide(got).mean() / wide(params).mean(), 0.01, 0.15)


def test_adamw_forgets_its_large_gradients():
    grads = np.where(np.arange(10_000) < 500, 1, 0.01).astype(jnp.bfloat16)[:, None]
    tx, params = optax.adamw(1e-3, weight_decay=0), jnp.ones(1, "bfloat16")
    _, got = train(in_float32(tx), params, grads)
    _, want = train(tx, params.astype("float32"), grads.astype("float32"))
    # A unit of float32 for each of the 1,000 steps that nu remembers.
    assert_allclose(got.inner_state[0].nu, want[0].nu, 1000 * 2**-23)
    assert got.inner_state[0].nu < 2e-4


@pytest.mark.parametrize(
    "name", cases(["8bit", "adamw"], ["halved", "ema", "lookahead"])
)
def test_trains_on_digits(name):
    x, y = load_digits(return_X_y=True)
    x, tx = jnp.float32(x / 16), chain(name, 1e-3)

    def loss(p):
        logits = x @ p["w"].astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def run(tx, dtype):
        def step(_, carry):
            return stepper(tx)(
                *carry, jax.grad(loss)(getattr(carry[0], "fast", carry[0]))
            )

        # Every class has the same offset, which hides steps of 1e-3 from bfloat16.
        params = params_for(name, {"w": jnp.full((64, 10), 0.75, dtype)})
        params, _ = jax.lax.fori_loop(0, 600, step, (params, tx.init(params)))
        return loss(getattr(params, "slow", params))

    want = run(tx, "float32")
    assert want < 0.8
    assert_allclose(run(in_float32(tx), "bfloat16"), want, 0.08)


@pytest.mark.parametrize(
    "name", ["halved", "8bit", "ema", "trace", "direction", "adamw", "inject"]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_donated_step_has_no_temporary(name, dtype):
    tx, params = in_float32(chain(name, RATE)), tree(dtype)
    assert_no_temporary(
        stepper(tx), (0, 1), params, jax.eval_shape(tx.init, params), params
    )


def test_dtypes_and_other_leaves(x64):
    pairs = [
        "bfloat16 bfloat16",
        "bfloat16 float32",
        "float32 float16",
        "float64 float64",
    ]
    params = {k: normal(3, dtype=k.split()[0]) for k in pairs}
    grads = {k: normal(3, dtype=k.split()[1]) for k in pairs}
    params |= {"n": np.arange(3), "frozen": params[pairs[0]], "act": jax.nn.relu}
    grads |= {"n": np.zeros(3, jax.dtypes.float0), "frozen": None, "act": None}
    inner = make("addsign")
    tx, arrays = in_float32(inner), params | {"act": None}
    updates, state = tx.update(grads, tx.init(arrays), params)
    dtypes = [updates[k].dtype for k in pairs]
    assert dtypes == ["bfloat16", "float32", "float32", "float64"]
    want, _ = inner.update(grads, inner.init(arrays), params)
    for k in (*pairs[2:], "n", "frozen", "act"):
        assert_identical(updates[k], want[k])
    moments = optax_sign.get_moments(state)
    assert_identical(optax_sign.set_moments(state, moments), state)
    assert optax.tree.get(state, "count") == moments.count == 1


def test_errors():
    tx, p = in_float32(adamax(0.1)), jnp.ones(3, "bfloat16")
    with pytest.raises(TypeError, match="tx must be a transformation"):
        in_float32(adamax)
    with pytest.raises(TypeError, match="seed"):
        in_float32(adamax(0.1), seed=0.5)
    with pytest.raises(ValueError, match="in_float32 needs params"):
        tx.update(p, tx.init(p))
    with pytest.raises(TypeError, match="inner_state"):
        tx.update(p, adamax(0.1).init(p), p)


def test_a_rule_that_reads_its_state_from_the_weights_needs_float32():
    """The limit that the manual states."""

    def final_loss(dtype):
        tx, target = in_float32(optax.contrib.mechanize(adamax(1.0))), 1 + normal(64)

        def loss(p):
            return jnp.mean((p - target) ** 2)

        def step(_, carry):
            return stepper(tx)(*carry, jax.grad(loss)(carry[0]))

        params = jnp.ones(64, dtype)
        return loss(jax.lax.fori_loop(0, 1000, step, (params, tx.init(params)))[0])

    assert final_loss("bfloat16") > 100 * final_loss("float32")
