import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_sign

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
PAPERS = ("adamax", "addsign", "powersign")
RULES = (*PAPERS, "cautious")
FORMATS = ("full", "16bit", "8bit")
FIRST_STEP = dict(adamax=1, cautious=2, addsign=2, powersign=np.e)  # g = 1, lr = 1
# What one step's rounding of AdaMax's state may cost.
RTOL = {"full": 1e-6, "16bit": 5e-3, "8bit": 0.3}

every_paper = pytest.mark.parametrize("rule", PAPERS)
every_rule = pytest.mark.parametrize("rule", RULES)
every_format = pytest.mark.parametrize("fmt", FORMATS)
every_optimizer = pytest.mark.parametrize(
    ("rule", "fmt"), list(itertools.product(RULES, FORMATS))
)
# For slow tests of what depends on the state alone: each kind once, and every rule.
KINDS = [
    *zip(("adamax", "cautious", "adamax"), FORMATS, strict=True),
    *zip(("addsign", "powersign", "addsign"), FORMATS, strict=True),
]
every_state = pytest.mark.parametrize(("rule", "fmt"), KINDS)
compact = pytest.mark.parametrize("fmt", FORMATS[1:])
half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def cases(quick, others):
    """A table's rows. A plain run takes the first lot, and CI both."""
    values = (row if isinstance(row, tuple) else (row,) for row in others)
    return [*quick, *(pytest.param(*row, marks=pytest.mark.thorough) for row in values)]


def names(table, *quick):
    return cases(quick, [name for name in table if name not in quick])


def factory(rule, prefix="", decays=False):
    """The public function for a rule, where "cautious" is AdaMax with caution."""
    name = prefix + ("adamax" + "w" * decays if has_peak(rule) else rule)
    extra = {"caution": True} if rule == "cautious" else {}
    return functools.partial(getattr(optax_sign, name), **extra)


def has_peak(rule):
    return rule in ("adamax", "cautious")


def make(rule, fmt="full", learning_rate=0.1, **kwargs):
    optimizer = factory(rule, decays="weight_decay" in kwargs)
    return optimizer(learning_rate, state_format=fmt, **kwargs)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def stepper(tx, **extra_args):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, **extra_args)
        with jax.numpy_dtype_promotion("standard"):  # Updates may be the wider.
            return optax.apply_updates(params, updates), state

    return step


def updates_of(tx, grads, params=None, state=None):
    """The updates for a stack of gradients at fixed parameters, and the last state."""
    if state is None:
        state = tx.init(grads[0] if params is None else params)
    state, updates = jax.lax.scan(
        lambda s, g: tx.update(g, s, params)[::-1], state, grads
    )
    return np.asarray(updates), state


def train(tx, params, grads, state=None, **extra_args):
    """Applies a stack of gradients. `scan` also checks that no dtype changes."""
    step = stepper(tx, **extra_args)
    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(lambda carry, g: (step(*carry, g), None), start, grads)[0]


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def wide(x):
    return np.asarray(x).astype(np.float64)


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


def step_rows(tx, params, state, grads, rows):
    return stepper(tx, rows=rows)(params, state, grads)
