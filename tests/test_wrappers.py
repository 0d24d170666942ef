"""Every optimizer inside optax's wrappers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optax_sign
from tests import oracle
from tests.helpers import (
    KINDS,
    RTOL,
    assert_identical,
    every_optimizer,
    every_rule,
    every_state,
    factory,
    make,
    stepper,
    wide,
)
from tests.wrappers import extra_args_for, params_for, wrapped

STEPS = 4
# These leave the travel as it is.
NAMES = [
    "chain",
    "named_chain",
    "inject",
    "MultiSteps",
    "masked",
    "frozen",
    "apply_if_finite",
    "lookahead",
    "rounded",
]
pytestmark = pytest.mark.usefixtures("lenient", "unpolished")


def inject(rule, decays=False, **kwargs):
    return optax.inject_hyperparams(factory(rule, decays=decays), **kwargs)


@pytest.mark.parametrize(
    ("rule", "fmt", "dtype"),
    [
        (*kind, d)
        for kind, d in zip(
            KINDS,
            ["bfloat16", "float16", "float32", "float32", "bfloat16", "float16"],
            strict=True,
        )
    ],
)
def test_wrappers(rule, fmt, dtype):
    start = {"w": np.ones(256, jnp.dtype(dtype)), "b": np.ones((), jnp.dtype(dtype))}
    optimizer = functools.partial(factory(rule), state_format=fmt)

    @jax.jit
    def run(grads):
        results = {}
        for name in NAMES:
            tx, params = wrapped(name, optimizer, 0.1), params_for(name, start)
            step = stepper(tx, **extra_args_for(name))
            params, state = jax.lax.fori_loop(
                0,
                STEPS,
                lambda _, c, step=step: step(*c, grads),
                (params, tx.init(params)),
            )
            moments = optax_sign.get_moments(state)
            results[name] = (
                getattr(params, "slow", params)["w"],
                moments.count,
                moments.mu["w"],
            )
        return results

    for name, (w, count, mu) in run(start).items():
        steps = STEPS // 2 if name == "MultiSteps" else STEPS
        want = getattr(oracle, rule)(np.ones(STEPS), 0.1).sum()
        rtol = RTOL[fmt] / 3 + 4 * float(jnp.finfo(dtype).eps) + 1e-6
        assert (w.dtype, count) == (dtype, steps), name
        assert_allclose(wide(w).mean() - 1, want, rtol, err_msg=name)
        assert_allclose(mu.mean(), 1 - 0.9**steps, RTOL[fmt], err_msg=name)


@every_optimizer
def test_apply_if_finite_skips_a_bad_step(rule, fmt):
    tx, params = optax.apply_if_finite(make(rule, fmt), 3), jnp.ones(2)
    state = tx.init(params)
    new, new_state = jax.jit(stepper(tx))(params, state, jnp.array([1, np.nan]))
    assert_identical((new, new_state.inner_state), (params, state.inner_state))


@every_optimizer
def test_map_params_finds_the_trees(rule, fmt):
    tx = make(rule, fmt, weight_decay=0.1, mask={"w": True})
    state = tx.init({"w": jnp.ones(3)})
    specs = optax.tree.map_params(
        tx,
        lambda _, spec: spec,
        state,
        {"w": "leaf"},
        transform_non_params=lambda _: "scalar",
    )
    assert specs == jax.tree.map(lambda x: "leaf" if x.ndim else "scalar", state)


@every_state
def test_eager_injection_compiles_once(rule, fmt, compilations):
    tx = inject(rule)(optax.linear_schedule(0.1, 0.0, 10), state_format=fmt)
    params = {
        "w": jnp.ones(11),
        "z": jnp.ones(3, "complex64" if fmt == "full" else "float32"),
    }
    state = tx.init(params)
    for t in range(6):
        if t == 2:
            assert compilations
            compilations.clear()
        updates, state = tx.update(params, state, params)
    assert not compilations
    assert_allclose(
        updates["w"], getattr(oracle, rule)(np.ones(6), 0.05)[-1], RTOL[fmt] * 2
    )


@every_rule
def test_injection_with_a_static_mask(rule):
    tx = inject(rule, decays=True, static_args="mask")(
        0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    params = {"w": jnp.ones((1, 1)), "b": jnp.ones(1)}
    updates, _ = jax.jit(tx.update)(
        optax.tree.zeros_like(params), tx.init(params), params
    )
    chex.assert_trees_all_close(
        updates, {"w": jnp.full((1, 1), -0.05), "b": jnp.zeros(1)}
    )


@pytest.mark.parametrize("fmt", ["full", "16bit", "8bit"])
def test_injected_state_can_be_donated(fmt):
    tx, params = inject("adamax")(0.1, state_format=fmt), jnp.ones(3)
    step = jax.jit(stepper(tx), donate_argnums=(0, 1))
    carry = params, tx.init(params)
    for _ in range(2):
        carry = step(*carry, np.ones(3, "f"))
    assert carry[1].count == 2
