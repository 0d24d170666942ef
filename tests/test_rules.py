"""The formulas, against the float64 oracle and through their properties."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optax_sign
from optax_sign import ops
from tests import oracle
from tests.helpers import (
    PAPERS,
    RULES,
    assert_identical,
    every_format,
    every_rule,
    factory,
    make,
    normal,
    updates_of,
    wide,
)

CUSTOM = {
    "adamax": dict(b1=0.8, b2=0.95, eps=1e-3),
    "cautious": dict(b1=0.8, b2=0.95, eps=1e-3, caution=0.25),
    "addsign": dict(b1=0.7, alpha=1.5, sign_decay=0.25),
    "powersign": dict(b1=0.7, base=2.0, sign_decay=0.5),
}
seeds = st.integers(0, 2**31)


def rough(seed):
    """Gradients with zeros and jumps of many orders of magnitude."""
    rng = np.random.default_rng(seed)
    g = rng.standard_normal((12, 8)) * 10 ** rng.uniform(-4, 4, (12, 8))
    return (g * (rng.random(g.shape) < 0.8)).astype(np.float32)


def eager(tx, grads, params=None):
    state, rows = tx.init(grads[0]), []
    for g in grads:
        update, state = tx.update(g, state, params)
        rows.append(update)
    return np.array(rows)


@every_rule
@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_matches_the_oracle(rule, custom, dtype, x64):
    grads, hyper = normal(200, 16, dtype=dtype), CUSTOM[rule] if custom else {}
    got, _ = updates_of(make(rule, rounding="nearest", **hyper), grads)
    assert got.dtype == dtype
    eps = float(jnp.finfo(dtype).eps)
    rtol = eps if eps > 1e-4 else 8 * eps  # Half precision is rounded only once.
    want = getattr(oracle, rule)(grads, 0.1, **hyper)
    assert_allclose(wide(got), want, rtol, atol=min(eps, 1e-7))


@every_rule
def test_scale_by_is_the_direction(rule):
    grads = normal(20, 8)
    direction = factory(rule, "scale_by_")(**CUSTOM[rule])
    got, _ = updates_of(optax.chain(direction, optax.scale(-0.1)), grads)
    assert_allclose(got, getattr(oracle, rule)(grads, 0.1, **CUSTOM[rule]), 1e-6, 1e-7)


@every_rule
def test_schedules_are_read_from_zero(rule):
    grads, t = normal(5, 8), np.arange(5)[:, None]
    name = "caution" if rule == "cautious" else "sign_decay"
    extra = {} if rule == "adamax" else {name: lambda t: 1 - t.astype("f") / 4}
    got, _ = updates_of(make(rule, learning_rate=lambda t: 1 + t, **extra), grads)
    want = getattr(oracle, rule)(grads, 1, **{k: f(t) for k, f in extra.items()})
    assert_allclose(got, (1 + t) * want, 1e-5, 1e-6)


@every_rule
@pytest.mark.parametrize(
    "decay", [0.5, lambda t: 0.5 + jnp.float32(t)], ids=["constant", "schedule"]
)
@pytest.mark.parametrize(
    "mask",
    [{"a": True, "b": False}, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)],
    ids=["prefix", "function"],
)
def test_weight_decay_is_decoupled_and_masked(rule, decay, mask):
    params = {"a": {"w": normal(2, 3)}, "b": {"x": normal(3), "y": normal(3)}}
    tx, plain = make(rule, weight_decay=decay, mask=mask), make(rule)
    got, _ = tx.update(params, tx.init(params), params)
    want, _ = plain.update(params, plain.init(params), params)
    want["a"]["w"] -= 0.1 * 0.5 * params["a"]["w"]
    chex.assert_trees_all_close(got, want, rtol=1e-6)


def test_a_mask_may_name_an_empty_subtree():
    tx = make("addsign", weight_decay=1.0, mask={"w": True, "none": False})
    params = {"w": jnp.ones(()), "none": {}}
    updates, _ = tx.update({"w": 0.0, "none": {}}, tx.init(params), params)
    assert_allclose(updates["w"], -0.1)


@every_rule
def test_weight_decay_follows_its_schedule(rule):
    tx = make(rule, weight_decay=lambda t: 0.5 + jnp.float32(t))
    got, _ = updates_of(tx, np.zeros((3, 1), "f"), np.ones(1, "f"))
    assert_allclose(got[:, 0], [-0.05, -0.15, -0.25], 1e-6)


@every_format
def test_caution_can_start_in_the_middle_of_a_run(fmt):
    grads = normal(20, 64)
    grads[-1, :8] = 0
    plain, state = updates_of(make("adamax", fmt), grads)
    assert_identical(updates_of(make("adamax", fmt, caution=0), grads), (plain, state))
    _, before = updates_of(make("adamax", fmt), grads[:-1])
    got, after = updates_of(make("cautious", fmt), grads[-1:], state=before)
    assert_identical(after, state)
    factor = 1 - np.sign(grads[-1]) * np.sign(plain[-1])
    assert set(factor) == {0, 1, 2}
    assert_allclose(got[0], factor * plain[-1], 1e-6)


def test_adamaxw_is_optaxs_in_float32(lenient):
    grads, params = normal(50, 8), normal(8, seed=1)
    got, _ = updates_of(optax_sign.adamaxw(0.1), grads, params)
    assert_allclose(got, updates_of(optax.adamaxw(0.1), grads, params)[0], 1e-5, 1e-7)


@pytest.mark.parametrize(("rule", "factor"), [("addsign", 2), ("powersign", np.e)])
def test_b1_of_zero_leaves_sgd(rule, factor):
    grads = normal(5, 8)
    assert_allclose(eager(make(rule, b1=0), grads), -0.1 * factor * grads, 1e-6)


@given(seeds, st.integers(-60, 60))
def test_adamax_is_scale_invariant(seed, octaves):
    tx, grads = make("adamax", eps=0.0), rough(seed)
    assert_allclose(eager(tx, grads * 2.0**octaves), eager(tx, grads), 1e-6)


@given(seeds, st.floats(0, 0.95), st.floats(0.01, 1))
def test_adamax_step_is_bounded(seed, b1, gap):
    b2 = b1 + gap * (1 - b1)
    steps = eager(make("adamax", learning_rate=1.0, b1=b1, b2=b2), rough(seed))
    assert abs(steps).max() <= (1 - b1) / (1 - b1 / b2) * (1 + 1e-5)


@given(st.sampled_from(PAPERS), seeds, st.floats(0, 0.9), st.floats(0, 1))
def test_operator_equals_optimizer(rule, seed, b1, f):
    grads, zeros = rough(seed), np.zeros(8, np.float32)
    tx = make(rule, b1=b1, **({} if rule == "adamax" else {"sign_decay": f}))
    moments = [zeros] * (2 if rule == "adamax" else 1)
    for t, (g, want) in enumerate(zip(grads, eager(tx, grads), strict=True), 1):
        scalars = (
            (b1**t, 0.1, b1, 0.999, 1e-8) if rule == "adamax" else (0.1, 1.0, f, b1)
        )
        got, *moments = getattr(ops, f"apply_{rule}")(zeros, *moments, *scalars, g)
        assert_allclose(got, want, 2e-6, 1e-8 * (rule == "adamax"))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_jit_eager_and_vmap_agree(self):
        txs = {rule: make(rule) for rule in RULES}
        updates = {rule: self.variant(tx.update) for rule, tx in txs.items()}

        @given(st.sampled_from(RULES), seeds)
        def check(rule, seed):
            tx, grads = txs[rule], rough(seed)
            state, mapped_state = tx.init(grads[0]), jax.vmap(tx.init)(grads[0])
            for g, want in zip(grads[:4], eager(tx, grads[:4]), strict=True):
                got, state = updates[rule](g, state)
                mapped, mapped_state = jax.vmap(tx.update)(g, mapped_state)
                assert_allclose([got, mapped], [want, want], 1e-6, 1e-8)

        check()
