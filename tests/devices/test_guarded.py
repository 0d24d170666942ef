"""The norm and the decision to skip are global on any mesh."""

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from optax_sign import accumulated, guarded
from tests.devices.meshes import (
    PARAMS,
    SPECS,
    assert_replicas_equal,
    assert_sharded_like,
    every_mesh,
    mesh_of,
    place,
)
from tests.helpers import assert_identical, make, normal, stepper, wide

NORM = np.sqrt(sum((wide(p) ** 2).sum() for p in PARAMS.values()))
SPOILED = PARAMS | {"last": np.where(np.eye(3, 8), np.float32("nan"), PARAMS["last"])}
TX = accumulated(guarded(make("addsign"), 1.0), 1)


def assert_clips_and_skips(step, params, state, spoiled):
    new, after = step(params, state, params)
    assert_allclose(after.inner_state.norm, NORM, 1e-6)
    assert_allclose(new["last"], PARAMS["last"] * (1 - 0.2 / NORM), 1e-6)
    assert_replicas_equal((new, after))
    assert_sharded_like(params, [new, after.mean, *after.inner_state.inner_state])
    same, last = step(new, after, spoiled)
    assert_identical((same, last.inner_state[3]), (new, after.inner_state[3]))
    assert last.inner_state.skipped == 1


@every_mesh
def test_mesh(kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        params, spoiled = place(PARAMS, mesh), place(SPOILED, mesh)
        state = jax.jit(TX.init)(params)
        step = jax.jit(stepper(TX))
        assert "all-gather" not in step.lower(params, state, params).compile().as_text()
        assert_clips_and_skips(step, params, state, spoiled)


def test_shard_map_with_sharded_and_replicated_leaves():
    mesh, state = mesh_of(), jax.device_get(TX.init(PARAMS))
    is_tree = lambda x: isinstance(x, dict)  # noqa: E731
    specs = jax.tree.map(lambda x: SPECS if is_tree(x) else P(), state, is_leaf=is_tree)
    step = jax.shard_map(
        stepper(TX), mesh=mesh, in_specs=(SPECS, specs, SPECS), out_specs=(SPECS, specs)
    )
    assert_clips_and_skips(
        jax.jit(step), place(PARAMS, mesh), state, place(SPOILED, mesh)
    )


@pytest.mark.parametrize("check_vma", [False, True])
def test_replicas_that_average_inside_skip_together(check_vma):
    average = optax.stateless(lambda g, _: jax.lax.pmean(g, "x"))
    inner = optax.chain(average, make("adamax", "8bit", 1e-3))
    tx, params = accumulated(guarded(inner, 1.0), 1), normal(512, dtype="bfloat16")

    def local(g):
        return stepper(tx)(params, tx.init(params), g[0])[0][None]

    specs = dict(in_specs=P("x"), out_specs=P("x"), check_vma=check_vma)
    step = jax.jit(jax.shard_map(local, mesh=mesh_of(), **specs))
    grads = normal(2, 512, dtype="bfloat16")
    a, b = np.asarray(step(grads))
    assert_identical(a, b)
    assert (a != params).any()
    grads[1, 0] = np.inf
    chex.assert_trees_all_equal(*np.asarray(step(grads)), params)
