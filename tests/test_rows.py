"""`update(..., rows=ids)` steps the named rows of a table, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import export
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal

import optax_sign
from tests import oracle
from tests.helpers import (
    assert_identical,
    every_format,
    every_optimizer,
    every_rule,
    every_state,
    factory,
    make,
    normal,
    step_rows,
    stepper,
    wide,
)

TABLE = normal(10, 4)


jitted = jax.jit(step_rows, static_argnums=0)


@every_optimizer
def test_with_every_row_named_once_it_is_the_dense_step(rule, fmt):
    tx = make(rule, fmt, weight_decay=0.1, b1=0.5)
    params = [normal(12, 2, 8, dtype="bfloat16"), normal(12)]
    ids = np.random.default_rng(0).permutation(12).reshape(3, 4)

    @jax.jit
    def both(state):
        by_rows = step_rows(tx, params, state, [p[ids] for p in params], ids)
        return by_rows, stepper(tx)(params, state, params)

    (got, state), want = both(tx.init(params))
    (got, state), want = both(state)
    assert_identical(got[0], want[0][0])
    assert_allclose(got[1], want[0][1], 1e-6)
    for a, b in zip(*map(jax.tree.leaves, (state, want[1])), strict=True):
        assert_allclose(a, b, 1e-6 if fmt == "full" else 0)


@every_rule
def test_matches_the_oracle_at_the_runs_own_count(rule):
    tx, params, rng = make(rule), TABLE, np.random.default_rng(0)
    state, seen, want = tx.init(params), [[] for _ in params], wide(params)
    for t in range(1, 13):
        ids, g = rng.integers(-12, 12, 8), normal(8, 4, seed=t)
        params, state = jitted(tx, params, state, g, ids)
        inside = (ids >= -10) & (ids < 10)
        for row in set(ids[inside] % 10):
            seen[row].append(wide(g)[inside & (ids % 10 == row)].sum(0))
            update = getattr(oracle, rule)(seen[row], 0.1)[-1]
            own_count = (1 - 0.9 ** len(seen[row])) / (1 - 0.9**t)
            want[row] += update * (own_count if rule in ("adamax", "cautious") else 1)
    assert_allclose(params, want, atol=2e-6)


@every_state
def test_other_rows_are_like_a_leaf_without_a_gradient(rule, fmt):
    extra = {} if "sign" in rule else {"b2": 0.8}  # The scale doubles twice.
    tx = make(rule, fmt, weight_decay=0.1, **extra)
    start = jitted(tx, TABLE, tx.init(TABLE), TABLE[:2], np.array([3, 4]))
    got = want = start
    for _ in range(7):
        got = jitted(tx, *got, TABLE[:2], np.array([0, 10]))
        want = jitted(tx, *want, None, None)
    assert_identical(
        *(jax.tree.map(lambda x: x[1:] if x.ndim else x, y) for y in (got, want))
    )
    assert_array_equal(got[0][1:], start[0][1:])
    assert (got[0][0] != TABLE[0]).all()


@pytest.mark.parametrize(
    ("ids", "moved"),
    [
        (np.int32(2), [2]),
        (np.zeros((0, 3), "int32"), []),
        (np.int8([-1, 127, -128]), [127, 172, 299]),
        (np.uint8([255, 255]), [255]),
        (np.uint32([2**32 - 1, 1]), [1]),
        (np.int32([-301, 300, 2**31 - 1, -(2**31), -300]), [0]),
        (np.array([2**32 + 3, 3 - 2**32, -2]), [298]),
        (np.uint64([2**64 - 1, 2**32 + 3, 5]), [5]),
        (np.int64(2**32 + 3), []),
        (2**32 + 3, []),
        ([4, -1, 2**32 + 3], [4, 299]),
        (((1, 2), (2, 3)), [1, 2, 3]),
        ([], []),
    ],
)
def test_ids_of_any_shape_and_range(ids, moved):
    tx, params = optax_sign.scale_by_addsign(), np.zeros((300, 2), "f")
    g = np.ones((*np.shape(ids), 2), "f")
    (updates,), _ = tx.update([g], tx.init([params]), rows=[ids])
    assert_array_equal(np.flatnonzero(updates[:, 0]), moved)


@pytest.mark.parametrize("b2", [0.999, 0.99])
def test_seldom_seen_rows_travel_as_far_in_every_format(b2):
    def travel(fmt):
        tx, table = make("adamax", fmt, 1e-2, b2=b2), jnp.zeros((300, 8))
        xs = 1 + normal(9000, 8) / 10, np.arange(9000) % 300
        start = table, tx.init(table)
        return jax.lax.scan(lambda c, x: (step_rows(tx, *c, *x), None), start, xs)[0][
            0
        ].mean()

    assert_allclose([travel("16bit"), travel("8bit")], travel("full"), 0.15)


def test_repeats_are_summed_in_float32():
    tx, params = make("addsign", "full", 0.5), np.zeros((2, 1), "bfloat16")
    g, ids = np.ones((1024, 1), "bfloat16"), np.ones(1024, int)
    updates, _ = tx.update(g, tx.init(params), params, rows=ids)
    assert_identical(updates, np.array([[0], [-1024]], "bfloat16"))


@every_format
def test_a_nan_shows_unless_it_is_padding(fmt):
    tx, g = make("adamax", fmt), np.full((2, 4), np.nan, "f")
    updates, _ = tx.update(g, tx.init(TABLE), rows=np.array([1, 10]))
    assert_array_equal(np.isnan(updates).any(1), np.arange(10) == 1)


WRAPPERS = {
    "chain": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
    "partition": lambda tx: optax.partition({0: tx, 1: tx}, {"table": 0, "head": 1}),
    "with_sgd": lambda tx: optax.partition(
        {0: tx, 1: optax.sgd(1.0)}, {"table": 0, "head": 1}
    ),
    "inject": lambda _: optax.inject_hyperparams(factory("adamax"))(0.1),
    "in_float32": optax_sign.in_float32,
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("head_rows", [None, {"w": None, "b": None}])
def test_inside_wrappers(name, head_rows, lenient, unpolished):
    tx, ids = WRAPPERS[name](make("adamax")), np.array([7, 2])
    table = TABLE.astype("bfloat16" if name == "in_float32" else "f")
    params = {"table": table, "head": {"w": normal(4), "b": normal(2)}}
    g = params | {"table": table[:2]}
    dense = g | {"table": jnp.zeros_like(table).at[ids].set(table[:2])}
    got, _ = step_rows(
        tx, params, tx.init(params), g, {"table": ids, "head": head_rows}
    )
    want, _ = stepper(tx)(params, tx.init(params), dense)
    assert_allclose(
        wide(got["table"]), wide(want["table"]), 2**-7 if name == "in_float32" else 1e-6
    )
    assert_array_equal((got["table"] != table).all(1), np.isin(np.arange(10), ids))
    assert_allclose(got["head"]["w"], want["head"]["w"], 1e-6)


def test_in_an_nnx_optimizer(lenient):
    model = nnx.Embed(10, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make("adamax", "16bit"), wrt=nnx.Param)
    before, ids = np.array(model.embedding[...]), jnp.array([3, 3, 5])

    @nnx.jit
    def train(model, optimizer):
        grads = jax.tree.map(lambda p: jnp.ones_like(p[ids]), nnx.state(model))
        optimizer.update(model, grads, rows={"embedding": ids})

    train(model, optimizer)
    assert_allclose(
        (before - model.embedding[...])[:, 0], 0.1 * np.isin(np.arange(10), ids), 5e-3
    )


@every_state
def test_donated_step_has_no_table_sized_temporary(rule, fmt):
    tx, table = (
        make(rule, fmt, weight_decay=0.1),
        jax.ShapeDtypeStruct((10**5, 16), "f"),
    )
    args = table, jax.eval_shape(tx.init, table), normal(64, 16), np.arange(64)
    compiled = (
        jax.jit(step_rows, static_argnums=0, donate_argnums=(1, 2))
        .lower(tx, *args)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


@pytest.mark.parametrize(
    ("g", "rows", "error", "match"),
    [
        (TABLE[:2], {"t": np.ones(2)}, TypeError, r"rows\['t'\].*integer ids"),
        (TABLE[:2], {"t": np.ones(2, bool)}, TypeError, r"rows\['t'\].*integer ids"),
        (TABLE[:2], {"t": [1.0, 2.0]}, TypeError, r"rows\['t'\].*integer ids"),
        (TABLE[:2], {"u": np.ones(2, int)}, ValueError, r"lacks rows\['t'\]"),
        (
            TABLE,
            {"t": None, "u": np.ones(2, int)},
            ValueError,
            r"nothing at rows\['u'\]",
        ),
        (TABLE, {"t": np.ones(2, int)}, ValueError, r"updates\['t'\].*\(2, 4\)"),
        ("sparse", None, TypeError, r"updates\['t'\].*`rows`"),
    ],
)
def test_errors(g, rows, error, match):
    tx, g = make("adamax"), BCOO.fromdense(TABLE) if isinstance(g, str) else g
    with pytest.raises(error, match=match):
        tx.update({"t": g}, tx.init({"t": TABLE}), rows=rows)


def test_a_scalar_has_no_rows():
    tx = make("adamax")
    with pytest.raises(ValueError, match="no rows"):
        tx.update(1.0, tx.init(1.0), rows=0)


def test_exports_with_symbolic_sizes():
    def moved(table, ids):
        tx = make("addsign", "8bit", 0.5)
        return step_rows(tx, table, tx.init(table), table[ids], ids)[0]

    n, batch = export.symbolic_shape("n, batch")
    specs = jax.ShapeDtypeStruct((n, 1), "f"), jax.ShapeDtypeStruct((batch,), "int32")
    got = export.export(jax.jit(moved))(*specs).call(
        np.ones((3, 1), "f"), np.int32([2, 0, -1])
    )
    assert_array_equal(got[:, 0], [0, 1, -1])
