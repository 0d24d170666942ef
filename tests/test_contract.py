"""What every optimizer does, in every format, where optax or the plain rule fails."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_sign
from tests import oracle
from tests.helpers import (
    FIRST_STEP,
    RTOL,
    RULES,
    assert_identical,
    every_format,
    every_optimizer,
    every_rule,
    factory,
    has_peak,
    make,
    normal,
    stepper,
    train,
    updates_of,
    wide,
)


@every_format
def test_peak_decays_with_bfloat16_parameters(fmt):
    grads = np.full((5001, 256), 0.01, jnp.bfloat16)
    grads[0] = 1
    got, _ = updates_of(optax_sign.scale_by_adamax(state_format=fmt), grads, grads[0])
    assert_allclose(wide(got[-200:]).mean(), 1, rtol={"8bit": 0.1}.get(fmt, 5e-3))


@every_optimizer
def test_zero_float16_gradient_gives_zero(rule, fmt):
    params = np.ones(3, np.float16)
    got, _ = updates_of(make(rule, fmt), np.zeros((3, 3), np.float16), params)
    assert_array_equal(got, 0)


@every_format
@pytest.mark.parametrize("b2", [0.0, 0.999, 1.0])
def test_zero_gradient_without_eps_gives_zero(fmt, b2):
    grads = np.array([[0], [0], [1]], np.float32)
    got, _ = updates_of(make("adamax", fmt, 1.0, b2=b2, eps=0), grads)
    assert_allclose(got[:, 0], [0, 0, -0.1 / (1 - 0.9**3)], RTOL[fmt])


@every_format
@pytest.mark.parametrize("eps", [0.0, 1e-40, 1e-8])
def test_zero_gradient_gives_zero_at_constant_and_traced_eps(fmt, eps):
    def updates(eps):
        tx, g = make("adamax", fmt, eps=eps), jnp.zeros(3)
        return tx.update(g, tx.init(g))[0]

    assert_array_equal([jax.jit(lambda: updates(eps))(), jax.jit(updates)(eps)], 0)


@every_format
def test_eps_is_outside_the_max(fmt):
    grads = np.array([[1e-8], [0]], np.float32)
    got, _ = updates_of(make("adamax", fmt, 1.0, b2=0.5), grads)
    assert_allclose(got[1], -6 / 19, RTOL[fmt])  # -0.3158


@pytest.mark.parametrize("with_x64", [False, True])
def test_bias_correction_near_one(with_x64, request):
    if with_x64:
        request.getfixturevalue("x64")
    got, _ = updates_of(make("adamax", "full", 1.0, b1=0.9999), np.ones((3, 1), "f"))
    assert_allclose(got, -1, 4e-7)


@every_format
@pytest.mark.parametrize("rule", ["addsign", "powersign"])
def test_tiny_gradients_keep_their_sign(rule, fmt):
    grads = np.array([[1e-20]] * 3 + [[-1e-20]] * 30, np.float32)
    got, _ = updates_of(make(rule, fmt, 1.0), grads)
    assert_allclose((got / -grads)[[0, 2, -1]], FIRST_STEP[rule], 1e-6)


@every_format
@pytest.mark.parametrize("rule", ["addsign", "powersign"])
def test_sign_of_zero_momentum_is_zero(rule, fmt):
    got, _ = updates_of(make(rule, fmt, 1.0, b1=0.5), np.array([[2], [-1]], "f"))
    assert got[1] == 1


@every_format
@pytest.mark.parametrize(("dtype", "g"), [("float16", 3e4), ("float32", 3e38)])
def test_learning_rate_comes_before_overflow(fmt, dtype, g):
    grads = np.full((2, 1), g, dtype)
    got, _ = updates_of(make("powersign", fmt, 1e-3), grads, np.zeros(1, dtype))
    assert_allclose(wide(got), -1e-3 * np.e * g, 1e-3)


@every_optimizer
def test_dtypes_hold_under_scan(rule, fmt, x64):
    pairs = [
        "bfloat16 float32",
        "float32 bfloat16",
        "float16 bfloat16",
        "float32 float64",
    ]
    params = {p: np.ones(3, jnp.dtype(p.split()[0])) for p in pairs}
    grads = {p: np.ones((2, 3), jnp.dtype(p.split()[1])) for p in pairs}
    tx = make(
        rule, fmt, np.float64(0.1), b1=np.float64(0.9), weight_decay=np.float64(0)
    )
    state = tx.init(params)
    new, updates = jax.lax.scan(
        lambda s, g: tx.update(g, s, params)[::-1], state, grads
    )
    chex.assert_trees_all_equal_dtypes(state, new)
    assert [updates[p].dtype for p in pairs] == ["float32"] * 3 + ["float64"]
    for update in updates.values():
        assert_allclose(update[0], -0.1 * FIRST_STEP[rule], RTOL[fmt] + 0.05)
    assert {x.dtype.name for x in optax_sign.get_moments(new).mu.values()} == {
        "float32"
    }


@every_optimizer
def test_count_saturates(rule, fmt):
    tx, limit = make(rule, fmt), np.iinfo(np.int32).max
    state = tx.init(np.ones(3, "f"))._replace(count=jnp.int32(limit - 1))
    got, state = updates_of(tx, np.ones((3, 3), "f"), state=state)
    assert state.count == limit
    assert (got < 0).all()


@every_rule
def test_complex_parts_are_separate_coordinates(rule):
    re, im, params = (
        normal(20, 4),
        normal(20, 4, seed=1),
        np.full(4, 1 + 2j, "complex64"),
    )
    got, _ = updates_of(make(rule, weight_decay=0.5), re + 1j * im, params)
    want = getattr(oracle, rule)(re, 0.1) + 1j * getattr(oracle, rule)(im, 0.1)
    assert_allclose(got, want - 0.05 * params, 1e-5, 1e-7)


def test_complex_adamax_step():
    got, _ = updates_of(make("adamax", "full", 1.0), np.array([3 + 4j], "complex64"))
    assert_allclose(got, -1 - 1j, 1e-6)


@pytest.mark.parametrize(
    ("rule", "extra"),
    [*((rule, {}) for rule in RULES), ("adamax", {"eps": 0.0})],
)
@pytest.mark.parametrize("b1", [0.0, 0.9])
def test_derivative_at_zero_gradient_is_finite(rule, extra, b1):
    def loss(grads, lr, b1):
        return train(make(rule, "full", lr, b1=b1, **extra), jnp.ones(2), grads)[
            0
        ].sum()

    chex.assert_tree_all_finite(jax.grad(loss, (0, 1, 2))(jnp.zeros((3, 2)), 0.1, b1))


@pytest.mark.parametrize("rule", ["addsign", "powersign"])
def test_derivative_at_zero_momentum(rule):
    tx = make(rule, "full", 1.0, b1=0.5)
    _, state = tx.update(2.0, tx.init(0.0))
    assert jax.value_and_grad(lambda g: tx.update(g, state)[0])(-1.0) == (1, -1)


@every_rule
def test_derivative_matches_finite_differences(rule, x64):
    grads, direction = (
        normal(4, 3, dtype="float64"),
        normal(4, 3, dtype="float64", seed=1),
    )

    def ours(x):
        tx = make(rule, "full", 0.1 + x, b1=0.9 + x)
        return train(tx, jnp.zeros(3), grads + x * direction)[0].sum()

    def reference(x):
        return getattr(oracle, rule)(grads + x * direction, 0.1 + x, 0.9 + x).sum()

    assert_allclose(
        jax.grad(ours)(0.0), (reference(1e-6) - reference(-1e-6)) / 2e-6, 1e-6
    )


@every_optimizer
def test_leaves_without_gradient_stay(rule, fmt):
    params = {
        "w": normal(3),
        "frozen": normal(3),
        "n": np.array([2**30 + 1], "int32"),
        "x": None,
    }
    tx, float0 = make(rule, fmt, weight_decay=0.1), np.zeros(1, jax.dtypes.float0)
    step = jax.jit(stepper(tx))
    old, state = step(params, tx.init(params), {**params, "n": float0})
    new, new_state = step(old, state, {**params, "frozen": None, "n": None})
    assert_identical([new["frozen"], new["n"]], [old["frozen"], params["n"]])
    assert (new["w"] != old["w"]).all()
    assert jax.tree.structure(new_state) == jax.tree.structure(state)
    for a, b in zip(state, new_state, strict=True):
        if isinstance(a, dict):
            assert_identical(a["frozen"], b["frozen"])


def test_none_may_stand_for_a_subtree():
    tx, params = (
        make("addsign", "full", 1.0),
        {"a": {"w": jnp.ones(1)}, "b": jnp.ones(1)},
    )
    new, _ = stepper(tx)(params, tx.init(params), {"a": None, "b": jnp.ones(1)})
    assert new == {"a": {"w": 1}, "b": -1}


@every_format
def test_a_nan_leaves_no_false_momentum(fmt):
    got, _ = updates_of(make("addsign", fmt, 1.0), np.float32([[1], [np.nan], [-1]]))
    assert_array_equal(got[2], 2 if fmt == "8bit" else np.nan)


@every_optimizer
def test_odd_trees(rule, fmt):
    tx = make(rule, fmt, 1.0)
    for empty in ({}, (), None):
        assert tx.update(empty, tx.init(empty), empty)[0] == empty
    params = {"0-d": jnp.ones(()), "empty": jnp.ones((0, 2), "bfloat16"), "python": 1.0}
    updates, state = tx.update(params, tx.init(params), params)
    assert updates["empty"].shape == (0, 2)
    assert_allclose([updates["0-d"], updates["python"]], -FIRST_STEP[rule], RTOL[fmt])
    abstract = tx.init(jax.eval_shape(lambda: params))
    chex.assert_trees_all_equal_shapes_and_dtypes(abstract, state)


@every_optimizer
def test_no_nan_on_the_way(rule, fmt):
    params = {"a": np.zeros((2, 2), jnp.bfloat16), "b": np.ones(2, np.float16)}
    grads = {"a": np.zeros((2, 2), np.float32), "b": np.ones(2, np.float16)}
    with jax.debug_nans(True):
        rate = optax_sign.noisy_linear_cosine_decay_schedule(1, 10, 0.0, beta=0)
        tx = optax.chain(
            make(rule, fmt, rate, weight_decay=0), optax_sign.round_stochastically()
        )
        updates, state = tx.update(grads, tx.init(params), params)
        state = optax_sign.set_moments(state, optax_sign.get_moments(state))
        assert optax_sign.sign_agreement(grads, state) == 1
    assert_allclose(updates["b"], -FIRST_STEP[rule], RTOL[fmt] + 2e-3)


@every_optimizer
def test_fresh_state_can_be_donated(rule, fmt):
    tx, params = make(rule, fmt), {"a": jnp.ones(3), "b": jnp.ones(3)}
    state = tx.init(params)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
    assert len(set(buffers)) == len(buffers)
    grads = jax.tree.map(np.ones_like, params)
    assert (
        jax.jit(stepper(tx), donate_argnums=(0, 1))(params, state, grads)[1].count == 1
    )


@every_optimizer
def test_python_schedule_and_unknown_keywords(rule, fmt):
    tx, g = make(rule, fmt, lambda t: 0.1 if t < 1 else 0), jnp.ones(2)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    first, state = tx.update(g, tx.init(g), value=1.0)
    assert_allclose(first, -0.1 * FIRST_STEP[rule], RTOL[fmt])
    assert_array_equal(tx.update(g, state)[0], 0)


@every_optimizer
def test_non_finite_gradients_show(rule, fmt):
    all_ones = np.array(0x7FFFFFFF, np.uint32).view(np.float32)  # A GPU's NaN.
    g = np.array([1, np.nan, np.inf, -np.inf, all_ones, -all_ones], np.float32)
    params = [np.ones(6, jnp.dtype(d)) for d in ("float32", "bfloat16", "float16")]
    tx = make(rule, fmt)
    state = tx.init(params)
    for _ in range(2):
        for update in tx.update([g] * 3, state, params)[0]:
            assert_array_equal(np.isfinite(update), [True] + [False] * 5)
        _, state = tx.update([-np.ones_like(g)] * 3, state, params)


@every_optimizer
def test_state_ignores_schedules_and_weight_decay(rule, fmt):
    params = {"w": jnp.ones((2, 3))}
    state = make(rule, fmt).init(params)
    other = make(rule, fmt, lambda t: 0.1, weight_decay=lambda t: 0.1, mask={"w": True})
    assert_identical(other.init(params), state)
    assert_identical(factory(rule, "scale_by_")(state_format=fmt).init(params), state)
    assert all(x.shape in [(), (2, 3)] for x in jax.tree.leaves(state))
    if fmt == "full":
        assert state._fields == ("count", "mu", "nu")[: 2 + has_peak(rule)]


def test_import_starts_no_back_end_and_no_flax():
    # Changing the device count fails once a back end runs.
    code = (
        "import sys, jax, optax_sign; optax_sign.adamax(0.1); "
        "jax.config.update('jax_num_cpu_devices', 2); assert 'flax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
