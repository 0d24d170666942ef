"""Sharding over eight host devices, and over two processes."""

import re
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sign
from tests.devices import distributed
from tests.devices.meshes import (
    PARAMS,
    SPECS,
    assert_replicas_equal,
    assert_sharded_like,
    mesh_of,
    place,
)
from tests.helpers import (
    ROOT,
    assert_identical,
    every_format,
    every_state,
    make,
    normal,
    restore,
    save,
    stepper,
)

COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-|reduce-scatter")


def run(step, params, state, grads):
    for _ in range(3):
        params, state = step(params, state, grads)
    return params, state


def on_one_device(tx):
    params = jax.device_put(PARAMS, jax.devices("cpu")[0])
    return run(jax.jit(stepper(tx)), params, tx.init(params), params)


@every_state
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_mesh(rule, fmt, kind):
    tx, mesh = make(rule, fmt), mesh_of(kind)
    want = on_one_device(tx)
    with jax.set_mesh(mesh):
        params = place(PARAMS, mesh)
        assert_sharded_like(params, tx.init(params))
        state = jax.jit(tx.init)(params)
        assert_sharded_like(params, state)
        step = jax.jit(stepper(tx)).lower(params, state, params).compile()
        got = run(step, params, state, params)
        moved = optax_sign.set_moments(
            state, jax.device_get(optax_sign.get_moments(got[1]))
        )
    assert not COLLECTIVE.search(step.as_text())
    assert_sharded_like(params, got[1])
    assert_sharded_like(params, moved)
    assert_identical(got, want)
    assert_replicas_equal(got)


@every_state
def test_shard_map_with_replicated_params(rule, fmt):
    tx, mesh = make(rule, fmt), mesh_of()
    step = jax.jit(jax.shard_map(stepper(tx), mesh=mesh, in_specs=P(), out_specs=P()))
    got = run(step, PARAMS, jax.device_get(tx.init(PARAMS)), PARAMS)
    assert_identical(got, on_one_device(tx))
    assert_replicas_equal(got)


@every_state
def test_shard_map_with_sharded_params(rule, fmt):
    """A shard does not know its place, so it draws other noise than one device."""
    tx, mesh = make(rule, fmt, 1e-3), mesh_of()

    def local(params):
        start = params, tx.init(params)
        return jax.lax.fori_loop(0, 3, lambda _, c: stepper(tx)(*c, params), start)[0]

    step = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(SPECS,), out_specs=SPECS))
    got, want = step(place(PARAMS, mesh)), on_one_device(tx)[0]
    assert_replicas_equal(got)
    assert_identical(got["none"], want["none"])
    if fmt != "8bit":
        assert_identical(got["last"], want["last"])
    got, want, start = (np.float64(x["conv"]) for x in (got, want, PARAMS))
    assert abs(got - want).max() <= 3 * 2**-7 * abs(want).max()
    along = np.sign(start)
    assert np.mean((got - start) * along) == pytest.approx(
        np.mean((want - start) * along), rel=0.1
    )


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.devices.distributed", address]
    workers = [
        subprocess.Popen(
            [*command, str(rank)], cwd=ROOT, stdout=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        digests = [w.communicate(timeout=120)[0].split()[-1] for w in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert digests == [distributed.digest(jax.devices("cpu")[:1])] * 2


def test_operator_in_shard_map_with_a_fresh_half_precision_moment():
    def step(p):
        return optax_sign.ops.apply_addsign(
            p, np.zeros(p.shape, p.dtype), 0.1, 1, 1, 0.9, p
        )

    mapped = jax.shard_map(step, mesh=mesh_of(), in_specs=P("x"), out_specs=P("x"))
    p = place(PARAMS, mesh_of())["both"]
    assert_identical(jax.jit(mapped)(p), jax.jit(step)(p))


@every_state
def test_resuming_on_another_mesh_is_bit_identical(rule, fmt, tmp_path):
    tx = make(rule, fmt)
    step = jax.jit(stepper(tx))
    here, there = place(PARAMS, mesh_of()), place(PARAMS, mesh_of(shape=(4, 2)))
    saved = run(step, here, jax.jit(tx.init)(here), here)
    want = run(step, *saved, here)

    fresh = there, jax.jit(tx.init)(there)
    save(tmp_path / "run", saved)
    by_orbax = restore(tmp_path / "run", fresh)
    assert_sharded_like(there, by_orbax[1])
    by_flax = serialization.from_bytes(fresh, serialization.to_bytes(saved))
    by_flax = jax.device_put(by_flax, jax.tree.map(lambda x: x.sharding, fresh))
    for restored in by_orbax, by_flax:
        assert_identical(run(step, *restored, there), want)


@every_state
def test_state_split_more_finely_than_the_parameters(rule, fmt):
    """ZeRO-1, on an explicit mesh."""
    tx, mesh = make(rule, fmt, weight_decay=0.1), mesh_of(AxisType.Explicit)
    want = on_one_device(tx)
    with jax.set_mesh(mesh):
        split, params = place(PARAMS, mesh), jax.device_put(PARAMS, P())
        got = run(jax.jit(stepper(tx)), params, tx.init(split), params)
        moved = optax_sign.set_moments(tx.init(params), optax_sign.get_moments(got[1]))
        assert optax_sign.sign_agreement(params, got[1]) > 0.9
    assert_sharded_like(split, got[1])
    assert_sharded_like(params, [got[0], *moved])
    assert_identical(got, want)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_in_float32_on_a_mesh(kind):
    tx = optax_sign.in_float32(optax.chain(make("addsign"), optax.scale(0.5)))
    want, mesh = on_one_device(tx), mesh_of(kind)
    with jax.set_mesh(mesh):
        params = place(PARAMS, mesh)
        state = jax.jit(tx.init)(params)
        step = jax.jit(stepper(tx)).lower(params, state, params).compile()
        assert_identical(run(step, params, state, params), want)
    assert not COLLECTIVE.search(step.as_text())


def test_shards_inside_in_float32_have_noise_of_their_own():
    tx, params = (
        optax_sign.in_float32(make("adamax", "full", 2**-9)),
        np.ones((2, 4096), "bfloat16"),
    )
    step = jax.shard_map(
        lambda p, g: stepper(tx)(p, tx.init(p), g)[0],
        mesh=mesh_of(),
        in_specs=P("x"),
        out_specs=P("x"),
    )
    new = jax.jit(step)(params, abs(normal(2, 4096, dtype="bfloat16")))
    assert abs(np.corrcoef(np.float64(new))[0, 1]) < 0.1


@pytest.mark.parametrize("check_vma", [False, True])
def test_replicas_that_average_inside_in_float32_stay_equal(check_vma):
    average = optax.stateless(lambda g, _: jax.lax.pmean(g, "x"))
    tx = optax_sign.in_float32(optax.chain(average, make("adamax", "8bit", 1e-3)))
    params, grads = normal(512, dtype="bfloat16"), normal(2, 512, dtype="bfloat16")

    def local(g):
        return stepper(tx)(params, tx.init(params), g[0])[0][None]

    specs = dict(in_specs=P("x"), out_specs=P("x"), check_vma=check_vma)
    assert_identical(*jax.jit(jax.shard_map(local, mesh=mesh_of(), **specs))(grads))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_many_small_leaves_on_a_mesh(kind):
    tx, params = make("adamax", "8bit"), [PARAMS["both"][:2, :8]] * 33
    want = jax.jit(stepper(tx))(params, tx.init(params), params)
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(params, SPECS["both"])
        step = jax.jit(stepper(tx)).lower(params, tx.init(params), params).compile()
        assert_identical(step(params, tx.init(params), params), want)
    assert not COLLECTIVE.search(step.as_text())


@every_format
def test_a_mesh_that_only_jit_knows_gets_no_collective(fmt):
    """As when a step is exported from one device, for many."""
    specs = {
        (64, 128, 3, 3): P("x", "y"),
        (64, 129, 3, 3): P("y"),
        (4096, 8): P("x", "y"),
        (99_999,): P(),
    }
    tx, mesh = make("adamax", fmt), mesh_of()
    params = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in specs]
    args = params, jax.eval_shape(tx.init, params), params
    shardings = jax.tree.map(
        lambda x: NamedSharding(mesh, specs.get(x.shape, P())), args
    )
    step = jax.jit(stepper(tx), in_shardings=shardings, out_shardings=shardings[:2])
    assert not COLLECTIVE.search(step.lower(*args).compile().as_text())


def test_nor_do_its_small_leaves_of_one_shape():
    tx, mesh = make("adamax", "8bit"), mesh_of()
    params = [jax.ShapeDtypeStruct((4, 4), "bfloat16")] * 34
    split = [NamedSharding(mesh, P(*axes)) for axes in ("xy", "yx")] * 17
    whole, state = NamedSharding(mesh, P()), jax.eval_shape(tx.init, params)
    shardings = split, type(state)(whole, split, whole, whole), split
    step = jax.jit(stepper(tx), in_shardings=shardings, out_shardings=shardings[:2])
    assert not COLLECTIVE.search(step.lower(params, state, params).compile().as_text())


def test_replicas_of_a_pmap_that_average_inside_in_float32_stay_equal():
    average = optax.stateless(lambda g, _: jax.lax.pmean(g, "i"))
    tx = optax_sign.in_float32(optax.chain(average, make("adamax", "full", 1e-3)))
    params = normal(512, dtype="bfloat16")
    step = jax.pmap(lambda g: stepper(tx)(params, tx.init(params), g)[0], "i")
    a, b = np.asarray(step(normal(2, 512, dtype="bfloat16")))
    assert_identical(a, b)
    assert (a != params).any()
