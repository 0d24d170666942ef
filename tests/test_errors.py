"""Bad input gets an error that names the argument or the leaf."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.experimental.sparse import BCOO

import optax_sign
from tests.helpers import (
    FORMATS,
    compact,
    every_format,
    every_optimizer,
    every_rule,
    factory,
    half,
    make,
    train,
)

PATH = r"\['layer'\]\['w'\]"


def tree(leaf):
    return {"layer": {"w": leaf}}


@every_optimizer
@pytest.mark.parametrize(
    ("grad", "error"),
    [
        (np.ones((3, 1), "f"), ValueError),
        (np.ones((), "f"), ValueError),
        (np.ones(3, "int32"), TypeError),
        (np.ones(3, "complex64"), TypeError),
        ([1.0, 2.0, 3.0], TypeError),
    ],
)
def test_bad_gradient(rule, fmt, grad, error):
    tx, params = make(rule, fmt), tree(jnp.ones(3))
    for given in (params, None):
        with pytest.raises(error, match=PATH):
            tx.update(tree(grad), tx.init(params), given)


@every_optimizer
def test_integer_parameter_with_a_gradient(rule, fmt):
    tx, params = make(rule, fmt), tree(jnp.ones(3, int))
    for seen, given in [(params, params), (params, None), (tree(jnp.ones(3)), params)]:
        with pytest.raises(TypeError, match=PATH):
            tx.update(tree(jnp.ones(3)), tx.init(seen), given)


@every_optimizer
def test_sparse_leaf(rule, fmt):
    tx, sparse = make(rule, fmt), tree(BCOO.fromdense(jnp.ones(3)))
    with pytest.raises(TypeError, match=PATH + ".*todense"):
        tx.init(sparse)
    with pytest.raises(TypeError, match=PATH + ".*todense"):
        tx.update(sparse, tx.init(tree(jnp.ones(3))))


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        *(
            ("adamax", "b1", x)
            for x in (-0.1, 1, 1 - 1e-9, np.nan, np.float32(2), np.ones(2))
        ),
        *(("adamax", "b2", x) for x in (-0.1, 1.1, np.nan)),
        *(("adamax", "eps", x) for x in (-1e-9, np.nan, np.complex64(1j))),
        *(("powersign", "base", x) for x in (0, -1, np.nan)),
        *(("addsign", "learning_rate", x) for x in (-1e-3, np.nan, np.inf)),
        *(
            ("addsign", x, np.nan)
            for x in ("alpha", "sign_decay", "weight_decay", "b1")
        ),
        *(("adamax", "caution", x) for x in (-0.1, 1.1, np.nan)),
        ("addsign", "rounding", "up"),
        ("addsign", "fmt", "4bit"),
    ],
)
def test_bad_hyperparameter(rule, name, value):
    with pytest.raises(ValueError, match=name.replace("fmt", "state_format")):
        make(rule, **{name: value})


def test_concrete_arrays_are_checked_and_traced_ones_pass():
    with pytest.raises(ValueError, match="b1"):
        optax_sign.scale_by_adamax(jnp.float32(1.5))
    assert jax.jit(lambda b1: make("adamax", b1=b1).init(b1).count)(1.5) == 0


@pytest.mark.parametrize("value", ["0.1", None, [0.1]])
def test_hyperparameter_of_another_type(value):
    with pytest.raises(TypeError, match="learning_rate"):
        optax_sign.adamax(value)


@every_rule
@half
def test_injected_half_precision_names_the_fix(rule, dtype):
    tx = optax.inject_hyperparams(factory(rule))(0.1)
    for init in (tx.init, jax.jit(tx.init)):
        with pytest.raises(TypeError, match=r"hyperparam_dtype=jnp\.float32"):
            init(jnp.ones(3, dtype))


@pytest.mark.parametrize("rule", ["adamaxw", "addsign", "powersign"])
@pytest.mark.parametrize("mask", [lambda x: x.ndim > 1, lambda x: x > 1])
def test_injected_mask_names_the_fix(rule, mask):
    inject = optax.inject_hyperparams(getattr(optax_sign, rule))
    tx = inject(0.1, weight_decay=0.1, mask=lambda p: jax.tree.map(mask, p))
    with pytest.raises(ValueError, match="static_args"):
        tx.init(tree(jnp.ones((2, 2))))


def test_missing_or_mismatched_trees():
    params = tree(jnp.ones(3))
    tx = optax_sign.adamaxw(0.1)
    state = tx.init(params)
    with pytest.raises(ValueError, match="weight_decay needs params"):
        tx.update(params, state)
    with pytest.raises(ValueError, match="updates must have the tree structure"):
        tx.update({"other": 1.0}, state, params)
    with pytest.raises(ValueError, match="params" + PATH):
        tx.update(params, state, tree(jnp.ones(4)))
    with pytest.raises(ValueError, match="mask"):
        optax_sign.adamaxw(0.1, mask={"other": True}).update(params, state, params)
    with pytest.raises(TypeError, match=PATH):
        tx.init(tree(jax.nn.relu))


def test_state_of_another_format_or_rule_does_not_step():
    txs = [make(rule, fmt) for rule in ("adamax", "addsign") for fmt in FORMATS]
    for tx, other in itertools.permutations(txs, 2):
        with pytest.raises(TypeError, match="set_moments"):
            tx.update(jnp.ones(3), other.init(jnp.ones(3)))


@every_format
def test_cast_state_does_not_step(fmt):
    tx, params = make("adamax", fmt), tree(jnp.ones(3))
    state = jax.tree.map(
        lambda x: x.astype("bfloat16") if x.ndim else x, tx.init(params)
    )
    with pytest.raises(TypeError, match=r"state\.mu.*" + PATH):
        tx.update(params, state)


@compact
@pytest.mark.parametrize("field", ["count", "nu_scale", "mu_eps"])
@pytest.mark.parametrize("grad", [np.ones(3, "f"), None])
def test_cast_scalars_are_refused(fmt, field, grad):
    tx = make("adamax", fmt)
    state = tx.init(np.ones(3, "f"))
    state = state._replace(**{field: getattr(state, field).astype("bfloat16")})
    for use in (lambda: tx.update(grad, state), lambda: optax_sign.get_moments(state)):
        with pytest.raises(TypeError, match=rf"state.{field} .*bfloat16.*do not cast"):
            use()


@every_rule
@half
def test_half_precision_without_params_names_both_fixes(rule, dtype):
    tx, g = make(rule), tree(jnp.ones(3, dtype))
    with pytest.raises(ValueError, match=PATH + r".*state, params\).*'nearest'"):
        tx.update(g, tx.init(g))


@every_format
def test_foreign_state_gets_its_own_advice(fmt):
    tx, g = make("adamax", fmt), jnp.ones(3)
    for state, advice in [
        (optax.adamax(0.1).init(g), r"optax.adamax.*Moments\(\*"),
        (serialization.to_state_dict(tx.init(g)), "without a target"),
        ([serialization.to_state_dict(tx.init(g)), None], "without a target"),
        ((tx.init(g), optax.EmptyState()), "that tx.init or tx.update returned"),
    ]:
        with pytest.raises(TypeError, match=advice) as error:
            tx.update(g, state)
        assert "state_format" not in str(error.value)


def test_no_cache_remembers_a_skipped_check():
    tx, wrapper = make("addsign"), optax_sign.round_stochastically()
    p, g = jnp.ones(3, "bfloat16"), jnp.ones(3, "int32")
    calls = [
        lambda: tx.update(jnp.ones(1), tx.init(jnp.ones(3))),
        lambda: wrapper.update(p[:1], wrapper.init(p), p),
        lambda: optax_sign.ops.apply_addsign(p, p, 1.0, 1.0, 1.0, 0.5, p[:1]),
        lambda: optax_sign.get_moments(tx.init(p)._replace(mu=g)),
    ]
    chex.disable_asserts()
    try:
        for call in calls:
            call()
    finally:
        chex.enable_asserts()
    for call in calls:
        with pytest.raises((TypeError, ValueError), match=r"has (shape|dtype)"):
            call()


@every_rule
@compact
def test_compact_formats_refuse_what_they_cannot_hold(rule, fmt, x64):
    for dtype in ("complex64", "float64"):
        with pytest.raises(TypeError, match=PATH + ".*state_format='full'"):
            make(rule, fmt).init(tree(jnp.ones(3, dtype)))
    params, grads = jnp.ones(3, "float32"), jnp.ones((2, 3), "float32")
    with pytest.raises(TypeError, match=r"differentiated.*state_format='full'"):
        jax.grad(lambda g: train(make(rule, fmt), params, g)[0].sum())(grads)


@every_rule
@pytest.mark.parametrize(
    ("fmt", "limit", "b1", "use"),
    [
        ("8bit", 0.95, 0.96, "16bit"),
        ("8bit", 0.95, 0.999, "full"),
        ("16bit", 0.99, 0.995, "full"),
    ],
)
def test_b1_beyond_a_format(rule, fmt, limit, b1, use):
    make(rule, fmt, b1=np.float32(limit))
    with pytest.raises(ValueError, match=f"b1.*use state_format='{use}'"):
        make(rule, fmt, b1=b1)
