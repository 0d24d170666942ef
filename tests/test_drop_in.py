"""One table of set-ups, each run on `optax.adamax` and on ours.

A set-up takes one step from 0.5, with a gradient of 1, and returns the new weights.
"""

import collections
import contextlib
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.core import FrozenDict
from jax import export
from numpy.testing import assert_allclose

import optax_sign
from tests.helpers import FIRST_STEP, FORMATS, RULES, cases, make, stepper, wide

pytestmark = pytest.mark.usefixtures("lenient", "unpolished")
SETUPS = {}


def setup(fn):
    SETUPS[fn.__name__] = fn
    return fn


def once(tx, params):
    grads = jax.tree.map(lambda p: p + 0.5, params)
    return stepper(tx)(params, tx.init(params), grads)[0]


def under(*contexts):
    def run(tx, p):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context(True))
            return once(tx, p)

    return run


@jax.tree_util.register_pytree_node_class
class Shaped:
    def __init__(self, x):
        self.x, self.shape = x, x.shape

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


Pair = collections.namedtuple("Pair", "a b")
SETUPS |= {
    "debugging": under(jax.disable_jit, jax.debug_infs, jax.debug_nans),
    "leak_check": under(jax.check_tracer_leaks),
    "reads_shape": lambda tx, p: once(tx, {"a": Shaped(p), "b": None})["a"].x,
    "containers": lambda tx, p: once(tx, FrozenDict(a=[Pair(p, ()), {1: None}])),
    "same_path_twice": lambda tx, p: once(tx, Twins(p, p)),
    "many_leaves": lambda tx, p: once(tx, [p] * 33),
    "numpy": lambda tx, p: once(tx, np.asarray(p)),
    "remat": lambda tx, p: jax.checkpoint(lambda p: once(tx, p))(p),
    "pmap": lambda tx, p: jax.pmap(lambda p: once(tx, p))(p[None]),
}


class Twins(Pair):
    """A node that gives both of its children one key."""


jax.tree_util.register_pytree_with_keys(
    Twins, lambda t: ([("x", x) for x in t], None), lambda _, xs: Twins(*xs)
)


@setup
def python_scalars_without_jit(tx, p):
    with jax.disable_jit():
        return once(tx, {"a": 0.5})


@setup
def pinned_host(tx, p):
    sharding = p.sharding.with_memory_kind("pinned_host")
    on_host = jax.device_put(p, sharding)
    jax.eval_shape(tx.init, on_host)
    state = jax.device_get(jax.jit(tx.init)(on_host))
    return stepper(tx)(p, state, p + 0.5)[0]


@setup
def all_on_the_host(tx, p):
    args = p + 0.5, tx.init(p), p
    host = p.sharding.with_memory_kind("pinned_host")
    return p + jax.device_get(jax.jit(tx.update)(*jax.device_put(args, host))[0])


@setup
def refs(tx, p):
    def step(ref, state):
        updates, state = tx.update(jnp.ones_like(p), state, ref)
        ref[...] += updates

    eager, jitted = jax.new_ref(p), jax.new_ref(p)
    step(eager, tx.init(eager))
    jax.jit(step)(jitted, jax.jit(tx.init)(jitted))
    return eager[...], jitted[...]


@setup
def nnx_refs(tx, p):
    if not hasattr(nnx, "var_defaults"):
        pytest.skip("This Flax has no var_defaults.")
    with nnx.var_defaults(ref=True):
        model = nnx.Dict(w=nnx.Param(p))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.Dict(w=nnx.Param(p + 0.5)))
    return model.w[...]


@setup
def symbolic_shapes(tx, p):
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("a, b"), p.dtype)
    return export.export(jax.jit(lambda p: once(tx, p)))(shape).call(p)


@setup
def an_axis_beyond_32_bits(tx, p):
    huge = [jax.ShapeDtypeStruct(s, p.dtype) for s in [(2**32 + 2,), (2, 2**33)]]
    jax.jit(lambda p: once(tx, p)).lower(huge)
    return once(tx, p)


@setup
def state_from_the_host(tx, p):
    state = serialization.from_bytes(tx.init(p), serialization.to_bytes(tx.init(p)))
    state = jax.tree.map(lambda x: x if x.ndim else x.item(), state)
    return stepper(tx)(p, state, p + 0.5)[0]


@setup
def as_a_static_argument(tx, p):
    return jax.jit(once, static_argnums=0)(tx, p)


# Every rule and every format, with and without rounding of the weights.
OURS = [
    *zip(RULES, cycle(FORMATS[::-1] + FORMATS[1:2]), cycle(["bfloat16", "float32"])),
    ("adamax", "full", "float32"),
    ("addsign", "8bit", "float16"),
]


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize(
    ("rule", "fmt", "dtype"),
    cases(
        [("recipe", "", "bfloat16"), ("guarded", "", "float32"), *OURS],
        [("optax", "", "float32"), ("in_float32", "", "bfloat16")],
    ),
)
def test_setup(name, rule, fmt, dtype):
    is_peer = rule in ("optax", "in_float32")
    if name == "all_on_the_host" and is_peer and jax.default_backend() != "cpu":
        pytest.skip("On an accelerator, optax.adamax does not take arrays on the host.")
    peer = optax.adamax(0.1)
    others = {"optax": peer, "in_float32": optax_sign.in_float32(peer)}
    guarded = optax_sign.guarded(make("adamax", weight_decay=1.0), 1.0)
    others |= {"guarded": guarded, "recipe": optax_sign.accumulated(guarded, 1)}
    tx = others.get(rule) or make(rule, fmt, weight_decay=1.0, mask=lambda p: True)
    results = jax.tree.leaves(SETUPS[name](tx, jnp.full((4, 8), 0.5, dtype)))
    assert results
    travel = 0.1 * FIRST_STEP.get(rule, 1) + (0 if is_peer else 0.1 * 0.5)
    for new in results:
        assert_allclose(0.5 - wide(new).mean(), travel, 0.1)


def test_children_that_share_a_key_keep_their_own_moments():
    tx, params = make("addsign"), Twins(jnp.ones(1), -jnp.ones(1))
    state = optax_sign.set_moments(tx.init(params), (1, params))
    assert (state.mu, optax_sign.sign_agreement(params, state)) == (params, 1)


@pytest.mark.parametrize("fmt", FORMATS)
def test_moments_come_in_from_an_nnx_optimizer(fmt):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    old, new = (
        nnx.Optimizer(model, tx, wrt=nnx.Param)
        for tx in (optax.adamax(0.1), make("adamax", fmt))
    )
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    old.update(model, grads)
    moments = optax_sign.Moments(*old.opt_state[0])
    new.opt_state = optax_sign.set_moments(new.opt_state, moments)
    new.update(model, grads)
    count, mu, _ = optax_sign.get_moments(new.opt_state)
    assert count == 2
    assert_allclose(jax.tree.leaves(mu)[0], 0.19, 0.2 if fmt == "8bit" else 0.005)
